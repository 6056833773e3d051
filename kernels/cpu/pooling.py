"""Max pools, and pools over all pixels or all channels."""

from enum import IntEnum
from math import inf
from typing import Any

import numpy as np

from minidet.kernels.cpu.runtime.compiler import Call, Floats, Function, kernel
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.workspace import CACHE_BYTES, SCRATCH, Job, Phase, Workspace, ceil_div
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, helper, unrolled
from minidet.kernels.cpu.simd.vectors import (
    Tile,
    add_scaled,
    each,
    filled,
    keep_first,
    load,
    load_like,
    max_lanes,
    maximum_or_nan,
    splat,
    store_tile,
    sum_lanes,
    vectors_for,
)
from minidet.kernels.records.layers import Window
from minidet.kernels.records.views import NO_VIEW, View

PIXEL_BLOCK = 64  # pixels in one running sum, which keeps rounding errors short


@unrolled
def _larger(best: Tile, x: Any) -> Tile:
    return each(maximum_or_nan, best, load_like(best, x, 0, 1))


@kernel
def max_pool(columns: int) -> Function:
    """x (height, width, channels) to rows first to last of y, `columns` vectors of channels at a time.

    A window is cut to the part inside x. If the padding is zeros, such a window starts from 0.
    """
    span = columns * LANES

    def run(
        x: Floats, height: int, width: int, channels: int, x_step: int, ring: int,
        tall: int, wide: int, stride_y: int, stride_x: int, top: int, left: int, zero_padded: int,
        y: Floats, y_step: int, y_width: int, first: int, last: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            upper, lower = max(0, row * stride_y - top), min(height, row * stride_y - top + tall)
            held = upper % ring
            for column in range(y_width):
                start, end = max(0, column * stride_x - left), min(width, column * stride_x - left + wide)
                floor = 0.0 if zero_padded and (lower - upper) * (end - start) < tall * wide else -inf
                for c in range(0, channels, span):
                    best = filled(floor, 1, columns)
                    for i in range(held, held + lower - upper):
                        line = x + ((i if i < ring else i - ring) * width * x_step + c)
                        for j in range(start, end):
                            best = _larger(best, line + j * x_step)
                    store_tile(y + ((row * y_width + column) * y_step + c), best, 0, 1, channels - c)

    return run


class MaxPool(Layer):
    algorithm = "max pool"

    def __init__(self, window: Window, channels: int, zero_padded: bool = False):
        super().__init__(window, 2 * (window.height + window.width) * ceil_div(channels, LANES))
        self.zero_padded = zero_padded

    def band(self, workspace: Workspace, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        """A large window, such as SPP's, is taken down into scratch and then across, a few rows at a time."""
        window = self.window
        if window.height * window.width <= window.height + window.width + 1 or y.pixels == 1:
            return [self._pool(window, x, y, first, last)]
        down = Window(window.height, 1, top=window.top, stride_y=window.stride_y)
        across = Window(1, window.width, left=window.left, stride_x=window.stride_x)
        job, rows = Job(), max(1, CACHE_BYTES // 32 * x.height // x.nbytes)
        workspace.reserve(scratch, rows * x.width * x.channels)
        for top in range(first, last, rows):
            between, bottom = View(0, y.height, x.width, x.channels, x.channels), min(last, top + rows)
            between = between.moved(scratch - between.at(top))
            job += self._pool(down, x, between, top, bottom), self._pool(across, between, y, top, bottom)
        return job

    def _pool(self, window: Window, x: View, y: View, first: int, last: int) -> Call:
        return max_pool(vectors_for(x.channels)).bind(
            x=x.address, height=x.height, width=x.width, channels=x.channels, x_step=x.step, ring=x.ring,
            tall=window.height, wide=window.width, stride_y=window.stride_y, stride_x=window.stride_x,
            top=window.top, left=window.left, zero_padded=self.zero_padded,
            y=y.address, y_step=y.step, y_width=y.width, first=first, last=last,
        )  # fmt: skip


@unrolled
def _add_stored(sums: Tile, y: Any) -> Tile:
    return each(Value.__add__, sums, load_like(sums, y, 0, 1))


@kernel
def sum_pixels(columns: int) -> Function:
    """y (channels,) = the sum over pixels of shares[pixel * share_step] * x (pixels, channels)."""
    span = columns * LANES

    def run(x: Floats, x_step: int, pixels: int, channels: int, shares: Floats, share_step: int, y: Floats) -> None:
        for first in range(0, pixels, PIXEL_BLOCK):
            for c in range(0, channels, span):
                sums = filled(0, 1, columns)
                for pixel in range(first, min(first + PIXEL_BLOCK, pixels)):
                    sums = add_scaled(sums, x + (pixel * x_step + c), shares[pixel * share_step])
                store_tile(y + c, _add_stored(sums, y + c) if first else sums, 0, 1, channels - c)

    return run


def channel_shares(workspace: Workspace, x: View, y: View) -> list[tuple[View, View]]:
    """x and y (1, 1, channels), cut by channels for the threads."""
    ranges = workspace.share(x.channels, x.pixels * x.channels / LANES, 4 * LANES)
    return [(x.part(first, last - first), y.part(first, last - first)) for first, last in ranges]


def weighted_pixels(x: View, y: View, shares: int, share_step: int) -> Call:
    return sum_pixels(vectors_for(x.channels)).bind(
        x=x.address,
        x_step=x.step,
        pixels=x.pixels,
        channels=x.channels,
        shares=shares,
        share_step=share_step,
        y=y.address,
    )


def global_pool(workspace: Workspace, x: View, y: View, kind: str) -> Phase:
    """Each channel's mean or maximum."""
    if kind == "max":
        pool = MaxPool(Window(x.height, x.width), x.channels)
        return [pool.band(workspace, *pair, NO_VIEW, 0, 1, SCRATCH) for pair in channel_shares(workspace, x, y)]
    share = workspace.keep(np.array([1 / x.pixels]))
    return [[weighted_pixels(*pair, share, 0)] for pair in channel_shares(workspace, x, y)]


class Statistic(IntEnum):
    MAX = 0
    MEAN = 1
    VARIANCE = 2  # about a given mean


@unrolled
def _fold(total: Value, x: Any, count: Any, statistic: int, mean: Any) -> Value:
    """Takes in four vectors, as a tree so that only one step waits for `total`; or the first `count` values of one."""
    combine, neutral = (maximum_or_nan, -inf) if statistic == Statistic.MAX else (Value.__add__, 0.0)
    values = [load(x + at) for at in range(0, count, LANES)] if isinstance(count, int) else [load(x, count)]
    if statistic == Statistic.VARIANCE:
        values = [(value - mean) * (value - mean) for value in values]
    while len(values) > 1:
        values = [*map(combine, values[::2], values[1::2])]
    return combine(values[0] if isinstance(count, int) else keep_first(values[0], count, neutral), total)


def _run_statistic(statistic: int) -> Function:
    largest, span = statistic == Statistic.MAX, 4 * LANES

    @helper
    def of_run(x: Floats, count: int, mean: float) -> Any:
        """No load passes the run's end. Long sums go on in float64."""
        total, pooled, whole = 0.0, splat(-inf if largest else 0.0), count - count % span
        for at in range(0, whole, span):
            if not largest and at and not at % (PIXEL_BLOCK * span):
                total, pooled = total + sum_lanes(pooled), splat(0)
            pooled = _fold(pooled, x + at, span, statistic, mean)
        for at in range(whole, count, LANES):
            pooled = _fold(pooled, x + at, count - at, statistic, mean)
        return max_lanes(pooled) if largest else (total + sum_lanes(pooled)) * (1 / count)

    return of_run


max_of, mean_of, variance_of = (_run_statistic(int(statistic)) for statistic in Statistic)


@kernel
def pool_channels(largest: int) -> Function:
    """y (pixels,) = the maximum or the mean of each row of x (pixels, channels)."""
    pooled = max_of if largest else mean_of

    def run(x: Floats, x_step: int, y: Floats, y_step: int, pixels: int, channels: int) -> None:
        for pixel in range(pixels):
            y[pixel * y_step] = pooled(x + pixel * x_step, channels, 0.0)

    return run


def channel_pool(workspace: Workspace, x: View, y: View, kind: str) -> Phase:
    return [
        [pool_channels(kind == "max").bind(
            x=x.at(0, first), x_step=x.step, y=y.at(0, first), y_step=y.step, pixels=last - first, channels=x.channels
        )]
        for first, last in workspace.share(x.pixels, x.pixels * (10 + x.channels / LANES))
    ]  # fmt: skip
