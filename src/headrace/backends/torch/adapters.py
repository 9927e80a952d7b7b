"""The adapters' slots on a device. They are written in place, where captured graphs find them."""

import dataclasses

import torch

from headrace.backends.setup import Setup
from headrace.backends.slots import slot_factors
from headrace.backends.torch.arrays import as_tensor, torch_dtype
from headrace.backends.torch.matrix import Matrix
from headrace.backends.torch.weights import Loaded
from headrace.models.adapters import Adapter
from headrace.models.sharding import Shard
from headrace.models.weights import Table, Weight


class Slots:
    def __init__(self, setup: Setup, weights: Table[Loaded], shard: Shard, device: torch.device) -> None:
        self._shard, self._room, self._dtype, self._device = shard, setup.adapter_room, setup.dtype, device
        self._factors: dict[Weight, tuple[Matrix, Matrix]] = {}
        self.weights = weights.zip(setup.model.whole_table, self._with_slots)

    def seat(self, slot: int, adapter: Adapter) -> None:
        for weight, (down, up) in self._factors.items():
            own_down, own_up = map(as_tensor, slot_factors(adapter, weight, self._shard, self._room, self._dtype))
            ranks = slice(slot * len(own_down), (slot + 1) * len(own_down))
            down.weight[ranks], up.weight[:, ranks] = own_down.to(self._device), own_up.to(self._device)

    def _with_slots(self, loaded: Loaded, weight: Weight) -> Loaded:
        if not isinstance(loaded, Matrix) or not (width := self._room.slots * self._room.slot_width(weight)):
            return loaded
        outputs, inputs = self._shard.fused_shape(weight.parts)
        down, up = (
            Matrix(torch.zeros(shape, dtype=torch_dtype(self._dtype), device=self._device))
            for shape in ((width, inputs), (outputs, width))
        )
        self._factors[weight] = down, up
        return dataclasses.replace(loaded, adapters=(down, up))
