"""Pixel shuffle, Focus and channel shuffle: values only change places."""

from typing import Any

import numpy as np

from minidet.kernels.cpu.resample import repeat_pixels
from minidet.kernels.cpu.runtime.compiler import Floats, Function, Ints, kernel
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.workspace import Job, Phase, Workspace
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, select, unrolled
from minidet.kernels.cpu.simd.vectors import load, splat, store, store_tile
from minidet.kernels.records import Array
from minidet.kernels.records.layers import Window
from minidet.kernels.records.views import View


@unrolled
def _take(values: Value, x: Any, lanes: Any) -> Value:
    sources = load(lanes).viewed(llvm.WORDS)
    return select(sources < 0, values, llvm.picked(load(x), sources))


@kernel
def gather() -> Function:
    """Any rearrangement that has no kernel below: each vector of y is picked from `count` vectors of a cell of x.

    starts (up, up, vectors, count) says where those lie, and lanes (..., LANES) what to take from each, or -1.
    """

    def run(
        x: Floats, x_step: int, x_width: int, starts: Ints, lanes: Floats, count: int, up: int, down: int,
        y: Floats, y_step: int, width: int, channels: int, first: int, last: int,
    ) -> None:  # fmt: skip
        picks = (channels + LANES - 1) // LANES * count  # for one pixel
        for row in range(first, last):
            for column in range(width):
                source = x + (row // up * x_width + column // up) * down * x_step
                pick, target = (row % up * up + column % up) * picks, y + (row * width + column) * y_step
                for c in range(0, channels, LANES):
                    values = splat(0)
                    for _ in range(count):
                        values = _take(values, source + starts[pick], lanes + pick * LANES)
                        pick += 1
                    store(target + c, values, channels - c)

    return run


def picks(wanted: Array) -> tuple[Array, Array]:
    """The loads that fill each vector (vectors, LANES) with the values at these offsets, where they are not negative.

    Returns the loads' starts (vectors, count) and lanes (vectors, count * LANES). None passes the last wanted value,
    unless that lies within the first vector.
    """
    latest, missing, starts, lanes = max(0, wanted.max() + 1 - LANES), wanted >= 0, list[Array](), []
    while missing.any() or not starts:
        starts.append(wanted.min(1, keepdims=True, where=missing, initial=latest))
        found = missing & (wanted < starts[-1] + LANES)
        lanes.append(np.where(found, wanted - starts[-1], -1))
        missing &= ~found
    return np.hstack(starts), np.hstack(lanes)


@unrolled
def _spread_cell(x: Any, y: Any, step: Any, width: Any, up: int, rows: Any, columns: Any, count: Any) -> None:
    """Parting even lanes from odd ones, once for each bit of a place in the cell, sorts the values by that place:

    a0 a1 a2 a3 | b0 b1 b2 b3 | ...  ->  a0 a2 b0 b2 | ... | a1 a3 b1 b3 | ...  ->  a0 b0 c0 d0 | a1 b1 c1 d1 | ...
    """
    lines = [load(x + index * LANES) for index in range(up * up)]
    for _ in range((up * up).bit_length() - 1):
        lines = [llvm.deinterleave(a, b, odd) for odd in (0, 1) for a, b in zip(lines[::2], lines[1::2], strict=True)]
    for i in range(up):
        pixels = [[line] for line in lines[i * up : (i + 1) * up]]
        store_tile(y + i * width * step, pixels, step, select(rows > i, columns, 0), count)


@kernel
def pixel_shuffle(up: int) -> Function:
    """x (rows, x_width, channels * up * up) to rows first to last of y (height, width, channels), for up = 2 or 4."""

    def run(
        x: Floats, x_step: int, x_width: int, y: Floats, y_step: int, height: int, width: int, channels: int,
        first: int, last: int,
    ) -> None:  # fmt: skip
        for row in range(first, last, up):
            for column in range(0, width, up):
                source, target = x + (row // up * x_width + column // up) * x_step, y + (row * width + column) * y_step
                for c in range(0, channels, LANES):
                    cell = source + c * up * up
                    _spread_cell(cell, target + c, y_step, width, up, height - row, width - column, channels - c)

    return run


def rearrange(workspace: Workspace, x: View, y: View, sources: Array, down: int) -> Phase:
    """sources (up, up, C, 3) holds each value's row and column within a cell of x, and its channel."""
    up = len(sources)
    ends = {"x": x.address, "x_step": x.step, "x_width": x.width, "y": y.address, "y_step": y.step, "width": y.width}
    in_pytorchs_order = np.arange(y.channels * up * up).reshape(y.channels, up, up).transpose(1, 2, 0)
    # The last vectors of `pixel_shuffle` would reach far past a pixel whose channels they do not fill.
    if up in (2, 4) and down == 1 and not y.channels % LANES and np.array_equal(sources[..., 2], in_pytorchs_order):
        return [
            [pixel_shuffle(up).bind(**ends, height=y.height, channels=y.channels, first=first, last=last)]
            for first, last in workspace.share(y.height, y.pixels * y.channels / 8, up)
        ]
    offsets = np.pad(
        sources @ np.array([x.width * x.step, x.step, 1]), [(0, 0), (0, 0), (0, -y.channels % LANES)], "edge"
    )
    starts, lanes = picks(offsets.reshape(-1, LANES))
    tables = {
        "starts": workspace.keep(starts, np.int64),
        "lanes": workspace.keep(lanes, np.int32),
        "count": starts.shape[1],
    }
    return [
        [gather().bind(**ends, **tables, up=up, down=down, channels=y.channels, first=first, last=last)]
        for first, last in workspace.share(y.height, y.pixels * y.channels / 4)
    ]


class Focus(Layer):
    """Each 2x2 cell's pixels, in the given order, become channels: a few plain copies for each row."""

    algorithm = "focus"

    def __init__(self, channels: int, order: list[tuple[int, int]]):
        super().__init__(Window.square(2, 2, 0, 0), channels / 2)
        self.order = order

    @staticmethod
    def order_of(sources: Array, down: int, channels: int) -> list[tuple[int, int]]:
        """The order in which a Focus takes a cell's four pixels; empty for any other rearrangement."""
        if down != 2 or sources.shape != (1, 1, 4 * channels, 3):
            return []
        order = [(row, column) for row, column, _ in sources[0, 0, ::channels].tolist()]
        return order if sources[0, 0].tolist() == [[*pixel, c] for pixel in order for c in range(channels)] else []

    def band(self, workspace: Workspace, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        together = 2 if x.step == x.channels and self.order == [*np.ndindex(2, 2)] else 1  # neighbours that stay so
        return [
            repeat_pixels().bind(
                x=x.at(2 * row + i, j), x_step=2 * x.step, y=y.at(row, 0, place * x.channels), y_step=y.step,
                rows=1, width=y.width, channels=together * x.channels, repeat=1,
            )
            for row in range(first, last)
            for place, (i, j) in [*enumerate(self.order)][::together]
        ]  # fmt: skip
