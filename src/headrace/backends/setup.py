"""What a back end is opened from, and what opening it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from headrace import host
from headrace.checkpoint.tensors import TensorSource
from headrace.engine.scheduler import Capacity
from headrace.engine.step import Backend
from headrace.models.base import Model
from headrace.options import Options
from headrace.placement import Placement


@dataclass(frozen=True)
class Setup:
    options: Options
    placement: Placement
    model: Model
    source: TensorSource
    dtype: np.dtype[Any]
    give_up: Callable[[str], None]  # ends this process from any thread, when its ranks have stopped answering

    @property
    def threads(self) -> int:
        return self.options.threads or max(host.usable_cores() // self.placement.local_count, 1)


class Ranks(Protocol):
    """The other processes of a replica."""

    def follow(self) -> None:
        """On a rank other than 0: repeat what rank 0 does until it stops."""

    def dismiss(self) -> None:
        """On rank 0, between steps: let the others stop."""

    def keep_in_touch(self) -> None:
        """On rank 0, every `IDLE_SECONDS` while there is no work, so that a lost rank is noticed."""


IDLE_SECONDS = 1.0


@dataclass(frozen=True)
class Opened:
    backend: Backend
    capacity: Capacity
    facts: dict[str, Any]  # for /server_info; every back end gives the same keys
    ranks: Ranks | None = None
