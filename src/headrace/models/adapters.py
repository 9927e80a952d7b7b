"""Low-rank adapters: what one is, and the room that a back end keeps for those that are in use."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.models.weights import Role, Stored, Weight
from headrace.options import Options


class Factors(msgspec.Struct):
    """A matrix gains `up @ down`. Both are in the engine's dtype, and `up` has the adapter's scale in it."""

    rank: int
    down: bytes  # [rank, inputs]
    up: bytes  # [outputs, rank]

    def arrays(self, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        down, up = (np.frombuffer(data, dtype) for data in (self.down, self.up))
        return down.reshape(self.rank, -1), up.reshape(-1, self.rank)


class Adapter(msgspec.Struct, tag=True, weakref=True):
    key: str  # a digest of the factors, so that it never names two sets of weights
    factors: dict[str, Factors]  # by the name of the matrix
    pinned: bool = False  # the last to give up its slot


@dataclass(frozen=True)
class AdapterRoom:
    slots: int = 0
    rank: int = 0
    modules: tuple[str, ...] = ("all",)

    @classmethod
    def of(cls, options: Options) -> "AdapterRoom":
        if not options.max_lora_rank:
            return cls()
        return cls(options.max_loras_per_batch, options.max_lora_rank, tuple(options.lora_target_modules or ["all"]))

    def takes(self, matrix: Stored) -> bool:
        """Attention's and the MLP's projections may be adapted. Experts, routers and the vocabulary may not."""
        if not self.slots or len(matrix.axes) != 2 or not matrix.name.endswith("_proj.weight"):
            return False
        return "all" in self.modules or matrix.name.split(".")[-2] in self.modules

    def slot_width(self, weight: Weight) -> int:
        """The ranks of a fused matrix's parts, side by side."""
        return 0 if weight.role is Role.SCALE else self.rank * sum(map(self.takes, weight.parts))
