"""The transforms of Winograd convolution: F(4x4, 3x3) makes 16 outputs from 36 products where a direct sum takes 144.

A tile of the input and each filter are evaluated at a few points, multiplied there, and interpolated back:

    input tile (6,6) --B--> v (36 points, tiles, channels) \\
                                 one matrix product per point --> m (36, tiles, filters) --A--> output tile (4,4)
    filter (3,3)     --G--> u (36 points, channels, filters) /

Each transform works on a whole vector of channels at once, across the tile and then down.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from minidet.kernels.cpu.convolution.epilogue import finish
from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, branch, select, successive, unrolled
from minidet.kernels.cpu.simd.vectors import load, load_or_zero, prefetch, splat, store, within
from minidet.kernels.records import Array

# Infinity is the last point of each set. They are chosen to lose the fewest bits, in pairs that share work.
POINTS = {
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.5, -0.5, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.3125, -0.3125, 0.875, -0.875, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


@cache
def point_order(size: int) -> list[tuple[int, int]]:
    """Finite points first, then the last row, the last column and the corner, where some filters are zero."""
    points = [(i, j) for j in range(size) for i in range(size)]
    return sorted(points, key=lambda point: size - 1 in point)


def _places(first: Value, stride: Value, size: int) -> Iterator[Value]:
    """Where each point's matrix lies, column by column."""
    finite, infinite = successive(first, stride), successive(first + stride * (size - 1) ** 2, stride)
    return (next(infinite if size - 1 in point else finite) for point in np.ndindex(size, size))


def _evaluation(size: int, terms: int) -> Array:
    """(size, terms): a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(POINTS[size], terms, increasing=True), np.eye(terms)[-1]])


@cache
def _interpolation(size: int) -> tuple[Array, Array]:
    """The input's matrix with each row scaled to end in 1, and those scales, which the filters take on."""
    matrix = np.linalg.inv(_evaluation(size, size)).T
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in matrix])
    return (matrix / scales[:, None]).round(12), scales


@cache
def filter_matrix(size: int, taps: int) -> Array:
    """(size * size, taps * taps): from a filter to its values at the points."""
    matrix = _evaluation(size, taps) * _interpolation(size)[1][:, None]
    rows, columns = np.transpose(point_order(size))
    products: Array = matrix[rows, :, None] * matrix[columns, None, :]
    return products.reshape(size * size, -1).astype(np.float32)


@kernel
def winograd_filters(terms: int) -> Function:
    """u (points, count) = matrix (points, terms) . filters (terms, count), with `count` a multiple of LANES."""

    def run(matrix: Floats, points: int, filters: Floats, count: int, u: Floats) -> None:
        for first in range(0, count, 1024):
            for point in range(points):
                for at in range(first, min(first + 1024, count), LANES):
                    total = splat(0)
                    for term in range(terms):
                        total = total + load(filters + (term * count + at)) * matrix[point * terms + term]
                    store(u + (point * count + at), total)

    return run


def _apply(matrix: Array, vectors: Any) -> list[Value]:
    """matrix . vectors, skipping zeros and ones. Rows for opposite points share their even and odd halves."""

    def combine(weights: Array, items: Any) -> Value:
        terms = sorted(((w, item) for w, item in zip(weights, items, strict=True) if w), key=lambda term: term[0] != 1)
        total: Value = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
        for weight, item in terms[1:]:
            total = total + item if weight == 1 else total - item if weight == -1 else total + item * weight
        return total

    results: list[Value] = []
    while len(results) < len(matrix):
        row, following = matrix[len(results)], matrix[(len(results) + 1) % len(matrix)]
        if len(results) + 1 < len(matrix) and np.array_equal(np.abs(row), np.abs(following)):
            even, odd = combine((row + following) / 2, vectors), combine((row - following) / 2, vectors)
            results += [even + odd, even - odd]
        else:
            results.append(combine(row, vectors))
    return results


def _interpolate(vectors: list[Value], outputs: int) -> list[Value]:
    """Output i sums point^i * vector. Of two opposite points, an even i needs only the sum, an odd i the difference."""
    size = len(vectors)
    matrix, vectors = _evaluation(size, outputs).T.copy(), [*vectors]
    for a in range(size - 2):
        if POINTS[size][a] == -POINTS[size][a + 1]:
            vectors[a], vectors[a + 1] = vectors[a] + vectors[a + 1], vectors[a] - vectors[a + 1]
            matrix[:, a + 1] = matrix[:, a]
            matrix[1::2, a] = matrix[::2, a + 1] = 0
    return _apply(matrix, vectors)


@unrolled
def _line_starts(x: Any, row: Any, height: Any, ring: Any, row_step: Any, stride: int, size: int) -> list[Value]:
    """Where each row of a tile lies in x's ring. A row outside the map points at row 0, and is never read."""
    rows = [row + i * stride for i in range(size)]
    return [x + select(within(row, height), row - row / ring * ring, 0) * row_step for row in rows]


@unrolled
def _transform_input(
    lines: Any, at: Any, step: Any, row: Any, column: Any, height: Any, width: Any, stride: int, size: int,
    v: Any, v_stride: Any,
) -> None:  # fmt: skip
    """One vector of channels of the tile whose corner is at (row, column). Only edge tiles pay for bounds checks."""
    matrix = _interpolation(size)[0]

    def transform(guarded: bool) -> None:
        def pixels(i: int) -> Iterator[Value]:
            for j, address in zip(range(size), successive(lines[i] + at, stride * step), strict=False):
                if guarded:
                    yield load_or_zero(address, within(row + i * stride, height) & within(column + j * stride, width))
                else:
                    if j > 1:  # a tile reads too many rows at once for the CPU to foresee the next
                        prefetch(address + size * stride * step)
                    yield load(address)

        across, places = [_apply(matrix, [*pixels(i)]) for i in range(size)], _places(v, v_stride, size)
        for j in range(size):
            for value in _apply(matrix, [line[j] for line in across]):
                store(next(places), value)

    reach = (size - 1) * stride
    inside = (row > -1) & (column > -1) & (row + reach < height) & (column + reach < width)
    branch(inside, lambda: transform(guarded=False), lambda: transform(guarded=True))


@kernel
def winograd_input(size: int, stride: int) -> Function:
    """Tiles first to last of x, `pitch` pixels apart, to v (size * size, tiles, channels)."""

    def run(
        x: Floats, height: int, width: int, channels: int, x_step: int, ring: int, top: int, left: int, pitch: int,
        across: int, first: int, last: int, v: Floats, v_step: int, v_stride: int,
    ) -> None:  # fmt: skip
        for tile_row in range(first // across, (last - 1) // across + 1):
            row = tile_row * pitch - top
            lines = _line_starts(x, row, height, ring, width * x_step, stride, size)
            for tile in range(max(first, tile_row * across), min(last, (tile_row + 1) * across)):
                column, target = (tile - tile_row * across) * pitch - left, v + (tile - first) * v_step
                for c in range(0, channels, LANES):
                    at = column * x_step + c
                    _transform_input(lines, at, x_step, row, column, height, width, stride, size, target + c, v_stride)

    return run


@unrolled
def _transform_output(
    m: Any, m_stride: Any, bias: Any, size: int, outputs: int, kind: int, activation: Any,
    residual: Any, residual_step: Any, y: Any, y_step: Any, width: Any, rows: Any, columns: Any, count: Any,
) -> None:  # fmt: skip
    places = _places(m, m_stride, size)
    down = [_interpolate([load(next(places)) for _ in range(size)], outputs) for _ in range(size)]
    skips, targets = successive(residual, width * residual_step), successive(y, width * y_step)
    for i, skip, target in zip(range(outputs), skips, targets, strict=False):

        def write(i: int = i, skip: Value = skip, target: Value = target) -> None:
            line = [[value + bias] for value in _interpolate([column[i] for column in down], outputs)]
            for _, ahead in zip(line, successive(target + 2 * outputs * y_step, y_step), strict=False):
                prefetch(ahead)
            finish(line, kind, activation, skip, residual_step, target, y_step, columns, count)

        branch(rows > i, write, lambda: None)


@kernel
def winograd_output(size: int, outputs: int, kind: int) -> Function:
    """m (size * size, tiles, filters) to tiles first to last of y, which has `across` tiles in a row."""

    def run(
        m: Floats, m_step: int, m_stride: int, filters: int, bias: Floats, activation: Floats,
        residual: Floats, residual_step: int, y: Floats, y_step: int, height: int, width: int,
        across: int, first: int, last: int,
    ) -> None:  # fmt: skip
        for tile in range(first, last):
            row, column = tile // across * outputs, tile % across * outputs
            pixel, sums = row * width + column, m + (tile - first) * m_step
            for c in range(0, filters, LANES):
                skip, target = residual + (pixel * residual_step + c), y + (pixel * y_step + c)
                _transform_output(
                    sums + c, m_stride, load(bias + c), size, outputs, kind, activation,
                    skip, residual_step, target, y_step, width, height - row, width - column, filters - c,
                )  # fmt: skip

    return run
