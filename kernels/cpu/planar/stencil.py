"""One kernel for every window that stays within a plane: pools, resizes, Focus and depthwise convolution.

A tap of the window is a load and a shuffle, by a table. For 4 lanes, a stride of 2 and the window's second column:

    row of x   [ a b c d ][ e f g h ]      two loads
    lanes      [ 1 3 - - ][ - - 1 3 ]      what each gives to the outputs' vector [ b d f h ]
"""

from enum import IntEnum
from math import inf
from typing import Any

from minidet.kernels.cpu.convolution.epilogue import activated
from minidet.kernels.cpu.runtime.compiler import Floats, Function, Ints, kernel
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import select, unrolled
from minidet.kernels.cpu.simd.vectors import Tile, filled, load, maximum_or_nan, minimum, splat, store_tile


class Reduction(IntEnum):
    ONLY = 0  # of a window with one tap
    MAX = 1
    WEIGHTED = 2  # by each tap's row and column, alike in all planes
    FILTERED = 3  # by each plane's own filter


@unrolled
def _plane_pointers(x: Any, step: Any, remaining: Any, tile: int) -> Any:
    """Planes past the last repeat it, and are never stored."""
    return [x + minimum(plane, remaining - 1) * step for plane in range(tile)]


@unrolled
def _start(biases: Any, tile: int, reduction: int) -> Tile:
    if reduction == Reduction.FILTERED:
        return [[splat(biases[plane])] for plane in range(tile)]
    return filled(-inf if reduction == Reduction.MAX else 0, tile, 1)


@unrolled
def _add_pick(
    sums: Tile, planes: Any, start: Any, lanes: Any, weights: Any, row_weight: Any, filters: Any, reduction: int
) -> Tile:
    sources, updated = load(lanes).viewed(llvm.WORDS), []
    for plane, ((total,), x) in enumerate(zip(sums, planes, strict=True)):
        values = llvm.picked(load(x + start), sources)
        if reduction == Reduction.ONLY:
            total = select(sources < 0, total, values)
        elif reduction == Reduction.MAX:
            total = maximum_or_nan(select(sources < 0, -inf, values), total)
        else:
            factor = load(weights) * row_weight if reduction == Reduction.WEIGHTED else filters[plane]
            total += select(sources < 0, 0.0, values) * factor
        updated.append([total])
    return updated


@kernel
def stencil(tile: int, reduction: int, kind: int) -> Function:
    """x (planes, H, W) to y (planes, height, width), for up to `tile` planes, which share each load from a table.

    rows and row_weights (height, tall): where each row of a window starts in a plane, or a negative number.
    starts (vectors, count), and lanes and weights (vectors, count, LANES): what each vector of outputs picks from it.
    filters (1 + tall * count, tile): the biases, and then each pick's factors.
    """
    filtered = reduction == Reduction.FILTERED

    def run(
        x: Floats, x_plane: int, planes: int, rows: Ints, row_weights: Floats, tall: int,
        starts: Ints, lanes: Floats, weights: Floats, count: int, filters: Floats, activation: Floats,
        y: Floats, y_plane: int, height: int, width: int,
    ) -> None:  # fmt: skip
        sources = _plane_pointers(x, x_plane, planes, tile)
        for row in range(height):
            first = 0
            for column in range(0, width, LANES):
                sums = _start(filters, tile, reduction)
                for i in range(tall):
                    top, share = rows[row * tall + i], row_weights[row * tall + i]
                    for j in range(count if top >= 0 else 0):
                        at, factors = (first + j) * LANES, filters + (1 + i * count + j) * tile
                        start = top + starts[first + j]
                        sums = _add_pick(sums, sources, start, lanes + at, weights + at, share, factors, reduction)
                if filtered:
                    sums = activated(sums, kind, activation)
                store_tile(y + (row * width + column), sums, y_plane, planes, width - column)
                first += count

    return run
