"""Replays prepared calls on all threads, with no Python between layers.

A phase ends when its jobs are done, not when every thread has arrived, so a thread that is late holds nobody up.
"""

import ctypes
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidet.kernels.cpu import llvm
from minidet.kernels.cpu.compiler import Function, Ints, kernel
from minidet.kernels.cpu.crew import YIELD, add_to, call, crew_of, read_from, wait
from minidet.kernels.cpu.llvm import INT64, unrolled
from minidet.kernels.cpu.workspace import REGION_SHIFT, SCRATCH, SHARED, SLACK, Phase, Workspace, aligned_zeros
from minidet.kernels.records import Array

CALL_WORDS = 24  # an address and its arguments
LINE = 16  # counters lie two cache lines apart
REGIONS = 64  # none, SCRATCH, SHARED and the arguments


@unrolled
def _table(address: Any) -> Any:
    return llvm.emit("inttoptr", address, INT64.as_pointer())


@unrolled
def _call_relocated(calls: Any, index: Any, shifts: Any) -> None:
    words = [calls[index * CALL_WORDS + word] for word in range(CALL_WORDS)]
    # The region is rounded to the nearest, so that small negative numbers stay as they are.
    llvm.call_address(words[0], [word + shifts[(word + SCRATCH // 2) >> REGION_SHIFT] for word in words[1:]])


@kernel
def replay() -> Function:
    def run(plan: Ints, me: int, threads: int) -> None:
        calls, jobs, phases, counters = _table(plan[0]), _table(plan[1]), _table(plan[2]), _table(plan[3])
        shifts, pause, tick = _table(plan[4]) + me * REGIONS, plan[5], plan[8]
        for phase in range(plan[6], plan[7]):
            first, count = phases[phase], phases[phase + 1] - phases[phase]
            done, finished, looks = phase * (threads + 1) * LINE, 0, 0
            # A thread starts on its own share, whose rows it wrote in the layer before, and then helps the others.
            for turn in range(threads):
                owner = (me + turn) % threads
                claimed = done + (1 + owner) * LINE
                start, end = (count * owner + threads - 1) // threads, (count * (owner + 1) + threads - 1) // threads
                while start + read_from(counters, claimed) < end:
                    job = start + add_to(counters, claimed, 1)
                    if job < end:
                        for index in range(jobs[first + job], jobs[first + job + 1]):
                            _call_relocated(calls, index, shifts)
                        finished += 1
            if finished:
                add_to(counters, done, finished)
            while read_from(counters, done) < count:
                looks = wait(looks, pause)
            if tick and me == 0:
                call(tick)

    return run


class Schedule:
    def __init__(self, phases: Sequence[Phase], workspace: Workspace):
        jobs = [job for phase in phases for job in phase]
        padding = (0,) * CALL_WORDS
        self._workspace, self._all = workspace, (0, len(phases))
        self._threads = threads = min(workspace.threads, max(map(len, phases), default=1))
        private = workspace.extent[SCRATCH] + SLACK
        self._memory = aligned_zeros(workspace.extent[SHARED] + SLACK + threads * private)
        shared, self._shifts = self._memory.ctypes.data, np.zeros((threads, REGIONS), np.int64)
        self._shifts[:, 1] = shared + workspace.extent[SHARED] + SLACK + np.arange(threads) * private - SCRATCH
        self._shifts[:, 2] = shared - SHARED
        self._counters = np.zeros(len(phases) * (threads + 1) * LINE, np.int64)
        self._tables = (
            np.array([call + padding[len(call) :] for job in jobs for call in job], np.int64),
            np.cumsum([0, *map(len, jobs)], dtype=np.int64),
            np.cumsum([0, *map(len, phases)], dtype=np.int64),
            self._counters,
            self._shifts,
        )
        self._plan = np.array([*(table.ctypes.data for table in self._tables), YIELD, 0, 0, 0], np.int64)
        self._job = (replay(), self._plan.ctypes.data)

    def run(self, *arguments: Array, phases: tuple[int, int] | None = None, tick: int = 0) -> None:
        """Runs all phases, or a range of them. One caller at a time."""
        self._plan[6], self._plan[7] = phases or self._all
        self._plan[8] = tick
        self._counters.fill(0)
        for region, array in enumerate(arguments, 3):
            self._shifts[:, region] = array.ctypes.data - (region << REGION_SHIFT)
        crew_of(os.getpid()).run(*self._job, self._threads)

    def timed(self, phases: tuple[int, int]) -> list[float]:
        """Runs the phases, and returns the clock at the start and after each."""
        stamps: list[float] = []
        tick = ctypes.CFUNCTYPE(None)(lambda: stamps.append(time.perf_counter()))
        tick()
        self.run(phases=phases, tick=ctypes.cast(tick, ctypes.c_void_p).value or 0)
        return stamps
