"""Packing the chosen rows into a step, and remembering which request each of its rows came from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.engine.request import Indices, Rows
from headrace.engine.sharing import shared_runs
from headrace.engine.step import NO_RUNS, Ints, Step


class Trees(NamedTuple):
    """Guesses at what follows some spans' last known tokens, which are their nodes 0. Parents come before children."""

    spans: Indices  # [trees], ascending
    counts: Indices  # [trees], of guesses
    tokens: Ints  # [trees, nodes]
    parents: Ints  # [trees, nodes]
    ancestors: NDArray[np.uint64]  # [trees, nodes], as in a step


@dataclass(frozen=True, slots=True)
class Batch:
    step: Step
    rows: Indices  # [spans]
    known_ends: Ints  # [spans], tokens computed once the step is done, guesses apart
    owners: Indices  # [logit rows], the request's row
    positions: Ints  # [logit rows]
    parents: Indices | None  # [logit rows], for a guess its parent's logit row and else -1; None if nothing is guessed

    def guessed(self, row: int) -> list[int]:
        """For a logit row, the tokens from below the root down to it."""
        path: list[int] = []
        while self.parents is not None and self.parents[row] >= 0:
            path.append(int(self.step.tokens[self.step.logit_rows[row]]))
            row = self.parents[row]
        return path[::-1]


def pack(state: Rows, rows: Indices, counts: Ints, trees: Trees | None = None) -> Batch:
    """One span for each row: its next `counts` known tokens, and then any guesses."""
    cached = state.computed[rows]
    guesses = np.zeros(len(rows), np.int32)
    if trees:
        guesses[trees.spans] = trees.counts
    lengths = counts + guesses
    starts = np.zeros(len(rows) + 1, np.int32)
    lengths.cumsum(out=starts[1:])
    owners = rows.repeat(lengths)
    entries = np.arange(starts[-1], dtype=np.int32) + (cached - starts[:-1]).repeat(lengths)
    tokens, positions = state.tokens[owners, entries], entries.copy()
    ancestors = np.zeros(len(tokens), np.uint64)
    logit_rows = (entries >= state.logits_from[owners]).nonzero()[0]

    parents = None
    if trees:
        tree, node = (np.arange(trees.tokens.shape[1]) <= trees.counts[:, None]).nonzero()
        tree, node = tree[node > 0], node[node > 0]
        roots = (starts[:-1] + counts - 1)[trees.spans[tree]]
        at, parents = roots + node, np.full(len(logit_rows), -1)
        tokens[at], ancestors[at] = trees.tokens[tree, node], trees.ancestors[tree, node]
        positions[at] = positions[roots] + np.bitwise_count(ancestors[at]) - 1
        root_rows = logit_rows.searchsorted(roots)
        parents[root_rows + node] = root_rows + trees.parents[tree, node]

    page_table = state.pages[rows, : int(entries.max()) // state.page_size + 1]
    slots = state.slots(owners, entries)
    spans = starts, cached, guesses, state.adapter[rows]
    is_sparse, runs = positions >= state.dense_end[owners], NO_RUNS
    if len(rows) > 1:
        runs = shared_runs(page_table, state.page_size, cached, counts, cached + lengths <= state.dense_end[rows])
    step = Step(tokens, positions, slots, ancestors, *spans, page_table, logit_rows.astype(np.int32), is_sparse, runs)
    return Batch(step, rows, cached + counts, owners[logit_rows], positions[logit_rows], parents)
