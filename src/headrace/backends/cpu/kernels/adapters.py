"""Low-rank adapters. A run is the neighbouring rows of one tile that have the same adapter."""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, kernel, pointer_like, pointer_to, stack
from headrace.backends.cpu.kernels.tile import TILE_ROWS, operand_at, tile_of
from headrace.backends.cpu.kernels.vectors import load, store
from headrace.backends.cpu.layout import CHUNK, HALF, PANEL, REACH

_down_tile, _up_tile = tile_of(HALF, PANEL), tile_of(HALF, HALF)
_tile_space, _reaches = stack(np.float32, TILE_ROWS * HALF), pointer_to(REACH)
_BLOCK = HALF * HALF


class Shrink(NamedTuple):
    rows: Pointer  # 0 if none has an adapter
    row_adapters: Pointer
    adapters: Pointer
    factor: Pointer  # of their type; not read
    x: Pointer  # operand
    inputs: int
    chunk_offsets: Pointer
    out: Pointer  # operand
    out_width: int


@kernel
def shrink(row: int, thread: int, a: Shrink) -> None:
    """The item of a run's first row multiplies the run by its first factor."""
    slot = a.row_adapters[row]
    if slot < 0 or (row % TILE_ROWS and a.row_adapters[row - 1] == slot):
        return
    height = _run_end(a.row_adapters, row, min(row - row % TILE_ROWS + TILE_ROWS, a.rows[0])) - row
    x, sums, offsets = a.x + operand_at(row, 0, a.inputs), _tile_space(), a.chunk_offsets
    for panel in range(a.adapters[slot].panels):
        w = pointer_like(a.factor, a.adapters[slot].down) + panel * HALF * a.inputs
        _down_tile(height, x, w, offsets, a.inputs // PANEL, sums, HALF, w + 2 * CHUNK, offsets, CHUNK)
        for i in range(height):
            store(a.out + operand_at(row + i, panel * HALF, a.out_width), load(sums + i * HALF))


@kernel
def add_adapters(a: Any, adapters: Pointer, first: int, end: int, panel: int, tile: Pointer) -> None:
    """Add each run's ranks times its second factor to a tile of a product."""
    if adapters is not None:
        row, sums, offsets = first, _tile_space(), a.chunk_offsets
        while row < end:
            slot, height = a.row_adapters[row], _run_end(a.row_adapters, row, end) - row
            for half in range(2 if slot >= 0 and adapters[slot].panels else 0):
                reach = _reaches(adapters[slot].reaches)[2 * panel + half]
                for block in range(reach.count):
                    w = pointer_like(a.factor, adapters[slot].up) + (reach.block + block) * _BLOCK
                    x = a.ranks + operand_at(row, (reach.first + block) * HALF, a.ranks_width)
                    _up_tile(height, x, w, offsets, 1, sums, HALF, w + 2 * reach.count * _BLOCK, offsets, CHUNK)
                    for i in range(height):
                        target = tile + (row - first + i) * PANEL + half * HALF
                        store(target, load(target) + load(sums + i * HALF))
            row += height


@kernel
def _run_end(row_adapters: Pointer, row: int, limit: int) -> int:
    end = row + 1
    while end < limit and row_adapters[end] == row_adapters[row]:
        end += 1
    return end
