"""Direct convolution of any size, stride and groups, as matrix products over a zero-padded band of rows."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from minidet.kernels.cpu.isa import LANES
from minidet.kernels.cpu.layer import CACHE_BYTES, Layer, normal_weights
from minidet.kernels.cpu.matmul import PANEL, Block, multiply, pack_blocks
from minidet.kernels.cpu.movement import pad
from minidet.kernels.cpu.workspace import SCRATCH, Job, Phase, Workspace, ceil_div, cut
from minidet.kernels.records import NO_VIEW, Filters, View, Window


class Panel(NamedTuple):
    """As many filters as one register tile holds."""

    first: int
    filters: int
    blocks: list[Block]


class Direct(Layer):
    def __init__(self, workspace: Workspace, filters: Filters, bfloat16: bool):
        count, self.channels, height, width = filters.weight.shape
        depth = self.channels * height * width
        super().__init__(workspace, filters.window, depth * ceil_div(count, LANES) / 2)
        self.activation, self.bfloat16, self.per_group = filters.activation, bfloat16, count // filters.groups
        self.algorithm = "direct bfloat16" if bfloat16 else "direct"
        self.weight_bytes = depth * count * (2 if bfloat16 else 4)
        self.bias = workspace.keep(np.asarray(filters.bias))
        self.panels = []
        for group in range(0, count, self.per_group):
            for first in range(group, group + self.per_group, PANEL):
                weights = normal_weights(filters, first, min(first + PANEL, group + self.per_group))
                rows = weights.reshape(1, height, width * self.channels, -1)
                self.panels.append(Panel(first, rows.shape[3], pack_blocks(workspace, rows, bfloat16)))

    def phases(self, x: View, y: View, residual: View) -> list[Phase]:
        threads = self.workspace.threads
        if self.weight_bytes < 4 * x.pixels * x.channels or len(self.panels) < threads:
            return super().phases(x, y, residual)
        # More weights than inputs: each thread streams only its own share of them.
        shares = self.workspace.share(len(self.panels), y.pixels * self.cycles_per_pixel)
        if len(shares) % threads:
            return super().phases(x, y, residual)
        return [[self._rows(x, y, residual, 0, y.height, SCRATCH, self.panels[a:b]) for a, b in shares]]

    def band(self, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        return self._rows(x, y, residual, first, last, scratch, self.panels)

    def _rows(self, x: View, y: View, residual: View, top: int, bottom: int, scratch: int, panels: list[Panel]) -> Job:
        """Every panel passes over a few rows while they are in the cache; enough rows to be worth its weights."""
        row_bytes = 4 * x.width * self.channels * self.window.stride
        rows = max(CACHE_BYTES // 4 // row_bytes, ceil_div(200 if self.weight_bytes > CACHE_BYTES else 1, y.width))
        job: Job = []
        for first, last in cut(bottom - top, ceil_div(bottom - top, rows)):
            for group, members in groupby(panels, lambda panel: panel.first // self.per_group):
                source = x.part(group * self.channels, self.channels)
                job += self._products(source, y, residual, top + first, top + last, scratch, list(members))
        return job

    def _products(
        self, x: View, y: View, residual: View, first: int, last: int, scratch: int, panels: list[Panel]
    ) -> Job:
        workspace, window, job = self.workspace, self.window, Job()
        if window == Window() and not self.bfloat16:
            address, step, row_step = x.at(first), x.step, x.width * x.step
        else:
            top, bottom = window.rows_read(first, last)
            address, step = scratch, x.channels // 2 if self.bfloat16 else x.channels
            row_step = (window.left + x.width + window.right) * step
            workspace.reserve(scratch, (bottom - top) * row_step)
            job.append((pad(self.bfloat16), *x, top, bottom, window.left, window.right, scratch))
        starts = workspace.starts(last - first, window.stride * row_step, y.width, window.stride * step)
        for panel in panels:
            code, target = multiply(ceil_div(panel.filters, LANES), self.activation.curve, self.bfloat16), y.at(first, panel.first)
            addend = (self.bias + 4 * panel.first, 0)
            for block in panel.blocks:
                final = block is panel.blocks[-1]
                limits = workspace.limits(self.activation) if final else workspace.limits()
                skip = residual if final else NO_VIEW
                inputs = (address + 4 * (block.run * row_step + block.offset), starts, (last - first) * y.width)
                terms = (block.runs, row_step, block.length, block.weights, panel.filters)
                job.append(
                    (code, *inputs, *terms, *addend, limits, skip.at(first, panel.first), skip.step, target, y.step, 1)
                )
                addend = (target, y.step)
        return job
