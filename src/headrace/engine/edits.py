"""Penalties, logit bias and `min_tokens`, as a short list of changes to one row of logits."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.engine.messages import Submit
from headrace.engine.step import EDIT, Ints


class Edits:
    """Kept up to date token by token, so a step costs no pass over the history.

    The repetition penalty counts the prompt and the output; frequency and presence count the output alone.
    """

    def __init__(self, spec: Submit) -> None:
        self._sampling = sampling = spec.sampling
        self._banned = spec.stop_ids if spec.min_tokens else []
        self._banned_until = len(spec.prompt) + spec.min_tokens
        self._length = len(spec.prompt)
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._entries = np.zeros(64, EDIT)
        for token in dict.fromkeys([*self._banned, *sampling.logit_bias]):
            self._write(token, seen=False)
        if sampling.repetition_penalty != 1:
            for token in set(spec.prompt):
                self._write(token, seen=True)

    @staticmethod
    def needed(spec: Submit) -> bool:
        sampling = spec.sampling
        penalised = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
        return bool(penalised or sampling.logit_bias or (spec.min_tokens and spec.stop_ids))

    def after(self, tokens: Ints, guesses: Sequence[int] = ()) -> NDArray[np.void]:
        """The edits for the token that follows the request's `tokens` and then a path of `guesses`."""
        for token in tokens[self._length :].tolist():
            self._count(token)
        self._length = len(tokens)
        state = self._fork() if guesses else self
        for token in guesses:
            state._count(token)
        entries = state._entries[: len(state._places)].copy()
        if len(tokens) + len(guesses) < self._banned_until:
            entries["shift"][: len(set(self._banned))] = -np.inf
        return entries

    def _count(self, token: int) -> None:
        self._counts[token] = self._counts.get(token, 0) + 1
        self._write(token, seen=True)

    def _write(self, token: int, seen: bool) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._entries):
            self._entries = np.concatenate([self._entries, self._entries])
        sampling, count = self._sampling, self._counts.get(token, 0)
        penalty = count * sampling.frequency_penalty + (count > 0) * sampling.presence_penalty
        shift = sampling.logit_bias.get(token, 0.0) - penalty
        self._entries[place] = token, sampling.repetition_penalty if seen else 1.0, shift

    def _fork(self) -> "Edits":
        fork = copy.copy(self)
        fork._places, fork._counts, fork._entries = self._places.copy(), self._counts.copy(), self._entries.copy()
        return fork
