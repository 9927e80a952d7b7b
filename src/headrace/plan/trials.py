"""Made-up steps on a live back end: to warm it, to learn what steps cost, and to try sizes of step."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import cast

import msgspec
import numpy as np

from headrace.engine.scheduler import Capacity
from headrace.engine.step import DRAW, MAX_TREE_NODES, NO_ADAPTER, Backend, Drafting, Draws, Samples, Step
from headrace.plan.hardware import Rate, typical_seconds

_COSTS_SECONDS, _MOST_ROUNDS = 1.2, 5
_COSTED_TOKENS = 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512
_BOUND_BY_ARITHMETIC = 4  # a step that takes so many times as long as one token; no larger one is timed
_COSTED_GUESSES, _COSTED_TOP = 8, 1
_TRY_SECONDS = 0.5
_WORTH_A_LARGER_STEP = 1.02


class StepCosts(msgspec.Struct):
    """Of steps in which every token gives logits, as guesses do."""

    tokens: list[int]
    seconds: list[Rate]  # with nothing cached
    context_token_seconds: float  # for each cached token that a span reads
    guess_context_token_seconds: float  # and more for each that a guess reads


@dataclass(frozen=True)
class Trials:
    """They write to the first pages of the pool, so no request may hold any."""

    backend: Backend
    capacity: Capacity
    vocab_size: int
    adapter: int = NO_ADAPTER
    on_draft: bool = False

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
            is_sparse=np.zeros(tokens, np.bool_),
        )

    def prompts(self, tokens: int, length: int, logit_rows: int | None = None) -> Step:
        """As many of `tokens` as fit, in prompts of about `length`."""
        most_spans = self.capacity.max_running_requests
        tokens = min(tokens, most_spans * self.capacity.context_length)
        spans = min(math.ceil(tokens / min(length, self.capacity.context_length)), most_spans)
        return self.step(tokens, spans=spans, logit_rows=logit_rows)

    def trees(self, nodes: int, cached: int = 0, spans: int = 1) -> Step:
        """In each span, a root and its children."""
        step = self.step(nodes * spans, cached, spans, logit_rows=nodes * spans)
        node = np.arange(nodes * spans, dtype=np.uint64) % np.uint64(nodes)
        step.positions[:], step.span_guesses[:] = cached + (node > 0), nodes - 1
        step.ancestors[node > 0] = np.uint64(1) << node[node > 0] | np.uint64(1)
        return step

    def run(self, step: Step, top_logprobs: int = -1) -> Samples:
        rows = np.zeros(len(step.logit_rows), DRAW)
        rows["top_logprobs"] = min(top_logprobs, self.vocab_size)
        cast(Drafting, self.backend).draft(step) if self.on_draft else self.backend.forward(step)
        return self.backend.sample(Draws.plain(rows))

    def costs(self, context_tokens: int) -> StepCosts:
        """The price of context is taken from a step that reads about so many cached tokens."""
        capacity, most = self.capacity, min(self.capacity.step_tokens, self.capacity.context_length)
        steps: list[Step] = []
        seconds: list[float] = []
        for tokens in (size for size in _COSTED_TOKENS if size <= most):
            steps.append(self.trees(tokens) if tokens <= MAX_TREE_NODES else self.step(tokens, logit_rows=tokens))
            seconds += self._fastest(steps[-1:])
            if seconds[-1] > _BOUND_BY_ARITHMETIC * seconds[0] or sum(seconds) > _COSTS_SECONDS:
                break
        seconds = self._fastest(steps, _COSTS_SECONDS)
        cached = min(context_tokens, capacity.context_length - 1, 2048)
        spans = min(context_tokens, capacity.pages * capacity.page_size) // (cached + capacity.page_size)
        spans = max(min(spans, capacity.max_running_requests), 1)
        long = self.step(spans, cached, spans)
        # A page that was never written would be read from the cache, and as no number in particular.
        slots = (
            long.page_table[:, :, None] * capacity.page_size + np.arange(capacity.page_size, dtype=np.int32)
        ).ravel()
        self.backend.copy_kv(np.zeros(len(slots), np.int32), slots.astype(np.int32))
        nodes = min(_COSTED_GUESSES + 1, most)
        cached_tree = min(cached, capacity.context_length - nodes)
        pairs = [long, self.step(spans, 0, spans), self.trees(nodes, cached_tree), self.trees(nodes)]
        with_context, without, tree_with, tree_without = self._fastest(pairs, _COSTS_SECONDS / 3)
        price = max(with_context - without, 0) / max(spans * cached, 1)
        guess_price = max((tree_with - tree_without) / max(cached_tree, 1) - price, 0) / max(nodes - 1, 1)
        return StepCosts(list(_COSTED_TOKENS[: len(seconds)]), seconds, price, guess_price)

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

    def _fastest(self, steps: list[Step], allowed: float = 0) -> list[float]:
        """The steps take turns, so that a slow moment of the machine does not bend the curve."""
        rounds: list[list[float]] = []
        while not rounds or (np.sum(rounds) < allowed and len(rounds) < _MOST_ROUNDS):
            rounds.append([])
            for step in steps:
                began = time.perf_counter()
                self.run(step, _COSTED_TOP)
                rounds[-1].append(time.perf_counter() - began)
        return list(np.min(rounds, axis=0).tolist())
