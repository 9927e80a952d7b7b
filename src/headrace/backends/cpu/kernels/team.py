"""How threads replay a program.

Each thread has a contiguous share of a call's items, so it streams through memory, and then helps with the others'
shares. A call ends when its items are done, not when every thread has arrived. A thread that wakes late, or that the
system gives to another process, therefore holds up nothing but the item in its hands.
"""

import platform
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from headrace.backends.cpu.kernels.pointers import I64, Generated, Pointer, PointerType, kernel, pointer_to
from headrace.backends.cpu.layout import BUSY_HELPERS, CALL, CALL_COUNT, CALLS, COUNTERS, LINE_WORDS, OPEN_JOB, THREADS

_SPINS_PER_YIELD = 256
_IDLE_SPINS = 1 << 17  # a few milliseconds: longer than the host's work between two steps
_PAUSE = "pause" if platform.machine().lower() in ("x86_64", "amd64") else "isb"

_words, _calls = pointer_to(np.int64), pointer_to(CALL)
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


class Team(NamedTuple):
    words: Pointer


@intrinsic
def _fetch_add(_: Any, word: PointerType, amount: Any) -> Generated:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", builder.bitcast(args[0], I64.as_pointer()), args[1], "seq_cst")

    return types.int64(word, types.int64), emit


@intrinsic
def _read(_: Any, word: PointerType) -> Generated:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(builder.bitcast(args[0], I64.as_pointer()), "seq_cst", 8)

    return types.int64(word), emit


@intrinsic
def _pause(_: Any) -> Generated:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), _PAUSE, "", [], side_effect=True)

    return types.void(), emit


@intrinsic
def _invoke(_: Any, function: Any, item: Any, thread: Any, arguments: Any) -> Generated:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@kernel
def _relax(spins: int) -> int:
    _pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        _sched_yield()
    return spins + 1


@kernel
def _replay(words: Pointer, thread: int) -> None:
    threads = words[THREADS]
    for index in range(words[CALL_COUNT]):
        call = _calls(words[CALLS])[index]
        items = -(-_words(call.rows)[0] // call.grain) * call.across
        # One counter of claimed items for each thread's share, and then one of finished items.
        claimed = _words(words[COUNTERS]) + index * (threads + 1) * LINE_WORDS
        finished = claimed + threads * LINE_WORDS
        for turn in range(threads):
            if _read(finished) >= items:
                break
            share = (thread + turn) % threads
            first, end = -(-items * share // threads), -(-items * (share + 1) // threads)
            done = 0
            for _ in range(first, end):
                item = first + _fetch_add(claimed + share * LINE_WORDS, 1)
                if item >= end:
                    break
                _invoke(call.function, item, thread, call.arguments)
                done += 1
            if done:
                _fetch_add(finished, done)
        spins = 0
        while _read(finished) < items:
            spins = _relax(spins)


@kernel
def take_part(action: int, thread: int, a: Team) -> None:
    """Thread 0 opens job number `action`, or with 0 joins it and closes it. The others help until they are bored."""
    job, busy = a.words + OPEN_JOB, a.words + BUSY_HELPERS
    spins = 0
    if thread == 0 and action:
        _fetch_add(job, action)
    elif thread == 0:
        _replay(a.words, 0)
        _fetch_add(job, -_read(job))
        while _read(busy):  # the host is about to reuse the counters
            spins = _relax(spins)
    else:
        last = 0
        while spins < _IDLE_SPINS:
            spins = _relax(spins)
            seen = _read(job)
            if seen and seen != last:
                _fetch_add(busy, 1)
                if _read(job) == seen:
                    _replay(a.words, thread)
                _fetch_add(busy, -1)
                last, spins = seen, 0
