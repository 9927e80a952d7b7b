"""Progress and log lines. Both go to standard error, so that standard output holds only results."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 0.75  # work that ends sooner shows nothing
_LINE_SECONDS = 5.0


def configure_logging(level: str | None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("headrace")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel((level or "warning").upper())


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; in a log, a line every few seconds."""
    due, done = time.monotonic() + _QUIET_SECONDS, 0
    show: Callable[[int], None] | None = None

    def advance(count: int) -> None:
        nonlocal due, done, show
        done += count
        if show:
            show(done)
        elif time.monotonic() >= due and done < total:
            if sys.stderr.isatty():
                show = cleanup.enter_context(_bar(title, total, done))
            else:
                print(f"{title}: {done}/{total}", file=sys.stderr, flush=True)
                due = time.monotonic() + _LINE_SECONDS

    with contextlib.ExitStack() as cleanup:
        yield advance


@contextlib.contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total, completed=done)
        yield lambda done: progress.update(task, completed=done)
