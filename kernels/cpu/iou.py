"""IoU and its relatives: one box against a vector of others at a time."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from minidet.kernels.cores import usable_cores
from minidet.kernels.cpu.runtime.compiler import Doubles, Floats, Function, kernel, memory_of
from minidet.kernels.cpu.runtime.workspace import cut
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, helper, select, unrolled
from minidet.kernels.cpu.simd.vectors import exp, load, magnitude, maximum, minimum, power, root, splat, store
from minidet.kernels.records import Array
from minidet.kernels.records.iou import Measure, Overlap

Box = list[Value]  # x1, y1, x2, y2, and a number that depends on the box alone


def _ratio(a: Value, b: Value) -> Value:
    return select(b > 0, a / b, 0)


def area(box: Box) -> Value:
    """The product may not fuse with a later sum: suppression must round alike on every back end."""
    return llvm.emit("fmul", maximum(0, box[2] - box[0]), maximum(0, box[3] - box[1]))


def intersection_and_union(a: Box, b: Box, b_area: Value | None = None) -> tuple[Value, Value]:
    shared = area([maximum(a[0], b[0]), maximum(a[1], b[1]), minimum(a[2], b[2]), minimum(a[3], b[3])])
    return shared, area(a) + (b_area or area(b)) - shared


def _similarity(a: Box, b: Box, kind: int, alpha: Value | None, inner: Value | None, constant: Value) -> Value:
    """Each list below holds x and y. What a kind does not use, the compiler drops."""
    size_a, size_b = ([maximum(0, box[2 + i] - box[i]) for i in (0, 1)] for box in (a, b))
    hull = [maximum(0, maximum(a[2 + i], b[2 + i]) - minimum(a[i], b[i])) for i in (0, 1)]
    shift = [((a[i] - b[i]) + (a[2 + i] - b[2 + i])) * 0.5 for i in (0, 1)]
    gap = [size_a[i] - size_b[i] for i in (0, 1)]
    unlike = [_ratio(magnitude(gap[i]), maximum(size_a[i], size_b[i])) for i in (0, 1)]
    shared, union = intersection_and_union(a, b)
    main, distance = _ratio(shared, union), _ratio(_norm(shift), _norm(hull))
    penalties: list[Value] = []
    match kind:
        case Overlap.IOA:
            main = _ratio(shared, area(b))
        case Overlap.NWD:
            main = exp(root(_norm(shift) + _norm(gap) * 0.25) / constant, -1)
        case Overlap.GIOU:
            penalties = [_ratio(maximum(0, hull[0] * hull[1] - union), hull[0] * hull[1])]
        case Overlap.DIOU:
            penalties = [distance]
        case Overlap.CIOU:
            aspect = _square(b[4] - a[4]) * (4 / math.pi**2)
            penalties = [distance, aspect * _ratio(aspect, 1 - main + aspect)]
        case Overlap.EIOU:
            penalties = [distance, *(_square(_ratio(gap[i], hull[i])) for i in (0, 1))]
        case Overlap.SIOU:
            gamma = 2 - _ratio(2 * magnitude(shift[0] * shift[1]), _norm(shift))
            far = [_rise(gamma * _square(_ratio(shift[i], hull[i]))) for i in (0, 1)]
            penalties = [(far[0] + far[1] + _norm([_square(_rise(side)) for side in unlike])) * 0.5]
        case Overlap.MPDIOU:
            penalties = [(_norm([a[i] - b[i] for i in (0, 1)]) + _norm([a[i] - b[i] for i in (2, 3)])) / constant]
        case Overlap.SHAPE_IOU:
            crossed = [2 - b[4], b[4]]
            penalties = [
                _ratio(crossed[0] * _square(shift[0]) + crossed[1] * _square(shift[1]), _norm(hull)),
                _norm([_square(_rise(crossed[i] * unlike[i])) for i in (0, 1)]) * 0.5,
            ]
    if inner is not None:
        scaled = [
            [box[i] + size[i % 2] * (inner - 1) * (0.5 if i > 1 else -0.5) for i in range(4)]
            for box, size in ((a, size_a), (b, size_b))
        ]
        main = _ratio(*intersection_and_union(scaled[0], scaled[1]))
    main, *penalties = (term if alpha is None else power(term, alpha) for term in (main, *penalties))
    for penalty in penalties:
        main = main - penalty
    return main


def _square(x: Value) -> Value:
    return x * x


def _norm(pair: list[Value]) -> Value:
    return pair[0] * pair[0] + pair[1] * pair[1]


def _rise(x: Value) -> Value:
    """1 - e^-x, and exactly 0 at 0, so that equal boxes score exactly 1."""
    return select(x > 0, maximum(0, 1 - exp(x, -1)), 0)


@unrolled
def _measure(
    a: Any, a_step: Any, i: Any, b: Any, b_step: Any, j: Any, numbers: Any, flags: Any, out: Any, at: Any, count: Any
) -> None:
    kind, powered, scaled, aligned = flags
    own = [load(a + (row * a_step + i)) if aligned else splat(a[row * a_step + i]) for row in range(5)]
    others = [load(b + (row * b_step + j)) for row in range(5)]
    alpha, inner, constant = numbers
    store(
        out + at, _similarity(own, others, kind, alpha if powered else None, inner if scaled else None, constant), count
    )


@kernel
def upright(kind: int, powered: int, scaled: int, aligned: int) -> Function:
    """a (5, N) and b (5, M), to rows first to last of out (N, M), or if `aligned` to those elements of out (N,)."""

    def run(
        a: Floats, a_step: int, b: Floats, b_step: int, count: int, alpha: float, inner: float, constant: float,
        out: Floats, first: int, last: int,
    ) -> None:  # fmt: skip
        numbers, flags = (alpha, inner, constant), (kind, powered, scaled, aligned)
        if aligned:
            for i in range(first, last, LANES):
                _measure(a, a_step, i, b, b_step, i, numbers, flags, out, i, last - i)
            return
        for i in range(first, last):
            for j in range(0, count, LANES):
                _measure(a, a_step, i, b, b_step, j, numbers, flags, out, i * count + j, count - j)

    return run


X, Y, WIDE, TALL, RADIUS, COS, SIN = range(7)  # the numbers of a rotated box; the radius encloses it
CORNERS = 16  # the most that a clipped outline keeps


@helper
def _clippedarea(a: Doubles, b: Doubles, room: Doubles) -> float:
    """In b's own frame, a's outline is clipped against b's four straight edges. room holds two outlines of (x, y)."""
    cos, sin = a[COS] * b[COS] + a[SIN] * b[SIN], a[SIN] * b[COS] - a[COS] * b[SIN]
    dx, dy, count = a[X] - b[X], a[Y] - b[Y], 4
    old, new = room, room + 2 * CORNERS
    for corner in range(4):
        u, v = a[WIDE] * (0.5 if 0 < corner < 3 else -0.5), a[TALL] * (0.5 if corner > 1 else -0.5)
        old[2 * corner] = u * cos - v * sin + dx * b[COS] + dy * b[SIN]
        old[2 * corner + 1] = u * sin + v * cos - dx * b[SIN] + dy * b[COS]
    for edge in range(4):
        axis, sign, kept = edge // 2, 1 - edge % 2 * 2, 0
        for i in range(count):
            p, q = old + 2 * i, old + (2 * i + 2 if i + 1 < count else 0)
            inside_p, inside_q = b[WIDE + axis] / 2 - sign * p[axis], b[WIDE + axis] / 2 - sign * q[axis]
            if inside_p >= 0 and kept < CORNERS:
                new[2 * kept], new[2 * kept + 1] = p[0], p[1]
                kept += 1
            if (inside_p >= 0) != (inside_q >= 0) and kept < CORNERS:
                for k in range(2):
                    new[2 * kept + k] = p[k] + (q[k] - p[k]) * inside_p / (inside_p - inside_q)
                kept += 1
        old, new, count = new, old, kept
    twice = 0.0
    for i in range(count):
        p, q = old + 2 * i, old + (2 * i + 2 if i + 1 < count else 0)
        twice += p[0] * q[1] - p[1] * q[0]
    return abs(twice) / 2


@helper
def _probabilistic(a: Doubles, b: Doubles) -> float:
    """From the Bhattacharyya distance between the boxes' Gaussians. xx, yy and xy are their summed covariance."""
    xx = yy = xy = 0.0
    for box in (a, b):
        wide, tall, cos, sin = box[WIDE] * box[WIDE] / 12, box[TALL] * box[TALL] / 12, box[COS], box[SIN]
        xx, yy = xx + wide * cos * cos + tall * sin * sin, yy + wide * sin * sin + tall * cos * cos
        xy += (wide - tall) * sin * cos
    dx, dy, joint = a[X] - b[X], a[Y] - b[Y], xx * yy - xy * xy
    spread = math.log(36 * joint / (a[WIDE] * a[TALL] * b[WIDE] * b[TALL])) / 2
    return 1 - math.sqrt(1 - math.exp(-max((xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * joint) + spread, 0)))


@kernel
def rotated(kind: int) -> Function:
    """a (N, 7) and b (count, 7), to rows first to last of out (N, count), or if `aligned` to those of out (N,)."""

    def run(
        a: Doubles,
        b: Doubles,
        count: int,
        aligned: int,
        alpha: float,
        room: Doubles,
        out: Floats,
        first: int,
        last: int,
    ) -> None:
        for i in range(first, last):
            for j in range(i if aligned else 0, i + 1 if aligned else count):
                p, q, value = a + 7 * i, b + 7 * j, 0.0
                dx, dy, reach = p[X] - q[X], p[Y] - q[Y], p[RADIUS] + q[RADIUS]
                if p[WIDE] * p[TALL] * q[WIDE] * q[TALL] > 0:
                    if kind == Overlap.PROBIOU:
                        value = _probabilistic(p, q)
                    elif dx * dx + dy * dy < reach * reach:
                        shared = _clippedarea(p, q, room)
                        value = shared / (p[WIDE] * p[TALL] + q[WIDE] * q[TALL] - shared)
                out[i if aligned else i * count + j] = value if alpha == 1 else value**alpha

    return run


def _columns(boxes: Array, measure: Measure) -> Array:
    table = np.zeros((5, len(boxes) + LANES), np.float32)
    table[:4, : len(boxes)] = boxes.T
    if measure.kind in (Overlap.CIOU, Overlap.SHAPE_IOU):
        wide, tall = np.maximum(table[2:4] - table[:2], 0)
        if measure.kind == Overlap.CIOU:
            table[4] = np.arctan2(wide, tall)
        else:
            wide, tall = wide**measure.constant, tall**measure.constant
            np.divide(2 * wide, wide + tall, out=table[4], where=wide + tall > 0)
    return table


def _with_angles(boxes: Array) -> Array:
    size, angle = np.maximum(boxes[:, 2:4], 0, dtype=np.float64), boxes[:, 4].astype(np.float64)
    columns = [boxes[:, :2], size, np.hypot(*size.T) / 2, np.cos(angle), np.sin(angle)]
    return np.ascontiguousarray(np.column_stack(columns))


def overlaps(a: Array, b: Array, measure: Measure, aligned: bool, threads: int | None = None) -> Array:
    out = np.empty(len(a) if aligned else (len(a), len(b)), np.float32)
    kind, alpha, inner, constant = measure
    turned = kind in (Overlap.ROTATED, Overlap.PROBIOU)
    p, q = (_with_angles(a), _with_angles(b)) if turned else (_columns(a, measure), _columns(b, measure))

    def fill(rows: tuple[int, int]) -> None:
        if turned:
            shared = {"a": p, "b": q, "count": len(b), "alpha": alpha, "out": out, "first": rows[0], "last": rows[1]}
            rotated(kind).run(**shared, aligned=aligned, room=np.empty(4 * CORNERS))
        else:  # a hundred boxes take less time than naming the arguments would
            code = upright(kind, alpha != 1, inner != 1, aligned).positional
            code(
                memory_of(p),
                p.shape[1],
                memory_of(q),
                q.shape[1],
                len(b),
                alpha,
                inner,
                constant,
                memory_of(out),
                *rows,
            )

    worth = int(out.size * (30 if turned else 0.5) / 5e5)  # threads, at half a million cycles each
    if worth < 2:
        fill((0, len(a)))
        return out
    shares = cut(len(a), min(threads or usable_cores(), worth))
    with ThreadPoolExecutor(len(shares)) as pool:
        others = pool.map(fill, shares[1:])
        fill(shares[0])
        list(others)
    return out
