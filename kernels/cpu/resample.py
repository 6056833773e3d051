"""Changes of a map's size: copies, nearest upsampling, and any resize or average pool."""

import numpy as np

from minidet.kernels.cpu.runtime.compiler import Call, Floats, Function, Ints, kernel
from minidet.kernels.cpu.runtime.workspace import (
    CACHE_BYTES,
    FLOAT_BYTES,
    SCRATCH,
    Job,
    Phase,
    Workspace,
    ceil_div,
    cut,
)
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.vectors import add_scaled, filled, load, store, store_tile, vectors_for
from minidet.kernels.records.resizing import Taps
from minidet.kernels.records.views import View


@kernel
def repeat_pixels() -> Function:
    """x (rows, width, channels) to y (rows * repeat, width * repeat, channels), in the order in which y lies."""

    def run(x: Floats, x_step: int, y: Floats, y_step: int, rows: int, width: int, channels: int, repeat: int) -> None:
        for row in range(rows * repeat):
            source = x + row // repeat * width * x_step
            for _ in range(width):
                for _ in range(repeat):
                    for channel in range(0, channels, LANES):
                        store(y + channel, load(source + channel), channels - channel)
                    y += y_step
                source += x_step

    return run


def copy_pixels(x: View, y: View, first: int, last: int, repeat: int = 1) -> Call:
    """Rows first to last of x."""
    rows, width, channels = last - first, x.width, x.channels
    if repeat == 1 and x.step == y.step == x.channels:  # one run of whole vectors
        rows, width, channels = 1, 1, rows * width * channels
    return repeat_pixels().bind(
        x=x.at(first), x_step=x.step, y=y.at(first * repeat), y_step=y.step,
        rows=rows, width=width, channels=channels, repeat=repeat,
    )  # fmt: skip


def upsample(workspace: Workspace, x: View, y: View, factor: int) -> Phase:
    return [[copy_pixels(x, y, *rows, factor)] for rows in workspace.share(x.height, y.pixels * y.channels / 8)]


def copy(workspace: Workspace, x: View, y: View) -> Phase:
    return upsample(workspace, x, y, 1)


@kernel
def weigh_taps(columns: int) -> Function:
    """y[i, line] = the sum over t of weights (outputs, taps)[i, t] * x[starts[i] + t, line], for all channels.

    The first index steps by `x_step` and `y_step`, and `line` by `x_line` and `y_line`. Swapping the two turns a
    pass down the rows into one across the columns.
    """
    span = columns * LANES

    def run(
        x: Floats, x_step: int, x_line: int, starts: Ints, weights: Floats, taps: int,
        y: Floats, y_step: int, y_line: int, outputs: int, lines: int, channels: int,
    ) -> None:  # fmt: skip
        for i in range(outputs):
            for line in range(lines):
                source, target = x + (starts[i] * x_step + line * x_line), y + (i * y_step + line * y_line)
                for c in range(0, channels, span):
                    sums = filled(0, 1, columns)
                    for tap in range(taps):
                        sums = add_scaled(sums, source + (tap * x_step + c), weights[i * taps + tap])
                    store_tile(target + c, sums, 0, 1, channels - c)

    return run


def resample(workspace: Workspace, x: View, y: View, down: Taps, across: Taps) -> Phase:
    """A few rows at a time go down into scratch (rows, x's width, channels), and from there across into y."""
    code, row_floats = weigh_taps(vectors_for(x.channels)), x.width * x.channels
    column_starts, column_weights = workspace.keep(across.starts, np.int64), workspace.keep(across.weights)
    cycles = (down.weights.size * x.width + across.weights.size * y.height) * ceil_div(x.channels, LANES)
    rows, phase = max(1, CACHE_BYTES // 16 // (FLOAT_BYTES * row_floats)), Phase()
    keeps_rows = down.keeps(y.height)
    for top, bottom in workspace.share(y.height, cycles):
        job = Job()
        for first, last in ((top + a, top + b) for a, b in cut(bottom - top, ceil_div(bottom - top, rows))):
            if keeps_rows:  # as strip pooling along the rows does
                between = x.moved(x.at(first))
            else:
                between = View(SCRATCH, last - first, x.width, x.channels, x.channels)
                workspace.reserve(SCRATCH, (last - first) * row_floats)
                job.append(code.bind(
                    x=x.address, x_step=x.width * x.step, x_line=x.step,
                    starts=workspace.keep(down.starts[first:last], np.int64),
                    weights=workspace.keep(down.weights[first:last]), taps=down.weights.shape[1],
                    y=SCRATCH, y_step=row_floats, y_line=x.channels,
                    outputs=last - first, lines=x.width, channels=x.channels,
                ))  # fmt: skip
            job.append(code.bind(
                x=between.address, x_step=between.step, x_line=x.width * between.step,
                starts=column_starts, weights=column_weights, taps=across.weights.shape[1],
                y=y.at(first), y_step=y.step, y_line=y.width * y.step,
                outputs=y.width, lines=last - first, channels=x.channels,
            ))  # fmt: skip
        phase.append(job)
    return phase
