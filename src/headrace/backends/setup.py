"""What a back end is opened from, what it offers the opening, and what opening it gives."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from headrace import host
from headrace.backends.group import Group
from headrace.backends.mirror import Mirror
from headrace.checkpoint.codes import FLOAT8
from headrace.checkpoint.tensors import TensorSource
from headrace.engine.scheduler import Capacity
from headrace.engine.step import Backend
from headrace.models.adapters import AdapterRoom
from headrace.models.base import Model
from headrace.models.sharding import Shard
from headrace.options import Options
from headrace.placement import Placement
from headrace.plan.runtimes import Runtime


@dataclass(frozen=True)
class Setup:
    options: Options
    placement: Placement
    model: Model
    source: TensorSource
    dtype: np.dtype[Any]
    # Ends this process from any thread, when its ranks have stopped answering.
    give_up: Callable[[str], None] = logging.getLogger(__name__).error
    await_quiet: Callable[[], None] = lambda: None  # returns once nothing else of ours is using the machine

    @property
    def threads(self) -> int:
        return self.options.threads or max(host.usable_cores() // self.placement.local_count, 1)

    @property
    def kv_dtype(self) -> np.dtype[Any]:
        return FLOAT8 if self.options.has_8_bit_kv else self.dtype

    @property
    def adapter_room(self) -> AdapterRoom:
        return AdapterRoom.of(self.options)

    @property
    def numerics(self) -> tuple[object, ...]:
        """How weights and KV are held."""
        codings = Counter(repr(weight.coding) for weight in self.model.table.distinct())
        return str(self.dtype), str(self.kv_dtype), codings, self.adapter_room, self.model.embeds

    def shard(self, rank: int) -> Shard:
        return self.model.shard(rank, self.options.tp_size, self.options.ep_size)


def share_of_host(sharers: int) -> tuple[int, int]:
    """Total and free bytes."""
    return host.total_memory_bytes() // sharers, host.available_memory_bytes() // sharers


class Facts(NamedTuple):
    backend: str
    device: str
    device_name: str
    kernels: str
    threads: int
    cuda_graphs: bool = False


class Rig(Protocol):
    """One process's devices, before they hold a model. Sizes are those of each device."""

    @property
    def runtime(self) -> Runtime: ...

    @property
    def facts(self) -> Facts: ...

    def join(self) -> Group:
        """Meet the replica's other processes. Called first, if there are any."""

    def memory(self) -> tuple[int, int]:
        """Total and free bytes."""

    def product(self, outputs: int, inputs: int, rows: int) -> Callable[[], object]:
        """A call that runs one such product to its end, for timing."""

    def load(self) -> list[int]:
        """Load the weights, and read from the live arrays how many bytes each device holds."""

    def build(self, capacity: Capacity) -> Any:
        """A warm back end on those weights. It has `finish`, as `Mirror` needs, if processes can be several."""

    def peak_bytes(self, backend: Any) -> int:
        """The most that it will take of what was free, as far as that can be measured."""


@dataclass(frozen=True)
class Opened:
    backend: Backend
    capacity: Capacity
    facts: dict[str, Any]  # for /server_info
    ranks: Mirror | None = None
