"""Low-rank adapters. A run is the neighbouring rows of one tile that have the same adapter.

What a run gains is worked out before the product, and not inside it, so that each factor is read as one stream.
"""

from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, kernel, pointer_like, pointer_to, stack
from headrace.backends.cpu.kernels.tile import TILE_ROWS, operand_at, tile_of
from headrace.backends.cpu.kernels.vectors import load, splat, store
from headrace.backends.cpu.layout import CHUNK, HALF, PANEL, REACH

_down_tile, _up_tile = tile_of(HALF, PANEL), tile_of(HALF, HALF)
_tile_space, _reaches = stack(np.float32, TILE_ROWS * HALF), pointer_to(REACH)


class Adapt(NamedTuple):
    rows: Pointer  # 0 if none has an adapter
    row_adapters: Pointer
    adapters: Pointer  # [slots]
    factor: Pointer  # of their type; not read
    x: Pointer  # operand
    inputs: int
    chunk_offsets: Pointer
    ranks: Pointer  # [threads]: one tile of an operand
    ranks_width: int
    out: Pointer  # operand; rows without an adapter are left as they are
    out_width: int


@kernel
def adapt(row: int, thread: int, a: Adapt) -> None:
    """The item of a run's first row does the whole run."""
    slot, height = a.row_adapters[row], 1
    if slot < 0 or (row % TILE_ROWS and a.row_adapters[row - 1] == slot):
        return
    while row + height < a.rows[0] and (row + height) % TILE_ROWS and a.row_adapters[row + height] == slot:
        height += 1
    adapter, ranks, sums = a.adapters[slot], a.ranks + thread * TILE_ROWS * a.ranks_width, _tile_space()
    x, out, offsets = a.x + operand_at(row, 0, a.inputs), a.out + operand_at(row, 0, a.out_width), a.chunk_offsets
    for panel in range(adapter.panels):
        w = pointer_like(a.factor, adapter.down) + panel * HALF * a.inputs
        _down_tile(height, x, w, offsets, a.inputs // PANEL, sums, HALF, w + 2 * CHUNK, offsets, CHUNK)
        for i in range(height):
            store(ranks + operand_at(i, panel * HALF, 0), load(sums + i * HALF))
    w, totals = pointer_like(a.factor, adapter.up), _tile_space()
    for half in range(a.out_width // HALF):
        reach, target = _reaches(adapter.reaches)[half], out + operand_at(0, half * HALF, 0)
        for i in range(0 if reach.count else height):
            store(target + i * PANEL, splat(0))
        for block in range(reach.count):
            own = ranks + operand_at(0, (reach.first + block) * HALF, 0)
            _up_tile(height, own, w, offsets, 1, sums, HALF, w + 2 * CHUNK, offsets, CHUNK)
            for i in range(height):
                total = load(sums + i * HALF) + load(totals + i * HALF) if block else load(sums + i * HALF)
                store(totals + i * HALF, total)
                store(target + i * PANEL, total)
            w = w + HALF * HALF
