"""Which guesses repay the time that they add to a step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.drafts.curve import Curve, Doubles

_SLOPE_REACH = np.array([4, 16, 64])  # guesses for each request


class Choice(NamedTuple):
    counts: NDArray[np.int64]  # guesses, for each tree
    gain: float  # tokens that they are expected to add
    seconds: float  # of the step with them
    profit: float  # the gain, less the worth of the time that they take


class Budget:
    """For one step, of `tokens` known ones.

    Tokens a second are most, in the long run, if a second is priced at the tokens that one has lately brought.
    """

    def __init__(
        self, curve: Curve, tokens: int, context: float, spare_tokens: int, tolls: Doubles, speed_up: float
    ) -> None:
        """`tolls` are the seconds that each tree's guesses cost beyond the curve."""
        self._curve, self._context, self._spare, self._tolls = curve, context, spare_tokens, tolls
        sizes = np.append(_SLOPE_REACH * len(tolls), 0)
        seconds = curve.seconds(tokens + sizes, context)
        self.tokens, self.plain_seconds = tokens, float(seconds[-1])
        self.worth = max(speed_up, 1) * tokens / self.plain_seconds
        slope = ((seconds[:-1] - seconds[-1]) / sizes[:-1]).min()
        self.floor = float(self.worth * (max(slope, 0) + tolls.min()))  # no less likely guess could pay

    def nothing(self) -> Choice:
        return Choice(np.zeros(len(self._tolls), np.int64), 0.0, self.plain_seconds, 0.0)

    def choose(self, chances: NDArray[np.float32], counts: NDArray[np.int64]) -> Choice:
        """The likeliest nodes of all trees, as many as give the most profit. `chances` has the roots first."""
        trees, nodes = (np.arange(1, chances.shape[1]) <= counts[:, None]).nonzero()
        own, tolls = chances[trees, nodes + 1], self._tolls[trees]
        order = (self.worth * tolls - own).argsort(kind="stable")[: self._spare]
        gains, sizes = own[order].cumsum(dtype=float), self.tokens + np.arange(1, len(order) + 1)
        seconds = self._curve.seconds(sizes, self._context) + tolls[order].cumsum()
        profits = gains - self.worth * (seconds - self.plain_seconds)
        if not len(order) or profits[best := int(profits.argmax())] <= 0:
            return self.nothing()
        counts = np.bincount(trees[order[: best + 1]], minlength=len(counts))
        return Choice(counts, float(gains[best]), float(seconds[best]), float(profits[best]))
