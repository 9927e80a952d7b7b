"""Drawing a step's tokens on the back end.

Sampling is Gumbel-max, with noise that depends on (seed, position, token) and nothing else. A request therefore draws
the same tokens in any batch, and checking a guess is just drawing at its parent and comparing. Every back end makes the
noise from a row's 64-bit key in the same way, in 32-bit arithmetic, where `mix` is MurmurHash3's finaliser:

    bits = mix(mix(token ^ low word) + high word);  wait = -log(1 - (bits + 0.5) / 2**32)

The token with the largest probability / wait wins.
"""

import dataclasses
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headrace.engine.batch import Batch
from headrace.engine.request import Guide, Rows
from headrace.engine.scheduler import Capacity
from headrace.engine.step import EDIT, Backend, Draws, Ints, Samples

Guided = list[tuple[int, Guide]]  # logit rows

_SLOW_MASK_SECONDS = 40e-6


def draw(
    state: Rows, batch: Batch, backend: Backend, capacity: Capacity, top_guesses: int = 0
) -> tuple[Draws, Samples]:
    """Finish the pass that is under way.

    A mask that allows much is slow to build and seldom matters. Once the host's spare time is used up, such a row is
    drawn without one, and again with one only if its token turns out to be illegal. The winner of a race that no filter
    thins is the same either way.
    """
    draws, guided = _describe(state, batch)
    if top_guesses:
        np.maximum(draws.rows["top_logprobs"], top_guesses, out=draws.rows["top_logprobs"])
    if not guided:
        return draws, backend.sample(draws)
    rows, due = draws.rows, time.perf_counter() + capacity.spare_host_seconds
    is_plain = (rows["temperature"] == 0) | ((rows["top_k"] == 0) & (rows["top_p"] == 1) & (rows["min_p"] == 0))
    is_plain &= len(rows) <= capacity.logit_rows and batch.parents is None

    def may_skip(row: int, guide: Guide) -> bool:
        return guide.mask_seconds > _SLOW_MASK_SECONDS and bool(is_plain[row]) and time.perf_counter() > due

    draws, skipped = _with_masks(draws, batch, guided, may_skip)
    samples = backend.sample(draws)
    if illegal := [(row, guide) for row, guide in skipped if not guide.surely_allows(int(samples.tokens[row]))]:
        draws, _ = _with_masks(draws, batch, illegal, lambda row, guide: False)
        samples = backend.sample(draws)
    return draws, samples


def _describe(state: Rows, batch: Batch) -> tuple[Draws, Guided]:
    owners, following = batch.owners, batch.positions + 1
    rows = state.draws[owners]
    is_given = following < state.known[owners]
    rows["given"] = np.where(is_given, state.tokens[owners, following], -1)
    if rows["temperature"].any():
        rows["key"] = noise_keys(rows["key"], following)

    edits, probes = [np.empty(0, EDIT)], [np.empty(0, np.int32)]
    guided = []
    edit_starts, probe_starts = starts = np.zeros((2, len(rows) + 1), np.int32)
    for row in np.flatnonzero(state.has_extras[owners]).tolist():
        owner = owners[row]
        request = state.requests[owner]
        probes.append(request.probes)
        probe_starts[row + 1] = len(request.probes)
        if request.edits and not is_given[row]:
            edits.append(request.edits.after(state.tokens[owner, : state.known[owner]], batch.guessed(row)))
            edit_starts[row + 1] = len(edits[-1])
        if request.guide and not is_given[row]:
            guided.append((row, request.guide))
    np.cumsum(starts, axis=1, out=starts)
    no_masks = np.empty((0, 1), np.int32)
    return Draws(rows, edit_starts, np.concatenate(edits), probe_starts, np.concatenate(probes), no_masks), guided


def _with_masks(
    draws: Draws, batch: Batch, guided: Guided, may_skip: Callable[[int, Guide], bool]
) -> tuple[Draws, Guided]:
    """Also returns the rows that were skipped."""
    masks, skipped = list(draws.masks), []
    for row, guide in guided:
        if may_skip(row, guide):
            skipped.append((row, guide))
        else:
            masks.append(guide.mask(batch.guessed(row)))
            draws.rows["mask"][row] = len(masks)
    return dataclasses.replace(draws, masks=np.array(masks)) if masks else draws, skipped


def noise_keys(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.uint64]:
    return _scramble(_scramble(seeds) + positions.astype(np.uint64))


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One round of SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
