"""Arithmetic on two maps, value by value: sums, activations, BiFPN's fusion, and the gates of GAM and CAG."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np

from minidet.kernels.cpu.activations import activate
from minidet.kernels.cpu.runtime.compiler import Call, Floats, Function, kernel
from minidet.kernels.cpu.runtime.workspace import Job, Phase, Workspace, after, ceil_div, cut
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, select, unrolled
from minidet.kernels.cpu.simd.vectors import load, maximum_or_nan, minimum_or_nan, splat, store
from minidet.kernels.records.activations import LINEAR, Activation
from minidet.kernels.records.layers import Operator
from minidet.kernels.records.views import View

SUM, FIRST = len(Operator), len(Operator) + 1  # beside the operators: p * a + q * b, and p * a alone
PIECE = 32_000  # values of a running sum that stay in the cache while a third and later maps are added


@unrolled
def _combine(a: Value, b: Value, operator: int, kind: int, settings: Any, factors: Any) -> Value:
    if operator >= SUM:
        return activate(a * factors[0] + b * factors[1] if operator == SUM else a * factors[0], kind, settings)
    b = activate(b, kind, settings)
    match known := Operator(operator):
        case Operator.MULTIPLY:
            return a * b
        case Operator.DIVIDE:
            return a / b
        case Operator.MAXIMUM:
            return maximum_or_nan(a, b)
        case Operator.MINIMUM:
            return minimum_or_nan(a, b)
        case Operator.PRELU:
            return select(a > 0, a, a * b)
        case _:
            assert_never(known)


@kernel
def combine(operator: int, kind: int, a_has_channels: int, b_has_channels: int) -> Function:
    """y (rows, width, channels) = activation(a sum of a and b), or operator(a, activation(b)).

    A step of 0 broadcasts an input along rows or columns, and an input with no channels of its own fills a vector.
    """

    def run(
        a: Floats, a_row: int, a_step: int, b: Floats, b_row: int, b_step: int, factors: Floats, activation: Floats,
        y: Floats, y_step: int, rows: int, width: int, channels: int,
    ) -> None:  # fmt: skip
        settings, pair = (activation[0], activation[1]), (factors[0], factors[1])
        whole, rest = channels - channels % LANES, channels % LANES
        for row in range(rows):
            p, q = a + row * a_row, b + row * b_row
            for _ in range(width):
                left, right = splat(p[0]), splat(q[0])
                for c in range(0, whole, LANES):
                    left, right = load(p + c) if a_has_channels else left, load(q + c) if b_has_channels else right
                    store(y + c, _combine(left, right, operator, kind, settings, pair))
                if rest:  # no load passes the end, so the caller's own arrays will do
                    left = load(p + whole, rest) if a_has_channels else left
                    right = load(q + whole, rest) if b_has_channels else right
                    store(y + whole, _combine(left, right, operator, kind, settings, pair), rest)
                p, q, y = p + a_step, q + b_step, y + y_step

    return run


def _as_columns(maps: Sequence[View], y: View) -> list[View]:
    """y and the maps. Unless one is a strip, each pixel becomes a row, so that any map can be shared out evenly."""
    if any(x.pixels not in (1, y.pixels) for x in maps):
        return [y, *maps]
    return [View(x.address, x.pixels, 1, x.channels, x.step) for x in (y, *maps)]


def _call(
    workspace: Workspace, operator: int, a: View, b: View, y: View, factors: int, activation: Activation,
    first: int, last: int,
) -> Call:  # fmt: skip
    (a_row, a_step, _), (b_row, b_step, _) = a.steps(), b.steps()
    rows, width, channels = last - first, y.width, y.channels
    a_has_channels, b_has_channels = a.channels == channels, b.channels == channels
    if all(x.step == x.channels == channels and x.pixels == y.pixels for x in (a, b, y)):  # one run of whole vectors
        rows, width, channels = 1, 1, rows * width * channels
    return combine(operator, activation.kind, a_has_channels, b_has_channels).bind(
        a=after(a.address, first * a_row), a_row=a_row, a_step=a_step,
        b=after(b.address, first * b_row), b_row=b_row, b_step=b_step,
        factors=factors, activation=workspace.settings_of(activation),
        y=y.at(first), y_step=y.step, rows=rows, width=width, channels=channels,
    )  # fmt: skip


def _bands(workspace: Workspace, y: View) -> list[tuple[int, int]]:
    return workspace.share(y.height, y.pixels * y.channels / 4)


def weighted_sum(
    workspace: Workspace, inputs: Sequence[View], y: View, factors: Sequence[float], activation: Activation
) -> Phase:
    """The first two maps are added into y, then each other one to y. Only the last addition is activated."""
    y, head, *tail = _as_columns(inputs, y)
    if not tail:
        pair = workspace.keep(np.array([factors[0], 0]))
        return [[_call(workspace, FIRST, head, head, y, pair, activation, *band)] for band in _bands(workspace, y)]
    pairs = [workspace.keep(np.array([1 if i else factors[0], factor])) for i, factor in enumerate(factors[1:])]
    phase, pieces = Phase(), ceil_div(y.pixels * y.channels, PIECE)
    for band in cut(y.height, pieces) if tail[1:] and pieces > 8 else _bands(workspace, y):
        job = Job()
        for index, (term, pair) in enumerate(zip(tail, pairs, strict=True)):
            applied = activation if index == len(tail) - 1 else LINEAR
            job.append(_call(workspace, SUM, y if index else head, term, y, pair, applied, *band))
        phase.append(job)
    return phase


def binary(workspace: Workspace, operator: Operator, a: View, b: View, y: View, activation: Activation) -> Phase:
    y, a, b = _as_columns([a, b], y)
    unused = workspace.settings_of(LINEAR)
    return [[_call(workspace, operator, a, b, y, unused, activation, *band)] for band in _bands(workspace, y)]
