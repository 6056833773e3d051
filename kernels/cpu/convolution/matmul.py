"""The one matrix kernel, behind every dense convolution and attention on every instruction set.

Its sums stay in a register tile, here 6 pixels by 4 vectors of filters. For each term k, ten loads feed 24
multiply-adds, and nothing is stored until the sums are whole:

                       w[k]:  [ 16 ][ 16 ][ 16 ][ 16 ]     one row of packed weights
    x[pixel 0][k] broadcast   [ += ][ += ][ += ][ += ]
    x[pixel 1][k] broadcast   [ += ][ += ][ += ][ += ]
    ...
    x[pixel 5][k] broadcast   [ += ][ += ][ += ][ += ]
"""

from typing import Any

from minidet.kernels.cpu.convolution.epilogue import finish
from minidet.kernels.cpu.convolution.packing import Form
from minidet.kernels.cpu.runtime.compiler import Call, Floats, Function, Ints, kernel
from minidet.kernels.cpu.runtime.workspace import Workspace, ceil_div
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import ISA, LANES
from minidet.kernels.cpu.simd.llvm import Value, branch, helper, unrolled
from minidet.kernels.cpu.simd.vectors import (
    Tile,
    add_neighbours,
    each,
    filled,
    load,
    load_like,
    minimum,
    prefetch,
    splat,
)
from minidet.kernels.records.activations import LINEAR, ActivationKind

LINE = 16  # floats in a cache line
NO_ADDEND = -1  # as its step
# Terms in a turn of the main loop. Beside a small tile's few multiply-adds, the loop's own instructions count.
UNROLL = 4 if ISA.registers == 16 else 1


@unrolled
def _row_pointers(x: Any, starts: Any, remaining: Any, rows: int) -> list[Value]:
    """Rows past the last pixel repeat it, and are never stored."""
    return [x + starts[minimum(row, remaining - 1)] for row in range(rows)]


@unrolled
def _add_products(sums: Tile, inputs: Any, k: Any, weights: Any, rows: int, form: int) -> Tile:
    """sums[r][c] += inputs[r][k] * weights[c], for the first `rows` rows."""
    taps = [load(weights + column * LANES) for column in range(len(sums[0]))]
    updated = []
    for pointer, row in zip(inputs[:rows], sums, strict=False):
        x = llvm.read_pair(pointer + k) if form == Form.NARROW else splat(pointer[k])
        pairs = zip(row, taps, strict=True)
        updated.append([llvm.dot_bfloat16_pairs(s, x, w) if form == Form.BFLOAT16 else s + x * w for s, w in pairs])
    return updated + sums[rows:]


@unrolled
def _add_turn(sums: Tile, inputs: Any, k: Any, terms: int, weights: Any, form: int) -> Tile:
    for step in range(UNROLL):
        sums = _add_products(sums, inputs, k + step * terms, weights + step * len(sums[0]) * LANES, len(sums), form)
    return sums


@unrolled
def _by_filter(sums: Tile, form: int) -> Tile:
    """In the narrow form, neighbouring lanes hold the two halves of one filter's sum."""
    if form != Form.NARROW:
        return sums
    return [[*map(add_neighbours, row[::2], [*row[1::2], row[-1]])] for row in sums]


@helper
def prefetch_run(pointer: Floats, floats: int) -> None:
    for at in range(0, floats, LINE):
        prefetch(pointer + at)


@unrolled
def plus(sums: Tile, addend: Any, step: Any, rows: Any) -> Any:
    """A step of 0 repeats one row, such as a bias."""
    return branch(
        step > NO_ADDEND, lambda: each(Value.__add__, sums, load_like(sums, addend, step, rows)), lambda: sums
    )


@kernel
def multiply(columns: int, kind: int, form: int) -> Function:
    """y (pixels, filters) = finish(x (pixels, depth) . weights (depth, columns * LANES) + addend).

    Pixel p's inputs are `runs` runs of `length` values, from x[starts[p]]: the rows of a convolution's window, so
    no copy of the windows is made. It makes several such `products`, `x_stride` and `y_stride` apart: Winograd's
    points, or neighbouring panels of filters.
    """
    rows, width = ISA.rows(columns), columns * LANES
    terms = 2 if form == Form.NARROW else 1  # in a row of weights
    two_thirds, third = 2 * rows // 3, rows // 3  # shorter tiles for the last pixels

    def run(
        x: Floats, starts: Ints, pixels: int, runs: int, run_step: int, length: int,
        weights: Floats, filters: int, addend: Floats, addend_step: int,
        activation: Floats, residual: Floats, residual_step: int, y: Floats, y_step: int,
        prefetch_x: int, prefetch_y: int, products: int, x_stride: int, y_stride: int,
    ) -> None:  # fmt: skip
        size = runs * length * (width // terms)
        # The next weights are fetched at the pace that has them all in L2 when these are done with.
        pace = (width * rows + pixels - 1) // pixels
        for _ in range(products):
            ahead = weights + size
            for first in range(0, pixels, rows):
                remaining = pixels - first
                if prefetch_x or prefetch_y:
                    for pixel in range(first + 2 * rows, min(pixels, first + 3 * rows)):
                        prefetch_run(x + starts[pixel], prefetch_x * length)
                        prefetch_run(y + pixel * y_step, prefetch_y * filters)
                inputs = _row_pointers(x, starts + first, remaining, rows)
                sums, w = filled(0, rows, columns), weights
                for window_row in range(runs):
                    start = window_row * run_step
                    if remaining > two_thirds:
                        whole_turns = length - length % (UNROLL * terms) if UNROLL > 1 else 0
                        for k in range(start, start + whole_turns, UNROLL * terms):
                            sums = _add_turn(sums, inputs, k, terms, w, form)
                            prefetch(ahead)
                            prefetch(ahead + LINE)
                            w, ahead = w + UNROLL * width, ahead + UNROLL * pace
                        for k in range(start + whole_turns, start + length, terms):
                            sums = _add_products(sums, inputs, k, w, rows, form)
                            if columns > 1:  # one column has no loads to spare
                                prefetch(ahead)
                            if columns > 2:
                                prefetch(ahead + LINE)
                            w, ahead = w + width, ahead + pace
                    elif remaining > third:
                        for k in range(start, start + length, terms):
                            sums = _add_products(sums, inputs, k, w, two_thirds, form)
                            prefetch(ahead)
                            w, ahead = w + width, ahead + LINE
                    else:
                        for k in range(start, start + length, terms):
                            sums = _add_products(sums, inputs, k, w, third, form)
                            w += width
                whole = plus(_by_filter(sums, form), addend + first * addend_step, addend_step, remaining)
                skip = residual + first * residual_step
                finish(whole, kind, activation, skip, residual_step, y + first * y_step, y_step, remaining, filters)
            x, weights, prefetch_x = x + x_stride, weights + size, 0
            addend, residual, y = addend + y_stride, residual + y_stride, y + y_stride

    return run


def bare_epilogue(workspace: Workspace, y: int, y_step: int, accumulate: bool) -> dict[str, int]:
    """The arguments for y = sums, or y += sums: no bias, activation or residual."""
    return {
        "addend": y, "addend_step": y_step if accumulate else NO_ADDEND, "activation": workspace.settings_of(LINEAR),
        "residual": 0, "residual_step": 0, "y": y, "y_step": y_step,
    }  # fmt: skip


def plain_product(
    workspace: Workspace, *, x: int, x_step: int, pixels: int, length: int, weights: int, filters: int,
    y: int, y_step: int, accumulate: bool = False, columns: int = 0, form: Form = Form.PLAIN,
    runs: int = 1, run_step: int = 0, products: int = 1, x_stride: int = 0, y_stride: int = 0,
) -> Call:  # fmt: skip
    """y = x . weights, or y += that, on evenly spaced rows."""
    return multiply(columns or ceil_div(filters, LANES), ActivationKind.RELU, form).bind(
        x=x, starts=workspace.starts(1, 0, pixels, x_step), pixels=pixels, runs=runs, run_step=run_step, length=length,
        weights=weights, filters=filters, **bare_epilogue(workspace, y, y_step, accumulate),
        prefetch_x=False, prefetch_y=False, products=products, x_stride=x_stride, y_stride=y_stride,
    )  # fmt: skip
