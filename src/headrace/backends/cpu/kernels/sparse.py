"""Double Sparsity. A page of keys is laid out for products, so a plane beside the pool has them token by token."""

from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.attention import temper, write_operand
from headrace.backends.cpu.kernels.cache import key_at, value_at
from headrace.backends.cpu.kernels.pointers import Pointer, copy, is_paired, kernel, stack
from headrace.backends.cpu.kernels.rows import rows_of
from headrace.backends.cpu.kernels.tile import fetch
from headrace.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    any_above,
    exp2,
    fma,
    keep_at_least,
    load,
    maximum,
    minimum,
    splat,
    store,
    top,
    total,
)
from headrace.backends.cpu.layout import CHUNK, PAGE_SIZE, PANEL
from headrace.models.sparsity import FIRST_TOKENS, RECENT_TOKENS

_HUGE = 1e30
_MOST_HALVINGS = 28
_PAGES_AHEAD, _TOKENS_AHEAD = 6, 12
_parity_space = stack(np.float32, LANES + 1)


class Label(NamedTuple):
    rows: Pointer
    grain: int
    slots: Pointer
    pool: Pointer  # at the first head
    page_stride: int
    plane: Pointer
    plane_stride: int
    channels: int
    heavy_channels: Pointer  # [heads, labels]
    labels: int


@kernel
def label(item: int, thread: int, a: Label) -> None:
    """Fill some slots of the plane from the pool, for one head."""
    head, part = divmod(item, -(-a.rows[0] // a.grain))
    for row in range(*rows_of(part, a.rows, a.grain)):
        page, token = divmod(a.slots[row], PAGE_SIZE)
        keys = a.pool + page * a.page_stride + head * 2 * PAGE_SIZE * a.channels
        out = a.plane + page * a.plane_stride + head * PAGE_SIZE * (a.labels + a.channels)
        for i in range(a.labels):
            copy(keys + key_at(keys, token, a.heavy_channels[head * a.labels + i]), out + i * PAGE_SIZE + token)
        for c in range(a.channels):
            copy(keys + key_at(keys, token, c), out + a.labels * PAGE_SIZE + token * a.channels + c)


class Sparse(NamedTuple):
    count: Pointer
    tokens: Pointer  # [count, 3], as a step gives them
    positions: Pointer
    ancestors: Pointer
    page_table: Pointer
    table_width: Pointer
    qkv: Pointer
    qkv_width: int
    group: int
    head_dim: int
    channels: int
    scale: float
    cap: float
    temperature_length: int
    pool: Pointer  # at this layer
    page_stride: int
    plane: Pointer
    plane_stride: int
    heavy_channels: Pointer
    labels: int
    heavy_tokens: int
    out: Pointer  # operand
    out_width: int
    # Each thread's own space
    floats: Pointer
    floats_width: int
    chosen: Pointer
    chosen_width: int


@kernel
def attend(item: int, thread: int, a: Sparse) -> None:
    """An item is one token of one KV head. Heads are outermost, so a tree's nodes find the labels in the cache."""
    head, index = divmod(item, a.count[0])
    token, root = a.tokens[3 * index], a.tokens[3 * index + 2]
    table, position = a.page_table + a.tokens[3 * index + 1] * a.table_width[0], a.positions[token]
    queries, plane = (
        a.qkv + token * a.qkv_width + head * a.group * a.head_dim,
        a.plane + head * PAGE_SIZE * (a.labels + a.channels),
    )
    vector, chosen = a.floats + thread * a.floats_width, a.chosen + thread * a.chosen_width
    scores, recent = vector + 2 * a.channels, position + 1 - RECENT_TOKENS

    for i in range(a.labels):
        vector[i] = 0
        for member in range(a.group):
            vector[i] += queries[member * a.head_dim + a.heavy_channels[head * a.labels + i]]
    lowest, highest = _score(a, plane, table, vector, recent, scores)
    for i in range(FIRST_TOKENS):
        chosen[i] = i
    _choose(scores, recent, a.heavy_tokens - FIRST_TOKENS - RECENT_TOKENS, lowest, highest, chosen + FIRST_TOKENS)
    count = a.heavy_tokens - RECENT_TOKENS
    for entry in range(recent, root + RECENT_TOKENS):
        if entry <= root or a.ancestors[token] >> np.uint64(entry - root) & np.uint64(1):
            chosen[count], count = entry, count + 1
    for i in range(count):
        chosen[i] = table[chosen[i] >> 5] * PAGE_SIZE + (chosen[i] & 31)
    for i in range(_TOKENS_AHEAD):
        chosen[count + i] = chosen[i]

    values = a.pool + head * 2 * PAGE_SIZE * a.channels
    for member in range(a.group):
        for c in range(a.channels):
            vector[c] = queries[member * a.head_dim + c] if c < a.head_dim else 0
        factor = 1 / _weigh(a, plane + a.labels * PAGE_SIZE, values, chosen, vector, position, scores)
        _mix(a, values, chosen, position, scores, vector)
        write_operand(a.out, token, (head * a.group + member) * a.head_dim, a.out_width, vector, a.head_dim, factor)


@kernel
def _score(a: Sparse, plane: Pointer, table: Pointer, query: Pointer, end: int, scores: Pointer) -> tuple[float, float]:
    """Of the entries up to `end`, with minus infinity for those that are not candidates. Returns bounds on the rest."""
    pages, lowest, highest = -(-end // PAGE_SIZE), splat(_HUGE), splat(-_HUGE)
    for page in range(pages):
        labels, ahead = (
            plane + table[page] * a.plane_stride,
            plane + table[min(page + _PAGES_AHEAD, pages - 1)] * a.plane_stride,
        )
        low = high = splat(0)
        for i in range(a.labels):
            fetch(ahead + i * PAGE_SIZE)
            low, high = (
                fma(load(labels + i * PAGE_SIZE), query[i], low),
                fma(load(labels + i * PAGE_SIZE + LANES), query[i], high),
            )
        # Which also turns what is not a number into one, so that enough are always chosen.
        store(scores + page * PAGE_SIZE, minimum(maximum(low, -_HUGE), _HUGE))
        store(scores + page * PAGE_SIZE + LANES, minimum(maximum(high, -_HUGE), _HUGE))
    # What lies past the end differs with the step, and must not move the bounds.
    _hide(scores, end, scores[FIRST_TOKENS])
    for i in range(0, end, LANES):
        lowest, highest = minimum(load(scores + i), lowest), maximum(load(scores + i), highest)
    _hide(scores, end, -np.inf)
    return -top(0 - lowest), top(highest)


@kernel
def _hide(scores: Pointer, end: int, value: float) -> None:
    for i in range(FIRST_TOKENS):
        scores[i] = value
    for i in range(end, end + PANEL):
        scores[i] = value


@kernel
def _choose(scores: Pointer, end: int, wanted: int, lowest: float, highest: float, chosen: Pointer) -> None:
    """The best entries, in order of entry. Of those that halving cannot tell apart, the first."""
    low, high, above = np.float32(lowest), np.float32(highest + abs(highest) * 1e-6 + 1e-30), 0
    for _ in range(_MOST_HALVINGS):
        middle, first, second = np.float32((low + high) / 2), splat(0), splat(0)
        for i in range(0, end, PANEL):
            first += keep_at_least(1.0, load(scores + i), middle)
            second += keep_at_least(1.0, load(scores + i + LANES), middle)
        count = int(total(first + second))
        if count >= wanted:
            low = middle
        if count <= wanted:
            high, above = middle, count
        if count == wanted:
            break
    count, ties = 0, wanted - above
    for i in range(0, end, LANES):
        if any_above(keep_at_least(1.0, load(scores + i), low), 0.0):
            for entry in range(i, i + LANES):
                is_tie = (scores[entry] >= low) & (scores[entry] < high) & (ties > 0)
                chosen[count] = entry
                count, ties = count + (is_tie | (scores[entry] >= high)), ties - is_tie


@kernel
def _weigh(
    a: Sparse, keys: Pointer, values: Pointer, chosen: Pointer, query: Pointer, position: int, weights: Pointer
) -> float:
    """One query head's unnormalised weights, and their sum. The values are fetched meanwhile."""
    for i in range(a.heavy_tokens):
        key, slot = keys + (chosen[i] >> 5) * a.plane_stride + (chosen[i] & 31) * a.channels, chosen[i + _TOKENS_AHEAD]
        ahead, value = keys + (slot >> 5) * a.plane_stride + (slot & 31) * a.channels, _values_of(a, values, chosen[i])
        low = high = splat(0)
        for chunk in range(a.channels // PANEL):
            c = chunk * PANEL
            fetch(ahead + c)
            fetch(value + chunk * CHUNK)
            fetch(value + chunk * CHUNK + (PANEL if is_paired(value) else LANES))
            low, high = (
                fma(load(key + c), load(query + c), low),
                fma(load(key + c + LANES), load(query + c + LANES), high),
            )
        weights[i] = total(low + high)
    if a.cap or a.temperature_length:
        temper(a, weights, a.heavy_tokens, position)
    for i in range(a.heavy_tokens, a.heavy_tokens + LANES):
        weights[i] = -np.inf
    highest, sums = splat(-np.inf), splat(0)
    for i in range(0, a.heavy_tokens, LANES):
        highest = maximum(load(weights + i), highest)
    for i in range(0, a.heavy_tokens, LANES):
        store(weights + i, exp2((load(weights + i) - top(highest)) * (a.scale * LOG2_E)))
        sums += load(weights + i)
    return total(sums)


@kernel
def _values_of(a: Sparse, values: Pointer, slot: int) -> Pointer:
    """Where the first chunk's row for a slot begins. In a paired type it alternates with a neighbour's."""
    return (
        values + (slot >> 5) * a.page_stride + value_at(values, slot & (30 if is_paired(values) else 31), 0, a.channels)
    )


@kernel
def _mix(a: Sparse, values: Pointer, chosen: Pointer, position: int, weights: Pointer, out: Pointer) -> None:
    """Paired values are summed in alternate lanes. A guess takes its position's, so that it rounds alike."""
    parity = _parity_space()
    for lane in range(LANES + 1):
        parity[lane] = 1 - lane % 2 if is_paired(values) else 1
    for chunk in range(a.channels // PANEL):
        first = second = third = fourth = splat(0)
        for i in range(a.heavy_tokens):
            side = (chosen[i] if i < a.heavy_tokens - RECENT_TOKENS else position + 1 - a.heavy_tokens + i) & 1
            shift = (chosen[i] & 1) - side if is_paired(values) else 0
            row, weight = _values_of(a, values, chosen[i]) + chunk * CHUNK + shift, load(parity + side) * weights[i]
            first, second = fma(load(row), weight, first), fma(load(row + LANES), weight, second)
            if is_paired(values):
                third, fourth = fma(load(row + 2 * LANES), weight, third), fma(load(row + 3 * LANES), weight, fourth)
        own = out + chunk * PANEL
        store(own, first)
        store(own + LANES, second)
        store(own + 2 * LANES, third)
        store(own + 3 * LANES, fourth)
        for c in range(PANEL if is_paired(values) else 0):
            own[c] = own[2 * c] + own[2 * c + 1]
