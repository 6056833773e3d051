"""The threads that help a caller through a frame.

Numba's own pools are either not thread-safe or not fork-safe. These are plain threads that leave the interpreter, and
watch a shared board for a moment after each job, because waking a thread costs more than a small layer does.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from minidet.kernels.cores import usable_cores
from minidet.kernels.cpu import llvm
from minidet.kernels.cpu.compiler import Function, helper, routine
from minidet.kernels.cpu.llvm import INT64, Value, lift, unrolled
from minidet.kernels.cpu.workspace import cut
from minidet.kernels.records import Array

# The board. TICKET is odd while a job is open, and INSIDE counts the helpers who may be touching its memory.
TICKET, CODE, ARGUMENT, THREADS, INSIDE = 0, 1, 2, 3, 16
PATIENCE = 4000  # looks at a counter before the core is offered to another thread
LINGER = PATIENCE + 2000  # looks before a helper goes to sleep: about a millisecond

_libc: Any = ctypes.CDLL("kernel32") if sys.platform == "win32" else ctypes.PyDLL(None)
YIELD = ctypes.cast(_libc.SwitchToThread if sys.platform == "win32" else _libc.sched_yield, ctypes.c_void_p).value


@unrolled
def add_to(counters: Any, index: Any, amount: Any) -> Value:
    return llvm.atomic_add(counters + index, amount)


@unrolled
def read_from(counters: Any, index: Any) -> Value:
    return llvm.atomic_read(counters + index)


@unrolled
def call(address: Any, first: Any = 0, second: Any = 0, third: Any = 0) -> None:
    llvm.call_address(address, [lift(argument, INT64) for argument in (first, second, third)])


@helper
def wait(looks: int, pause: int) -> int:
    if looks > PATIENCE:
        call(pause)
    return looks + 1


@routine("i8(i8[::1], i8, i8, i8, i8, i8)")
def attend() -> Function:
    """Role -1 opens a job. Role 0, the caller, works on it and closes it. The others help while jobs keep coming."""

    def run(board: Array, role: int, code: int, argument: int, threads: int, pause: int) -> int:
        served = looks = 0
        if role < 0:
            board[CODE], board[ARGUMENT], board[THREADS] = code, argument, threads
            add_to(board, TICKET, 1)
        elif role == 0:
            call(code, argument, 0, threads)
            add_to(board, TICKET, read_from(board, TICKET) & 1)
            while read_from(board, INSIDE):
                looks = wait(looks, pause)
        while role > 0 and looks < LINGER:
            ticket: Any = read_from(board, TICKET)
            if ticket & 1 and ticket != served:
                add_to(board, INSIDE, 1)
                if read_from(board, TICKET) == ticket and role < board[THREADS]:
                    call(board[CODE], board[ARGUMENT], role, board[THREADS])
                    looks = 0
                add_to(board, INSIDE, -1)
                served = ticket
            looks = wait(looks, pause)
        return served

    return run


class Crew:
    def __init__(self) -> None:
        self._board, self._alone = np.zeros(32, np.int64), np.zeros(32, np.int64)
        self._busy, self._attend = threading.Lock(), attend()
        self._helpers: list[threading.Thread] = []
        self._asleep: dict[int, Callable[[], None]] = {}
        self._avoided = -1

    def _help(self, role: int) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            served = self._attend(self._board, role, 0, 0, 0, YIELD)
            self._asleep[role] = bell.release
            ticket = self._board[TICKET]
            if not (ticket & 1 and ticket != served and self._asleep.pop(role, None)):  # a job came as we dozed off
                bell.acquire()

    def _keep_apart(self) -> None:
        """Linux likes to wake a thread on its waker's core, and can take a second to part two that spin there."""
        if sys.platform == "linux" and (core := _libc.sched_getcpu()) != self._avoided:
            self._avoided, allowed = core, os.sched_getaffinity(0)
            with suppress(OSError):
                for thread in self._helpers:
                    os.sched_setaffinity(thread.native_id or 0, allowed - {core} or allowed)

    def run(self, code: int, argument: int, threads: int) -> None:
        """Calls code(argument, me, threads) on this thread, and on any of threads - 1 others that are free in time."""
        if threads == 1 or self._busy.locked():
            self._attend(self._alone, 0, code, argument, 1, YIELD)
            return
        with self._busy:
            while len(self._helpers) < threads - 1:
                thread = threading.Thread(target=self._help, args=[len(self._helpers) + 1], name="minidet", daemon=True)
                thread.start()
                self._helpers.append(thread)
                self._avoided = -1
            self._keep_apart()
            try:
                self._attend(self._board, -1, code, argument, threads, YIELD)
                for role in range(1, threads):
                    if wake := self._asleep.pop(role, None):
                        wake()
            finally:  # even after Ctrl-C: a helper must not outlive the arrays that it writes
                self._attend(self._board, 0, code, argument, threads, YIELD)


@cache
def crew_of(process: int) -> Crew:
    """A forked child inherits no threads, so each process has its own."""
    return Crew()


def in_parallel(code: Function, arguments: tuple[Any, ...], count: int, cycles: float) -> None:
    """Calls a routine as code(*arguments, first, last) over 0..count, on all cores if the work is worth it."""
    if cycles < 1e6:
        code(*arguments, 0, count)
        return
    own, *others = cut(count, min(usable_cores(), int(cycles / 5e5)))
    with ThreadPoolExecutor(max(1, len(others))) as pool:
        started = [pool.submit(code, *arguments, *share) for share in others]
        code(*arguments, *own)
    for future in started:
        future.result()
