"""Sources of weights. Both give any block of a tensor without making the whole, to spare memory."""

import logging
import zlib
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headrace.checkpoint.folder import weight_files
from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.weights import Stored

log = logging.getLogger(__name__)

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
_STORED_TYPES = {"BF16": BFLOAT16, "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}


def dtype_named(name: object) -> np.dtype[Any]:
    aliases = {"bfloat16": "BF16", "float16": "F16", "half": "F16", "float32": "F32", "float": "F32"}
    if not isinstance(name, str) or name not in aliases:
        raise InputError(f"The dtype {name!r} is not supported. Use bfloat16, float16 or float32.")
    return _STORED_TYPES[aliases[name]]


class TensorSource(Protocol):
    dtype: np.dtype[Any]  # of the matrices

    def read(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        """A block of the tensor, with one slice for each axis. Safe to call from several threads."""


class Safetensors:
    """A folder's files, checked against the model's weight table before anything is read."""

    def __init__(self, folder: Path, model: Model) -> None:
        self._found: dict[str, tuple[Path, str, list[int], str]] = {}
        for file in weight_files(folder):
            with _open(file) as opened:
                for stored_name in opened.offset_keys():
                    if name := model.table_name(stored_name):
                        entry = opened.get_slice(stored_name)
                        self._found[name] = file, stored_name, entry.get_shape(), entry.get_dtype()
        wanted = [tensor for weight in model.table.distinct() for tensor in weight.stored]
        for tensor in wanted:
            self._check(tensor, folder)
        if unused := sorted(self._found.keys() - {tensor.name for tensor in wanted}):
            log.warning("The config has no use for %d stored tensors, such as %s.", len(unused), unused[0])
        matrix_types = {self._found[tensor.name][3] for tensor in wanted if len(tensor.axes) > 1}
        self.dtype = _STORED_TYPES[matrix_types.pop() if len(matrix_types) == 1 else "F32"]

    def _check(self, tensor: Stored, folder: Path) -> None:
        if tensor.name not in self._found:
            raise InputError(f"{folder} has no tensor {tensor.name}, which its config.json calls for.")
        file, name, shape, dtype = self._found[tensor.name]
        if dtype not in _STORED_TYPES:
            raise InputError(f"{name} in {file} is {dtype}. Use a checkpoint in {', '.join(_STORED_TYPES)}.")
        if tuple(shape) != tensor.shape:
            raise InputError(f"{name} in {file} has shape {shape}, but config.json implies {list(tensor.shape)}.")

    def read(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        file, name, _, _ = self._found[tensor.name]
        # Opened for each block, because mapped pages count as resident until the file is closed.
        with _open(file) as opened:
            return np.asarray(opened.get_slice(name)[index])


def _open(file: Path) -> Any:
    if not file.is_file():
        raise InputError(f"{file} is missing. Weights must be safetensors; --load-format dummy runs without any.")
    try:
        return safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} cannot be read ({error}). If it is cut short, download it again.") from None


class DummyTensors:
    """Random weights. A value depends on the tensor's name and its place alone, not on the block asked for."""

    _POOL_SIZE = 1 << 20

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._pool = np.random.default_rng(0).normal(0, 0.02, self._POOL_SIZE).astype(np.float32).astype(dtype)

    def read(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        # Each row is a window on one pool of numbers, which makes weights as fast as memory can be copied.
        *outer, width = tensor.shape
        windows = np.lib.stride_tricks.sliding_window_view(self._pool, width)
        starts = np.random.default_rng(zlib.crc32(tensor.name.encode())).integers(len(windows), size=outer)
        block: NDArray[Any] = windows[starts[index[:-1]], index[-1]]
        is_scale = not outer and not tensor.name.endswith(".bias")
        return block + 1 if is_scale else block
