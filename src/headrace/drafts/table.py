"""The model's own best guesses after each single token, worked out on its first start and kept on disk."""

import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from headrace.drafts.layout import WIDTH
from headrace.engine.step import MAX_TREE_NODES, Floats, Ints
from headrace.plan.remembered import recall, remember
from headrace.plan.trials import Trials
from headrace.terminal import progress_bar

_SECONDS = 10.0
_STEP_TOKENS = 192


class FirstGuesses(NamedTuple):
    """[vocabulary, WIDTH]. A token that there was no time for has chances of zero."""

    tokens: Ints
    chances: Floats

    @classmethod
    def empty(cls, vocab_size: int) -> "FirstGuesses":
        return cls(np.zeros((vocab_size, WIDTH), np.int32), np.zeros((vocab_size, WIDTH), np.float32))


class _Kept(msgspec.Struct):
    tokens: bytes
    chances: bytes


def first_guesses(trials: Trials, key: object, await_quiet: Callable[[], None]) -> FirstGuesses:
    if kept := recall(("first guesses", key), _Kept):
        tokens, chances = np.frombuffer(kept.tokens, np.int32), np.frombuffer(kept.chances, np.float32)
        return FirstGuesses(tokens.reshape(-1, WIDTH), chances.reshape(-1, WIDTH))
    await_quiet()
    table = _build(trials)
    remember(("first guesses", key), _Kept(table.tokens.tobytes(), table.chances.tobytes()))
    return table


def _build(trials: Trials) -> FirstGuesses:
    """In order of ids, since a vocabulary's commonest pieces are merged first."""
    capacity, table, width = trials.capacity, FirstGuesses.empty(trials.vocab_size), min(WIDTH, trials.vocab_size)
    nodes = min(MAX_TREE_NODES, capacity.context_length, capacity.step_tokens)
    pages = -(-nodes // capacity.page_size)
    spans = max(
        min(
            _STEP_TOKENS // nodes, capacity.max_running_requests, capacity.step_tokens // nodes, capacity.pages // pages
        ),
        1,
    )
    # Each token follows one other, because a model's first position attends to nothing and says little.
    step = trials.trees(nodes, spans=spans)
    is_guess, due = step.ancestors > 0, time.monotonic() + _SECONDS
    step.tokens[~is_guess] = 0
    with progress_bar("Learning the model's guesses (once)", trials.vocab_size) as advance:
        for first in range(0, trials.vocab_size if is_guess.any() else 0, max(is_guess.sum(), 1)):
            step.tokens[is_guess] = own = np.arange(first, first + is_guess.sum()) % trials.vocab_size
            samples = trials.run(step, width)
            is_sound = (samples.tokens >= 0)[is_guess, None]
            table.tokens[own, :width] = samples.top_tokens[is_guess] * is_sound
            table.chances[own, :width] = np.where(is_sound, np.exp(samples.top_logprobs[is_guess]), 0)
            advance(len(own))
            if time.monotonic() > due:
                break
    return table
