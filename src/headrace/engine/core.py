"""The engine's loop, one turn at a time. It never runs ahead of the device, so every feature sees settled state."""

from collections.abc import Callable

import numpy as np

from headrace.engine.commit import Progress, commit
from headrace.engine.guessing import Drafter
from headrace.engine.messages import Output, State, Submit
from headrace.engine.reports import report, take_output
from headrace.engine.request import Guide, Request
from headrace.engine.sampling import draw
from headrace.engine.scheduler import Capacity, Scheduler
from headrace.engine.step import Backend


class Core:
    def __init__(
        self, backend: Backend, capacity: Capacity, send: Callable[[list[Output]], None], drafter: Drafter | None = None
    ) -> None:
        self.scheduler = Scheduler(capacity, backend, drafter)
        self._backend, self._drafter = backend, drafter
        self._send = send
        self._requests: dict[int, Request] = {}
        self._unreported: Progress | None = None
        self._steps = self._computed_tokens = self._guesses = self._draws = self._drawn_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._unreported)

    def submit(self, spec: Submit, guide: Guide | None = None) -> None:
        request = self._requests[spec.id] = Request(spec, guide, self.scheduler.capacity.sparse_from)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """End a request now. One that has just ended by itself is left alone."""
        if request := self._requests.pop(request_id, None):
            self._report()
            self.scheduler.remove(request)
            self._send([take_output(request, "abort")])

    def turn(self) -> None:
        scheduler, backend = self.scheduler, self._backend
        batch = scheduler.plan()
        if batch is None:
            self._report()
            return
        backend.forward(batch.step)
        self._report()
        scheduler.catch_up()
        top_guesses = self._drafter.top_guesses if self._drafter else 0
        draws, samples = draw(scheduler.state, batch, backend, scheduler.capacity, top_guesses)
        self._unreported = progress = commit(scheduler.state, batch, draws, samples, backend)
        if self._drafter:
            self._drafter.learn(scheduler.state, batch, samples, progress.forced_counts)
        scheduler.retire(batch, [self._requests.pop(request.spec.id) for request in progress.finished])
        self._steps += 1
        self._computed_tokens += len(batch.step.tokens)
        self._guesses += sum(count for _, count in progress.guesses)
        self._draws += sum(len(rows) for _, rows in progress.generated[:1])
        self._drawn_tokens += sum(len(rows) for _, rows in progress.generated)

    def flush(self) -> None:
        self.scheduler.cache.flush()
        if self._drafter:
            self._drafter.forget()

    def state(self) -> State:
        scheduler, cache = self.scheduler, self.scheduler.cache
        rows = scheduler.state
        used = {
            page for row in np.flatnonzero(rows.requests) for page in rows.pages[row, : rows.page_count[row]].tolist()
        }
        return State(
            running_requests=len(scheduler.running),
            waiting_requests=len(scheduler.waiting),
            free_pages=cache.free_pages,
            cached_pages=cache.cached_pages,
            used_pages=len(used),
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            guesses=self._guesses,
            avg_spec_accept_length=self._drawn_tokens / max(self._draws, 1),
        )

    def _report(self) -> None:
        progress, self._unreported = self._unreported, None
        if progress and (outputs := report(progress)):
            self._send(outputs)
