"""Blocks of a quantised matrix on the host, one byte to a code, and their packing into planes of bits."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headrace.models.coding import Coding

FLOAT8: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST_FLOAT8 = 448.0

Bytes = NDArray[Any]  # of uint8, which NumPy's types lose track of in arithmetic


class Coded(NamedTuple):
    codes: Bytes  # [outputs, inputs]
    scales: NDArray[Any]  # [outputs, groups]
    zeros: NDArray[Any] | None = None


def groups_of(columns: slice, coding: Coding) -> slice:
    return slice(columns.start // coding.group if coding.group else 0, coding.groups(columns.stop))


def recode(block: Coded, columns: slice, stored: Coding, held: Coding, width: int) -> Coded:
    """The same weights in a coding that is at least as wide, followed by weights of zero up to `width`."""
    codes, count = block.codes, block.codes.shape[1]
    starts = columns.start + np.arange(held.groups(width)) * held.group
    sources = np.minimum(starts, columns.stop - 1) // stored.group if stored.group else np.zeros_like(starts)
    sources -= groups_of(columns, stored).start
    scales, zeros = block.scales[:, sources].astype(held.scale_dtype), None
    scales[:, held.groups(count) :] = 0
    if held.has_zeros:
        zeros = np.full(scales.shape, stored.middle) if block.zeros is None else block.zeros[:, sources]
        zeros = zeros.astype(np.float16)
    elif held.bits > stored.bits:
        codes = codes + np.uint8(held.middle - stored.middle)
    if count < width:
        codes = np.pad(codes, ((0, 0), (0, width - count)))
        codes[:, count:] = held.middle if zeros is None else zeros[:, -1:].clip(0, (1 << held.bits) - 1)
    return Coded(codes, scales, zeros)


def dequantise(block: Coded, columns: slice, coding: Coding) -> NDArray[np.float32]:
    places = np.arange(columns.start, columns.stop) // (coding.group or columns.stop) - groups_of(columns, coding).start
    values = (block.codes.view(FLOAT8) if coding.is_float else block.codes).astype(np.float32)
    values -= coding.middle if block.zeros is None else block.zeros[:, places]
    values *= block.scales.astype(np.float32)[:, places]
    return values


def split_fields(packed: Bytes, bits: int, run: int = 1) -> Bytes:
    """Each `run` bytes of a row give their lowest fields, then their next lowest, and so on."""
    runs = packed.reshape(*packed.shape[:-1], -1, run)
    fields = np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-2)
    return fields.reshape(*packed.shape[:-1], -1)


def packed_planes(codes: Bytes, coding: Coding, run: int = 1) -> Iterator[Bytes]:
    """Each plane of the codes, as `split_fields` would take it apart."""
    unit = np.dtype(f"u{math.gcd(run, 4)}")  # a run's bytes are all treated alike, so several at once
    words, lowest = np.ascontiguousarray(codes).view(unit), 0
    for bits in coding.planes:
        plane = words >> lowest & int.from_bytes([(1 << bits) - 1] * unit.itemsize)
        fields = plane.reshape(len(codes), -1, 8 // bits, run // unit.itemsize)
        packed = fields[:, :, 0].copy()
        for field in range(1, 8 // bits):
            packed |= fields[:, :, field] << field * bits
        yield packed.reshape(len(codes), -1).view(np.uint8)
        lowest += bits


def packed_words(codes: Bytes, coding: Coding) -> NDArray[np.int32]:
    """Each row as its planes one after another. In a plane, inputs follow one another from a word's lowest bits."""
    return np.concatenate(list(packed_planes(codes, coding)), axis=1).view(np.int32)
