"""Random weights. A value depends on the tensor's name and its place alone, not on the block asked for."""

import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import FLOAT8, Bytes, Coded
from headrace.checkpoint.tensors import TensorSource
from headrace.models.coding import Coding
from headrace.models.weights import Stored

_POOL_SIZE = 1 << 20
_SPREAD = 0.02


class DummyTensors(TensorSource):
    def __init__(self, dtype: np.dtype[Any], coding_of: Callable[[Stored], Coding | None] = lambda _: None) -> None:
        self.dtype, self._coding_of = dtype, coding_of
        self._pool = (_noise() * np.float32(_SPREAD)).astype(dtype)

    def coding(self, matrix: Stored) -> Coding | None:
        return self._coding_of(matrix)

    def read_plain(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        block = _windows(self._pool, tensor, index)
        is_scale = len(index) == 1 and not tensor.name.endswith(".bias")
        return block + 1 if is_scale else block

    def read_codes(self, matrix: Stored, rows: slice, columns: slice, groups: slice) -> Coded:
        coding = self.coding(matrix)
        assert coding
        codes = _windows(_codes(coding), matrix, (rows, columns))
        return Coded(codes, np.full((len(codes), groups.stop - groups.start), _SPREAD / _steps(coding), np.float32))


@cache
def _noise() -> NDArray[np.float32]:
    return np.random.default_rng(0).normal(size=_POOL_SIZE).astype(np.float32)


def _steps(coding: Coding) -> float:
    """In one standard deviation."""
    return 64 if coding.is_float else coding.middle / 3


@cache
def _codes(coding: Coding) -> Bytes:
    values = _noise() * _steps(coding)
    if coding.is_float:
        return values.astype(FLOAT8).view(np.uint8)
    return np.asarray(values.round().clip(1 - coding.middle, coding.middle - 1) + coding.middle, np.uint8)


def _windows(pool: NDArray[Any], tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
    """Each row is a window on one pool of numbers, which makes weights as fast as memory can be copied."""
    *outer, width = tensor.shape
    windows = np.lib.stride_tricks.sliding_window_view(pool, width)
    starts = np.random.default_rng(zlib.crc32(tensor.name.encode())).integers(len(windows), size=outer)
    block: NDArray[Any] = windows[starts[index[:-1]], index[-1]]
    return block
