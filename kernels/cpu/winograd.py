"""Winograd convolution: F(4x4, 3x3) makes 16 outputs from 36 multiplications where a direct sum takes 144.

A tile of the input and each filter are evaluated at a few points, multiplied there, and interpolated back. Larger
and strided filters are first cut into parts of 2 to 4 taps a side, whose products add up like extra channels.
"""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from minidet.kernels.cpu.compiler import Floats, Function, kernel
from minidet.kernels.cpu.epilogue import finish
from minidet.kernels.cpu.isa import ISA, LANES
from minidet.kernels.cpu.layer import CACHE_BYTES, Layer, normal_weights
from minidet.kernels.cpu.llvm import Value, branch, unrolled
from minidet.kernels.cpu.matmul import PANEL, Panel, multiply, pack_panel
from minidet.kernels.cpu.simd import load, load_or_zero, store, within
from minidet.kernels.cpu.workspace import SCRATCH, SHARED, Job, Phase, Workspace, ceil_div, cut, round_up
from minidet.kernels.records import Array, Curve, Filters, View

# Infinity is the last point of each set. These lose half as many bits as the textbook's 0, 1, -1, 2, -2.
POINTS = {4: (0, 1, -1), 5: (0, 1, -1, 0.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}


class Tiling(NamedTuple):
    outputs: int  # along one side of a tile
    taps: int  # along one side of a part of the filter

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    def offsets(self, extent: int, stride: int) -> list[int]:
        """Where the parts of a filter start along one axis. A part's taps lie `stride` apart."""
        return [start for start in range(extent) if start // stride % self.taps == 0]


def _evaluation(size: int, terms: int) -> Array:
    """(size, terms): a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(POINTS[size], terms, increasing=True), np.eye(terms)[-1]])


@cache
def _interpolation(size: int) -> tuple[Array, Array]:
    """The input's matrix with each row scaled to end in 1, and those scales, which the filters take on."""
    matrix = np.linalg.inv(_evaluation(size, size)).T
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in matrix])
    return (matrix / scales[:, None]).round(12), scales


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


@unrolled
def _transform_input(
    corner: Any,
    step: Any,
    row: Any,
    column: Any,
    height: Any,
    width: Any,
    stride: int,
    size: int,
    v: Any,
    v_stride: Any,
) -> None:
    matrix = _interpolation(size)[0]

    def pixel(i: int, j: int) -> Value:
        inside = within(row + i * stride, height) & within(column + j * stride, width)
        return load_or_zero(corner + (i * stride * width + j * stride) * step, inside)

    across = [_apply(matrix, [pixel(i, j) for j in range(size)]) for i in range(size)]
    for j in range(size):
        for i, value in enumerate(_apply(matrix, [line[j] for line in across])):
            store(v + (i * size + j) * v_stride, value)


@kernel
def winograd_input(size: int, stride: int) -> Function:
    """Tiles first to last of x, `pitch` pixels apart, to v (size * size, tiles, channels)."""

    def run(
        x: Floats, x_step: int, height: int, width: int, channels: int, top: int, left: int, pitch: int,
        across: int, first: int, last: int, v: Floats, v_step: int, v_stride: int,
    ) -> None:  # fmt: skip
        for tile in range(first, last):
            row, column = tile // across * pitch - top, tile % across * pitch - left
            corner, target = x + (row * width + column) * x_step, v + (tile - first) * v_step
            for c in range(0, channels, LANES):
                _transform_input(corner + c, x_step, row, column, height, width, stride, size, target + c, v_stride)

    return run


@unrolled
def _transform_output(
    m: Any, m_stride: Any, bias: Any, size: int, outputs: int, curve: int, limits: Any,
    residual: Any, residual_step: Any, y: Any, y_step: Any, width: Any, rows: Any, columns: Any, count: Any,
) -> None:  # fmt: skip
    matrix = _evaluation(size, outputs).T
    down = [_apply(matrix, [load(m + (i * size + j) * m_stride) for i in range(size)]) for j in range(size)]
    for i in range(outputs):

        def write(i: int = i) -> None:
            line = [[value + bias] for value in _apply(matrix, [column[i] for column in down])]
            skip, target = residual + i * width * residual_step, y + i * width * y_step
            finish(line, curve, limits, skip, residual_step, target, y_step, columns, count)

        branch(rows > i, write, lambda: None)


@kernel
def winograd_output(size: int, outputs: int, curve: int) -> Function:
    """m (size * size, tiles, filters) to tiles first to last of y."""

    def run(
        m: Floats, m_step: int, m_stride: int, filters: int, bias: Floats, limits: Floats,
        residual: Floats, residual_step: int, y: Floats, y_step: int, height: int, width: int,
        across: int, first: int, last: int,
    ) -> None:  # fmt: skip
        for tile in range(first, last):
            row, column = tile // across * outputs, tile % across * outputs
            pixel, sums = row * width + column, m + (tile - first) * m_step
            for c in range(0, filters, LANES):
                skip, target = residual + (pixel * residual_step + c), y + (pixel * y_step + c)
                _transform_output(
                    sums + c, m_stride, load(bias + c), size, outputs, curve, limits,
                    skip, residual_step, target, y_step, width, height - row, width - column, filters - c,
                )  # fmt: skip

    return run


class Winograd(Layer):
    def __init__(self, workspace: Workspace, filters: Filters, tiling: Tiling):
        count, channels, height, width = filters.weight.shape
        stride, self.tiling, self.points = filters.window.stride, tiling, tiling.size**2
        self.parts = list(product(tiling.offsets(height, stride), tiling.offsets(width, stride)))
        products = self.points * len(self.parts) * channels * count
        super().__init__(workspace, filters.window, products / tiling.outputs**2 / LANES / 2)
        self.algorithm = f"Winograd F({tiling.outputs},{tiling.taps})"
        self.granule, self.weight_bytes, self.activation = tiling.outputs, 4 * products, filters.activation
        self.part_step = round_up(channels, LANES)
        self.depth = len(self.parts) * self.part_step
        self.bias = workspace.keep(np.asarray(filters.bias))
        self.panels = [self._pack(filters, first) for first in range(0, count, PANEL)]

    def _pack(self, filters: Filters, first: int) -> Panel:
        size, taps, stride = self.tiling.size, self.tiling.taps, self.window.stride
        weights = normal_weights(filters, first, first + PANEL)
        parts = np.zeros((taps, taps, len(self.parts), *weights.shape[2:]), np.float32)
        for index, (top, left) in enumerate(self.parts):
            part = weights[top::stride, left::stride][:taps, :taps]
            parts[: part.shape[0], : part.shape[1], index] = part
        matrix = _evaluation(size, taps) * _interpolation(size)[1][:, None]
        # einsum, because a BLAS call would leave its threads spinning beside ours.
        evaluated = np.einsum("pt,tn->pn", np.kron(matrix, matrix).astype(np.float32), parts.reshape(taps * taps, -1))
        return pack_panel(self.workspace, first, evaluated.reshape(self.points, *parts.shape[2:]))

    def _chunk(self) -> int:
        """Tiles transformed at a time: as many as the cache holds, yet enough to be worth streaming the weights."""
        fitting = CACHE_BYTES // (4 * self.points * (self.depth + PANEL))
        wanted = max(fitting, 48) if self.weight_bytes > CACHE_BYTES else min(max(fitting // 2, 12), 24)
        return round_up(wanted, ISA.rows(self.panels[0].columns))

    def phases(self, x: View, y: View, residual: View) -> list[Phase]:
        workspace = self.workspace
        tiles = ceil_div(y.height, self.granule) * ceil_div(y.width, self.granule)
        if tiles > 32 * workspace.threads or self.weight_bytes < CACHE_BYTES or len(self.panels) < workspace.threads:
            shares = workspace.share(tiles, y.pixels * self.cycles_per_pixel, 2)
            if self.weight_bytes > CACHE_BYTES:
                shares = cut(tiles, round_up(ceil_div(tiles, self._chunk() * 5 // 4), workspace.threads), 2)
            return [[self._tiles(x, y, residual, first, last, SCRATCH) for first, last in shares]]
        # Few tiles and many weights: the threads share the transformed input, and each streams its own filters.
        stride = self._reserve(SHARED, tiles, self.depth)[0]
        return [
            [self._inputs(x, y, a, b, SHARED + 4 * a * self.depth, stride) for a, b in cut(tiles, workspace.threads)],
            [self._outputs(y, residual, 0, tiles, SHARED, stride, SCRATCH, panel) for panel in self.panels],
        ]

    def band(self, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        across = ceil_div(y.width, self.granule)
        return self._tiles(
            x, y, residual, first // self.granule * across, ceil_div(last, self.granule) * across, scratch
        )

    def _reserve(self, address: int, tiles: int, step: int) -> tuple[int, int]:
        """The floats from one point's matrix to the next (an odd count of cache lines), and the address after all."""
        stride = (ceil_div(tiles * step, 16) | 1) * 16
        return stride, self.workspace.reserve(address, self.points * stride)

    def _tiles(self, x: View, y: View, residual: View, start: int, end: int, scratch: int) -> Job:
        job: Job = []
        rows = ISA.rows(self.panels[0].columns)
        for first, last in cut(end - start, ceil_div(end - start, self._chunk() * 5 // 4), rows):
            stride, free = self._reserve(scratch, last - first, self.depth)
            job += self._inputs(x, y, start + first, start + last, scratch, stride)
            for panel in self.panels:
                job += self._outputs(y, residual, start + first, start + last, scratch, stride, free, panel)
        return job

    def _inputs(self, x: View, y: View, first: int, last: int, v: int, v_stride: int) -> Job:
        window = self.window
        source = (winograd_input(self.tiling.size, window.stride), x.address, x.step, x.height, x.width, x.channels)
        tiles = (self.granule * window.stride, ceil_div(y.width, self.granule), first, last)
        return [
            (*source, window.top - top, window.left - left, *tiles, v + 4 * part * self.part_step, self.depth, v_stride)
            for part, (top, left) in enumerate(self.parts)
        ]

    def _outputs(
        self, y: View, residual: View, first: int, last: int, v: int, v_stride: int, m: int, panel: Panel
    ) -> Job:
        workspace, job, m_step = self.workspace, Job(), panel.columns * LANES
        m_stride, starts = self._reserve(m, last - first, m_step)[0], workspace.starts(1, 0, last - first, self.depth)
        for block in panel.blocks:
            inputs = (v + 4 * (block.run * self.part_step + block.offset), starts, last - first)
            terms = (block.runs, self.part_step, block.length, block.weights, m_step)
            sums = (m, -1 if block is panel.blocks[0] else m_step, workspace.limits(), 0, 0, m, m_step)
            job.append(
                (multiply(panel.columns, Curve.RAMP, False), *inputs, *terms, *sums, self.points, v_stride, m_stride)
            )
        code = winograd_output(self.tiling.size, self.granule, self.activation.curve)
        epilogue = (
            self.bias + 4 * panel.first,
            workspace.limits(self.activation),
            residual.at(0, panel.first),
            residual.step,
        )
        target = (y.at(0, panel.first), y.step, y.height, y.width, ceil_div(y.width, self.granule), first, last)
        return [*job, (code, m, m_step, m_stride, panel.filters, *epilogue, *target)]
