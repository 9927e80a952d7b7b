"""A step as one buffer of words, whose shape depends on the padded token count alone.

Attention's work is data too. The flat batch is cut into tiles of a fixed height, and an item is one span's part of one
tile. Long spans and lone tokens may have tiles of different heights. Lone tokens that share a prefix first read it
together, in tall tiles, and each then goes on from that result.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.engine.scheduler import Capacity
from headrace.engine.step import NO_ADAPTER, Ints, Step

PAGE_SIZE = 128  # a TPU fetches smaller pages too slowly
NOWHERE = 2**31 - 1  # as an index, past the end of any array, so that a write there is dropped
_LEAST_SHARE = 8  # a run must fill one part in so many of a tile

Array = Any  # NumPy's on the host, and JAX's in a program


class Token(NamedTuple):
    """The columns of `Staged.tokens`."""

    id: Array
    position: Array
    slot: Array  # NOWHERE for padding
    span: Array  # -1 for padding
    plain_to: Array  # it sees every entry up to this one, and beyond it those that its ancestors name
    low_ancestors: Array
    high_ancestors: Array
    adapter: Array
    parent_slot: Array  # for a draft, whose state it recalls
    kept_slot: Array  # and where it keeps its own, or NOWHERE
    run: Array  # the first of the spans that it reads a prefix with, or -1
    is_sparse: Array


class Item(NamedTuple):
    """The rows of `Tiling.items`. Those of padding are all zeros."""

    span: Array
    tile: Array
    root: Array  # the entry of the span's last known token
    lowest: Array  # no token of the item has a lower position
    end: Array  # no token of it sees this entry
    start: Array  # the entries before this one were its run's to read
    is_run: Array  # whether it reads a prefix for the lone tokens of a run, whose first span is `span`
    is_sparse: Array  # whether Double Sparsity has all its tokens


class Tiling(NamedTuple):
    count: Array  # [1]
    items: Array  # [fields, most items]


class Staged(NamedTuple):
    tokens: Array  # [padded, fields]
    page_table: Array  # [most spans, most pages]
    tilings: tuple[Tiling, ...]


@dataclass(frozen=True)
class Bucket:
    """The shapes of steps of up to so many tokens. With two heights, the first is for spans of one token."""

    tokens: int
    heights: tuple[int, ...]
    capacity: Capacity

    @property
    def words(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def unpack(self, words: Array) -> Staged:
        parts, start = [], 0
        for shape in self._shapes():
            parts.append(words[start : (start := start + math.prod(shape))].reshape(shape))
        return Staged(parts[0], parts[1], tuple(map(Tiling, parts[2::2], parts[3::2])))

    def pack(self, step: Step) -> Ints:
        words = np.zeros(self.words, np.int32)
        staged, count = self.unpack(words), len(step.tokens)
        lengths = np.diff(step.span_starts)
        roots, spans = step.span_cached + lengths - step.span_guesses - 1, np.arange(len(lengths))
        owners, ancestors = spans.repeat(lengths), step.ancestors.view(np.int32).reshape(-1, 2).T
        plain_to = np.minimum(step.positions, roots[owners])
        facts = step.tokens, step.positions, step.slots, owners, plain_to, *ancestors, step.span_adapters[owners]
        runs, starts, shared = _share(step, self.heights[-1])
        staged.tokens[:count].T[:] = *facts, *step.draft_slots() & NOWHERE, runs[owners], step.is_sparse
        staged.tokens[count:] = Token(0, 0, NOWHERE, -1, 0, 0, 0, NO_ADAPTER, 0, NOWHERE, -1, 0)
        staged.page_table[: len(spans), : step.page_table.shape[1]] = step.page_table
        kinds = [spans[lengths == 1], spans[lengths > 1]] if len(self.heights) == 2 else [spans]
        for height, tiling, own in zip(self.heights, staged.tilings, kinds, strict=True):
            if height == 1:  # neighbours are computed together, for as long as the longest takes
                own = own[step.span_cached[own].argsort(kind="stable")]
            items = np.array(_cut(step, own, roots, starts, height))
            if shared and height > 1:  # a tile's items stay together, with those of runs first
                items = np.concatenate([np.array(shared).T, items], axis=1)
                items = items[:, Item(*items).tile.argsort(kind="stable")]
            tiling.count[0], tiling.items[:, : items.shape[1]] = items.shape[1], items
        return words

    def _shapes(self) -> list[tuple[int, ...]]:
        spans = min(self.tokens, self.capacity.max_running_requests)
        shapes: list[tuple[int, ...]] = [
            (self.tokens, len(Token._fields)),
            (spans, math.ceil(self.capacity.context_length / PAGE_SIZE)),
        ]
        for height in self.heights:
            more = (height > 1) * (2 * (self.tokens // height) + spans // 2)
            shapes += [(1,), (len(Item._fields), spans + more)]
        return shapes


def _share(step: Step, height: int) -> tuple[Array, Array, list[Item]]:
    """For each span its run and the entries that it leaves to that, and the runs' items."""
    runs, starts = np.full(len(step.span_cached), -1), np.zeros_like(step.span_cached)
    items: list[Item] = []
    for first, end, entries in step.shared_runs.tolist():
        lone = first + (np.diff(step.span_starts[first : end + 1]) == 1).nonzero()[0]
        if len(lone) >= max(height // _LEAST_SHARE, 2):
            runs[lone], starts[lone] = first, entries
            tiles = np.unique(step.span_starts[lone] // height).tolist()
            items += [Item(first, tile, entries, entries, entries, 0, 1, 0) for tile in tiles]
    return runs, starts, items


def _cut(step: Step, spans: Array, roots: Array, left_to_runs: Array, height: int) -> Item:
    first_tiles = step.span_starts[spans] // height
    counts = (step.span_starts[spans + 1] - 1) // height - first_tiles + 1
    spans, tiles = (
        spans.repeat(counts),
        np.arange(counts.sum()) + (first_tiles + counts - counts.cumsum()).repeat(counts),
    )
    starts, ends = step.span_starts[spans], step.span_starts[spans + 1]
    first, end = (
        np.clip(tile * height, starts, ends) - starts + step.span_cached[spans] for tile in (tiles, tiles + 1)
    )
    is_sparse = np.maximum(tiles * height, starts) >= step.dense_ends()[spans]
    return Item(
        spans, tiles, roots[spans], np.minimum(first, roots[spans]), end, left_to_runs[spans], 0 * end, is_sparse
    )
