"""A back end turns a graph into a `Program`. Each is imported only when it is chosen."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidet.engine.graph import Graph, Node
from minidet.errors import InputError, MinidetError
from minidet.kernels.cores import usable_cores
from minidet.kernels.forking import preparing
from minidet.kernels.records import Array, record
from minidet.kernels.records.heads import Query
from minidet.kernels.records.resizing import Placement

PRECISIONS = ("strict", "fp32", "half")
MOST_THREADS = 1024


@record
class Step:
    """Nodes that run as one."""

    nodes: tuple[Node, ...]
    algorithm: str


@contextmanager
def timed(speed: dict[str, float], stage: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    speed[stage] = speed.get(stage, 0) + 1000 * (time.perf_counter() - started)


def joined_candidates(levels: Sequence[Array | None]) -> Array:
    """The rows that `decode` gave for each output map, where None stands for a map that is not finite."""
    finite = [rows for rows in levels if rows is not None]
    if len(finite) < len(levels):
        raise InputError("the network's outputs are not finite for this picture; check the weights and --preset")
    return np.concatenate([np.empty((0, 6), np.float32), *finite])


class Program(ABC):
    """A graph made ready for one device. It serves one caller at a time."""

    graph: Graph
    steps: list[Step]
    suppresses = False  # whether `detect` applies the query's NMS itself
    batch = 1  # the pictures that `detect_batch` likes to get at once

    def resized(self, graph: Graph) -> "Program | None":
        """The same network at another input size, sharing these packed weights, if the device packs any.

        It may share the working memory too, so the two must not run at once.
        """
        return None

    def spare(self) -> "Program | None":
        """A program that shares these weights and runs on its caller's thread alone, if the device gains by one."""
        return None

    @abstractmethod
    def forward(self, *inputs: Array) -> list[Array]:
        """Contiguous float32 (N,C,H,W) to the graph's outputs, laid out likewise."""

    @abstractmethod
    def detect(self, picture: Array, how: Placement, query: Query, speed: dict[str, float]) -> Array:
        """uint8 pixels, (H,W,3) in BGR or (H,W), to rows of x1, y1, x2, y2, score, class. Adds its times to `speed`.

        Raises `InputError` if the outputs are not finite. After a query with no heads, `read` gives them.
        """

    def detect_batch(
        self, pictures: Sequence[tuple[Array, Placement]], query: Query, speed: dict[str, float]
    ) -> list[Array | InputError]:
        """Like `detect` for each picture, which may all differ in size. A picture's error takes its place."""
        found: list[Array | InputError] = []
        for picture, how in pictures:
            try:
                found.append(self.detect(picture, how, query, speed))
            except InputError as error:
                found.append(error)
        return found

    @abstractmethod
    def load_input(self, x: Array) -> None:
        """Fills the input from one image, (1,C,H,W)."""

    @abstractmethod
    def run(self) -> None:
        """Runs the network on the loaded input."""

    @abstractmethod
    def read(self, name: str) -> Array:
        """A tensor as (1,C,H,W): an output after `run`, or what the latest step of `trace` wrote."""

    def peek(self, name: str) -> Array:
        """Like `read`, but it may be the working memory itself: read-only, and valid only until the next run."""
        return self.read(name)

    @abstractmethod
    def trace(self) -> Iterator[list[str]]:
        """Like `run`, step by step. Yields the names of the tensors that each step stored."""

    @abstractmethod
    def time_steps(self) -> list[float]:
        """Like `run`, and returns the seconds that each step took. A run may spoil the input."""

    def poison(self) -> None:  # noqa: B027
        """For tests: fills all working memory with NaN, which shows in the next result if a kernel relies on it."""


@record
class Target:
    """Where and how exactly to compute."""

    device: str = "cpu"
    precision: str = "fp32"
    threads: int | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|numpy|cuda(:\d+)?", str(self.device)):
            raise MinidetError(f"unknown device {self.device!r}; choose cpu, cuda, cuda:N or numpy")
        if self.precision not in PRECISIONS:
            raise MinidetError(f"unknown precision {self.precision!r}; choose from {', '.join(PRECISIONS)}")
        if self.threads is not None and self.threads not in range(1, MOST_THREADS + 1):
            raise MinidetError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {self.threads!r}")

    @property
    def thread_count(self) -> int:
        return int(self.threads or usable_cores())

    def check(self) -> None:
        """Fails at once if the device is not there."""
        if self.device == "cpu":
            with preparing:
                try:
                    import_module("minidet.kernels.cpu.simd.isa")
                except ValueError as error:  # MINIDET_ISA names none
                    raise MinidetError(str(error)) from None
        if self.device.startswith("cuda"):
            box_kernels(self.device)

    def prepare(self, graph: Graph, like: Program | None = None) -> Program:
        """`like` is the same network prepared for another input size, whose packed weights are then reused."""
        with preparing:
            self.check()
            return (like and like.resized(graph)) or self._new_program(graph)

    def prepare_block(self, graph: Graph) -> Callable[[bool], Callable[..., Array]]:
        """For a graph with one output. Given whether they are channels-last, a function of dense (N,C,H,W) arrays."""
        if self.device != "cpu":
            forward = self.prepare(graph).forward
            return lambda channels_last: lambda *maps: forward(*(x.copy() if channels_last else x for x in maps))[0]
        with preparing:
            self.check()
            from minidet.engine.backends.cpu_blocks import block_function
            from minidet.engine.backends.cpu_network import CpuNetwork, PackedWeights

            return cache(partial(block_function, CpuNetwork(graph, PackedWeights(self.precision)), self.thread_count))

    def _new_program(self, graph: Graph) -> Program:
        if self.device == "numpy":
            from minidet.engine.backends.reference import ReferenceProgram

            return ReferenceProgram(graph)
        if self.device == "cpu":
            from minidet.engine.backends.cpu import CpuProgram
            from minidet.engine.backends.cpu_network import CpuNetwork, PackedWeights

            return CpuProgram(CpuNetwork(graph, PackedWeights(self.precision)), self.thread_count)
        from minidet.engine.backends.cuda import CudaProgram

        return CudaProgram(graph, self.precision, self.device)


@cache
def box_kernels(device: str, threads: int | None = None) -> Any:
    """The device's `overlaps` and `suppress`, which `iou.py` and `nms.py` in `kernels/reference/` specify."""
    target = Target(device, threads=threads)
    with preparing:
        if target.device == "numpy":
            from minidet.kernels.reference import iou, nms

            return SimpleNamespace(overlaps=iou.overlaps, suppress=nms.suppress)
        if target.device == "cpu":
            target.check()
            from minidet.kernels.cpu.iou import overlaps
            from minidet.kernels.cpu.nms import suppress

            return SimpleNamespace(overlaps=partial(overlaps, threads=threads), suppress=suppress)
        from minidet.engine.backends.cuda import box_kernels

        return box_kernels(device)
