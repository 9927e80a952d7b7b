"""`--quantization`: rounding a checkpoint's matrices as they are read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import FLOAT8, LARGEST_FLOAT8, Coded
from headrace.checkpoint.tensors import TensorSource
from headrace.errors import InputError
from headrace.models.coding import Coding, float8
from headrace.models.weights import Stored

_INT8 = Coding(8, 64)
# Of the layers, and of the embedding and the head, which suffer most from rounding.
RECIPES: dict[str, tuple[Coding, Coding | None]] = {
    "int8": (_INT8, _INT8),
    "int4": (Coding(4, 64, has_zeros=True), _INT8),
    "fp8": (float8(), None),
}
_CACHED_ELEMENTS = 1 << 16  # rounding takes several passes
_REFITS = 2


def by_kind(layers: Coding, vocabulary: Coding | None) -> Callable[[Stored], Coding | None]:
    """Routers are never quantised."""
    return lambda matrix: {"vocab": vocabulary, "routes": None}.get(matrix.axes[0].name, layers)


class Quantising(TensorSource):
    def __init__(self, source: TensorSource, coding_of: Callable[[Stored], Coding | None]) -> None:
        self.dtype, self._source, self._coding_of = source.dtype, source, coding_of

    def coding(self, matrix: Stored) -> Coding | None:
        return self._coding_of(matrix)

    def read_plain(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        return self._source.read(tensor, index)

    def read_codes(self, matrix: Stored, rows: slice, columns: slice, groups: slice) -> Coded:
        """Whole groups are read, so that the result does not depend on how ranks cut the matrix."""
        coding = self.coding(matrix)
        assert coding
        size = coding.group or matrix.shape[1]
        first, width = groups.start * size, (groups.stop - groups.start) * size
        values = self._source.read(matrix, (rows, slice(first, first + width)))
        if values.shape[1] < width:
            values = np.pad(values, ((0, 0), (0, width - values.shape[1])), mode="edge")
        runs = values.reshape(-1, size)
        with np.errstate(all="ignore"):
            parts = [
                _round(part.astype(np.float32), coding)
                for part in np.array_split(runs, min(runs.size // _CACHED_ELEMENTS + 1, len(runs)))
            ]
        codes, scales, zeros = (np.concatenate(arrays).reshape(len(values), -1) for arrays in zip(*parts, strict=True))
        if not np.isfinite(scales).all():
            raise InputError(f"{matrix.name} has values that are not numbers, or too large to quantise.")
        return Coded(
            codes[:, columns.start - first : columns.stop - first], scales, zeros if coding.has_zeros else None
        )


def _round(groups: NDArray[np.float32], coding: Coding) -> tuple[NDArray[Any], ...]:
    """Codes, scales and zeros."""
    if coding.is_float:
        scales = np.maximum(np.abs(groups).max(axis=1, keepdims=True) / LARGEST_FLOAT8, 1e-30)
        return (groups / scales).astype(FLOAT8).view(np.uint8), scales, scales
    # With a group in each column, NumPy's reductions run along whole rows.
    values, top = groups.T.copy(), (1 << coding.bits) - 1
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    scales = _storable((high - low) / top if coding.has_zeros else np.maximum(high, -low) / (coding.middle - 1))
    zeros = _storable(-low / scales) if coding.has_zeros else np.full_like(scales, coding.middle)
    codes = np.rint(values / scales + zeros).clip(0, top)
    for _ in range(_REFITS * coding.has_zeros):  # a line through the codes fits better than one through the extremes
        mean_code, mean = codes.mean(axis=0), values.mean(axis=0)
        codes -= mean_code
        slopes = np.einsum("ij,ij->j", codes, values) / np.einsum("ij,ij->j", codes, codes)
        scales = _storable(np.where(slopes > 0, slopes, scales))
        zeros = (mean_code - mean / scales).astype(np.float16).astype(np.float32)
        codes = np.rint(values / scales + zeros).clip(0, top)
    return codes.astype(np.uint8).T, scales, zeros


def _storable(values: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(np.maximum(values, 2**-24), np.float16).astype(np.float32)
