"""Replays prepared calls on all threads, with no Python between layers.

Numba's own thread pools are either not thread-safe or not fork-safe, so these are plain threads that leave the
interpreter for a whole frame. A phase ends when its jobs are done, not when every thread has arrived, so a thread
that the system has put to sleep holds nobody up.
"""

import ctypes
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from minidet.kernels.cores import usable_cores
from minidet.kernels.cpu import llvm
from minidet.kernels.cpu.compiler import Function, routine
from minidet.kernels.cpu.llvm import Value, unrolled
from minidet.kernels.cpu.workspace import REGION_SHIFT, SCRATCH, SHARED, SLACK, Phase, Workspace, aligned_zeros, cut
from minidet.kernels.records import Array

CALL_WORDS = 21  # an address and up to 20 arguments
LINE = 16  # counters lie two cache lines apart
PATIENCE = 4000  # looks at a counter before the core is offered to another thread

_yield = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value


@unrolled
def _add(counters: Any, index: Any, amount: Any) -> Value:
    return llvm.atomic_add(counters + index, amount)


@unrolled
def _read(counters: Any, index: Any) -> Value:
    return llvm.atomic_read(counters + index)


@unrolled
def _call(address: Any) -> None:
    llvm.call_address(address, [])


@unrolled
def _call_relocated(calls: Any, index: Any, shifts: Any) -> None:
    words = [calls[index * CALL_WORDS + word] for word in range(CALL_WORDS)]
    # The region is rounded to the nearest, so that small negative numbers stay as they are.
    llvm.call_address(words[0], [word + shifts[(word + SCRATCH // 2) >> REGION_SHIFT] for word in words[1:]])


@routine("void(i8[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8, i8, i8, i8)")
def replay() -> Function:
    def run(
        calls: Array,
        jobs: Array,
        phases: Array,
        counters: Array,
        shifts: Array,
        me: int,
        threads: int,
        pause: int,
        tick: int,
    ) -> None:
        for phase in range(len(phases) - 1):
            first, count = phases[phase], phases[phase + 1] - phases[phase]
            done, finished = phase * (threads + 1) * LINE, 0
            # A thread starts on its own share, whose rows it wrote in the layer before, and then helps the others.
            for turn in range(threads):
                owner = (me + turn) % threads
                claimed = done + (1 + owner) * LINE
                start, end = (count * owner + threads - 1) // threads, (count * (owner + 1) + threads - 1) // threads
                while start + _read(counters, claimed) < end:
                    job = start + _add(counters, claimed, 1)
                    if job < end:
                        for call in range(jobs[first + job], jobs[first + job + 1]):
                            _call_relocated(calls, call, shifts)
                        finished += 1
            if finished:
                _add(counters, done, finished)
            looks = 0
            while _read(counters, done) < count:
                looks += 1
                if looks > PATIENCE:
                    _call(pause)
            if tick:
                _call(tick)

    return run


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "minidet")


def helpers(threads: int) -> ThreadPoolExecutor:
    """The threads that work beside the caller. A forked child inherits none, so each process has its own."""
    return _pool(os.getpid(), max(1, threads - 1))


def in_parallel(code: Function, arguments: tuple[Any, ...], count: int, cycles: float) -> None:
    """Calls code(*arguments, first, last) over 0..count, on all cores if the work is worth waking them for."""
    threads = usable_cores() if cycles > 500_000 else 1
    own, *others = cut(count, threads)
    started = [helpers(threads).submit(code, *arguments, *share) for share in others]
    code(*arguments, *own)
    for future in started:
        future.result()


class Schedule:
    def __init__(self, phases: Sequence[Phase], workspace: Workspace):
        jobs = [job for phase in phases for job in phase]
        padding = (0,) * CALL_WORDS
        self._calls = np.array([call + padding[len(call) :] for job in jobs for call in job], np.int64).ravel()
        self._jobs = np.cumsum([0, *map(len, jobs)], dtype=np.int64)
        self._phases = np.cumsum([0, *map(len, phases)], dtype=np.int64)
        self._workspace = workspace
        self._threads = min(workspace.threads, max(map(len, phases), default=1))
        private = workspace.extent[SCRATCH] + SLACK
        self._memory = aligned_zeros(workspace.extent[SHARED] + SLACK + self._threads * private)
        shared = self._memory.ctypes.data
        scratch = shared + workspace.extent[SHARED] + SLACK
        self._shifts = [[0, scratch + me * private - SCRATCH, shared - SHARED] for me in range(self._threads)]

    def run(self, *arguments: Array, phases: tuple[int, int] | None = None, tick: int = 0) -> None:
        """Runs all phases, or a range of them. One caller at a time."""
        bounds = self._phases[phases[0] : phases[1] + 1] if phases else self._phases
        # Fresh counters, so that a helper who wakes after the frame is over finds nothing left to claim.
        counters = np.zeros(len(bounds) * (self._threads + 1) * LINE, np.int64)
        given = [array.ctypes.data - ((3 + index) << REGION_SHIFT) for index, array in enumerate(arguments)]
        shifts = np.array([own + given for own in self._shifts], np.int64)
        run, shared = replay(), (self._calls, self._jobs, bounds, counters)
        try:
            for me in range(1, self._threads):
                helpers(self._workspace.threads).submit(run, *shared, shifts[me], me, self._threads, YIELD_ADDRESS, 0)
        finally:  # even after Ctrl-C: a helper that has started must not outlive the arrays that it writes
            run(*shared, shifts[0], 0, self._threads, YIELD_ADDRESS, tick)

    def timed(self, phases: tuple[int, int]) -> list[float]:
        """Runs the phases, and returns the clock at the start and after each."""
        stamps: list[float] = []
        tick = ctypes.CFUNCTYPE(None)(lambda: stamps.append(time.perf_counter()))
        tick()
        self.run(phases=phases, tick=ctypes.cast(tick, ctypes.c_void_p).value or 0)
        return stamps
