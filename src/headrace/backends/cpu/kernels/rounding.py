"""Readying the input of a quantised product: in the matrix's order, and in 8 bits with a scale for each block."""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, kernel, stack
from headrace.backends.cpu.kernels.rows import rows_of
from headrace.backends.cpu.kernels.tile import TILE_ROWS, operand_at
from headrace.backends.cpu.kernels.vectors import LANES, Vector, load, maximum, nearest, splat, store, top, total
from headrace.backends.cpu.layout import HALF

_line = stack(np.float32, LANES)


class Prepare(NamedTuple):
    rows: Pointer
    grain: int
    groups: Pointer  # of experts, one for each item, or None
    x: Pointer  # operand
    order: Pointer  # [experts, width], or None
    width: int
    block: int
    middle: int  # of the matrix's codes
    out: Pointer  # operand
    stats: Pointer  # see the layout; None to leave the values as they are


@kernel
def prepare(item: int, thread: int, a: Prepare) -> None:
    first, end, expert = _rows(item, a, a.groups)
    for row in range(first, end):
        _prepare_row(a, row, expert * a.width, a.stats)


@kernel
def _rows(item: int, a: Prepare, groups: Pointer) -> tuple[int, int, int]:
    if groups is None:
        first, end = rows_of(item, a.rows, a.grain)
        return first, end, 0
    return groups[item].first_row, groups[item].end_row, groups[item].expert


@kernel
def _prepare_row(a: Prepare, row: int, order_start: int, stats: Pointer) -> None:
    at = operand_at(row, 0, a.width)
    x, out = a.x + at, a.out + at
    if stats is None:
        for i in range(0, a.width, LANES):
            store(out + _place(i), _inputs(x, i, a.order, order_start))
        return
    own = stats + (row // TILE_ROWS * (a.width // HALF) * TILE_ROWS + row % TILE_ROWS) * 2
    for block in range(a.width // a.block):
        start = block * a.block
        size = sums = splat(0)
        for i in range(start, start + a.block, LANES):
            values = _inputs(x, i, a.order, order_start)
            size = maximum(maximum(values, 0 - values), size)
        step = max(top(size), np.float32(1e-30)) * np.float32(1 / 127)
        for i in range(start, start + a.block, LANES):
            rounded = nearest(_inputs(x, i, a.order, order_start) * (np.float32(1) / step))
            store(out + _place(i), rounded)
            sums += rounded
        # What is not a number must stay so, or the model would seem to answer.
        own[0], own[1] = step + total(sums) * np.float32(0), _as_word(-a.middle * total(sums))
        own = own + 2 * TILE_ROWS


@kernel
def _place(column: Any) -> int:
    return (column >> 5) * TILE_ROWS * 32 + (column & 31)


@kernel
def _as_word(value: float) -> np.float32:
    return np.int32(value).view(np.float32)


@kernel
def _inputs(x: Pointer, column: int, order: Pointer, order_start: int) -> Vector:
    if order is None:
        return load(x + _place(column))
    line = _line()
    for lane in range(LANES):
        line[lane] = x[_place(order[order_start + column + lane])]
    return load(line)
