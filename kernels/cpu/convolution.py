"""Picks a convolution's algorithm by estimated cycles. Nothing is timed, so every run gives the same numbers."""

from minidet.kernels.cpu.depthwise import Depthwise
from minidet.kernels.cpu.direct import Direct
from minidet.kernels.cpu.isa import HAS_BFLOAT16, LANES
from minidet.kernels.cpu.layer import Layer
from minidet.kernels.cpu.winograd import Tiling, Winograd
from minidet.kernels.cpu.workspace import Workspace, ceil_div, round_up
from minidet.kernels.records import Filters

TILINGS = (Tiling(4, 3), Tiling(3, 3), Tiling(2, 3), Tiling(5, 2), Tiling(4, 2), Tiling(3, 4))
STREAM_BYTES_PER_CYCLE = 6  # at which a core reads weights that are not in its cache
TRANSFORM_CYCLES = 4  # to transform one vector at one point, on the way in or out


def prepare_convolution(workspace: Workspace, filters: Filters, height: int, width: int, precision: str) -> Layer:
    """`height` and `width` are the output's."""
    if filters.depthwise:
        return Depthwise(workspace, filters)
    count, channels, tall, wide = filters.weight.shape
    bfloat16 = precision == "half" and HAS_BFLOAT16 and channels % 2 == 0 and min(channels, count) >= 16
    columns = ceil_div(count, LANES)

    def product_cycles(rows: int, depth: int) -> float:
        return depth * columns * max(round_up(rows, 2) / 2, 4 * LANES / STREAM_BYTES_PER_CYCLE)

    def winograd_cycles(tiling: Tiling) -> float:
        tiles = ceil_div(height, tiling.outputs) * ceil_div(width, tiling.outputs)
        parts = len(tiling.offsets(tall, filters.window.stride)) * len(tiling.offsets(wide, filters.window.stride))
        transforms = TRANSFORM_CYCLES * tiles * (parts * ceil_div(channels, LANES) + columns)
        return tiling.size**2 * (product_cycles(tiles, parts * channels) + transforms)

    if precision != "strict" and filters.groups == 1:
        best = min(TILINGS, key=winograd_cycles)
        if winograd_cycles(best) < 0.9 * product_cycles(height * width, tall * wide * channels // (1 + bfloat16)):
            return Winograd(workspace, filters, best)
    return Direct(workspace, filters, bfloat16)
