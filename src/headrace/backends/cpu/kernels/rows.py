"""Kernels that work on each token's row by itself. An item is `grain` rows."""

from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, is_bfloat16, kernel
from headrace.backends.cpu.kernels.tile import operand_at
from headrace.backends.cpu.kernels.vectors import LANES, fma, load, splat, store, total
from headrace.backends.cpu.layout import PANEL


@kernel
def rows_of(item: int, rows: Pointer, grain: int) -> tuple[int, int]:
    return item * grain, min((item + 1) * grain, rows[0])


@kernel
def panel_at(matrix: Pointer, input_index: int, output: int) -> int:
    """Where a weight lies in its panel."""
    together = 2 if is_bfloat16(matrix) else 1
    return (input_index // together * PANEL + output) * together + input_index % together


@kernel
def inverse_rms(x: Pointer, count: int, eps: float) -> float:
    squares, whole = splat(0), count // LANES * LANES
    for i in range(0, whole, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    sum_of_squares = np.float64(total(squares))
    for i in range(whole, count):
        sum_of_squares += x[i] * x[i]
    return 1 / np.sqrt(sum_of_squares / count + eps)


class Embed(NamedTuple):
    rows: Pointer
    grain: int
    tokens: Pointer
    table: Pointer  # a matrix, so that a tied head needs no second copy
    scale: float
    out: Pointer
    width: int


@kernel
def embed(item: int, thread: int, a: Embed) -> None:
    for row in range(*rows_of(item, a.rows, a.grain)):
        panel, output = divmod(a.tokens[row], PANEL)
        weights = a.table + panel * PANEL * a.width
        for i in range(a.width):
            a.out[row * a.width + i] = weights[panel_at(weights, i, output)] * a.scale


class Norm(NamedTuple):
    rows: Pointer
    grain: int
    x: Pointer
    true_width: int
    width: int
    scale: Pointer
    eps: float
    out: Pointer
    accumulate: int  # add to a plain `out`, instead of writing an operand


@kernel
def norm(item: int, thread: int, a: Norm) -> None:
    for row in range(*rows_of(item, a.rows, a.grain)):
        x = a.x + row * a.width
        factor = inverse_rms(x, a.true_width, a.eps)
        for i in range(0, a.width, LANES):
            value = load(x + i) * factor * load(a.scale + i)
            if a.accumulate:
                store(a.out + row * a.width + i, value + load(a.out + row * a.width + i))
            else:
                store(a.out + operand_at(row, i, a.width), value)


class Gather(NamedTuple):
    rows: Pointer
    grain: int
    chosen: Pointer
    x: Pointer
    out: Pointer
    width: int


@kernel
def gather(item: int, thread: int, a: Gather) -> None:
    for row in range(*rows_of(item, a.rows, a.grain)):
        for i in range(0, a.width, LANES):
            store(a.out + row * a.width + i, load(a.x + a.chosen[row] * a.width + i))


class Angles(NamedTuple):
    rows: Pointer
    grain: int
    positions: Pointer
    frequencies: Pointer
    half: int  # of the head
    magnitude: float
    out: Pointer  # [rows, cosines and sines, half]


@kernel
def angles(item: int, thread: int, a: Angles) -> None:
    for row in range(*rows_of(item, a.rows, a.grain)):
        out = a.out + row * 2 * a.half
        for i in range(a.half):
            angle = np.float32(a.positions[row]) * a.frequencies[i]  # in float32, as models are trained
            out[i], out[a.half + i] = np.cos(angle) * a.magnitude, np.sin(angle) * a.magnitude
