"""Adapters on an accelerator: every slot's factors side by side, so that any mix of them is two dense products.

A token's ranks are masked to its own slot's between the two. Shapes never change, so graphs and programs serve any mix.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.models.adapters import Adapter, AdapterRoom
from headrace.models.sharding import Shard
from headrace.models.weights import Weight


def slot_factors(
    adapter: Adapter, weight: Weight, shard: Shard, room: AdapterRoom, dtype: np.dtype[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """This rank's [slot width, inputs] and [outputs, slot width]. Each part's outputs read its own ranks alone."""
    (outputs, inputs), width = shard.fused_shape(weight.parts), room.slot_width(weight)
    down, up = np.zeros((width, inputs), dtype), np.zeros((outputs, width), dtype)
    first_output = first_rank = 0
    for part in weight.parts:
        rows, columns = map(shard.cut, part.axes)
        if factors := adapter.factors.get(part.name):
            (own_down, own_up), ranks = factors.arrays(dtype), slice(first_rank, first_rank + factors.rank)
            down[ranks, : columns.end - columns.start] = own_down[:, columns.start : columns.end]
            up[first_output : first_output + rows.end - rows.start, ranks] = own_up[rows.start : rows.end]
            first_rank += factors.rank
        first_output += rows.size
    return down, up
