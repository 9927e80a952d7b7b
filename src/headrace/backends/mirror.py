"""Tensor parallelism as the engine sees it: a back end whose every call is repeated on the other ranks."""

import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.backends.group import Group
from headrace.engine.step import Drafting, Draws, Ints, Samples, Step
from headrace.models.adapters import Adapter

Action = Literal["forward", "draft", "copy_kv", "seat_adapter", "answer", "stop"]

IDLE_SECONDS = 1.0
_decoder = msgspec.msgpack.Decoder(tuple[Action, list[tuple[str, list[int], bytearray]]])
# A slot, the adapter or only its key if it has been sent before, and the keys that will not be named again.
_Seating = tuple[int, Adapter | str, list[str]]


class Rank(Drafting, Protocol):
    def finish(self) -> None:
        """In place of `sample`, on a rank other than 0."""


class Mirror:
    """A rank that dies breaks the next collective. One that sticks is caught by the others' watchdogs."""

    def __init__(self, backend: Rank, group: Group, patience_seconds: float, give_up: Callable[[str], None]) -> None:
        self._backend, self._group = backend, group
        self._last_contact = time.monotonic()
        self._sent: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        self._held_by_others: set[str] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(patience_seconds, give_up), daemon=True).start()

    def forward(self, step: Step) -> None:
        self._tell("forward", *_arrays(step))
        self._backend.forward(step)

    def draft(self, step: Step) -> None:
        self._tell("draft", *_arrays(step))
        self._backend.draft(step)

    def sample(self, draws: Draws) -> Samples:
        return self._backend.sample(draws)

    def copy_kv(self, sources: Ints, targets: Ints) -> None:
        self._tell("copy_kv", sources, targets)
        self._backend.copy_kv(sources, targets)

    def seat_adapter(self, slot: int, adapter: Adapter) -> None:
        dropped, self._held_by_others = self._held_by_others - set(self._sent), {*self._sent, adapter.key}
        seating = slot, adapter.key if adapter.key in self._sent else adapter, list(dropped)
        self._sent[adapter.key] = adapter
        self._tell("seat_adapter", np.frombuffer(msgspec.msgpack.encode(seating), np.uint8))
        self._backend.seat_adapter(slot, adapter)

    def keep_in_touch(self) -> None:
        """On rank 0, every `IDLE_SECONDS` while there is no work, so that a lost rank is noticed."""
        if time.monotonic() - self._last_contact >= IDLE_SECONDS / 2:
            self._tell("answer")
            self._group.wait_for_all()

    def follow(self) -> None:
        """On the other ranks: repeat what rank 0 does until it stops."""
        adapters: dict[str, Adapter] = {}
        while True:
            action, packed = _decoder.decode(self._group.broadcast())
            self._last_contact = time.monotonic()
            arrays = [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in packed]
            if action in ("forward", "draft"):
                getattr(self._backend, action)(Step(*arrays))
                self._backend.finish()
            elif action == "copy_kv":
                self._backend.copy_kv(*arrays)
            elif action == "seat_adapter":
                slot, adapter, dropped = msgspec.msgpack.decode(arrays[0].data, type=_Seating)
                for key in dropped:
                    del adapters[key]
                adapter = adapters[adapter] if isinstance(adapter, str) else adapter
                self._backend.seat_adapter(slot, adapters.setdefault(adapter.key, adapter))
            else:
                self._group.wait_for_all()  # after "stop" too, so that rank 0 does not leave before all have heard it
                if action == "stop":
                    self._group.leave()
                    return

    def dismiss(self) -> None:
        """On rank 0, between steps: let the others stop."""
        self._tell("stop")
        self._group.wait_for_all()
        self._group.leave()

    def close(self) -> None:
        self._closed.set()
        self._backend.close()

    def _tell(self, action: Action, *arrays: NDArray[Any]) -> None:
        self._group.broadcast(msgspec.msgpack.encode((action, [(a.dtype.str, a.shape, a.tobytes()) for a in arrays])))
        self._last_contact = time.monotonic()

    def _watch(self, patience_seconds: float, give_up: Callable[[str], None]) -> None:
        while not self._closed.wait(self._last_contact + patience_seconds - time.monotonic()):
            if time.monotonic() - self._last_contact >= patience_seconds:
                give_up(
                    f"Rank {self._group.rank} has waited {patience_seconds:g} s for the others, so one is stuck or "
                    "cut off. If a step really takes that long, raise --watchdog-timeout."
                )


def _arrays(step: Step) -> list[NDArray[Any]]:
    return [getattr(step, field.name) for field in dataclasses.fields(step)]
