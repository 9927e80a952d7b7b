"""What every source of weights is: something that gives any block of a tensor without making the whole."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import Coded, dequantise, groups_of
from headrace.errors import InputError
from headrace.models.coding import Coding
from headrace.models.weights import Stored

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FLOAT_TYPES: dict[str, np.dtype[Any]] = {"BF16": BFLOAT16, "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}


def dtype_named(name: object) -> np.dtype[Any]:
    aliases = {"bfloat16": "BF16", "float16": "F16", "half": "F16", "float32": "F32", "float": "F32"}
    if not isinstance(name, str) or name not in aliases:
        raise InputError(f"The dtype {name!r} is not supported. Use bfloat16, float16 or float32.")
    return FLOAT_TYPES[aliases[name]]


def declared_dtype(config: dict[str, Any]) -> np.dtype[Any]:
    return dtype_named(config.get("torch_dtype") or config.get("dtype") or "bfloat16")


class Region(NamedTuple):
    """An array in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, index: Any = ...) -> NDArray[Any]:
        # Mapped for each block, because mapped pages count as resident for as long as they stay mapped.
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.offset, self.shape or (1,))[index])


class TensorSource(ABC):
    """Subclasses deal in vectors and matrices, never in stacks of experts. Safe to use from several threads."""

    dtype: np.dtype[Any]  # of the matrices, or of the arithmetic on them if they are quantised

    @abstractmethod
    def read_plain(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        """A block of a tensor that has no coding."""

    @abstractmethod
    def coding(self, matrix: Stored) -> Coding | None: ...

    @abstractmethod
    def read_codes(self, matrix: Stored, rows: slice, columns: slice, groups: slice) -> Coded:
        """A block as it is stored, and those groups' scales and zeros."""

    def order(self, matrix: Stored) -> NDArray[np.intp]:
        """The inputs, sorted by their groups."""
        return np.arange(matrix.shape[1])

    def read_sorted(self, matrix: Stored, rows: slice, columns: slice) -> Coded:
        """`columns` are places in `order`."""
        coding = self.coding(matrix)
        assert coding
        if not coding.is_reordered:
            return self.read_codes(matrix, rows, columns, groups_of(columns, coding))
        block = self.read_codes(matrix, rows, slice(0, matrix.shape[1]), groups_of(columns, coding))
        return block._replace(codes=block.codes[:, self.order(matrix)[columns]])

    def read(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        """Floats, with one slice for each axis."""
        if len(tensor.axes) == 3:
            return np.stack(
                [self.read(tensor.matrix(expert), index[1:]) for expert in range(tensor.shape[0])[index[0]]]
            )
        index = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, tensor.shape, strict=True))
        if len(index) == 1 or not (coding := self.coding(tensor)):
            return self.read_plain(tensor, index)
        columns = slice(0, tensor.shape[1])
        values = dequantise(self.read_sorted(tensor, index[0], columns), columns, coding)
        return values[:, self.order(tensor).argsort()[index[1]]]


def read_as(source: TensorSource, tensor: Stored, index: tuple[slice, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    block = source.read(tensor, index)
    if block.dtype == dtype:
        return block
    with np.errstate(over="ignore"):
        block = block.astype(dtype)
    if np.isinf(block).any():
        raise InputError(f"{tensor.name} has values too large for {dtype}. Leave --dtype at auto.")
    return block
