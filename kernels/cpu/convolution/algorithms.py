"""The ways to compute a convolution. Each says whether it applies and what it costs, and the cheapest is taken.

Costs are estimates in cycles. Nothing is timed, so every run gives the same numbers.
"""

import logging
from functools import cache
from math import inf
from typing import NamedTuple, Protocol

import numpy as np

from minidet.kernels.cpu.convolution import amx
from minidet.kernels.cpu.convolution.direct import Direct
from minidet.kernels.cpu.convolution.inner_product import ROWS, WIDTH
from minidet.kernels.cpu.convolution.paired_winograd import prepare_paired_winograd
from minidet.kernels.cpu.convolution.pointwise import prepare_pointwise
from minidet.kernels.cpu.convolution.winograd import Tiling, Winograd
from minidet.kernels.cpu.depthwise import Depthwise
from minidet.kernels.cpu.runtime import cache as disk
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.schedule import Schedule
from minidet.kernels.cpu.runtime.workspace import FLOAT_BYTES, Constants, Workspace, ceil_div, round_up
from minidet.kernels.cpu.simd.isa import HAS_BFLOAT16, HAS_SPARE_ADDERS, ISA, LANES, has_amx
from minidet.kernels.records import record
from minidet.kernels.records.layers import POINTWISE, Filters, Window
from minidet.kernels.records.views import NO_VIEW, View

STREAM_BYTES_PER_CYCLE = 5  # at which a core reads weights that are not in its cache
WEIGHT_CYCLES = 1.2  # added for each, even if the products take longer: it pushes other data out of the cache
TRANSFORM_CYCLES = 0.9  # for one vector at one point, per point along the tile's side
# The share of a plain product's time that the inner product takes on Zen 5. With few registers, loads limit it.
PAIRED_SHARE = 0.72 if ISA.registers == 32 else 0.88
PACK_CYCLES = 7  # that it takes to scale and pack a vector of inputs
AMX_EFFICIENCY = 0.5  # the share of AMX's peak that we count on; a guess, since AMX has not been timed
MOST_CHANNELS = {7: 2048, 8: 128}  # in all parts, up to which these larger tiles keep well within the fp32 bound


class Problem(NamedTuple):
    filters: Filters
    height: int  # of the output
    width: int
    precision: str

    def product_cycles(self, rows: int, depth: int) -> float:
        """Of (rows, depth) . (depth, filters), at two multiply-adds a cycle or the pace at which weights arrive."""
        return _streamed(depth * ceil_div(len(self.filters.weight), LANES), round_up(rows, 2) / 2)

    def paired_cycles(self, rows: int, depth: int) -> float:
        """The same by the inner product, which also packs each row and scales its results."""
        if not HAS_SPARE_ADDERS:
            return inf
        vectors = round_up(len(self.filters.weight), WIDTH) // LANES
        packing = PACK_CYCLES * (ceil_div(depth, LANES) + 3) + 1.5 * vectors
        return _streamed(depth * vectors, PAIRED_SHARE * round_up(rows, ROWS // 2) / 2) + rows * packing


def _streamed(vectors: int, cycles: float) -> float:
    """To use so many vectors of weights for so many cycles each."""
    return vectors * (max(cycles, FLOAT_BYTES * LANES / STREAM_BYTES_PER_CYCLE) + WEIGHT_CYCLES * LANES)


class Algorithm(Protocol):
    def applies(self, problem: Problem) -> bool: ...
    def cycles(self, problem: Problem) -> float: ...
    def prepare(self, constants: Constants, problem: Problem) -> Layer: ...


@record
class DepthwiseAlgorithm:
    def applies(self, problem: Problem) -> bool:
        return problem.filters.depthwise

    def cycles(self, problem: Problem) -> float:
        return 0

    def prepare(self, constants: Constants, problem: Problem) -> Layer:
        return Depthwise(constants, problem.filters, problem.width)


@record
class DirectAlgorithm:
    bfloat16: bool

    def applies(self, problem: Problem) -> bool:
        count, channels = problem.filters.weight.shape[:2]
        narrows = problem.precision == "half" and HAS_BFLOAT16 and channels % 2 == 0 and min(channels, count) >= 16
        return narrows or not self.bfloat16

    def cycles(self, problem: Problem) -> float:
        depth = problem.filters.weight[0].size
        return problem.product_cycles(problem.height * problem.width, depth // 2 if self.bfloat16 else depth)

    def prepare(self, constants: Constants, problem: Problem) -> Layer:
        return Direct(constants, problem.filters, self.bfloat16)


@record
class InnerProductAlgorithm:
    def applies(self, problem: Problem) -> bool:
        return problem.precision != "strict" and problem.filters.groups == 1 and problem.filters.window == POINTWISE

    def cycles(self, problem: Problem) -> float:
        return problem.paired_cycles(problem.height * problem.width, problem.filters.weight.shape[1])

    def prepare(self, constants: Constants, problem: Problem) -> Layer:
        return prepare_pointwise(constants, problem.filters)


@record
class WinogradAlgorithm:
    tiling: Tiling
    paired: bool = False  # whether its products are inner products

    def applies(self, problem: Problem) -> bool:
        filters, window = problem.filters, problem.filters.window
        if problem.precision == "strict" or filters.groups > 1 or window.height * window.width == 1:
            return False
        parts, channels = self.tiling.parts(window), filters.weight.shape[1]
        if self.paired and (channels % LANES or not any(part.tall and part.wide for part in parts)):
            return False
        depth = len(parts) * channels
        return (
            window.stride_y == window.stride_x
            and not window.dilated
            and depth <= MOST_CHANNELS.get(self.tiling.size, inf)
        )

    def cycles(self, problem: Problem) -> float:
        tiling, window, (count, channels) = self.tiling, problem.filters.window, problem.filters.weight.shape[:2]
        tiles = ceil_div(problem.height, tiling.outputs) * ceil_div(problem.width, tiling.outputs)
        vectors = len(tiling.parts(window)) * ceil_div(channels, LANES) + ceil_div(count, LANES)
        transforms = TRANSFORM_CYCLES * tiling.size**3 * tiles * vectors
        terms = tiling.products(window) * channels // tiling.size**2  # at an average point
        product = problem.paired_cycles if self.paired else problem.product_cycles
        return tiling.size**2 * product(tiles, terms) + transforms

    def prepare(self, constants: Constants, problem: Problem) -> Layer:
        prepare = prepare_paired_winograd if self.paired else Winograd
        return prepare(constants, problem.filters, self.tiling)


@record
class AmxAlgorithm:
    def applies(self, problem: Problem) -> bool:
        return problem.precision != "strict" and has_amx() and amx_is_right()

    def cycles(self, problem: Problem) -> float:
        (count, channels, height, width), split = problem.filters.weight.shape, problem.precision == "fp32"
        steps, rows = height * ceil_div(width * channels, amx.SIDE), round_up(problem.height * problem.width, amx.SIDE)
        panels = ceil_div(count // problem.filters.groups, amx.SIDE)
        words = 2 * amx.TILE * (1 + split)  # of weights, for one step of one panel
        streaming = FLOAT_BYTES * words / STREAM_BYTES_PER_CYCLE
        products = max(rows * 2 * (3 if split else 1) / AMX_EFFICIENCY, streaming) + WEIGHT_CYCLES * words
        return float(steps * (panels * products + rows * 5) + panels * rows * 4)

    def prepare(self, constants: Constants, problem: Problem) -> Layer:
        return amx.Amx(constants, problem.filters, split=problem.precision == "fp32")


TILINGS = [Tiling(size + 1 - taps, taps) for size in range(3, 9) for taps in (2, 3, 4) if size > taps]
ALGORITHMS: list[Algorithm] = [  # of two that cost the same, the earlier wins
    DepthwiseAlgorithm(), DirectAlgorithm(bfloat16=True), DirectAlgorithm(bfloat16=False), AmxAlgorithm(),
    InnerProductAlgorithm(), *(WinogradAlgorithm(tiling, paired) for tiling in TILINGS for paired in (False, True)),
]  # fmt: skip


def choose(problem: Problem) -> Algorithm:
    """A test replaces this function to force an algorithm."""
    usable = [algorithm for algorithm in ALGORITHMS if algorithm.applies(problem)]
    return min(usable, key=lambda algorithm: algorithm.cycles(problem))


def prepare_convolution(constants: Constants, problem: Problem) -> Layer:
    return choose(problem).prepare(constants, problem)


@cache
def amx_is_right() -> bool:
    """Our AMX code has run only under emulation, so a CPU first checks it on one small layer. The verdict is kept."""
    if (verdict := disk.read("amx_verdict")) is None:
        disk.write("amx_verdict", verdict := b"right" if _amx_agrees() else b"wrong")
    if verdict != b"right":
        logging.getLogger("minidet").warning("AMX gave wrong sums on a test layer, so AVX-512 is used instead.")
    return verdict == b"right"


def _amx_agrees() -> bool:
    random, workspace = np.random.default_rng(0), Workspace(1)
    weight, bias = random.normal(size=(45, 40, 3, 3)), random.normal(size=45)
    filters = Filters(weight, np.ones(45), bias, Window.square(3, 1, 1, 1))
    x = View(workspace.keep(random.normal(size=(7, 11, 40))), 7, 11, 40, 40)
    results = np.zeros((3, 7, 11, 45), np.float32)
    layers = (Direct(workspace, filters, False), amx.Amx(workspace, filters, True), amx.Amx(workspace, filters, False))
    for layer, y in zip(layers, results, strict=True):
        Schedule(layer.phases(workspace, x, View(y.ctypes.data, 7, 11, 45, 45), NO_VIEW), workspace).run()
    plain, split, half = results
    size = np.linalg.norm(plain)
    return bool(np.linalg.norm(split - plain) < 1e-5 * size and np.linalg.norm(half - plain) < 1e-2 * size)
