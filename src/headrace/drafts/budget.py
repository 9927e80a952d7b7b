"""What a step costs, by the curve that was measured at start and by the steps since, and which guesses repay that."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.plan.trials import StepCosts

Doubles = NDArray[np.float64]

_LARGEST_STEP = 1 << 24
_DRIFT_RATE, _SHAPE_RATE = 0.2, 0.03
_RETURN_RATE = 0.003  # to the measured shape, or a size that once seemed dear would never be tried again
_MOST_SURPRISE = 0.3  # in logarithms; a step that something else held up says little
_SLOPE_REACH = np.array([4, 16, 64])  # guesses for each request


class Curve:
    """The machine's speed drifts quickly and moves all sizes alike. What is left of a surprise belongs to that size."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs, self._speed = costs, 1.0
        # Past the last size that was measured, a step is bound by arithmetic.
        self._tokens = np.array([*costs.tokens, _LARGEST_STEP])
        seconds = np.maximum.accumulate(costs.seconds)
        self._measured = np.append(seconds, seconds[-1] * _LARGEST_STEP / costs.tokens[-1])
        self._seconds = self._measured.copy()

    def seconds(self, tokens: int | NDArray[np.integer], context: float) -> Doubles:
        """`context` is the cached tokens of all spans."""
        own = np.interp(tokens, self._tokens, self._seconds) + context * self._costs.context_token_seconds
        return np.asarray(own * self._speed)

    def guess_seconds(self, contexts: NDArray[np.integer]) -> Doubles:
        """Beyond the curve, for one guess in each of these contexts."""
        return contexts * (self._costs.guess_context_token_seconds * self._speed)

    def observe(self, tokens: int, expected: float, seconds: float) -> None:
        surprise = min(max(math.log(seconds / expected), -_MOST_SURPRISE), _MOST_SURPRISE)
        self._speed *= math.exp(_DRIFT_RATE * surprise)
        self._seconds += (self._measured - self._seconds) * _RETURN_RATE
        above = int(self._tokens.searchsorted(tokens))
        share = (tokens - self._tokens[above - 1]) / (self._tokens[above] - self._tokens[above - 1]) if above else 1.0
        self._seconds[above] *= math.exp(_SHAPE_RATE * surprise * (1 if above == len(self._tokens) - 1 else share))
        self._seconds[above - 1] *= math.exp(_SHAPE_RATE * surprise * (1 - share))


class FixedPrice(Curve):
    """Every step costs the same, and experience changes nothing."""

    def __init__(self, seconds: float) -> None:
        super().__init__(StepCosts([1, _LARGEST_STEP - 1], [seconds] * 2, 0.0, 0.0))

    def observe(self, tokens: int, expected: float, seconds: float) -> None:
        pass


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

    def choose(self, chances: NDArray[np.float32], counts: NDArray[np.int64]) -> Choice:
        """The likeliest nodes of all trees, as many as give the most profit. `chances` has the roots first."""
        trees, nodes = (np.arange(1, chances.shape[1]) <= counts[:, None]).nonzero()
        own, tolls = chances[trees, nodes + 1], self._tolls[trees]
        order = (self.worth * tolls - own).argsort(kind="stable")[: self._spare]
        gains, sizes = own[order].cumsum(), self.tokens + np.arange(1, len(order) + 1)
        seconds = self._curve.seconds(sizes, self._context) + tolls[order].cumsum()
        profits = gains - self.worth * (seconds - self.plain_seconds)
        if not len(order) or profits[best := int(profits.argmax())] <= 0:
            return Choice(np.zeros_like(counts), 0.0, self.plain_seconds, 0.0)
        counts = np.bincount(trees[order[: best + 1]], minlength=len(counts))
        return Choice(counts, float(gains[best]), float(seconds[best]), float(profits[best]))
