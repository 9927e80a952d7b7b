"""Finding the spans of a step that begin with the same pages, so that a back end can read those once.

A page has one place in the radix tree, so two requests that have the same one have the same ones before it.
"""

import numpy as np
from numpy.typing import NDArray

from headrace.engine.request import Indices, Rows
from headrace.engine.step import NO_RUNS, SHARING_GRAIN, Ints

_MOST_KNOWN = 8  # a span with more is bound by arithmetic, and gains nothing


def prefix_keys(state: Rows, rows: Indices) -> Ints:
    """Sorted by these, requests that share a prefix are neighbours."""
    pages = state.pages[rows, min((SHARING_GRAIN - 1) // state.page_size, state.pages.shape[1] - 1)]
    return np.where(state.computed[rows] >= SHARING_GRAIN, pages, -1)


def shared_runs(page_table: Ints, page_size: int, cached: Ints, known: Ints, is_dense: NDArray[np.bool_]) -> Ints:
    """See `Step`. `known` is the count of each span's known tokens."""
    stride = SHARING_GRAIN // page_size
    marks = page_table[:, stride - 1 :: stride]
    if not (same := marks[1:] == marks[:-1])[:, :1].any():
        return NO_RUNS
    grains = cached // SHARING_GRAIN * (is_dense & (known <= _MOST_KNOWN))
    links = np.minimum(np.logical_and.accumulate(same, axis=1).sum(axis=1), np.minimum(grains[1:], grains[:-1]))
    # A far weaker link would cost its neighbours more than it saves.
    around = np.pad(links, 1)
    links[2 * links < np.maximum(around[:-2], around[2:])] = 0
    bounds = np.diff(links > 0, prepend=False, append=False).nonzero()[0]
    if not len(bounds):
        return NO_RUNS
    least = np.minimum.reduceat(np.append(links, 0), bounds)[::2]
    return np.stack([bounds[::2], bounds[1::2] + 1, least * SHARING_GRAIN], axis=1).astype(np.int32)
