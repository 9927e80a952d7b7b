"""Adapters in the kernels' layout. A slot only points at its tenant, so each costs what its own rank costs."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.layout import ADAPTER, HALF, REACH, padded, zeros
from headrace.backends.cpu.weights import Loaded, Matrix, part_columns
from headrace.checkpoint.tensors import BFLOAT16
from headrace.models.adapters import Adapter, AdapterRoom
from headrace.models.weights import Table, Weight


class Slots:
    def __init__(self, table: Table[Weight], weights: Table[Loaded], room: AdapterRoom, dtype: np.dtype[Any]) -> None:
        self._dtype, self._tenants = dtype, dict[int, object]()
        self._records = {w: np.zeros(room.slots, ADAPTER) for w in table.distinct() if room.slot_width(w)}
        self.weights = weights.zip(table, lambda loaded, weight: self._with_slots(loaded, weight, room))

    def seat(self, slot: int, adapter: Adapter) -> None:
        packed = {weight: self._pack(weight, adapter) for weight in self._records}
        # One run of memory, in the order of use.
        sizes = [array.size for down, up, _ in packed.values() for array in (down, up)]
        spaces = iter(np.split(zeros(sum(sizes), self._dtype), np.cumsum(sizes)))
        tenant = self._tenants[slot] = list[NDArray[Any]]()
        for weight, (down, up, reaches) in packed.items():
            tenant += [next(spaces), next(spaces), reaches]
            tenant[-3].reshape(down.shape)[:], tenant[-2].reshape(up.shape)[:] = down, up
            self._records[weight][slot] = *(array.ctypes.data for array in tenant[-3:]), len(down)

    def _with_slots(self, loaded: Loaded, weight: Weight, room: AdapterRoom) -> Loaded:
        if not isinstance(loaded, Matrix) or weight not in self._records:
            return loaded
        width = (room.rank + -room.rank % HALF) * len(weight.parts)
        return dataclasses.replace(loaded, adapters=self._records[weight], adapter_width=width)

    def _pack(self, weight: Weight, adapter: Adapter) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.void]]:
        """The parts' ranks lie side by side. Each half panel of outputs reaches those of the parts that it holds."""
        columns, inputs = list(part_columns(weight)), weight.parts[0].shape[1]
        factors = [found.arrays(self._dtype) if (found := adapter.factors.get(p.name)) else None for p in weight.parts]
        starts = np.cumsum([0, *(-(-len(pair[0]) // HALF) if pair else 0 for pair in factors)])
        halves = padded(max(own[-1] for own in columns) + 1) // HALF
        down, up = (
            np.zeros((starts[-1] * HALF, padded(inputs)), self._dtype),
            np.zeros((halves * HALF, starts[-1] * HALF), self._dtype),
        )
        is_reached = np.zeros((halves, starts[-1]), np.bool_)
        for pair, own, start, end in zip(factors, columns, starts, starts[1:], strict=False):
            if pair:
                ranks = slice(start * HALF, start * HALF + len(pair[0]))
                down[ranks, :inputs], up[own, ranks], is_reached[own // HALF, start:end] = *pair, True
        reaches = np.zeros(halves, REACH)
        reaches["first"], reaches["count"] = (is_reached.cumsum(axis=1) == 0).sum(axis=1), is_reached.sum(axis=1)
        blocks = up.reshape(halves, HALF, starts[-1], HALF).swapaxes(1, 2)[is_reached]
        return _as_half_panels(down.reshape(starts[-1], HALF, padded(inputs))), _as_half_panels(blocks), reaches


def _as_half_panels(blocks: NDArray[Any]) -> NDArray[Any]:
    """From [count, outputs, inputs]."""
    units = np.ascontiguousarray(blocks).view(np.uint32) if blocks.dtype == BFLOAT16 else blocks
    return np.ascontiguousarray(units.swapaxes(1, 2)).view(blocks.dtype)
