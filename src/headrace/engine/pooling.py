"""Folding a request's hidden states into one, in the order of its tokens, so that chunks make no difference."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.engine.step import Floats
from headrace.models.ops import PoolingMode


class Pool:
    def __init__(self, mode: PoolingMode, length: int) -> None:
        self._mode, self._length = mode, length
        self.first_token = length - 1 if mode == "lasttoken" else 0
        self._seen = 0
        self._folded: NDArray[np.float64] | None = None

    def add(self, states: Floats) -> None:
        rows = states.astype(np.float64)
        if self._mode == "weightedmean":
            rows *= np.arange(self._seen + 1, self._seen + 1 + len(rows))[:, None]
        self._seen += len(rows)
        if self._folded is not None:
            rows = np.vstack([self._folded, rows])
        fold = {"max": np.max, "cls": lambda rows, axis: rows[0].copy()}.get(self._mode, np.sum)
        self._folded = fold(rows, axis=0)  # type: ignore[operator]

    def result(self) -> Floats:
        assert self._folded is not None
        n = self._length
        divisor = {"mean": n, "mean_sqrt_len_tokens": math.sqrt(n), "weightedmean": n * (n + 1) / 2}.get(self._mode, 1)
        return (self._folded / divisor).astype(np.float32)
