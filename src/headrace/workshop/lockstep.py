"""Driving a back end directly, as rank 0 and with no scheduler."""

import asyncio
import contextlib
import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from headrace.backends.setup import Opened
from headrace.engine.batch import pack
from headrace.engine.commit import commit
from headrace.engine.messages import Submit
from headrace.engine.request import Request, Rows
from headrace.engine.sampling import draw
from headrace.engine.scheduler import Capacity
from headrace.engine.step import Samples
from headrace.errors import EngineError, InputError
from headrace.frontend.engines import Engines
from headrace.frontend.sources import Sources
from headrace.worker import load

log = logging.getLogger(__name__)


@contextlib.contextmanager
def leading(sources: Sources) -> Iterator[Opened]:
    """Rank 0 in this process, and the machine's other ranks in their own."""
    engines, done = Engines(sources), Future[None]()
    supervisor = threading.Thread(target=asyncio.run, args=(_supervise(engines, done),))
    supervisor.start()
    try:
        opened = load(sources.options, sources.folder, engines.placements[0], give_up=_give_up)
        with contextlib.closing(opened.backend):
            yield opened
            if opened.ranks:
                opened.ranks.dismiss()
    finally:
        done.set_result(None)
        supervisor.join()


async def _supervise(engines: Engines, done: Future[None]) -> None:
    async with contextlib.aclosing(engines):
        await engines.start(only_followers=True)
        finished = asyncio.wrap_future(done)
        reasons: list[asyncio.Future[Any]] = [finished, asyncio.ensure_future(engines.ended.wait())]
        await asyncio.wait(reasons, return_when=asyncio.FIRST_COMPLETED)
        if engines.failure:  # rank 0 usually meets the same fault and says so; if not, it would wait for the lost rank
            await asyncio.wait([finished], timeout=3)
            if not finished.done():
                _give_up(str(engines.failure))
        await finished


def _give_up(reason: str) -> None:
    log.error("%s", reason)
    os._exit(1)


class Lockstep:
    """Requests that advance in lockstep, on pages that are dealt out in advance."""

    def __init__(self, opened: Opened, specs: Sequence[Submit]) -> None:
        self._backend, self._capacity = opened.backend, opened.capacity
        longest = max(len(spec.prompt) + spec.max_tokens for spec in specs)
        pages = pages_each(self._capacity, len(specs), longest)
        self.state = Rows(len(specs), longest, self._capacity.page_size)
        for row, spec in enumerate(specs):
            self.state.seat(
                Request(spec, None, self._capacity.sparse_from), list(range(row * pages, (row + 1) * pages)), computed=0
            )

    def advance(self, most_tokens: int | None = None) -> list[Samples]:
        """Compute every row's known tokens, or so many of them, in as few steps as the back end allows."""
        state, results = self.state, []
        pending = np.minimum(state.known - state.computed, most_tokens or state.known)
        while pending.any():
            counts = np.clip(self._capacity.step_tokens - (pending.cumsum() - pending), 0, pending).astype(np.int32)
            batch = pack(state, np.flatnonzero(counts), counts[counts > 0])
            self._backend.forward(batch.step)
            draws, samples = draw(state, batch, self._backend, self._capacity)
            results.append(samples)
            if "error" in commit(state, batch, draws, samples, self._backend).finished.values():
                raise EngineError("The model's logits are not numbers.")
            pending -= counts
        return results


def pages_each(capacity: Capacity, size: int, length: int) -> int:
    pages = math.ceil(length / capacity.page_size)
    for flag, needed, limit in (
        ("--context-length", length, capacity.context_length),
        ("--max-running-requests", size, capacity.max_running_requests),
        ("--max-total-tokens", size * pages * capacity.page_size, capacity.pages * capacity.page_size),
    ):
        if needed > limit:
            raise InputError(f"A batch of {size} x {length} tokens needs {flag} {needed}, and it is {limit}.")
    return pages
