"""The one matrix kernel, behind every dense convolution on every instruction set."""

from typing import Any, NamedTuple

import numpy as np

from minidet.kernels.cpu import llvm
from minidet.kernels.cpu.compiler import Floats, Function, Ints, helper, kernel
from minidet.kernels.cpu.epilogue import finish
from minidet.kernels.cpu.isa import ISA, LANES
from minidet.kernels.cpu.llvm import Value, branch, unrolled
from minidet.kernels.cpu.simd import Tile, each, filled, load, load_like, minimum, prefetch, splat
from minidet.kernels.cpu.workspace import Workspace, ceil_div, cut, round_up
from minidet.kernels.records import Array

PANEL = ISA.columns * LANES  # filters in one register tile
DEEPEST = 768  # terms summed in one go: their weights stay in L2, and rounding errors stay short


@unrolled
def _row_pointers(x: Any, starts: Any, remaining: Any, rows: int) -> list[Value]:
    return [x + starts[minimum(row, remaining - 1)] for row in range(rows)]


@unrolled
def _add_products(sums: Tile, inputs: Any, k: Any, weights: Any, rows: int, bfloat16: int) -> Tile:
    """sums[r][c] += inputs[r][k] * weights[c], for the first `rows` rows."""
    taps = [load(weights + column * LANES) for column in range(len(sums[0]))]
    updated = []
    for pointer, row in zip(inputs[:rows], sums, strict=False):
        x, pairs = splat(pointer[k]), zip(row, taps, strict=True)
        updated.append([llvm.dot_bfloat16_pairs(total, x, w) if bfloat16 else total + x * w for total, w in pairs])
    return updated + sums[rows:]


@helper
def _fetch(pointer: Floats, floats: int) -> None:
    for at in range(0, floats, 16):
        prefetch(pointer + at)


@unrolled
def plus(sums: Tile, addend: Any, step: Any, rows: Any) -> Any:
    """A step of 0 repeats one row, such as a bias; a negative step adds nothing."""
    return branch(step < 0, lambda: sums, lambda: each(Value.__add__, sums, load_like(sums, addend, step, rows)))


@kernel
def multiply(columns: int, curve: int, bfloat16: int) -> Function:
    """y (pixels, filters) = finish(x (pixels, depth) . weights (depth, filters) + addend), `products` times over.

    Pixel p's inputs are `runs` runs of `length` values, from x[starts[p]]: the rows of a convolution's window.
    """
    rows, width = ISA.rows(columns), columns * LANES
    fewer, fewest = 2 * rows // 3, rows // 3

    def run(
        x: Floats, starts: Ints, pixels: int, runs: int, run_step: int, length: int,
        weights: Floats, filters: int, addend: Floats, addend_step: int,
        limits: Floats, residual: Floats, residual_step: int, y: Floats, y_step: int,
        fetch_x: int, fetch_y: int, products: int, x_stride: int, y_stride: int,
    ) -> None:  # fmt: skip
        size = runs * length * width
        # The next weights are fetched at the pace that has them all in L2 when these are done with.
        pace = (width * rows + pixels - 1) // pixels
        for _ in range(products):
            ahead = weights + size
            for first in range(0, pixels, rows):
                remaining = pixels - first
                for pixel in range(first + 2 * rows, min(pixels, first + 3 * rows) if fetch_x or fetch_y else 0):
                    _fetch(x + starts[pixel], fetch_x * length)
                    _fetch(y + pixel * y_step, fetch_y * width)
                inputs = _row_pointers(x, starts + first, remaining, rows)
                sums, w = filled(0, rows, columns), weights
                for window_row in range(runs):
                    start = window_row * run_step
                    if remaining > fewer:
                        for k in range(start, start + length):
                            sums = _add_products(sums, inputs, k, w, rows, bfloat16)
                            if columns > 1:  # a narrow tile has no loads to spare
                                prefetch(ahead)
                            if columns > 2:
                                prefetch(ahead + 16)
                            w, ahead = w + width, ahead + pace
                    elif remaining > fewest:
                        for k in range(start, start + length):
                            sums = _add_products(sums, inputs, k, w, fewer, bfloat16)
                            prefetch(ahead)
                            w, ahead = w + width, ahead + 16
                    else:
                        for k in range(start, start + length):
                            sums = _add_products(sums, inputs, k, w, fewest, bfloat16)
                            w += width
                sums = plus(sums, addend + first * addend_step, addend_step, remaining)
                skip = residual + first * residual_step
                finish(sums, curve, limits, skip, residual_step, y + first * y_step, y_step, remaining, filters)
            x, weights, addend, y = x + x_stride, weights + size, addend + y_stride, y + y_stride

    return run


class Block(NamedTuple):
    """A share of a sum's terms, and their packed weights."""

    run: int
    runs: int
    offset: int
    length: int
    weights: int


def pack_blocks(workspace: Workspace, weights: Array, bfloat16: bool = False) -> list[Block]:
    """weights (products, runs, length, filters), laid out in the order in which `multiply` reads them."""
    _, runs, length, filters = weights.shape
    if filters % LANES:
        weights = np.pad(weights, [(0, 0)] * 3 + [(0, round_up(filters, LANES) - filters)])
    if bfloat16:
        weights, length = paired(to_bfloat16(weights)), length // 2
    return [
        Block(run, last - run, offset, end - offset, workspace.keep(weights[:, run:last, offset:end]))
        for run, last, offset, end in depth_blocks(runs, length, DEEPEST, LANES)
    ]


def depth_blocks(runs: int, length: int, deepest: int, granule: int) -> list[tuple[int, int, int, int]]:
    """Shares of about `deepest` terms, each as a range of runs and a range within them."""
    within = cut(length, ceil_div(length, deepest), granule)
    return [(*these, *terms) for these in cut(runs, ceil_div(runs * length, deepest)) for terms in within]


def to_bfloat16(weights: Array) -> Array:
    """Rounded, and still float32."""
    rounded: Array = (weights.astype(np.float32).view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
    return rounded


def paired(weights: Array) -> Array:
    """(..., terms, filters) in bfloat16, with two neighbouring terms to a 32-bit word."""
    bits = weights.view(np.uint32)
    words: Array = (bits[..., ::2, :] >> 16 | bits[..., 1::2, :]).view(np.float32)
    return words
