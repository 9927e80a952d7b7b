"""Packing the chosen rows into a step, and remembering which request each of its rows came from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.engine.request import Indices, Rows
from headrace.engine.step import MAX_TREE_NODES, Ints, Step


class Tree(NamedTuple):
    """Guesses at what follows a request's last known token, which is node 0. Guess i is node i + 1."""

    tokens: list[int]
    parents: list[int]  # nodes, each before its child

    def first(self, count: int) -> "Tree":
        count = min(count, MAX_TREE_NODES - 1)
        return Tree(self.tokens[:count], self.parents[:count])

    def paths(self) -> list[list[int]]:
        """For each guess, the nodes from below the root down to itself."""
        paths: list[list[int]] = [[]]
        for node, parent in enumerate(self.parents, start=1):
            paths.append([*paths[parent], node])
        return paths[1:]


@dataclass(frozen=True, slots=True)
class Batch:
    step: Step
    rows: Indices  # [spans]
    known_ends: Ints  # [spans], tokens computed once the step is done, guesses apart
    owners: Indices  # [logit rows], the request's row
    positions: Ints  # [logit rows]
    parents: Indices | None  # [logit rows], for a guess its parent's logit row and else -1; None if nothing is guessed
    guessed: dict[int, list[int]]  # for a guess's logit row, the tokens from below the root down to it


def pack(state: Rows, rows: Indices, counts: Ints, trees: dict[int, Tree]) -> Batch:
    """One span for each row: its next `counts` known tokens and then, if `trees` has that span, its guesses."""
    cached = state.computed[rows]
    guesses = np.zeros(len(rows), np.int32)
    for span, tree in trees.items():
        guesses[span] = len(tree.tokens)
    lengths = counts + guesses
    starts = np.zeros(len(rows) + 1, np.int32)
    lengths.cumsum(out=starts[1:])
    owners = rows.repeat(lengths)
    entries = np.arange(starts[-1], dtype=np.int32) + (cached - starts[:-1]).repeat(lengths)
    tokens, positions = state.tokens[owners, entries], entries.copy()
    ancestors = np.zeros(len(tokens), np.uint64)
    logit_rows = (entries >= state.logits_from[owners]).nonzero()[0]

    parents = np.full(len(logit_rows), -1) if trees else None
    guessed: dict[int, list[int]] = {}
    for span, tree in trees.items():
        assert parents is not None
        root, paths = starts[span] + counts[span] - 1, tree.paths()
        nodes = slice(root + 1, starts[span + 1])
        tokens[nodes] = tree.tokens
        positions[nodes] = [positions[root] + len(path) for path in paths]
        ancestors[nodes] = [sum(1 << node for node in (0, *path)) for path in paths]
        root_row = int(logit_rows.searchsorted(root))
        parents[root_row + 1 : root_row + 1 + len(paths)] = np.add(tree.parents, root_row)
        guessed |= {root_row + path[-1]: [tree.tokens[node - 1] for node in path] for path in paths}

    page_table = state.pages[rows, : int(entries.max()) // state.page_size + 1]
    slots = state.slots(owners, entries)
    spans = starts, cached, guesses, state.adapter[rows]
    step = Step(tokens, positions, slots, ancestors, *spans, page_table, logit_rows.astype(np.int32))
    return Batch(step, rows, cached + counts, owners[logit_rows], positions[logit_rows], parents, guessed)
