"""Programs: lists of kernel calls with their arguments bound, and the team of threads that replays them natively."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import layout
from headrace.backends.cpu.library import ELEMENTS, Signature, link


class Fixed(tuple[int, ...]):
    """Numbers that a kernel is compiled for."""


Argument = NDArray[Any] | int | float | Fixed | None  # a kernel's branches on None are decided as it is compiled

_ELEMENT_NAMES = {dtype: name for name, dtype in ELEMENTS.items()}
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def counter(value: int = 0) -> NDArray[np.int64]:
    """A number that kernels read when they run, not when they are bound."""
    return np.array([value], np.int64)


class Call:
    """A kernel over `ceil(rows / grain) * across` items. Arrays are passed by address."""

    def __init__(self, kernel: str, rows: NDArray[np.int64], grain: int, across: int, /, **arguments: Argument) -> None:
        self.signature = Signature(kernel, tuple((name, _kind(value)) for name, value in arguments.items()))
        self.rows, self.grain, self.across = rows, grain, across
        self.words = np.zeros(len(arguments), np.int64)
        self._places = {name: place for place, name in enumerate(arguments)}
        self.arguments: dict[str, Argument] = {}  # keeps the arrays alive
        self.rebind(**arguments)

    def rebind(self, **arguments: Argument) -> None:
        """Give some arguments new values of the same kind."""
        self.arguments |= arguments
        for name, value in arguments.items():
            if value is None or isinstance(value, Fixed):
                continue
            words = self.words.view(np.float64) if isinstance(value, float) else self.words
            words[self._places[name]] = value.ctypes.data if isinstance(value, np.ndarray) else value


def lone_kernels(call: Call, *names: str) -> list[Callable[[], None]]:
    """These functions of the call's module on the call's arguments, each as one item on the calling thread."""
    signatures = [Signature(f"{call.signature.module}.{name}", call.signature.arguments) for name in names]
    addresses = link(signatures, len(names))
    return [partial(_Kernel(addresses[signature]), 0, 0, call.words.ctypes.data) for signature in signatures]


def mapped_bytes(calls: Sequence[Call]) -> int:
    """Of all the memory that the calls can touch. Arrays that are views of one allocation count it once."""
    arrays = (value for call in calls for value in call.arguments.values() if isinstance(value, np.ndarray))
    wholes = {id(whole): whole for array in arrays if isinstance(whole := array.base, np.ndarray)}
    return sum(whole.nbytes for whole in wholes.values())


def _kind(value: Argument) -> str | tuple[int, ...]:
    if value is None or isinstance(value, Fixed):
        return "none" if value is None else tuple(value)
    if isinstance(value, np.ndarray):
        return _ELEMENT_NAMES[value.dtype]
    return "float" if isinstance(value, float) else "int"


class Program:
    def __init__(self, calls: Sequence[Call], addresses: dict[Signature, int], threads: int) -> None:
        self.calls = calls
        rows = [(addresses[c.signature], c.words.ctypes.data, c.rows.ctypes.data, c.grain, c.across) for c in calls]
        self.table = np.array(rows, layout.CALL)
        self.counters = layout.zeros((len(calls) * (threads + 1), layout.LINE_WORDS), np.int64)
        self.description = np.array([self.table.ctypes.data, len(calls), self.counters.ctypes.data, threads])


class Team:
    """The calling thread and `threads - 1` helpers. Helpers spin for a moment after a job, and then sleep."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._words = layout.zeros(layout.TEAM_WORDS, np.int64)
        self._entry = Call("team.take_part", counter(), 1, 1, words=self._words)
        self._arguments = self._entry.words.ctypes.data
        self._jobs = itertools.count(1)
        self._alarms: list[threading.Event] = []
        self._closed = False

    def prepare(self, *programs: Sequence[Call]) -> list[Program]:
        """Compile or load the kernels of these lists of calls, all at once."""
        addresses = link((call.signature for call in itertools.chain([self._entry], *programs)), self.threads)
        self._take_part = _Kernel(addresses[self._entry.signature])
        for thread in range(len(self._alarms) + 1, self.threads):
            self._alarms.append(alarm := threading.Event())
            threading.Thread(target=self._help, args=(thread, alarm), name=f"headrace-{thread}", daemon=True).start()
        return [Program(calls, addresses, self.threads) for calls in programs]

    def start(self, program: Program) -> None:
        """Set the helpers going. `finish` must follow."""
        program.counters[:, 0] = 0
        self._words[layout.CALLS : layout.THREADS + 1] = program.description
        self._take_part(next(self._jobs), 0, self._arguments)
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()

    def finish(self) -> None:
        self._take_part(0, 0, self._arguments)

    def run(self, program: Program) -> None:
        self.start(program)
        self.finish()

    def close(self) -> None:
        self._closed = True
        if self._words[layout.OPEN_JOB]:  # helpers may still be using the program's memory
            self.finish()
        for alarm in self._alarms:
            alarm.set()

    def _help(self, thread: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            if self._closed:
                return
            self._take_part(0, thread, self._arguments)
