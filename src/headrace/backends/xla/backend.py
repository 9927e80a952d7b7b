"""One process of the XLA back end, which drives all its devices."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from headrace.backends.slots import slot_factors
from headrace.backends.xla.compiling import Recipe
from headrace.backends.xla.programs import COPIED_SLOTS, Programs
from headrace.backends.xla.sampler import Sampler
from headrace.backends.xla.staging import NOWHERE, PAGE_SIZE
from headrace.backends.xla.weights import distribute, zeros
from headrace.engine.step import Draws, Floats, Ints, Samples, Step
from headrace.models.adapters import Adapter
from headrace.models.sharding import Shard
from headrace.models.weights import Weight


class XlaBackend:
    def __init__(
        self,
        programs: Programs,
        weights: list[Any],
        token_sizes: Sequence[int],
        row_sizes: Sequence[int],
        compile_all: Callable[[list[Recipe]], list[Any]],
        beside: "XlaBackend | None" = None,
    ) -> None:
        """Steps and slices of logits are padded to the next of these sizes."""
        assert programs.capacity.page_size == PAGE_SIZE and token_sizes[-1] >= programs.capacity.step_tokens
        self._weights, self._outer = weights, programs.outer(weights)
        self._recipes = programs
        self.factors = jax.tree.map(partial(zeros, mesh=programs.mesh), programs.factors(programs.room.slots))
        self._token_sizes, self._row_sizes = token_sizes, row_sizes
        self._buckets = {tokens: programs.bucket(tokens) for tokens in token_sizes}
        # A program gives back the arrays that it was lent, so a draft's are fetched from the model's for each step.
        self._beside, self._own = beside, len(programs.model.attentions if beside else programs.kv)
        vocab, device = programs.model.config.logit_count, programs.mesh.local_devices[0]
        recipes: dict[Any, Recipe] = {
            **{("layers", tokens): programs.layers(bucket) for tokens, bucket in self._buckets.items()},
            **{("head", rows): programs.head(rows) for rows in row_sizes},
            **{
                ("take", tokens, rows): programs.take(tokens, rows)
                for tokens, rows in itertools.product(token_sizes, row_sizes)
                if rows <= _next_size(row_sizes, tokens)
            },
            **{
                (name, rows): recipe
                for rows in ([] if programs.model.embeds else row_sizes)
                for name, recipe in zip(Sampler._fields, Sampler.recipes(rows, vocab, device), strict=True)
            },
            "copy_kv": programs.copy_kv(self._own),
            **{("empty_pool", like): programs.empty_pool(like) for like in programs.kv[: self._own]},
            **({"seat_adapter": programs.seat_adapter()} if programs.room.slots else {}),
        }
        self._programs = dict(zip(recipes, compile_all(list(recipes.values())), strict=True))
        self.kv: list[Any] = [self._programs["empty_pool", like]() for like in programs.kv[: self._own]]
        self._hidden = self._logits = self._logit_rows = np.empty(0, np.int32)

    @property
    def arrays(self) -> object:
        return self._weights, self.kv, self.factors

    @property
    def working_bytes(self) -> int:
        """On each device, by the compiler's account: the hungriest program, beside the results of the last one."""
        accounts = [program.memory_analysis() for key, program in self._programs.items() if key[0] != "empty_pool"]
        results = [account.output_size_in_bytes - account.alias_size_in_bytes for account in accounts]
        return int(max(a.temp_size_in_bytes + size for a, size in zip(accounts, results, strict=True)) + max(results))

    def forward(self, step: Step) -> None:
        tokens = _next_size(self._token_sizes, len(step.tokens))
        words = self._buckets[tokens].pack(step)
        lender, lent = self._beside or self, len(self._recipes.kv) - self._own
        kv = self.kv + lender.kv[len(lender.kv) - lent :]
        self._hidden, kv = self._programs["layers", tokens](self._weights, self.factors, kv, words)
        self.kv = kv[: self._own]
        lender.kv[len(lender.kv) - lent :] = kv[self._own :]
        self._logit_rows = step.logit_rows
        if len(step.logit_rows):
            self._logits = self._head(0)

    def sample(self, draws: Draws) -> Samples:
        samples, states = Samples.empty(draws), list[Floats]()

        def sample(logits: Any, rows: slice) -> None:
            sampler = Sampler(*(self._programs[name, len(logits)] for name in Sampler._fields))
            sampler.sample(logits, draws, rows, samples)

        if not self._recipes.model.embeds:
            self.finish(sample)
            return samples
        self.finish(lambda own, rows: states.append(np.asarray(own)[: rows.stop - rows.start]))
        return Samples.of_states(draws, states)

    def finish(self, use_logits: Callable[[Any, slice], None] = lambda logits, rows: None) -> None:
        """End the step. Every process has a share of the logits to give, whether or not it samples."""
        count, most = len(self._logit_rows), self._row_sizes[-1]
        for first in range(0, count, most):
            logits: Any = self._head(first) if first else self._logits
            use_logits(logits.addressable_data(0), slice(first, min(first + most, count)))
            logits.block_until_ready()
        jax.block_until_ready(self._hidden)

    def copy_kv(self, sources: Ints, targets: Ints) -> None:
        slots = np.pad([sources, targets], ((0, 0), (0, -len(sources) % COPIED_SLOTS)), constant_values=NOWHERE)
        for part in np.split(slots.astype(np.int32), slots.shape[1] // COPIED_SLOTS, axis=1):
            self.kv = self._programs["copy_kv"](self.kv, part)

    def seat_adapter(self, slot: int, adapter: Adapter) -> None:
        programs = self._recipes

        def read(weight: Weight, shard: Shard) -> list[NDArray[Any]]:
            down, up = slot_factors(adapter, weight, shard, programs.room, programs.dtype)
            return [down, up.T]

        arriving = [
            pair and distribute(pair, programs.shard, programs.mesh, partial(read, weight))
            for weight, pair in zip(programs.model.whole_table.distinct(), programs.factors(1), strict=True)
        ]
        self.factors = self._programs["seat_adapter"](self.factors, arriving, np.int32(slot))

    def close(self) -> None:
        self._weights, self._outer, self.kv, self.factors = [], {}, [], []

    def _head(self, first: int) -> Any:
        chosen = self._logit_rows[first : first + self._row_sizes[-1]]
        rows = _next_size(self._row_sizes, len(chosen))
        x = self._programs["take", len(self._hidden), rows](self._hidden, np.resize(chosen, rows))
        return self._programs["head", rows](self._outer, x)


def _next_size(sizes: Sequence[int], count: int) -> int:
    return sizes[min(bisect.bisect_left(sizes, count), len(sizes) - 1)]
