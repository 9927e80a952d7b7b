"""The arrays that trees are grown in, and all that has been learned about guessing. Its size is fixed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.layout import zeros
from headrace.backends.cpu.program import Call, counter, lone_kernels
from headrace.drafts import layout
from headrace.drafts.layout import GRADES, SOURCES, WIDTH
from headrace.drafts.table import FirstGuesses
from headrace.engine.batch import Batch
from headrace.engine.request import Indices, Rows
from headrace.engine.sampling import noise_keys
from headrace.engine.step import MAX_TREE_NODES, Ints, Samples

_PRIOR_OBSERVATIONS = 8
_DEPTHS = np.arange(MAX_TREE_NODES, dtype=np.int32)
_NO_INTS, _NO_INDICES = np.empty(0, np.int32), np.empty(0, np.int64)


class Nursery:
    """See `drafts.kernels.Shared` for the arrays. Only the first `size` entries of each are in use."""

    def __init__(self, most_trees: int, table: FirstGuesses, sources: range, advice_width: int) -> None:
        def each(dtype: Any, *shape: int) -> NDArray[Any]:
            return zeros((most_trees, *shape), dtype)

        nodes, self.size = MAX_TREE_NODES, 0
        self.rows, self.roots, self.rooms, self.depths, self.counts, self.read_counts = (
            each(np.int64) for _ in range(6)
        )
        self._kinds, self._forced, self._temperatures = each(np.int64), each(np.int64), each(np.float32)
        self.tokens, self.parents, self.places = (each(np.int32, nodes) for _ in range(3))
        self.read_tokens, self.read_parents = each(np.int32, nodes), each(np.int32, nodes)
        self.ancestors, self._keys = each(np.uint64, nodes), each(np.uint64, nodes)
        self.chances, self.doubts = each(np.float32, nodes), each(np.float32, nodes)
        self.advice_tokens, self.advice_logprobs = each(np.int32, nodes, WIDTH), each(np.float32, nodes, WIDTH)
        self._records = zeros(layout.RECORDS * layout.RECORD_WORDS, np.int32)
        self._trust = np.empty((layout.KINDS, 2, SOURCES, GRADES, 2), np.float32)
        self._track_records = np.empty((layout.KINDS, 2, 2, layout.LEVELS, 2), np.float32)
        self._copied_shares = each(np.float32)
        self._reset_trust()
        names = "rows roots kinds temperatures keys rooms depths read_counts read_tokens read_parents advice_tokens"
        names += " advice_logprobs counts tokens parents ancestors chances doubts places forced"
        names += " records trust track_records copied_shares"
        own = {name.lstrip("_"): value for name, value in vars(self).items()}
        self._call = Call(
            "headrace.drafts.kernels.grow",
            *(counter(1), 1, 1),
            **{name: own[name] for name in names.split()},
            **dict.fromkeys(
                ("history", "known", "stop_ids", "positions", "row_tokens", "drawn", "top_tokens"), _NO_INTS
            ),
            **dict.fromkeys(("history_width", "stop_width", "trees", "logit_rows", "top_width"), 0),
            **dict.fromkeys(("owners", "row_parents"), _NO_INDICES),
            salts=self._keys,
            record_floats=self._records.view(np.float32),
            table_tokens=table.tokens,
            table_chances=table.chances,
            first_source=sources.start,
            end_source=sources.stop,
            advice_width=advice_width,
            floor=0.0,
            top_logprobs=self.chances,
        )
        self._grow, self._learn = lone_kernels(self._call, "grow", "learn")

    def plant(self, state: Rows, rows: Indices) -> None:
        """One tree for each row. `rooms` and `depths` are the caller's to set."""
        if state.stop_ids is not self._call.arguments["stop_ids"]:  # which is replaced when it is widened
            self._call.rebind(history=state.tokens, history_width=state.tokens.shape[1], known=state.known)
            self._call.rebind(salts=state.salts, stop_ids=state.stop_ids, stop_width=state.stop_ids.shape[1])
        self.size = size = len(rows)
        draws = state.draws[rows]
        self.rows[:size], self.roots[:size], self.read_counts[:size] = rows, state.known[rows], 0
        self._temperatures[:size], is_sampled = draws["temperature"], draws["temperature"] > 0
        self._kinds[:size] = (
            is_sampled + layout.GUIDED * state.is_guided[rows] + layout.ADAPTED * (state.adapter[rows] >= 0)
        )
        self._copied_shares[rows[state.known[rows] == state.prompt_length[rows]]] = 0.5
        if is_sampled.any():
            self._keys[:size] = noise_keys(draws["key"][:, None], state.known[rows, None] + _DEPTHS)
        self._call.rebind(trees=size)

    def grow(self, floor: float) -> None:
        """From their roots again, with every node whose chance is above the floor that there is room for."""
        self._call.rebind(floor=float(floor))
        self._grow()

    def learn(self, batch: Batch, samples: Samples, top_width: int, forced: Ints | int) -> None:
        """After the step's commit."""
        self._forced[: self.size] = forced
        self._call.rebind(
            logit_rows=len(batch.owners),
            owners=batch.owners,
            positions=batch.positions,
            row_tokens=batch.step.tokens[batch.step.logit_rows],
            row_parents=np.full(len(batch.owners), -1) if batch.parents is None else batch.parents,
            drawn=samples.tokens,
            top_width=top_width,
            top_tokens=samples.top_tokens,
            top_logprobs=samples.top_logprobs,
        )
        self._learn()

    def forget(self) -> None:
        self._records[:] = 0
        self._reset_trust()

    def _reset_trust(self) -> None:
        """More is expected of a context that has come often, and of a long match."""
        grades, self._track_records[:] = np.arange(GRADES), _PRIOR_OBSERVATIONS / 2
        weights = np.empty((SOURCES, GRADES))
        weights[:] = 0.4 + 0.06 * grades
        weights[layout.LOOKUP], weights[layout.ADVICE] = 0.15 + 0.1 * grades, 0.8
        self._trust[..., 0], self._trust[..., 1] = weights * _PRIOR_OBSERVATIONS, _PRIOR_OBSERVATIONS
        self._trust[:, 1, layout.LOOKUP, :, 0] = (0.6 + 0.05 * grades) * _PRIOR_OBSERVATIONS
