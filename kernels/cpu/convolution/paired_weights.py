"""Prepares weights for `inner_product.py`, and plans its calls.

Each channel's weights are brought to one size, and its inputs are scaled the other way. That needs filters that all
mix many channels; for any others `balancing_factors` declines, and the layer takes the plain product.
"""

from math import sqrt
from typing import Any

import numpy as np

from minidet.kernels.cpu.convolution.inner_product import LARGEST, ROWS, SMALLEST, TILE_FLOATS, WIDTH, multiply_pairs
from minidet.kernels.cpu.runtime.compiler import Call, Floats, Function, kernel
from minidet.kernels.cpu.runtime.workspace import (
    CACHE_BYTES,
    FLOAT_BYTES,
    Constants,
    Workspace,
    after,
    ceil_div,
    round_up,
)
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, select, unrolled
from minidet.kernels.cpu.simd.vectors import keep_first, load, root, splat, store, sum_lanes
from minidet.kernels.records import Array
from minidet.kernels.records.activations import ActivationKind

TINY = 1e-30  # added to a filter's squares, so that one of zeros has a scale too
MOST_IMBALANCE = 32  # see `balancing_factors`; trained layers reach about 7


@unrolled
def _is_zero(squares: Value, count: Any) -> Value:
    return keep_first(select(squares > 0, 0, splat(1)), count, 0.0)


@kernel
def sum_channel_squares() -> Function:
    """w (channels, taps, filters) to y (channels, 3): its squares, those times `scales` (filters,), and its zeros."""

    def run(w: Floats, channels: int, taps: int, filters: int, scales: Floats, y: Floats) -> None:
        for _ in range(channels):
            plain, scaled, zeros = splat(0), splat(0), splat(0)
            for m in range(0, filters, LANES):
                squares = splat(0)
                for tap in range(taps):
                    values = keep_first(load(w + (tap * filters + m)), filters - m, 0.0)
                    squares = squares + values * values
                plain, scaled = plain + squares, scaled + squares * load(scales + m, filters - m)
                zeros = zeros + _is_zero(squares, filters - m)
            y[0], y[1], y[2] = sum_lanes(plain), sum_lanes(scaled), sum_lanes(zeros)
            w, y = w + taps * filters, y + 3

    return run


def balancing_factors(w: Array) -> Array | None:
    """The size of each channel of w, as `folded_weights` gives it, once every filter is scaled to a mean square of 1.

    A large input spreads its rounding error to every filter, even to those that do not read it. So this gives None
    if most filters skip most channels, or if some channel is read only by filters that are far smaller than the rest.
    """
    (height, width, depth, count), filters = w.shape, np.einsum("ijkm,ijkm->m", w, w)
    if not SMALLEST < sqrt(filters.max()) < LARGEST:
        return None
    sums = np.empty((depth, 3), np.float32)
    sum_channel_squares().run(
        w=w.transpose(2, 0, 1, 3), channels=depth, taps=height * width, filters=count,
        scales=1 / (filters + TINY), y=sums,
    )  # fmt: skip
    channels, shares, zeros = sums.T.astype(np.float64)
    if 2 * zeros.sum() > depth * count:
        return None
    readers = channels[shares > 0] / shares[shares > 0]  # the mean square size of the filters that read each channel
    factors: Array = np.sqrt(shares * depth / count).astype(np.float32)
    return factors if readers.mean() < MOST_IMBALANCE * readers.min() else None


@kernel
def pack_weights() -> Function:
    """Each w (terms, filters) over its factors, to a panel for each WIDTH filters, as `multiply_pairs` reads them."""

    def run(
        w: Floats, w_step: int, terms: int, filters: int, factors: Floats, panels: Floats,
        products: int, w_stride: int, stride: int,
    ) -> None:  # fmt: skip
        steps = (terms + 2) // 3
        for _ in range(products):
            for m in range(0, filters, LANES):
                panel = panels + (m // WIDTH * (2 + 3 * steps) * WIDTH + m % WIDTH)
                squares, cross = splat(0), splat(0)
                for part in range(3):
                    for k in range(part * steps, min(terms, (part + 1) * steps)):
                        factor = factors[k] if factors[k] != 0 else np.float32(1)  # 0 is for a row of zeros
                        values = keep_first(load(w + (k * w_step + m)), filters - m, 0.0) / factor
                        squares = squares + values * values
                        store(panel + (1 + 3 * (k - part * steps) + part) * WIDTH, values)
                size = root(squares / np.float32(terms) + TINY)
                scale = splat(1) / size
                for step in range(steps):
                    row = panel + (1 + 3 * step) * WIDTH
                    for part in range(3):
                        store(row + part * WIDTH, load(row + part * WIDTH) * scale)
                    cross = cross - load(row) * load(row + WIDTH)
                store(panel, cross)
                store(panel + (1 + 3 * steps) * WIDTH, size)
            w, panels = w + w_stride, panels + stride

    return run


class PairedWeights:
    """`products` matrices (terms, filters) with the same factors (terms,), where terms is at most K_BLOCK."""

    def __init__(self, constants: Constants, factors: Array, filters: int, products: int = 1):
        self.terms, self._products, steps = len(factors), products, ceil_div(len(factors), 3)
        signed = factors.copy()
        signed[1:steps:2] *= -1  # or inputs of one sign would make the sum of x0 x1 dwarf the result
        self._factors, self._depth = constants.keep(signed), 2 + 3 * steps
        self._stride = round_up(filters, WIDTH) * self._depth
        self._address = constants.allocate(FLOAT_BYTES * products * self._stride)

    def fill(self, w: Array, first: int = 0) -> None:
        """w (products, terms, count) holds the filters from `first` on, which is a multiple of WIDTH."""
        w_stride, w_step, _ = (stride // FLOAT_BYTES for stride in w.strides)
        pack_weights().run(
            w=w.ctypes.data, w_step=w_step, terms=self.terms, filters=w.shape[2], factors=self._factors,
            panels=after(self._address, first * self._depth), products=len(w), w_stride=w_stride, stride=self._stride,
        )  # fmt: skip

    def multiply(
        self, workspace: Workspace, kind: ActivationKind, first: int, filters: int, pixels: int, scratch: int,
        **operands: int,
    ) -> Call:  # fmt: skip
        """With the filters from `first` on. `operands` say where `multiply_pairs` finds x and y."""
        block = filters if FLOAT_BYTES * filters * self._depth <= CACHE_BYTES // 2 else WIDTH
        workspace.reserve(scratch, (ceil_div(pixels, ROWS) if block < filters else 1) * TILE_FLOATS)
        return multiply_pairs(kind).bind(
            pixels=pixels, terms=self.terms, factors=self._factors, packed=scratch,
            weights=after(self._address, first * self._depth), filters=filters, block=block,
            products=self._products, weight_stride=self._stride, **operands,
        )  # fmt: skip
