"""Plans a Winograd convolution: transform a few tiles, multiply at each point, transform back.

Larger and strided filters are first cut into parts of 2 to 4 taps a side, whose products add up like extra channels.
A 3x3 filter at stride 2, in parts of 2 taps:

    a b a      part a has 2x2 taps, b 2x1, c 1x2 and d 1x1, and each slides at stride 1 over every second pixel.
    c d c      A part that is a tap short is zero at the last point, so that product is left out.
    a b a
"""

from functools import cache
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from minidet.kernels.cpu.convolution.matmul import plain_product
from minidet.kernels.cpu.convolution.packing import PANEL, Block, folded_weights, pack_blocks
from minidet.kernels.cpu.convolution.transforms import (
    filter_matrix,
    point_order,
    winograd_filters,
    winograd_input,
    winograd_output,
)
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.workspace import (
    CACHE_BYTES,
    FLOAT_BYTES,
    SCRATCH,
    Constants,
    Job,
    Phase,
    Workspace,
    after,
    ceil_div,
    cut,
    round_up,
)
from minidet.kernels.cpu.simd.isa import ISA, LANES
from minidet.kernels.records import Array
from minidet.kernels.records.layers import Filters, Window
from minidet.kernels.records.views import View

Range = tuple[int, int]
MOST_TILES = 52  # in a job that has only some of the filters
NO_TERMS = Block(run=0, runs=0, offset=0, length=0, weights=0, columns=0)  # its product writes zeros


class Part(NamedTuple):
    top: int
    left: int
    tall: bool  # whether it has its last row of taps
    wide: bool


class Tiling(NamedTuple):
    outputs: int  # along one side of a tile
    taps: int  # along one side of a part of the filter

    @property
    def name(self) -> str:
        return f"Winograd F({self.outputs},{self.taps})"

    @property
    def size(self) -> int:
        """Inputs along one side of a tile, and so points too."""
        return self.outputs + self.taps - 1

    @cache  # noqa: B019, since there are only a few tilings
    def parts(self, window: Window) -> list[Part]:
        """A part's taps lie a stride apart. The order keeps together the parts that a point needs."""
        stride, reach = window.stride_y, (self.taps - 1) * window.stride_y
        starts = ([at for at in range(side) if at // stride % self.taps == 0] for side in (window.height, window.width))
        parts = [
            Part(top, left, top + reach < window.height, left + reach < window.width) for top, left in product(*starts)
        ]
        return sorted(parts, key=lambda part: (not part.tall, part.tall == part.wide))

    def products(self, window: Window) -> int:
        """Per tile, channel and filter."""
        return sum((self.size - 1 + part.tall) * (self.size - 1 + part.wide) for part in self.parts(window))


class Batch(NamedTuple):
    """Points that need the same parts."""

    first: int
    points: int
    runs: list[tuple[int, int]]  # ranges of those parts; a 1x3 filter has points that need none


class Transformed(NamedTuple):
    """A matrix (tiles, values) for each point, for tiles first to last."""

    address: int
    step: int  # floats from one tile to the next
    stride: int  # and from one point's matrix to the next
    first: int
    last: int


def batches_of(tiling: Tiling, parts: list[Part]) -> list[Batch]:
    last, batches, start = tiling.size - 1, [], 0
    needs = [[(i < last or p.tall) and (j < last or p.wide) for p in parts] for i, j in point_order(tiling.size)]
    for needed, alike in groupby(needs):
        edges = np.flatnonzero(np.diff([False, *needed, False])).tolist()
        batches.append(Batch(start, len([*alike]), [*zip(edges[::2], edges[1::2], strict=True)]))
        start += batches[-1].points
    return batches


class Winograd(Layer):
    panel_width = PANEL  # filters that are multiplied and transformed back together

    def __init__(self, constants: Constants, filters: Filters, tiling: Tiling):
        self.filters, channels = filters.weight.shape[:2]
        self.tiling, self.points, self.parts = tiling, tiling.size**2, tiling.parts(filters.window)
        products = tiling.products(filters.window) * channels * self.filters
        super().__init__(filters.window, products / tiling.outputs**2 / LANES / 2)
        self.algorithm, self.granule, self.activation = tiling.name, tiling.outputs, filters.activation
        self.weight_bytes, self.batches = FLOAT_BYTES * products, batches_of(tiling, self.parts)
        self.part_step, self.rows = round_up(channels, LANES), ISA.rows(ceil_div(min(self.filters, PANEL), LANES))
        self.depth = len(self.parts) * self.part_step
        # Tiles transformed at a time: few, to stay in the cache, but more if the weights come from main memory.
        self.chunk = round_up(30 if self.weight_bytes > 8 << 20 else 18, self.rows) * 5 // 4
        self.bias = constants.keep(np.asarray(filters.bias))
        self._pack(constants, filters)

    def _transformed(self, filters: Filters, first: int) -> Array:
        """u (points, parts, channels, filters), for a panel of filters."""
        size, taps, stride = self.tiling.size, self.tiling.taps, self.window.stride_y
        weights = folded_weights(filters, first, first + PANEL)
        channels, count = weights.shape[2:]
        parts = np.zeros((taps, taps, len(self.parts), channels, round_up(count, LANES)), np.float32)
        for index, (top, left, *_) in enumerate(self.parts):
            part = weights[top::stride, left::stride][:taps, :taps]
            parts[: part.shape[0], : part.shape[1], index, :, :count] = part
        u = np.empty((self.points, *parts.shape[2:]), np.float32)
        winograd_filters(taps * taps).run(
            matrix=filter_matrix(size, taps), points=self.points, filters=parts, count=u[0].size, u=u
        )
        return u

    def _pack(self, constants: Constants, filters: Filters) -> None:
        self._weights: dict[int, list[list[Block]]] = {}  # for each panel's first filter, each batch's blocks
        for first in range(0, self.filters, PANEL):
            u = self._transformed(filters, first)[..., : self.filters - first]
            self._weights[first] = [
                [
                    block._replace(run=block.run + low)
                    for low, high in batch.runs
                    for block in pack_blocks(constants, u[batch.first : batch.first + batch.points, low:high])
                ]
                for batch in self.batches
            ]

    def _products(self, workspace: Workspace, v: Transformed, m: Transformed, first: int, scratch: int) -> Job:
        return [
            plain_product(
                workspace, x=after(v.address, batch.first * v.stride + block.run * self.part_step + block.offset),
                x_step=v.step, pixels=v.last - v.first, runs=block.runs, run_step=self.part_step,
                length=block.length, weights=block.weights, filters=m.step,
                columns=block.columns, form=block.form,
                y=after(m.address, batch.first * m.stride), y_step=m.step, accumulate=index > 0,
                products=batch.points, x_stride=v.stride, y_stride=m.stride,
            )
            for batch, blocks in zip(self.batches, self._weights[first], strict=True)
            for index, block in enumerate(blocks or [NO_TERMS])
        ]  # fmt: skip

    def rows_read(self, first: int, last: int) -> tuple[int, int]:
        """Whole tiles: even a row that only meets zero taps goes through the transform, and must hold numbers."""
        stride, last_tile = self.window.stride_y, round_up(last, self.granule) - self.granule
        reach = max(part.top + (self.tiling.size - 2 + part.tall) * stride for part in self.parts)
        return first * stride - self.window.top, last_tile * stride - self.window.top + reach + 1

    def phases(self, workspace: Workspace, x: View, y: View, residual: View) -> list[Phase]:
        tiles, threads = ceil_div(y.height, self.granule) * ceil_div(y.width, self.granule), workspace.threads
        panels = cut(self.filters, threads // ceil_div(tiles, MOST_TILES), PANEL)
        if len(panels) > 1 and self.weight_bytes > CACHE_BYTES and self.filters >= 2 * PANEL:
            # Few tiles and many weights: threads transform the same input, and each streams only its own filters.
            jobs = product(cut(tiles, threads // len(panels)), panels)
            return [[self._tiles(workspace, x, y, residual, share, panel, SCRATCH) for share, panel in jobs]]
        shares = workspace.share(tiles, y.pixels * self.cycles_per_pixel, 2)
        if self.weight_bytes > CACHE_BYTES:
            shares = cut(tiles, round_up(ceil_div(tiles, self.chunk), threads), 2)
        return [[self._tiles(workspace, x, y, residual, share, (0, self.filters), SCRATCH) for share in shares]]

    def band(self, workspace: Workspace, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        across = ceil_div(y.width, self.granule)
        tiles = first // self.granule * across, ceil_div(last, self.granule) * across
        return self._tiles(workspace, x, y, residual, tiles, (0, self.filters), scratch)

    def _reserve(self, workspace: Workspace, address: int, first: int, last: int, step: int) -> tuple[Transformed, int]:
        """Also returns the address after it. An odd count of cache lines keeps the points in different cache sets."""
        stride = (ceil_div((last - first) * step, 16) | 1) * 16
        return Transformed(address, step, stride, first, last), workspace.reserve(address, self.points * stride)

    def _tiles(
        self, workspace: Workspace, x: View, y: View, residual: View, tiles: Range, filters: Range, scratch: int
    ) -> Job:
        job, (start, end) = Job(), tiles
        chunk = self.chunk if filters == (0, self.filters) else MOST_TILES
        for first, last in cut(end - start, ceil_div(end - start, chunk), self.rows):
            v, free = self._reserve(workspace, scratch, start + first, start + last, self.depth)
            job += self._inputs(x, y, v)
            for low in range(*filters, self.panel_width):
                job += self._outputs(workspace, v, y, residual, free, low, min(low + self.panel_width, filters[1]))
        return job

    def _inputs(self, x: View, y: View, v: Transformed) -> Job:
        window = self.window
        return [
            winograd_input(self.tiling.size, window.stride_y).bind(
                x=x.address, height=x.height, width=x.width, channels=x.channels, x_step=x.step, ring=x.ring,
                top=window.top - part.top, left=window.left - part.left, pitch=self.granule * window.stride_y,
                across=ceil_div(y.width, self.granule), first=v.first, last=v.last,
                v=after(v.address, index * self.part_step), v_step=v.step, v_stride=v.stride,
            )
            for index, part in enumerate(self.parts)
        ]  # fmt: skip

    def _outputs(
        self, workspace: Workspace, v: Transformed, y: View, residual: View, scratch: int, first: int, last: int
    ) -> Job:
        """Of filters first to last."""
        m, free = self._reserve(workspace, scratch, v.first, v.last, round_up(last - first, LANES))
        interpolation = winograd_output(self.tiling.size, self.granule, self.activation.kind).bind(
            m=m.address, m_step=m.step, m_stride=m.stride, filters=last - first,
            bias=after(self.bias, first), activation=workspace.settings_of(self.activation),
            residual=residual.at(0, 0, first), residual_step=residual.step,
            y=y.at(0, 0, first), y_step=y.step, height=y.height, width=y.width,
            across=ceil_div(y.width, self.granule), first=v.first, last=v.last,
        )  # fmt: skip
        return [*self._products(workspace, v, m, first, free), interpolation]
