"""GGUF's block types as grouped integers. A reader takes [blocks, bytes] and gives [blocks, codes or groups]."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from headrace.checkpoint.codes import Bytes, Coded, split_fields
from headrace.models.coding import Coding

_FLAT = 2**15  # an offset of more steps than this would overflow as a zero


def _half(blocks: Bytes, place: int) -> NDArray[np.float32]:
    return blocks[:, place : place + 2].copy().view(np.float16).astype(np.float32)


def _lowered(codes: Bytes, scales: NDArray[Any], offsets: NDArray[Any]) -> Coded:
    """From scale * code - offset. A group whose steps are nothing beside its offset becomes a constant."""
    is_flat = np.abs(offsets) >= _FLAT * np.abs(scales)
    if is_flat.any():
        codes = codes * ~is_flat.repeat(codes.shape[1] // scales.shape[1], axis=1)
    scales = np.where(is_flat, offsets, scales).astype(np.float16)
    return Coded(codes, scales, np.divide(offsets, scales, out=np.ones_like(offsets), where=~is_flat))


def _five_bits(blocks: Bytes) -> Bytes:
    return np.asarray(split_fields(blocks[:, 4:], 4, 16) | split_fields(blocks[:, :4], 1) << 4)


def _q2_k(blocks: Bytes) -> Coded:
    scales, offsets = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
    return _lowered(split_fields(blocks[:, 16:80], 2, 32), scales, offsets)


def _q3_k(blocks: Bytes) -> Coded:
    codes = split_fields(blocks[:, 32:96], 2, 32) | split_fields(blocks[:, :32], 1, 32) << 2
    steps = split_fields(blocks[:, 96:104], 4, 8) | split_fields(blocks[:, 104:108], 2, 4) << 4
    return Coded(codes, _half(blocks, 108) * (steps.view(np.int8) - 32))


def _q4_k_or_q5_k(blocks: Bytes) -> Coded:
    codes = split_fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 144:
        codes |= split_fields(blocks[:, 16:48], 1, 32) << 4
    # Eight scales and eight offsets of six bits. The last four of each keep their top bits in the first four's bytes.
    scales, offsets, lows = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales, offsets = (
        np.hstack([own & 63, low | own >> 6 << 4]) for own, low in ((scales, lows & 15), (offsets, lows >> 4))
    )
    return _lowered(codes, _half(blocks, 0) * scales, _half(blocks, 2) * offsets)


def _q6_k(blocks: Bytes) -> Coded:
    codes = split_fields(blocks[:, :128], 4, 64) | split_fields(blocks[:, 128:192], 2, 32) << 4
    return Coded(codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


READERS: dict[Kind, tuple[Coding, Callable[[Bytes], Coded]]] = {
    Kind.Q8_0: (Coding(8, 32), lambda b: Coded(b[:, 2:] ^ 128, _half(b, 0))),
    Kind.Q4_0: (Coding(4, 32), lambda b: Coded(split_fields(b[:, 2:], 4, 16), _half(b, 0))),
    Kind.Q4_1: (
        Coding(4, 32, has_zeros=True),
        lambda b: _lowered(split_fields(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2)),
    ),
    Kind.Q5_0: (Coding(5, 32), lambda b: Coded(_five_bits(b[:, 2:]), _half(b, 0))),
    Kind.Q5_1: (Coding(5, 32, has_zeros=True), lambda b: _lowered(_five_bits(b[:, 4:]), _half(b, 0), -_half(b, 2))),
    Kind.Q2_K: (Coding(2, 16, has_zeros=True), _q2_k),
    Kind.Q3_K: (Coding(3, 16), _q3_k),
    Kind.Q4_K: (Coding(4, 32, has_zeros=True), _q4_k_or_q5_k),
    Kind.Q5_K: (Coding(5, 32, has_zeros=True), _q4_k_or_q5_k),
    Kind.Q6_K: (Coding(6, 16), _q6_k),
}
