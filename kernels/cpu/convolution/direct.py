"""Direct convolution of any size, stride, dilation and groups, as matrix products over a zero-padded band of rows."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from minidet.kernels.cpu.convolution.matmul import multiply
from minidet.kernels.cpu.convolution.packing import PANEL, Block, folded_weights, pack_blocks
from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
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
)
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, helper, unrolled
from minidet.kernels.cpu.simd.vectors import load, splat, store
from minidet.kernels.records import Array
from minidet.kernels.records.activations import LINEAR
from minidet.kernels.records.layers import POINTWISE, Filters
from minidet.kernels.records.views import NO_VIEW, View


@unrolled
def _load_packed(x: Any, bfloat16: int) -> Value:
    return llvm.to_bfloat16_pairs(load(x), load(x + LANES)) if bfloat16 else load(x)


@helper
def _clear(y: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        store(y + index, splat(0))


@kernel
def pad(bfloat16: int) -> Function:
    """Rows first to last of x to y (last - first, left + width + right, channels), with zeros outside x.

    One row of a window is then one run of memory. With `bfloat16`, two channels share a word. Whole vectors are
    stored; what one run spills is overwritten by the next.
    """
    packing = 2 if bfloat16 else 1

    def run(
        x: Floats, height: int, width: int, channels: int, x_step: int, ring: int,
        first: int, last: int, left: int, right: int, y: Floats,
    ) -> None:  # fmt: skip
        words = channels // packing
        runs, length = (1, width * words) if x_step == channels else (width, words)
        for row in range(first, last):
            if 0 <= row < height:
                _clear(y, left * words)
                for pixel in range(runs):
                    source, target = x + (row % ring * width + pixel) * x_step, y + (left + pixel) * words
                    for index in range(0, length, LANES):
                        store(target + index, _load_packed(source + index * packing, bfloat16))
                _clear(y + (left + width) * words, right * words)
            else:
                _clear(y, (left + width + right) * words)
            y += (left + width + right) * words

    return run


class Panel(NamedTuple):
    """As many filters as one register tile holds."""

    first: int
    filters: int
    blocks: list[Block]

    @property
    def series(self) -> tuple[int, ...]:
        """Equal for neighbours that one call can take: as wide as each other, with their weights end to end."""
        block, *others = self.blocks
        origin = after(block.weights, -self.first * block.runs * block.length)
        return (self.first,) if others else (self.filters, origin)


class Patches(NamedTuple):
    """The windows of a band's pixels, as `multiply` reads them."""

    address: int
    starts: int  # a table of where each window starts
    pixels: int
    step: int  # from one pixel to the next
    row_step: int  # from one row of a window to the next
    run_step: int
    uncached: bool

    def of(self, block: Block) -> int:
        return after(self.address, block.row * self.row_step + block.run * self.run_step + block.offset)


class Direct(Layer):
    panel_width = PANEL

    def __init__(self, constants: Constants, filters: Filters, bfloat16: bool):
        count, self.channels, height, width = filters.weight.shape
        depth = self.channels * height * width
        super().__init__(filters.window, depth * ceil_div(count, LANES) / 2)
        self.activation, self.bfloat16, self.per_group = filters.activation, bfloat16, count // filters.groups
        self.algorithm = "direct bfloat16" if bfloat16 else "direct"
        self.weight_bytes = depth * count * (2 if bfloat16 else FLOAT_BYTES)
        self.in_place = self.window == POINTWISE and not bfloat16  # whether it reads x itself, with no padded copy
        self.bias, self.continues = constants.keep(np.asarray(filters.bias)), filters.continues
        self.panels = self._pack_panels(constants, filters)

    def _pack_panels(self, constants: Constants, filters: Filters) -> list[Panel]:
        (count, _, height, width), panels = filters.weight.shape, []
        for group in range(0, count, self.per_group):
            for first in range(group, group + self.per_group, self.panel_width):
                weights = folded_weights(filters, first, min(first + self.panel_width, group + self.per_group))
                if self.window.dilation_x == 1:  # each row of the window is a run
                    blocks = self._pack(constants, weights.reshape(1, height, width * self.channels, -1))
                else:  # each tap is
                    rows = enumerate(weights[:, None])
                    blocks = [block._replace(row=row) for row, taps in rows for block in self._pack(constants, taps)]
                panels.append(Panel(first, weights.shape[3], blocks))
        return panels

    def _pack(self, constants: Constants, weights: Array) -> list[Block]:
        return pack_blocks(constants, weights, self.bfloat16)

    def phases(self, workspace: Workspace, x: View, y: View, residual: View) -> list[Phase]:
        # With more weights than inputs, each thread streams only its own share of them.
        if self.weight_bytes >= x.nbytes and len(self.panels) >= workspace.threads:
            shares = self._panel_shares(workspace, y)
            if not len(shares) % workspace.threads:
                return [
                    [self._rows(workspace, x, y, residual, 0, y.height, SCRATCH, self.panels[a:b]) for a, b in shares]
                ]
        return super().phases(workspace, x, y, residual)

    def _panel_shares(self, workspace: Workspace, y: View) -> list[tuple[int, int]]:
        return workspace.share(len(self.panels), y.pixels * self.cycles_per_pixel)

    def band(self, workspace: Workspace, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        return self._rows(workspace, x, y, residual, first, last, scratch, self.panels)

    def on_windows(self, workspace: Workspace, windows: Array, starts: Array, y: Array) -> Job:
        """windows (pixels, KH, KW * C), already copied out and each at its start, to y (pixels, filters)."""
        pixels, _, length = windows.shape
        patches = Patches(windows.ctypes.data, starts.ctypes.data, pixels, windows[0].size, length, length, False)
        target = View(y.ctypes.data, pixels, 1, y.shape[1], y.shape[1])
        return self._multiply(workspace, patches, target, NO_VIEW, SCRATCH, self.panels)

    def _rows(
        self, workspace: Workspace, x: View, y: View, residual: View, top: int, bottom: int, scratch: int,
        panels: list[Panel],
    ) -> Job:  # fmt: skip
        """Every panel passes over a few rows while they are in the cache; enough rows to be worth its weights."""
        row_bytes = FLOAT_BYTES * x.width * self.channels * self.window.stride_y
        fewest = ceil_div(200, y.width) if self.weight_bytes > CACHE_BYTES else 1
        rows = max(CACHE_BYTES // 4 // row_bytes, fewest, self.window.span[0] - self.window.height)
        job: Job = []
        for first, last in cut(bottom - top, ceil_div(bottom - top, rows)):
            first, last = top + first, top + last
            target, skip = y.moved(y.at(first)), residual.moved(residual.at(first))
            for group, members in groupby(panels, lambda panel: panel.first // self.per_group):
                source = x.part(group * self.channels, self.channels)
                patches, free = self._patches(workspace, job, source, y.width, first, last, scratch)
                job += self._multiply(workspace, patches, target, skip, free, list(members))
        return job

    def _patches(
        self, workspace: Workspace, job: Job, x: View, width: int, first: int, last: int, scratch: int
    ) -> tuple[Patches, int]:
        """For output rows first to last, with the next free scratch address. Any padding is added to the job."""
        window = self.window
        if self.in_place:
            address, step, row_step = x.at(first), x.step, x.width * x.step
        else:
            top, bottom = window.rows_read(first, last)
            address, step = scratch, x.channels // 2 if self.bfloat16 else x.channels
            row_step = (window.left + x.width + window.right) * step
            padding = pad(self.bfloat16).bind(
                x=x.address, height=x.height, width=x.width, channels=x.channels, x_step=x.step, ring=x.ring,
                first=top, last=bottom, left=window.left, right=window.right, y=scratch,
            )  # fmt: skip
            job.append(padding)
            scratch = workspace.reserve(scratch, (bottom - top) * row_step)
        starts = workspace.starts(last - first, window.stride_y * row_step, width, window.stride_x * step)
        row_step *= window.dilation_y
        run_step = row_step if window.dilation_x == 1 else window.dilation_x * step
        pixels = (last - first) * width
        return Patches(address, starts, pixels, step, row_step, run_step, self.in_place and is_uncached(x)), scratch

    def _epilogue(
        self, workspace: Workspace, panel: Panel, block: Block, y: View, residual: View, pixel: int = 0
    ) -> dict[str, int]:
        """The first block of terms starts from the bias, later ones from y, and only the last is activated."""
        target, first, last = y.at(0, pixel, panel.first), block is panel.blocks[0], block is panel.blocks[-1]
        skip = residual if last and not self.continues else NO_VIEW
        start = residual if self.continues else View(self.bias, 1, 1, 0, step=0)
        return {
            "addend": start.at(0, pixel, panel.first) if first else target,
            "addend_step": start.step if first else y.step,
            "activation": workspace.settings_of(self.activation if last else LINEAR),
            "residual": skip.at(0, pixel, panel.first),
            "residual_step": skip.step,
            "y": target,
            "y_step": y.step,
        }

    def _multiply(
        self, workspace: Workspace, patches: Patches, y: View, residual: View, scratch: int, panels: list[Panel]
    ) -> Job:
        return [
            multiply(block.columns, self.activation.kind, block.form).bind(
                x=patches.of(block), starts=patches.starts, pixels=patches.pixels,
                runs=block.runs, run_step=patches.run_step, length=block.length,
                weights=block.weights, filters=panel.filters, **self._epilogue(workspace, panel, block, y, residual),
                prefetch_x=patches.uncached and panel is panels[0], prefetch_y=is_uncached(y),
                products=1 + len(others), x_stride=0, y_stride=PANEL,
            )
            for _, (panel, *others) in groupby(panels, lambda panel: panel.series)
            for block in panel.blocks
        ]  # fmt: skip


def is_uncached(view: View) -> bool:
    """Whether a map lies outside the cache, in pixels wide enough to be worth fetching one by one."""
    return view.address < SCRATCH // 2 and view.channels >= 32 and view.nbytes > 2 * CACHE_BYTES
