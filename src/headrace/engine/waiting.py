"""The order in which waiting requests are admitted: longest cached prefix first, but nobody waits for ever."""

import enum
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from headrace.engine.request import Request

WINDOW = 128  # only the oldest are ranked, so a long queue costs no more than a short one
PATIENCE = 32  # once so many have passed a request, it goes next, and room is saved for it
_MOST_REFUSALS = 8  # in one round; by then the pool is as good as full


class Admission(enum.Enum):
    SEATED = enum.auto()
    NO_ROOM = enum.auto()
    NO_SLOT = enum.auto()  # for its adapter; requests for others may still fit
    PREFIX_COMING = enum.auto()  # another request is computing it; passing this one costs it nothing


class WaitingQueue:
    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()
        self._prioritised: OrderedDict[Request, None] = OrderedDict()  # ranked even from outside the window

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        self._requests[request] = None
        if request.spec.priority > 0:
            self._prioritised[request] = None

    def put_back(self, request: Request) -> None:
        """A preempted request has had its wait."""
        self.add(request)
        self._requests.move_to_end(request, last=False)
        request.overtaken = PATIENCE

    def remove(self, request: Request) -> None:
        del self._requests[request]
        self._prioritised.pop(request, None)

    def admit(self, cached_pages: Callable[[Request], int], offer: Callable[[Request], Admission], seats: int) -> None:
        """Offer each request one of the seats in turn, and drop those that take one."""
        offered: set[Request] = set()
        refusals = 0

        def rank(request: Request) -> tuple[int, ...]:
            return (0,) if request.overtaken >= PATIENCE else (1, -request.spec.priority, -cached_pages(request))

        while window := self._window(offered):
            offered.update(window)
            for request in sorted(window, key=rank):
                admission = offer(request)
                refusals += admission is Admission.NO_ROOM
                is_refused = admission in (Admission.NO_ROOM, Admission.NO_SLOT)
                if is_refused and (request.overtaken >= PATIENCE or refusals == _MOST_REFUSALS):
                    return
                if admission is Admission.SEATED:
                    for older in itertools.islice(
                        itertools.takewhile(partial(operator.is_not, request), self._requests), WINDOW
                    ):
                        older.overtaken += 1
                    self.remove(request)
                    if not (seats := seats - 1):
                        return

    def _window(self, offered: set[Request]) -> dict[Request, None]:
        oldest = itertools.islice(self._requests, WINDOW), itertools.islice(self._prioritised, WINDOW)
        return dict.fromkeys(request for request in itertools.chain(*oldest) if request not in offered)
