"""What a back end is opened from, what it offers the opening, and what opening it gives."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from headrace import host
from headrace.backends.group import Group
from headrace.backends.mirror import Mirror
from headrace.checkpoint.codes import FLOAT8
from headrace.checkpoint.draft import Draft
from headrace.checkpoint.tensors import TensorSource
from headrace.engine.scheduler import Capacity
from headrace.engine.step import Backend, Drafting
from headrace.models.adapters import AdapterRoom
from headrace.models.base import Model
from headrace.models.sharding import Shard
from headrace.models.weights import Table
from headrace.options import Options
from headrace.placement import Placement
from headrace.plan.runtimes import Runtime
from headrace.plan.trials import StepCosts


@dataclass(frozen=True)
class Setup:
    options: Options
    placement: Placement
    model: Model
    source: TensorSource
    dtype: np.dtype[Any]
    draft: Draft | None = None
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
        draft = self.draft and (type(self.draft.model).__name__, self.draft.model.config, self.of_the_draft().numerics)
        return str(self.dtype), str(self.kv_dtype), codings, self.adapter_room, self.model.embeds, draft

    def of_the_draft(self) -> "Setup":
        assert self.draft
        groups = self.options.ep_size if self.draft.model.routing else 1
        options = replace(self.options, max_lora_rank=None, ep_size=groups)
        return replace(self, options=options, model=self.draft.model, source=self.draft.source, draft=None)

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

    def for_draft(self, setup: Setup) -> "Rig":
        """The same devices, for a second model."""

    @property
    def weights(self) -> Table[Any]:
        """Once they are loaded."""

    def load(self) -> list[int]:
        """Load the weights, and read from the live arrays how many bytes each device holds."""

    def build(self, capacity: Capacity, beside: Any = None) -> Any:
        """A warm back end on those weights, with `finish`. A draft's shares what it must with the one `beside` it."""

    def peak_bytes(self, backends: list[Any]) -> int:
        """The most that they will take of what was free, as far as that can be measured."""


@dataclass(frozen=True)
class Opened:
    setup: Setup  # with any draft that the plan has added
    backend: Backend
    capacity: Capacity
    facts: dict[str, Any]  # for /server_info
    ranks: Mirror | None = None
    costs: StepCosts | None = None  # on rank 0
    draft_costs: StepCosts | None = None

    @property
    def drafting(self) -> Drafting:
        assert self.setup.draft
        return cast(Drafting, self.backend)
