"""Kernels that write the KV pool. Values in it are always finite, so a masked one, weighted by zero, adds nothing."""

from typing import NamedTuple

from headrace.backends.cpu.kernels.pointers import Pointer, copy, kernel, largest, line_like
from headrace.backends.cpu.kernels.rows import inverse_rms, panel_at, rows_of
from headrace.backends.cpu.kernels.vectors import LANES, load, maximum, minimum, store
from headrace.backends.cpu.layout import CHUNK, PAGE_SIZE, PANEL


@kernel
def key_at(page: Pointer, token: int, channel: int) -> int:
    return panel_at(page, channel, token)


@kernel
def value_at(page: Pointer, token: int, channel: int, channels: int) -> int:
    return channels * PAGE_SIZE + channel // PANEL * CHUNK + panel_at(page, token, channel % PANEL)


@kernel
def copy_token(source: Pointer, source_token: int, target: Pointer, target_token: int, channels: int) -> None:
    """Between two pages of one head."""
    for c in range(channels):
        copy(source + key_at(source, source_token, c), target + key_at(target, target_token, c))
        copy(source + value_at(source, source_token, c, channels), target + value_at(target, target_token, c, channels))


class Store(NamedTuple):
    rows: Pointer
    grain: int
    qkv: Pointer  # q and k are rotated where they lie
    width: int
    query_heads: int
    kv_heads: int
    head_dim: int
    channels: int  # head_dim, padded
    has_norms: int
    query_scale: Pointer
    key_scale: Pointer
    eps: float
    angles: Pointer
    slots: Pointer
    pool: Pointer  # at this layer
    page_stride: int


@kernel
def rotate_and_store(item: int, thread: int, a: Store) -> None:
    dim = a.head_dim
    for row in range(*rows_of(item, a.rows, a.grain)):
        qkv, angles = a.qkv + row * a.width, a.angles + row * dim
        for head in range(a.query_heads + a.kv_heads):
            _rotate(qkv + head * dim, angles, a.query_scale if head < a.query_heads else a.key_scale, a)

        page_index, token = divmod(a.slots[row], PAGE_SIZE)
        for head in range(a.kv_heads):
            page = a.pool + page_index * a.page_stride + head * 2 * PAGE_SIZE * a.channels
            key = qkv + (a.query_heads + head) * dim
            for c in range(0, dim, LANES):
                _scatter(key + c, min(dim - c, LANES), page + key_at(page, token, c), True)
                _scatter(
                    key + a.kv_heads * dim + c, min(dim - c, LANES), page + value_at(page, token, c, a.channels), False
                )


@kernel
def _scatter(source: Pointer, count: int, target: Pointer, is_key: bool) -> None:
    bound = largest(target)
    rounded = line_like(target)
    store(rounded, maximum(minimum(load(source), bound), -bound))
    for lane in range(count):
        copy(rounded + lane, target + (panel_at(target, lane, 0) if is_key else panel_at(target, 0, lane)))


@kernel
def _rotate(x: Pointer, angles: Pointer, scale: Pointer, a: Store) -> None:
    half = a.head_dim // 2
    if a.has_norms:
        factor = inverse_rms(x, a.head_dim, a.eps)
        for i in range(a.head_dim):
            x[i] = x[i] * factor * scale[i]
    whole = half // LANES * LANES
    for i in range(0, whole, LANES):
        low, high, cosines, sines = load(x + i), load(x + half + i), load(angles + i), load(angles + half + i)
        store(x + i, low * cosines - high * sines)
        store(x + half + i, high * cosines + low * sines)
    for i in range(whole, half):
        first, second, cosine, sine = x[i], x[half + i], angles[i], angles[half + i]
        x[i], x[half + i] = first * cosine - second * sine, second * cosine + first * sine


class Copy(NamedTuple):
    slots: int
    sources: Pointer
    targets: Pointer
    pool: Pointer
    page_stride: int
    channels: int


@kernel
def copy_slots(item: int, thread: int, a: Copy) -> None:
    """An item is one head of one layer."""
    head = a.pool + item * 2 * PAGE_SIZE * a.channels
    for i in range(a.slots):
        source, source_token = divmod(a.sources[i], PAGE_SIZE)
        target, target_token = divmod(a.targets[i], PAGE_SIZE)
        copy_token(head + source * a.page_stride, source_token, head + target * a.page_stride, target_token, a.channels)
