"""From uint8 pixels to the network's input in one pass: resize across, resize down, pad and normalise."""

import numpy as np

from minidet.kernels.cpu.runtime.compiler import Bytes, Floats, Function, Ints, kernel
from minidet.kernels.cpu.runtime.workspace import SCRATCH, Job, Phase, Workspace, ceil_div, cut, round_up
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, reordered, unrolled
from minidet.kernels.cpu.simd.vectors import floor, load, maximum, minimum, splat, store, sum_lanes
from minidet.kernels.records.resizing import Placement, Rounding
from minidet.kernels.records.views import View


@unrolled
def _whole(level: Value) -> Value:
    return minimum(255, maximum(0, floor(level + 0.5)))


@unrolled
def _truncated(level: Value, steps: int) -> Value:
    return floor(level * steps) * (1 / steps)


@unrolled
def _in_order(pixel: Value, rgb: int) -> Value:
    return reordered(pixel, [2, 1, 0, *range(3, LANES)]) if rgb else pixel


@kernel
def resize_across(grey: int, rgb: int) -> Function:
    """The picture's rows `rows` (count,) to y (count, width, 3), by starts (width,) and weights (width, taps).

    Each row is first widened to floats in `line`. A pixel takes a whole vector; the next overwrites its spare lanes.
    """

    def run(
        picture: Bytes, row_bytes: int, length: int, rows: Ints, count: int, starts: Ints, weights: Floats, taps: int,
        rounding: int, line: Floats, y: Floats, width: int,
    ) -> None:  # fmt: skip
        whole = length // LANES * LANES
        for index in range(length, length + taps + LANES, LANES):  # read with a weight of 0, so it must hold no NaN
            store(line + index, splat(0))
        for row in range(count):
            source = picture + rows[row] * row_bytes
            for index in range(0, whole, LANES):
                store(line + index, load(source + index))
            store(line + whole, load(source + whole, length - whole))
            for column in range(width):
                w, total = weights + column * taps, splat(0)
                if grey:
                    for tap in range(0, taps, LANES):
                        total = total + load(line + (starts[column] + tap)) * load(w + tap)
                    store(y + 3 * column, splat(sum_lanes(total)))
                else:
                    for tap in range(taps):
                        total = total + load(line + 3 * (starts[column] + tap)) * w[tap]
                    store(y + 3 * column, _in_order(total, rgb))
            for index in range(0, 3 * width if rounding else 0, LANES):
                level = load(y + index)
                store(y + index, _whole(level) if rounding == Rounding.PILLOW else _truncated(level, 128))
            y += 3 * width

    return run


@kernel
def resize_down() -> Function:
    """y (count, length) = gains * (rows of x, summed by starts (count,) and weights (count, taps)) + offsets."""

    def run(
        x: Floats, length: int, starts: Ints, weights: Floats, taps: int, count: int,
        rounding: int, gains: Floats, offsets: Floats, y: Floats, y_row: int,
    ) -> None:  # fmt: skip
        for row in range(count):
            source, w = x + starts[row] * length, weights + row * taps
            for index in range(0, length, LANES):
                level = splat(0)
                for tap in range(taps):
                    term = load(source + (tap * length + index)) * w[tap]
                    level = level + (_truncated(term, 4) if rounding == Rounding.OPENCV else term)
                if rounding:
                    level = _whole(level)
                store(y + (row * y_row + index), level * load(gains + index) + load(offsets + index), length - index)

    return run


def place(
    workspace: Workspace, picture: int, row_bytes: int, length: int, grey: bool, how: Placement, y: View
) -> Phase:
    """`length` is the number of bytes in a row of the picture, and `row_bytes` the distance between rows."""
    width, height, taps = len(how.across.starts), len(how.down.starts), how.down.weights.shape[1]
    weights = how.across.weights
    if grey:
        weights = np.pad(weights, [(0, 0), (0, round_up(weights.shape[1], LANES) - weights.shape[1])])
    column_starts, column_weights = workspace.keep(how.across.starts, np.int64), workspace.keep(weights)
    between = workspace.reserve(SCRATCH, length + weights.shape[1] + 2 * LANES)
    gains, offsets = (workspace.keep(np.tile(numbers, y.width)) for numbers in (how.gain, how.offset))
    phase = Phase()
    for first, last in cut(height, round_up(ceil_div(height, 48), workspace.threads)):
        starts = how.down.starts[first:last]
        rows = np.flatnonzero(np.bincount((starts[:, None] + np.arange(taps)).ravel()))  # a strong shrink skips most
        workspace.reserve(between, len(rows) * 3 * width + LANES)
        across = resize_across(grey, how.rgb and not grey).bind(
            picture=picture, row_bytes=row_bytes, length=length, rows=workspace.keep(rows, np.int64), count=len(rows),
            starts=column_starts, weights=column_weights, taps=weights.shape[1],
            rounding=how.rounding, line=SCRATCH, y=between, width=width,
        )  # fmt: skip
        down = resize_down().bind(
            x=between, length=3 * width, starts=workspace.keep(np.searchsorted(rows, starts), np.int64),
            weights=workspace.keep(how.down.weights[first:last]), taps=taps, count=last - first, rounding=how.rounding,
            gains=gains, offsets=offsets, y=y.at(how.top + first, how.left), y_row=3 * y.width,
        )  # fmt: skip
        phase.append([across, down])
    # The padding is a sum of no rows, with its own level as the offset.
    levels = workspace.keep(np.tile(how.pad * np.array(how.gain) + how.offset, y.width))
    zeros, right, bottom = workspace.starts(1, 0, y.height, 0), how.left + width, how.top + height
    margins = [(0, how.top, 0, y.width), (bottom, y.height, 0, y.width)]
    margins += [(how.top, bottom, 0, how.left), (how.top, bottom, right, y.width)]
    padding: Job = [
        resize_down().bind(
            x=0, length=3 * (end - start), starts=zeros, weights=0, taps=0, count=last - first, rounding=Rounding.NONE,
            gains=gains, offsets=levels, y=y.at(first, start), y_row=3 * y.width,
        )
        for first, last, start, end in margins
    ]  # fmt: skip
    return [*phase, padding]
