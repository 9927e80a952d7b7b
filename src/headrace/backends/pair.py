"""A model and its draft model, as one back end.

A draft with KV of its own reads every step after the model has. Its entries lie at the same slots, so they are cached,
copied and freed with the model's, and nothing has to be caught up later.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from headrace.engine.step import NO_ADAPTER, Draws, Ints, Samples, Step
from headrace.models.adapters import Adapter
from headrace.models.base import Model

T = TypeVar("T")


class Pair:
    def __init__(self, main: Any, second: Any, draft_model: Model, page_size: int) -> None:
        self.main, self.second, self._model, self._page_size = main, second, draft_model, page_size
        self._running, self._unread = main, list[Step]()

    def forward(self, step: Step) -> None:
        self._running, self._unread = self.main, [] if self._model.shares_kv else [step]
        self.main.forward(step)

    def draft(self, step: Step) -> None:
        self._running = self.second
        self.second.forward(self._for_the_draft(step, keeps_states=True))

    def sample(self, draws: Draws) -> Samples:
        samples: Samples = self._then_follow(lambda: self._running.sample(draws))
        return samples

    def finish(self) -> None:
        self._then_follow(self._running.finish)

    def copy_kv(self, sources: Ints, targets: Ints) -> None:
        self.main.copy_kv(sources, targets)
        if not self._model.shares_kv:
            self.second.copy_kv(sources, targets)

    def seat_adapter(self, slot: int, adapter: Adapter) -> None:
        self.main.seat_adapter(slot, adapter)

    def close(self) -> None:
        self.main.close()
        self.second.close()

    def _then_follow(self, end_the_pass: Callable[[], T]) -> T:
        result = end_the_pass()
        if self._unread:
            step = self._for_the_draft(self._unread.pop(), keeps_states=False)
            self.second.forward(dataclasses.replace(step, logit_rows=step.logit_rows[:0]))
            self.second.finish()
        return result

    def _for_the_draft(self, step: Step, keeps_states: bool) -> Step:
        """Where the model has left a true state, the draft's own must not take its place."""
        changes: dict[str, Any] = {
            "tokens": np.minimum(step.tokens, self._model.config.vocab_size - 1),
            "span_adapters": np.full_like(step.span_adapters, NO_ADAPTER),
        }
        if self._model.recalls_states:
            kept = step.slots if keeps_states else np.full_like(step.slots, -1)
            changes["state_slots"] = np.stack([self._parent_slots(step), kept]).astype(np.int32)
        return dataclasses.replace(step, **changes)

    def _parent_slots(self, step: Step) -> Ints:
        lengths = np.diff(step.span_starts)
        spans = np.arange(len(lengths)).repeat(lengths)
        entries = np.arange(len(spans)) + (step.span_cached - step.span_starts[:-1])[spans]
        roots = (step.span_cached + lengths - step.span_guesses - 1)[spans]
        bits = np.unpackbits(step.ancestors[entries > roots, None].view(np.uint8), axis=1, bitorder="little")
        parents = np.maximum(entries - 1, 0)
        # The parent is the last ancestor but one.
        parents[entries > roots] = roots[entries > roots] + (
            bits.cumsum(axis=1) < bits.sum(axis=1, keepdims=True) - 1
        ).sum(axis=1)
        slots: Ints = step.page_table[spans, parents // self._page_size] * self._page_size + parents % self._page_size
        return slots
