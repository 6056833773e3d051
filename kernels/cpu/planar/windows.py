"""Describes a layer's windows as tables for `stencil`, in the way that takes the fewest loads."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from minidet.kernels.cpu.planar.stencil import Reduction, stencil
from minidet.kernels.cpu.runtime.compiler import Call
from minidet.kernels.cpu.runtime.workspace import SCRATCH, Phase, Workspace, after, ceil_div, cut
from minidet.kernels.cpu.shuffle import picks
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.records import Array
from minidet.kernels.records.activations import LINEAR
from minidet.kernels.records.layers import Filters, Window
from minidet.kernels.records.resizing import Taps
from minidet.kernels.records.views import View

PLANES = 8  # at a time
MOST_LOADS = 12  # for each channels-last vector of x and of y, beyond which transposing them is quicker
MOST_FLAT_TAPS = 4096  # in a plane, whose tables then stay in the first cache


class Axis(NamedTuple):
    """Each output's taps along the rows, or along the columns."""

    sources: Array  # (outputs, taps), negative in the padding
    weights: Array  # likewise

    @staticmethod
    def sliding(size: int, outputs: int, taps: int = 1, stride: int = 1, padding: int = 0, dilation: int = 1) -> "Axis":
        sources = np.arange(outputs)[:, None] * stride + np.arange(taps) * dilation - padding
        return Axis(np.where(sources < size, sources, -1), np.ones(sources.shape))


class Pass(NamedTuple):
    x: View
    y: View
    down: Axis
    across: Axis

    def flat(self) -> "Pass":
        """With each plane as one row, so that short rows waste no lanes."""
        rows, columns = self.down.sources[:, None, :, None], self.across.sources[:, None]
        sources = np.where((rows < 0) | (columns < 0), -1, rows * self.x.channels + columns)
        weights = self.down.weights[:, None, :, None] * self.across.weights[:, None]
        x, y = as_rows(self.x), as_rows(self.y)
        return Pass(x, y, Axis.sliding(1, 1), Axis(sources.reshape(y.channels, -1), weights.reshape(y.channels, -1)))

    def loads(self) -> float:
        """And stores, of vectors, for one plane."""
        if self.x.channels < LANES:  # a load would pass the last row's end
            return inf
        starts, _ = picks(_by_vector(self.across.sources, -1))
        return self.down.sources.size * starts.size + self.y.width * ceil_div(self.y.channels, LANES)


def as_rows(x: View) -> View:
    return View(x.address, x.height, 1, x.width * x.channels, x.width * x.channels, x.ring)


def _by_vector(table: Array, filler: int) -> Array:
    """(outputs, taps) to (vectors * taps, LANES)."""
    padded = np.pad(table, [(0, -len(table) % LANES), (0, 0)], constant_values=filler)
    return padded.reshape(-1, LANES, table.shape[1]).swapaxes(1, 2).reshape(-1, LANES)


def _caller(
    workspace: Workspace, reduction: Reduction, one: Pass, tile: int, filters: Filters | None
) -> Callable[[int, int, int], Call]:
    """Returns the call for `tile` planes from a given one on, and for a range of y's rows."""
    (x, y, down, across), activation = one, filters.activation if filters else LINEAR
    starts, lanes = picks(_by_vector(across.sources, -1))
    loads, tall = starts.shape[1], down.sources.shape[1]  # `loads` for each tap
    rows, row_weights = workspace.keep(down.sources * x.channels, np.int64), workspace.keep(down.weights)
    tables = {
        "starts": workspace.keep(starts, np.int64),
        "lanes": workspace.keep(lanes, np.int32),
        "weights": workspace.keep(_by_vector(across.weights, 0).repeat(loads, 0)),
    }
    numbers = np.zeros((x.height, 1))
    if filters:
        numbers = np.column_stack([filters.bias, filters.scaled().reshape(x.height, -1).repeat(loads, 1)])
    size = numbers.shape[1]
    packed = workspace.keep(np.pad(numbers, [(0, -x.height % tile), (0, 0)]).reshape(-1, tile, size).swapaxes(1, 2))
    return lambda plane, first, last: stencil(tile, reduction, activation.kind).bind(
        x=x.at(plane), x_plane=x.width * x.step, planes=min(tile, x.height - plane),
        rows=rows + 8 * first * tall, row_weights=after(row_weights, first * tall), tall=tall,
        **tables, count=across.sources.shape[1] * loads,
        filters=after(packed, plane * size), activation=workspace.settings_of(activation),
        y=y.at(plane, first), y_plane=y.width * y.step, height=last - first, width=y.channels,
    )  # fmt: skip


def _cheapest(
    workspace: Workspace, reduction: Reduction, ways: list[list[Pass]], filters: Filters | None = None
) -> Phase | None:
    """A few planes go through all passes of one way while they are in the cache. None, if transposing is quicker."""
    x, y, *_ = ways[0][0]
    for way in [*ways]:
        if all(one.down.sources.size * one.across.sources.size <= MOST_FLAT_TAPS for one in way):
            ways.append([one.flat() for one in way])
    loads, passes = min(((sum(one.loads() for one in way), way) for way in ways), key=lambda pair: pair[0])
    if loads * x.height > MOST_LOADS * ceil_div(x.height, LANES) * (x.width * x.channels + y.width * y.channels):
        return None
    tile = min(PLANES, x.height)
    if passes[0].y.address == SCRATCH:
        workspace.reserve(SCRATCH, tile * y.width * x.channels)
    callers = [_caller(workspace, reduction, one, tile, filters) for one in passes]
    bands = cut(passes[0].y.width, ceil_div(workspace.threads, ceil_div(x.height, tile)))  # for a few planes only
    return [
        [call(plane, *band) for plane in range(*share, tile) for call in callers]
        for share in workspace.share(x.height, 2 * x.height * loads, tile)
        for band in bands
    ]


def _separable(workspace: Workspace, reduction: Reduction, whole: Pass) -> Phase | None:
    """The whole window at once, or else down into scratch and then across."""
    x, y, down, across = whole
    between = View(SCRATCH, x.height, y.width, x.channels, x.channels, ring=PLANES)
    first = Pass(x, between, down, Axis.sliding(x.channels, x.channels))
    return _cheapest(workspace, reduction, [[whole], [first, Pass(between, y, Axis.sliding(y.width, y.width), across)]])


def _sliding(x: View, y: View, window: Window) -> Pass:
    down = Axis.sliding(x.width, y.width, window.height, window.stride_y, window.top, window.dilation_y)
    across = Axis.sliding(x.channels, y.channels, window.width, window.stride_x, window.left, window.dilation_x)
    return Pass(x, y, down, across)


def depthwise(workspace: Workspace, x: View, y: View, filters: Filters) -> Phase | None:
    return _cheapest(workspace, Reduction.FILTERED, [[_sliding(x, y, filters.window)]], filters)


def max_pool(workspace: Workspace, x: View, y: View, window: Window) -> Phase | None:
    return _separable(workspace, Reduction.MAX, _sliding(x, y, window))


def resample(workspace: Workspace, x: View, y: View, down: Taps, across: Taps) -> Phase | None:
    rows, columns = (Axis(starts[:, None] + np.arange(weights.shape[1]), weights) for starts, weights in (down, across))
    return _separable(workspace, Reduction.WEIGHTED, Pass(x, y, rows, columns))


def upsample(workspace: Workspace, x: View, y: View, factor: int) -> Phase | None:
    rows, columns = (Axis(np.arange(side)[:, None] // factor, np.ones((side, 1))) for side in (y.width, y.channels))
    return _cheapest(workspace, Reduction.ONLY, [[Pass(x, y, rows, columns)]])


def focus(workspace: Workspace, x: View, y: View, order: Sequence[tuple[int, int]]) -> Phase | None:
    quarters = [
        _sliding(x, y.moved(y.at(place * x.height)), Window(top=-row, left=-column, stride_y=2, stride_x=2))
        for place, (row, column) in enumerate(order)
    ]
    return _cheapest(workspace, Reduction.ONLY, [quarters])
