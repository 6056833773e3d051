"""A matrix product by Winograd's inner product (1968), for cores that have adders beside their multiply-adders.

    x0 w0 + x1 w1  =  (x0 + w1)(x1 + w0)  -  x0 x1  -  w0 w1

The last two products belong to one pixel or one filter, so they are summed once and not for every output. Two terms
then take one multiply-add and two additions. AMD's cores start two of each in a cycle, so a third, plain term fills
all four pipes: three terms in the time of two. A row is cut in thirds, and each step takes one term from each.

Adding an input to a weight loses the smaller one's digits. So each pixel and each filter is scaled to a mean square
of 1, once `paired_weights.py` has brought each channel's weights to one size.

The scaled inputs are packed in tiles of ROWS pixels, at a fixed pitch so that one pointer reaches every row:

    [sizes] [crosses]                                 a lane for each row
    [x0 x0 x0 ... x1 x1 x1 ... x2 x2 x2 ... 0 0]      row 0
    [x0 x0 x0 ... x1 x1 x1 ... x2 x2 x2 ... 0 0]      row 1, and so on
"""

from math import sqrt
from typing import Any

import numpy as np

from minidet.kernels.cpu.convolution.epilogue import finish
from minidet.kernels.cpu.convolution.matmul import LINE, plus
from minidet.kernels.cpu.convolution.packing import K_BLOCK
from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.simd.isa import ISA, LANES
from minidet.kernels.cpu.simd.llvm import Value, add_product_in_place, helper, successive, unrolled
from minidet.kernels.cpu.simd.vectors import (
    Tile,
    add_neighbours,
    any_above,
    filled,
    keep_first,
    load,
    load_like,
    prefetch,
    root,
    splat,
    store,
    store_tile,
    sum_lanes,
)

ROWS, COLUMNS = min(LANES, 10 if ISA.registers == 32 else 4), 2  # of the register tile; the sums x + w need room too
WIDTH = COLUMNS * LANES
PITCH = K_BLOCK + LINE  # an odd count of cache lines, which spreads the rows over the cache's sets
SIZES, CROSSES, TERMS = 0, LINE, 2 * LINE  # where each begins in a packed tile
TILE_FLOATS = TERMS + ROWS * PITCH + LINE
SMALLEST, LARGEST = 1e-12, 1e15  # sizes whose squares float32 sums well


@unrolled
def _lane_sums(rows: Tile) -> Value:
    """Lane r is the sum of row r's vector. Each round halves the vectors, and adds neighbouring lanes."""
    vectors = [vector for (vector,) in rows] + [splat(0)] * (LANES - len(rows))
    while len(vectors) > 1:
        vectors = [*map(add_neighbours, vectors[::2], vectors[1::2])]
    return vectors[0]


@unrolled
def _copy_column(squares: Tile, x: Any, x_step: Any, rows: Any, factors: Any, count: Any, column: Any) -> Tile:
    """One vector of each row, times its factors."""
    factor, updated = load(factors), []
    for r, ((total,), (value,)) in enumerate(zip(squares, load_like(squares, x, x_step, rows), strict=True)):
        value = keep_first(value * factor, count, 0.0)
        store(column + r * PITCH, value)
        updated.append([total + value * value])
    return updated


@unrolled
def _scale_column(column: Value, scales: Value) -> None:
    for r in range(ROWS):
        store(column + r * PITCH, load(column + r * PITCH) * scales[r])


@unrolled
def _subtract_products(crosses: Tile, x0: Value, x1: Value, count: Any) -> Tile:
    products = [keep_first(load(x0 + r * PITCH) * load(x1 + r * PITCH), count, 0.0) for r in range(ROWS)]
    return [[total - product] for (total,), product in zip(crosses, products, strict=True)]


@helper
def _extreme_size(row: Floats, terms: int, rough: float) -> float:
    """A row whose squares overflow or vanish in float32 is measured in other units."""
    unit, squares = np.float32(2.0**-70 if rough > 1 else 2.0**70), splat(0)
    for k in range(0, terms, LANES):
        values = load(row + k) * unit
        squares = squares + values * values
    return float(sqrt(sum_lanes(squares) / terms) / unit)


@helper
def _pack_tile(x: Floats, x_step: int, rows: int, terms: int, factors: Floats, tile: Floats) -> None:
    """x (rows, terms) times factors (terms,). A row's size undoes its scale, and its cross is -size * sum(x0 x1)."""
    steps, packed, squares = (terms + 2) // 3, tile + TERMS, filled(0, ROWS, 1)
    for k in range(0, terms, LANES):
        squares = _copy_column(squares, x + k, x_step, rows, factors + k, terms - k, packed + k)
    store_tile(packed + terms, filled(0, ROWS, 1), PITCH, ROWS, LANES)  # the last third may be short
    sizes = keep_first(root(_lane_sums(squares) * np.float32(1 / terms)), rows, 1.0)
    store(tile + SIZES, sizes)
    store(tile + CROSSES, splat(1) / sizes)  # until the crosses are known, their place holds each row's scale
    if any_above(sizes, LARGEST) | any_above(splat(SMALLEST), sizes):
        for r in range(rows):
            if not SMALLEST < tile[SIZES + r] < LARGEST:
                size = _extreme_size(packed + r * PITCH, terms, tile[SIZES + r])
                tile[SIZES + r], tile[CROSSES + r] = size, 1 / size if size > 1e-38 else 0.0
    for k in range(0, terms, LANES):
        _scale_column(packed + k, tile + CROSSES)
    crosses = filled(0, ROWS, 1)
    for k in range(0, steps, LANES):
        crosses = _subtract_products(crosses, packed + k, packed + (steps + k), steps - k)
    store(tile + CROSSES, _lane_sums(crosses) * load(tile + SIZES))


def _weights(w: Value, row: int) -> list[Value]:
    return [load(w + (row * WIDTH + column * LANES)) for column in range(COLUMNS)]


@unrolled
def _start(w: Value) -> Tile:
    return [_weights(w, 0)] * ROWS


@unrolled
def _add_step(sums: Tile, x: Value, steps: Any, w: Value, rows: int) -> Tile:
    """One term from each third, for the first `rows` rows."""
    sums, pairs, thirds = [*sums], [*zip(_weights(w, 0), _weights(w, 1), strict=True)], successive(x, steps)
    first, second, third = next(thirds), next(thirds), next(thirds)
    for r in range(rows):
        x0, x1 = splat(first[r * PITCH]), splat(second[r * PITCH])
        sums[r] = [
            add_product_in_place(total, x0 + w1, x1 + w0) for total, (w0, w1) in zip(sums[r], pairs, strict=True)
        ]
    plain = _weights(w, 2)
    for r in range(rows):
        x2 = splat(third[r * PITCH])
        sums[r] = [add_product_in_place(total, x2, w2) for total, w2 in zip(sums[r], plain, strict=True)]
    return sums


@unrolled
def _prefetch_next(weights: Value, x: Value) -> None:
    """A small tile has few loads to spare."""
    for pointer in (weights, weights + LINE, x) if WIDTH > LINE else [weights]:
        prefetch(pointer)


@unrolled
def _rescaled(sums: Tile, tile: Value, w: Value) -> Tile:
    sizes = _weights(w, 0)
    return [
        [(total * tile[SIZES + r] + tile[CROSSES + r]) * size for total, size in zip(row, sizes, strict=True)]
        for r, row in enumerate(sums)
    ]


@kernel
def multiply_pairs(kind: int) -> Function:
    """y (pixels, filters) = finish(x (pixels, terms) . weights + addend), WIDTH filters at a time.

    weights (panels, 1 + 3 * steps + 1, WIDTH): minus each filter's sum of w0 w1, each step's three, and its size.
    All pixels pass the first `block` filters, whose weights fit the cache, before any passes the next. A tile is
    packed when it is first needed. Winograd asks for several such `products`, a stride apart.
    """
    half = ROWS // 2  # a shorter tile for the last pixels

    def run(
        x: Floats, x_step: int, pixels: int, terms: int, factors: Floats, packed: Floats,
        weights: Floats, filters: int, block: int, addend: Floats, addend_step: int,
        activation: Floats, residual: Floats, residual_step: int, y: Floats, y_step: int,
        products: int, x_stride: int, weight_stride: int, y_stride: int,
    ) -> None:  # fmt: skip
        steps = (terms + 2) // 3
        depth = 2 + 3 * steps
        # Floats to prefetch in each step, so that the next weights and the next tile's rows arrive just in time.
        pace = 3 * WIDTH // ((pixels + ROWS - 1) // ROWS) + 1
        x_pace = min(LINE, ROWS * x_step * WIDTH // (steps * block) + 1)
        for product in range(products):
            for low in range(0, filters, block):
                high, tile = min(filters, low + block), packed
                ahead = weights + (high * depth if high < filters or product == products - 1 else weight_stride)
                for first in range(0, pixels, ROWS):
                    remaining = pixels - first
                    if low == 0:
                        _pack_tile(x + first * x_step, x_step, min(ROWS, remaining), terms, factors, tile)
                    x_ahead = x + ((first + ROWS) * x_step if remaining > ROWS else x_stride)
                    x_move = x_pace if low == 0 else 0
                    for m in range(low, high, WIDTH):
                        sums, w = _start(weights + m * depth), weights + (m * depth + WIDTH)
                        if remaining > half:
                            for j in range(steps):
                                sums = _add_step(sums, tile + (TERMS + j), steps, w, ROWS)
                                _prefetch_next(ahead, x_ahead)
                                w, ahead, x_ahead = w + 3 * WIDTH, ahead + pace, x_ahead + x_move
                        else:
                            for j in range(steps):
                                sums = _add_step(sums, tile + (TERMS + j), steps, w, half)
                                _prefetch_next(ahead, x_ahead)
                                w, ahead, x_ahead = w + 3 * WIDTH, ahead + pace, x_ahead + x_move
                        sums = _rescaled(sums, tile, w)
                        sums = plus(sums, addend + (first * addend_step + m), addend_step, remaining)
                        skip, target = residual + (first * residual_step + m), y + (first * y_step + m)
                        finish(sums, kind, activation, skip, residual_step, target, y_step, remaining, filters - m)
                    tile += TILE_FLOATS if block < filters else 0
            x, weights, addend, y = x + x_stride, weights + weight_stride, addend + y_stride, y + y_stride

    return run
