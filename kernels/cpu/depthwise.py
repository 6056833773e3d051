"""Depthwise convolution: a vector of channels slides along a row, several outputs at a time.

A depthwise-separable block is this and then a 1x1 convolution, chained so that the map between stays in the cache.
"""

from typing import Any

import numpy as np

from minidet.kernels.cpu.convolution.epilogue import finish
from minidet.kernels.cpu.convolution.packing import folded_weights
from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.workspace import Constants, Job, Workspace, ceil_div, round_up
from minidet.kernels.cpu.simd.isa import ISA, LANES
from minidet.kernels.cpu.simd.llvm import branch, successive, unrolled
from minidet.kernels.cpu.simd.vectors import Tile, filled, load, load_or_zero, within
from minidet.kernels.records.layers import Filters
from minidet.kernels.records.views import View

OUTPUTS = (10, 13) if ISA.registers == 32 else (5, 7)  # at a time; the usual maps are 10 or 13 wide, times 2^n


@unrolled
def _add_row(
    sums: Tile, x: Any, step: Any, column: Any, width: Any, weights: Any, taps: int, stride: int, dilation: int
) -> Any:
    """One row of the window. Each input is loaded once, and added to every output that sees it."""
    reach = (len(sums) - 1) * stride + (taps - 1) * dilation + 1

    def slide(guards: int) -> Tile:
        row = {tap * dilation: load(weights + tap * LANES) for tap in range(taps)}  # by distance from the first tap
        totals = [total for (total,) in sums]
        for offset, address in zip(range(reach), successive(x, step), strict=False):
            if seen_by := [output for output in range(len(totals)) if offset - output * stride in row]:
                guarded = min(offset, reach - 1 - offset) < guards
                value = load_or_zero(address, within(column + offset, width)) if guarded else load(address)
                for output in seen_by:
                    totals[output] += value * row[offset - output * stride]
        return [[total] for total in totals]

    margin = min(3, taps // 2 * dilation)  # the usual padding: only so many loads at each end then need a bounds check
    usual = (column > -1 - margin) & (column + reach - 1 - margin < width)
    return branch(usual, lambda: slide(margin), lambda: slide(reach))


@kernel
def depthwise(outputs: int, taps: int, stride_x: int, dilation_x: int, kind: int) -> Function:
    """x (height, width, channels) to rows first to last of y (rows, y_width, channels), with `tall` x `taps` windows.

    weights (channels / LANES, 1 + tall * taps, LANES): each vector of channels has its bias, then its window.
    """

    def run(
        x: Floats, height: int, width: int, channels: int, x_step: int, ring: int,
        weights: Floats, tall: int, stride_y: int, dilation_y: int, top: int, left: int,
        activation: Floats, residual: Floats, residual_step: int,
        y: Floats, y_step: int, y_width: int, first: int, last: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            above = row * stride_y - top
            # The window's rows upper to lower lie inside x, and the first of them at `held` in its ring.
            upper, lower = max(0, -(above // dilation_y)), min(tall, -((above - height) // dilation_y))
            held = (above + upper * dilation_y) % ring
            for output in range(0, y_width, outputs):
                column, pixel, w = output * stride_x - left, row * y_width + output, weights
                for c in range(0, channels, LANES):
                    sums, line = filled(load(w), outputs, 1), held
                    for i in range(upper, lower):
                        source, row_weights = x + ((line * width + column) * x_step + c), w + (1 + i * taps) * LANES
                        sums = _add_row(sums, source, x_step, column, width, row_weights, taps, stride_x, dilation_x)
                        line += dilation_y if line + dilation_y < ring else dilation_y - ring
                    skip, target = residual + (pixel * residual_step + c), y + (pixel * y_step + c)
                    finish(sums, kind, activation, skip, residual_step, target, y_step, y_width - output, channels - c)
                    w += (1 + tall * taps) * LANES

    return run


class Depthwise(Layer):
    algorithm = "depthwise"

    def __init__(self, constants: Constants, filters: Filters, width: int):
        channels, window = len(filters.weight), filters.window
        super().__init__(window, window.height * window.width * ceil_div(channels, LANES))
        numbers = np.zeros((1 + window.height * window.width, round_up(channels, LANES)), np.float32)
        numbers[0, :channels], numbers[1:, :channels] = filters.bias, folded_weights(filters).reshape(-1, channels)
        self.weights = constants.keep(numbers.reshape(len(numbers), -1, LANES).swapaxes(0, 1))
        self.activation, self.outputs = filters.activation, min(OUTPUTS, key=lambda count: round_up(width, count))

    def band(self, workspace: Workspace, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        window = self.window
        call = depthwise(self.outputs, window.width, window.stride_x, window.dilation_x, self.activation.kind).bind(
            x=x.address, height=x.height, width=x.width, channels=x.channels, x_step=x.step, ring=x.ring,
            weights=self.weights, tall=window.height, stride_y=window.stride_y, dilation_y=window.dilation_y,
            top=window.top, left=window.left,
            activation=workspace.settings_of(self.activation), residual=residual.address, residual_step=residual.step,
            y=y.address, y_step=y.step, y_width=y.width, first=first, last=last,
        )  # fmt: skip
        return [call]
