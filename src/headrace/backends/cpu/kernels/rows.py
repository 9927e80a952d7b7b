"""Kernels that work on each token's row by itself. An item is `grain` rows."""

from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, is_paired, kernel
from headrace.backends.cpu.kernels.tile import operand_at
from headrace.backends.cpu.kernels.vectors import LANES, fma, load, splat, store, total
from headrace.backends.cpu.layout import PANEL


@kernel
def rows_of(item: int, rows: Pointer, grain: int) -> tuple[int, int]:
    return item * grain, min((item + 1) * grain, rows[0])


@kernel
def panel_at(matrix: Pointer, input_index: int, output: int) -> int:
    """Where a weight lies in its panel."""
    together = 2 if is_paired(matrix) else 1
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


class EmbedCodes(NamedTuple):
    rows: Pointer
    grain: int
    tokens: Pointer
    table: Pointer
    bits: int
    scales: Pointer
    zeros: Pointer  # or None
    scale_group: int
    scale: float
    out: Pointer
    width: int


@kernel
def embed_codes(item: int, thread: int, a: EmbedCodes) -> None:
    groups = -(-a.width // a.scale_group)
    for row in range(*rows_of(item, a.rows, a.grain)):
        panel, output = divmod(a.tokens[row], PANEL)
        codes, out = a.table + (panel * a.width * a.bits + output) * 4, a.out + row * a.width
        for group in range(groups):
            at = (panel * groups + group) * PANEL + output
            scale, zero = a.scales[at] * a.scale, _zero(a.zeros, at, a.bits)
            for i in range(group * a.scale_group, min((group + 1) * a.scale_group, a.width)):
                out[i] = (_code(codes + (i >> 5) * a.bits * PANEL * 4, i & 31, a.bits) - zero) * scale


@kernel
def _zero(zeros: Pointer, at: int, bits: int) -> float:
    if zeros is None:
        return 1 << bits - 1
    return zeros[at]


@kernel
def _code(chunk: Pointer, index: int, bits: int) -> int:
    code = lowest = 0
    for plane in range(4):
        width = 8 >> plane
        if bits & width:
            bit = (index >> 2) * width
            byte = int(chunk[(lowest + (bit >> 3)) * PANEL * 4 + (index & 3)])
            code |= (byte >> (bit & 7) & (1 << width) - 1) << lowest
            lowest += width
    return code


class Norm(NamedTuple):
    rows: Pointer
    grain: int
    x: Pointer
    true_width: int
    width: int
    scale: Pointer
    eps: float
    out: Pointer
    is_plain: int  # else `out` is an operand
    accumulate: int


@kernel
def norm(item: int, thread: int, a: Norm) -> None:
    for row in range(*rows_of(item, a.rows, a.grain)):
        x = a.x + row * a.width
        factor = inverse_rms(x, a.true_width, a.eps)
        for i in range(0, a.width, LANES):
            value = load(x + i) * factor * load(a.scale + i)
            out = a.out + (row * a.width + i if a.is_plain else operand_at(row, i, a.width))
            store(out, value + load(out) if a.accumulate else value)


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


class Scatter(NamedTuple):
    rows: Pointer
    grain: int
    chosen: Pointer  # -1 for nowhere
    x: Pointer
    out: Pointer
    width: int


@kernel
def scatter(item: int, thread: int, a: Scatter) -> None:
    for row in range(*rows_of(item, a.rows, a.grain)):
        for i in range(0, a.width if a.chosen[row] >= 0 else 0, LANES):
            store(a.out + a.chosen[row] * a.width + i, load(a.x + row * a.width + i))


class Place(NamedTuple):
    rows: Pointer
    grain: int
    x: Pointer
    true_width: int
    width: int
    column: int
    out: Pointer  # operand
    out_width: int


@kernel
def place(item: int, thread: int, a: Place) -> None:
    whole = a.true_width // LANES * LANES if a.column % LANES == 0 else 0
    for row in range(*rows_of(item, a.rows, a.grain)):
        for i in range(0, whole, LANES):
            store(a.out + operand_at(row, a.column + i, a.out_width), load(a.x + row * a.width + i))
        for i in range(whole, a.true_width):
            a.out[operand_at(row, a.column + i, a.out_width)] = a.x[row * a.width + i]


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
