"""Softmax, and the two blocks that weight values by one: GC's pooling and ASFF's blend."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from minidet.kernels.cpu.pooling import channel_shares, weighted_pixels
from minidet.kernels.cpu.runtime.compiler import Floats, Function, Ints, kernel
from minidet.kernels.cpu.runtime.workspace import SCRATCH, SHARED, Phase, Workspace
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, unrolled
from minidet.kernels.cpu.simd.vectors import (
    exp_or_nan,
    floats_at,
    keep_first,
    load,
    maximum,
    splat,
    store,
    sum_lanes,
)
from minidet.kernels.records.views import View

FLOOR = -60.0  # below the largest logit. Smaller shares count for nothing, and subnormal ones would be slow.
_largest_lane: Function = unrolled(llvm.largest_lane)


@unrolled
def share_of(exponent: Value) -> Value:
    """Of a logit less the largest, before the shares are brought to a sum of 1."""
    return exp_or_nan(maximum(FLOOR, exponent))


@kernel
def softmax_rows() -> Function:
    """y (rows, groups, length) = softmax(scale[0] * x) along the last axis. y may be x.

    The largest logit is taken off first, so that no power overflows. A NaN is passed over there, and spoils the sum.
    """

    def run(x: Floats, x_step: int, scale: Floats, y: Floats, y_step: int, rows: int, groups: int, length: int) -> None:
        factor, whole, rest = scale[0], length - length % LANES, length % LANES
        for row in range(rows):
            for group in range(groups):
                logits, shares = x + (row * x_step + group * length), y + (row * y_step + group * length)
                tail = load(logits + whole, rest) * factor  # what does not fill a vector stays in a register
                best, other = maximum(keep_first(tail, rest, -inf), splat(-inf)), splat(-inf)
                for at in range(0, whole, LANES):  # two maxima take turns, since each step waits for the one before
                    best, other = maximum(load(logits + at) * factor, other), best
                largest = _largest_lane(maximum(best, other))
                total = tail = keep_first(share_of(tail - largest), rest, 0.0) if rest else splat(0)
                for at in range(0, whole, LANES):
                    powers = share_of(load(logits + at) * factor - largest)
                    store(shares + at, powers)
                    total = total + powers
                inverse = splat(1) / sum_lanes(total)
                for at in range(0, whole, LANES):
                    store(shares + at, load(shares + at) * inverse)
                store(shares + whole, tail * inverse, rest)

    return run


def channel_softmax(workspace: Workspace, x: View, y: View, groups: int) -> Phase:
    one = workspace.keep(np.ones(1))
    return [
        [softmax_rows().bind(
            x=x.at(0, first), x_step=x.step, scale=one, y=y.at(0, first), y_step=y.step,
            rows=last - first, groups=groups, length=x.channels // groups,
        )]
        for first, last in workspace.share(x.pixels, x.pixels * (30 * groups + x.channels))
    ]  # fmt: skip


@kernel
def softmax_positions() -> Function:
    """shares (pixels,) = the softmax of a one-channel map over its positions, whose sum is kept in float64."""

    def run(logits: Floats, step: int, pixels: int, shares: Floats) -> None:
        largest = logits[0]
        for pixel in range(pixels):
            shares[pixel] = logits[pixel * step]
            largest = max(largest, shares[pixel])
        store(shares + pixels, splat(-inf))
        total: Any = 0.0
        for pixel in range(0, pixels, LANES):
            powers = exp_or_nan(load(shares + pixel) - largest)
            store(shares + pixel, powers)
            total += sum_lanes(powers)
        for pixel in range(0, pixels, LANES):
            store(shares + pixel, load(shares + pixel) / total)

    return run


def softmax_pool(workspace: Workspace, x: View, logits: View, y: View) -> list[Phase]:
    """GC's context: one thread finds the shares, and then all add up their own channels."""
    workspace.reserve(SHARED, x.pixels)
    shares = softmax_positions().bind(logits=logits.address, step=logits.step, pixels=x.pixels, shares=SHARED)
    return [[[shares]], [[weighted_pixels(*pair, SHARED, 1)] for pair in channel_shares(workspace, x, y)]]


@kernel
def blend_maps(count: int) -> Function:
    """y (pixels, channels) = the sum over i of softmax(logits (pixels, count))[i] * map i, for pixels first to last.

    maps (count, 2) holds each map's address and step, and `shares` is room for `count` vectors.
    """

    def run(
        logits: Floats, logit_step: int, maps: Ints, shares: Floats,
        y: Floats, y_step: int, channels: int, first: int, last: int,
    ) -> None:  # fmt: skip
        for pixel in range(first, last):
            own, largest = logits + pixel * logit_step, -inf
            for i in range(count):
                largest = max(largest, own[i])
            total = 0.0
            for i in range(count):
                store(shares + i * LANES, exp_or_nan(splat(own[i] - largest)))
                total += shares[i * LANES]
            scale = 1 / total
            for c in range(0, channels, LANES):
                mixed = splat(0)
                for i in range(count):
                    values = load(floats_at(maps[2 * i]) + (pixel * maps[2 * i + 1] + c))
                    mixed = mixed + values * load(shares + i * LANES)
                store(y + (pixel * y_step + c), mixed * scale, channels - c)

    return run


@kernel
def note_map() -> Function:
    """Row `index` of maps (count, 2). An address may be known only when the frame runs, so it is written then."""

    def run(maps: Ints, index: int, address: int, step: int) -> None:
        maps[2 * index], maps[2 * index + 1] = address, step

    return run


def blend(workspace: Workspace, logits: View, inputs: Sequence[View], y: View) -> Phase:
    maps = workspace.reserve(SCRATCH, len(inputs) * LANES)
    workspace.reserve(maps, 4 * len(inputs))  # two 64-bit words each
    notes = [note_map().bind(maps=maps, index=i, address=x.address, step=x.step) for i, x in enumerate(inputs)]
    return [
        [*notes, blend_maps(len(inputs)).bind(
            logits=logits.address, logit_step=logits.step, maps=maps, shares=SCRATCH,
            y=y.address, y_step=y.step, channels=y.channels, first=first, last=last,
        )]
        for first, last in workspace.share(y.pixels, y.pixels * y.channels / 4)
    ]  # fmt: skip
