"""Rounding a loaded matrix to 4 bits, for the copy that drafts. A chunk's inputs are one group. An item is a panel."""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, kernel, stack
from headrace.backends.cpu.kernels.rows import panel_at
from headrace.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    fma,
    keep_at_least,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store,
)
from headrace.backends.cpu.layout import CHUNK, PANEL

_MIDDLE, _CODES_IN_A_WORD = 8, 8
_TRIES, _FIRST_REACH, _REACH_STEP = 7, 7.0, 0.33  # the code of a group's largest weight, before clipping
_chunk_space = stack(np.float32, CHUNK)


class Narrow(NamedTuple):
    panels: Pointer
    chunks: int  # of a panel
    words: Pointer
    scales: Pointer


@kernel
def narrow(item: int, thread: int, a: Narrow) -> None:
    values = _chunk_space()
    for chunk in range(item * a.chunks, (item + 1) * a.chunks):
        source = a.panels + chunk * CHUNK
        for pair in range(PANEL // 2):
            for output in range(PANEL):
                values[2 * pair * PANEL + output] = source[panel_at(source, 2 * pair, output)]
                values[(2 * pair + 1) * PANEL + output] = source[panel_at(source, 2 * pair + 1, output)]
        for column in range(0, PANEL, LANES):
            store(a.scales + chunk * PANEL + column, _round(values + column))
        for word in range(PANEL // _CODES_IN_A_WORD):
            codes, words = values + word * _CODES_IN_A_WORD * PANEL, a.words + (chunk * 4 + word) * PANEL
            for output in range(PANEL):
                packed: Any = 0
                for i in range(_CODES_IN_A_WORD):
                    packed |= np.int32(codes[i * PANEL + output] + np.float32(_MIDDLE)) << i % 4 * 8 + i // 4 * 4
                words[output] = packed


@kernel
def _round(values: Pointer) -> Vector:
    """Turn some outputs' groups into codes about zero, and return the scales that fit those best."""
    low = high = splat(0)
    for i in range(0, CHUNK, PANEL):
        low, high = minimum(load(values + i), low), maximum(load(values + i), high)
    # There is one more code below zero than above, so the largest weight goes there, whatever its sign.
    unit = -1 / (_where(low + high, 0.0, high + 1e-20, low))
    best_fit = best_factor = best_scale = splat(0)
    for attempt in range(_TRIES):
        factor, product, square = unit * (_FIRST_REACH + attempt * _REACH_STEP), splat(0), splat(1e-20)
        for i in range(0, CHUNK, PANEL):
            code = _code(load(values + i) * factor)
            product, square = fma(code, load(values + i), product), fma(code, code, square)
        fit = product * product / square
        best_factor = _where(fit, best_fit, factor, best_factor)
        best_scale, best_fit = _where(fit, best_fit, product / square, best_scale), maximum(fit, best_fit)
    for i in range(0, CHUNK, PANEL):
        store(values + i, _code(load(values + i) * best_factor))
    return best_scale


@kernel
def _code(value: Vector) -> Vector:
    return nearest(minimum(maximum(value, -_MIDDLE), _MIDDLE - 1))


@kernel
def _where(key: Vector, bound: Vector, at_least: Vector, below: Vector) -> Vector:
    return keep_at_least(at_least, key, bound) + (below - keep_at_least(below, key, bound))
