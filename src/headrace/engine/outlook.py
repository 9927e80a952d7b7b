"""Looking ahead at the pool, so that a request is admitted only if it is unlikely to be preempted.

Running requests all grow by a page in the same time, and give their pages back when they end. Reserving everyone's
final size would leave the pool half empty, and reserving nothing would compute the youngest twice.
"""

import numpy as np
from numpy.typing import NDArray

_LEARNING_RATE = 1 / 16


class ReplyLengths:
    """What replies that may stop by themselves have lately come to. One with no stop ids runs to its limit."""

    def __init__(self) -> None:
        self._typical = 0.0
        self._seen = 0

    def note(self, tokens: int) -> None:
        self._seen += 1
        self._typical += (tokens - self._typical) * max(1 / self._seen, _LEARNING_RATE)

    @property
    def typical(self) -> int:
        return round(self._typical)


class Outlook:
    def __init__(self, growth: NDArray[np.integer], returned: NDArray[np.integer]) -> None:
        """For each running request: the pages that it has yet to take, and those that its end will free today."""
        horizon = int(growth.max(initial=0)) + 2
        ended = np.bincount(growth + 1, minlength=horizon).cumsum()
        freed = np.bincount(growth + 1, returned, horizon).cumsum().astype(np.int64)
        # The pages needed beyond today's, after each further page of growth. The last entry holds from then on.
        self._demand = (len(growth) - ended) * np.arange(horizon) - freed

    def admit(self, pages: int, growth: int, available: int) -> bool:
        """Count in a request that takes `pages` of the available ones now, if the pool can carry it to its end."""
        demand = self._demand.take(np.arange(max(growth + 2, len(self._demand))), mode="clip")
        demand[: growth + 1] += pages + np.arange(growth + 1)
        if demand.max() > available:
            return False
        self._demand = demand - pages
        return True
