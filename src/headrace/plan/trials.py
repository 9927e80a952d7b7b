"""Made-up steps on a live back end: to warm it, to learn what steps cost, and to try sizes of step."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from headrace.engine.scheduler import Capacity
from headrace.engine.step import DRAW, NO_ADAPTER, Backend, Draws, Step
from headrace.plan.hardware import Rate, typical_seconds

_COSTS_SECONDS = 1.0  # after which no larger step is tried
_COSTED_TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512
_TRY_SECONDS = 0.5
_WORTH_A_LARGER_STEP = 1.02


class StepCosts(msgspec.Struct):
    """Of steps in which every token gives logits, as guesses do."""

    tokens: list[int]
    seconds: list[Rate]  # with nothing cached
    context_token_seconds: float  # for each cached token that a span reads


@dataclass(frozen=True)
class Trials:
    """They write to the first pages of the pool, so no request may hold any."""

    backend: Backend
    capacity: Capacity
    vocab_size: int
    adapter: int = NO_ADAPTER

    def step(self, tokens: int, cached: int = 0, spans: int = 1, logit_rows: int | None = None) -> Step:
        """`tokens` in all, dealt to spans that each have `cached`. By default each span's last gives logits."""
        size, starts = self.capacity.page_size, np.linspace(0, tokens, spans + 1).astype(np.int32)
        owners = np.arange(spans).repeat(np.diff(starts))
        entries = (np.arange(tokens) - starts[owners] + cached).astype(np.int32)
        width = entries.max() // size + 1
        table = (np.arange(spans * width) % self.capacity.pages).reshape(spans, width).astype(np.int32)
        return Step(
            tokens=np.random.default_rng(cached).integers(self.vocab_size, size=tokens, dtype=np.int32),
            positions=entries,
            slots=table[owners, entries // size] * size + entries % size,
            ancestors=np.zeros(tokens, np.uint64),
            span_starts=starts,
            span_cached=np.full(spans, cached, np.int32),
            span_guesses=np.zeros(spans, np.int32),
            span_adapters=np.full(spans, self.adapter, np.int32),
            page_table=table,
            logit_rows=starts[1:] - 1 if logit_rows is None else np.arange(min(logit_rows, tokens), dtype=np.int32),
        )

    def prompts(self, tokens: int, length: int, logit_rows: int | None = None) -> Step:
        """As many of `tokens` as fit, in prompts of about `length`."""
        most_spans = self.capacity.max_running_requests
        tokens = min(tokens, most_spans * self.capacity.context_length)
        spans = min(math.ceil(tokens / min(length, self.capacity.context_length)), most_spans)
        return self.step(tokens, spans=spans, logit_rows=logit_rows)

    def run(self, step: Step, top_logprobs: int = -1) -> None:
        rows = np.zeros(len(step.logit_rows), DRAW)
        rows["top_logprobs"] = min(top_logprobs, self.vocab_size)
        self.backend.forward(step)
        self.backend.sample(Draws.plain(rows))

    def costs(self, context_tokens: int) -> StepCosts:
        """The price of context is taken from a step that reads about so many cached tokens."""
        capacity, seconds, due = self.capacity, list[float](), time.monotonic() + _COSTS_SECONDS
        for tokens in _COSTED_TOKENS:
            if seconds and (time.monotonic() > due or tokens > min(capacity.step_tokens, capacity.context_length)):
                break
            seconds.append(self._seconds(self.step(tokens, logit_rows=tokens)))
        cached = min(context_tokens, capacity.context_length - 1, 2048)
        spans = min(context_tokens, capacity.pages * capacity.page_size) // (cached + capacity.page_size)
        spans = max(min(spans, capacity.max_running_requests), 1)
        long = self.step(spans, cached, spans)
        # A page that was never written would be read from the cache, and as no number in particular.
        slots = (
            long.page_table[:, :, None] * capacity.page_size + np.arange(capacity.page_size, dtype=np.int32)
        ).ravel()
        self.backend.copy_kv(np.zeros(len(slots), np.int32), slots.astype(np.int32))
        extra = self._seconds(long) - self._seconds(self.step(spans, 0, spans))
        return StepCosts(list(_COSTED_TOKENS[: len(seconds)]), seconds, max(extra, 0) / max(spans * cached, 1))

    def fastest_prefill(self, sizes: Iterable[int], length: int, note: Callable[[int, float], None]) -> int:
        """A larger step holds up replies and takes memory, so it must be clearly faster."""
        best_size, best_rate = 0, 0.0
        for size in sorted(sizes):
            step = self.prompts(size, length)
            # A chunk that is shorter than a prompt sees the chunks before it.
            step = self.step(size, (length - size) // 2) if size < length <= self.capacity.context_length else step
            note(size, rate := len(step.tokens) / typical_seconds(partial(self.run, step), _TRY_SECONDS))
            if rate > best_rate * _WORTH_A_LARGER_STEP:
                best_size, best_rate = size, rate
        return best_size

    def _seconds(self, step: Step) -> float:
        return typical_seconds(partial(self.run, step), _COSTS_SECONDS / 20, most_runs=5)
