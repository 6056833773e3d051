"""Replays prepared calls on all threads, with no Python between layers.

A phase ends when its jobs are done, not when every thread has arrived, so a thread that is late holds nobody up.
"""

import ctypes
import os
import struct
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minidet.kernels.cpu.runtime.compiler import CALL_WORDS, Function, Ints, address_of, kernel
from minidet.kernels.cpu.runtime.threads import YIELD, atomic_add, atomic_read, call, pool_of, spin
from minidet.kernels.cpu.runtime.workspace import (
    FIRST_ARGUMENT,
    REGION_SHIFT,
    SCRATCH,
    SHARED,
    SLACK,
    Phase,
    Workspace,
    working_memory,
)
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.llvm import unrolled
from minidet.kernels.cpu.simd.vectors import integers_at
from minidet.kernels.records import Array

LINE = 16  # counters lie two cache lines apart
REGIONS = 127  # as many as a positive word has
MOST_ARRAYS = REGIONS - FIRST_ARGUMENT
# The words of a plan. The first four are the addresses of tables:
#   calls (calls, CALL_WORDS)        jobs: each one's first call        phases: each one's first job
#   shifts (threads, REGIONS): what to add to an address in each region
CALLS, JOBS, PHASES, SHIFTS, YIELD_CORE, FIRST_PHASE, LAST_PHASE, ON_PHASE_END, ARRAY_COUNT, ARRAYS = range(10)
COUNTERS = ARRAYS + REGIONS  # (phases, 1 + threads): the jobs that are done, then those claimed from each share


@unrolled
def _call_relocated(calls: Any, index: Any, shifts: Any) -> None:
    address, *words = (calls[index * CALL_WORDS + word] for word in range(CALL_WORDS))
    # The region is rounded to the nearest, so that small negative numbers stay as they are.
    llvm.call_address(address, [word + shifts[(word + SCRATCH // 2) >> REGION_SHIFT] for word in words])


@kernel
def replay() -> Function:
    """One thread's way through the phases of a plan."""

    def run(plan: Ints, me: int, threads: int) -> None:
        calls, jobs, phases = integers_at(plan[CALLS]), integers_at(plan[JOBS]), integers_at(plan[PHASES])
        counters, shifts = plan + COUNTERS, integers_at(plan[SHIFTS]) + me * REGIONS
        for index in range(plan[ARRAY_COUNT]):
            shifts[FIRST_ARGUMENT + index] = plan[ARRAYS + index] - ((FIRST_ARGUMENT + index) << REGION_SHIFT)
        for phase in range(plan[FIRST_PHASE], plan[LAST_PHASE]):
            first, count = phases[phase], phases[phase + 1] - phases[phase]
            done, finished, spins = phase * (threads + 1) * LINE, 0, 0
            # A thread starts on its own share, whose rows it wrote in the layer before, and then helps the others.
            for turn in range(threads):
                owner = (me + turn) % threads
                claimed = done + (1 + owner) * LINE
                start, end = (count * owner + threads - 1) // threads, (count * (owner + 1) + threads - 1) // threads
                while start + atomic_read(counters, claimed) < end:
                    job = start + atomic_add(counters, claimed, 1)
                    if job < end:
                        for index in range(jobs[first + job], jobs[first + job + 1]):
                            _call_relocated(calls, index, shifts)
                        finished += 1
            was_last = finished > 0 and atomic_add(counters, done, finished) + finished == count
            if plan[ON_PHASE_END]:  # counts as one more job, so that no thread goes on before the clock is read
                if was_last:
                    call(plan[ON_PHASE_END])
                    atomic_add(counters, done, 1)
                count += 1
            while atomic_read(counters, done) < count:
                spins = spin(spins, plan[YIELD_CORE])

    return run


class Schedule:
    def __init__(self, phases: Sequence[Phase], workspace: Workspace, borrowed: Array | None = None):
        jobs = [job for phase in phases for job in phase]
        self._workspace, self._all, self._replay = workspace, (0, len(phases)), replay()
        self._threads = threads = min(workspace.threads, max(map(len, phases), default=1))
        shared_bytes, private_bytes = workspace.extent[SHARED] + SLACK, workspace.extent[SCRATCH] + SLACK
        self.scratch = working_memory(shared_bytes + threads * private_bytes, borrowed)
        start, self._shifts = self.scratch.ctypes.data, np.zeros((threads, REGIONS), np.int64)
        self._shifts[:, SCRATCH >> REGION_SHIFT] = start + shared_bytes + np.arange(threads) * private_bytes - SCRATCH
        self._shifts[:, SHARED >> REGION_SHIFT] = start - SHARED
        self._tables = (
            np.frombuffer(b"".join([call for job in jobs for call in job]), np.int64),
            np.cumsum([0, *map(len, jobs)], dtype=np.int64),
            np.cumsum([0, *map(len, phases)], dtype=np.int64),
            self._shifts,
        )
        self._plan = (ctypes.c_int64 * (COUNTERS + len(phases) * (threads + 1) * LINE))(
            *map(address_of, self._tables), YIELD
        )

    def run(self, *arrays: Array, phases: tuple[int, int] | None = None, on_phase_end: int = 0) -> None:
        """Runs all phases, or a range of them. One caller at a time."""
        self.caller(len(arrays), phases, on_phase_end)(*map(address_of, arrays))

    def caller(self, arrays: int, phases: tuple[int, int] | None = None, on_phase_end: int = 0) -> Function:
        """`run`, as a function of so many arrays' addresses, with all else worked out."""
        # The padding zeroes the counters in the same call.
        words = struct.Struct(f"{ARRAYS + arrays - FIRST_PHASE}q{8 * (len(self._plan) - ARRAYS - arrays)}x")
        write = partial(words.pack_into, self._plan, 8 * FIRST_PHASE, *(phases or self._all), on_phase_end, arrays)
        threads, code, plan = self._threads, self._replay, ctypes.addressof(self._plan)

        def run(*addresses: int) -> None:
            write(*addresses)
            if threads == 1 or not pool_of(os.getpid()).run(code.address, plan, threads):
                code.positional(plan, 0, 1)

        return run

    def timed(self, phases: tuple[int, int]) -> list[float]:
        """Runs the phases, and returns the seconds that each took."""
        stamps: list[float] = []
        read_clock = ctypes.CFUNCTYPE(None)(lambda: stamps.append(time.perf_counter()))
        read_clock()
        self.run(phases=phases, on_phase_end=ctypes.cast(read_clock, ctypes.c_void_p).value or 0)
        return [*np.diff(stamps).tolist()]
