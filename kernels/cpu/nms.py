"""Non-maximum suppression. Each survivor is tested against a vector of boxes at a time.

A handful of boxes are not even sorted. Many are first parted by class. A class that still has many is laid out so that
neighbours share a vector, under a tree of bounding boxes, and a survivor then meets only the boxes that lie near it.
The tree is one table with rows x1, y1, x2, y2 and LABEL. With 4 lanes:

    entry    0 1 2 3   4 5 6 7   8 9 . .   12  13  14  .
             boxes, labelled by class      the bounds of entries 0-3, 4-7 and 8-11, labelled 0, 4 and 8
"""

import math
from typing import Any

import numpy as np

from minidet.kernels.cpu.iou import area, intersection_and_union
from minidet.kernels.cpu.runtime.compiler import Bytes, Floats, Function, Ints, Words, kernel, memory_of
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import FLOATS, INT32, WORDS, Value, helper, lift, select, unrolled
from minidet.kernels.cpu.simd.vectors import keep_first, load, splat, store
from minidet.kernels.records import Array

HANDFUL = 400  # boxes, up to which sorting them costs more than it saves
FEW = 2000  # boxes, below which the tree costs more than it saves
CLASS_BATCH = 256  # boxes of small classes that go through the kernel together
LABEL, SUPPRESSED = 4, -(2**31)  # the table's row of labels, and the label of a box that is out
SCORE, AREA = 5, 6  # further rows where boxes are not sorted; a box that is out scores minus infinity
INDEX = 0xFFFFFFFF  # the bits of a sort key that hold its box's index
INT64 = np.dtype(np.int64)
STACK = 16 * LANES  # vectors of the tree that can wait for their visit


@helper
def _is_finite(box: Floats, score: float) -> bool:
    zero = np.float32(0)  # times infinity or NaN, it gives NaN
    return bool((box[0] * zero + box[1] * zero) + (box[2] * zero + box[3] * zero) + score * zero == 0)


@kernel
def sort_keys() -> Function:
    """boxes (count, 4) and their scores to integers that sort as falling score, then rising index.

    Boxes that are not finite get none. Returns how many keys there are.
    """

    def run(boxes: Floats, scores: Floats, count: int, keys: Ints) -> int:
        finite = 0
        for i in range(count):
            bits = np.int64(_as_words(scores)[i])
            size = bits & 0x7FFFFFFF  # floats of one sign are in the order of their bits
            if _is_finite(boxes + 4 * i, scores[i]):
                keys[finite] = (size if bits < 0 else -size) << 32 | i
                finite += 1
        return finite

    return run


@unrolled
def _touching(table: Any, step: Any, at: Any, box: Any) -> Any:
    x1, y1, x2, y2 = (load(table + (row * step + at)) for row in range(4))
    return llvm.lane_bits((x1 < box[2]) & (y1 < box[3]) & (x2 > box[0]) & (y2 > box[1]))


def _hits(
    table: Any, step: Any, at: Any, box: Any, label: Any, threshold: Any, areas: Any = None
) -> tuple[Value, Value]:
    """Which boxes of a vector have this label and overlap the box too much, and the vector's labels."""
    *others, labels = (load(table + (row * step + at)) for row in range(5))
    shared, union = intersection_and_union([splat(side) for side in box], others, areas)
    alike = llvm.emit("icmp_signed", "==", labels.viewed(WORDS), lift(label, WORDS))
    return alike & (shared / union > threshold), labels


@unrolled
def _overlapping(table: Any, step: Any, at: Any, box: Any, label: Any, threshold: Any, final: Any) -> Any:
    """Suppresses the boxes of a vector that overlap too much if that is `final`, or else returns them as bits."""
    hits, labels = _hits(table, step, at, box, label, threshold)
    marked = select(final, select(hits, lift(SUPPRESSED, WORDS).viewed(FLOATS), labels), labels)
    store(table + (LABEL * step + at), marked)
    return select(final, 0, llvm.lane_bits(hits))


_lowest_bit: Function = unrolled(llvm.lowest_bit)


@unrolled
def _as_floats(pointer: Value) -> Any:
    return pointer.viewed(llvm.FLOAT.as_pointer())


@unrolled
def _as_words(pointer: Value) -> Any:
    return pointer.viewed(INT32.as_pointer())


@helper
def _distance_iou(a: Any, b: Any, beta: float) -> float:
    """All in float32, in the reference's order."""
    zero, half = np.float32(0), np.float32(0.5)
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), zero) * max(min(a[3], b[3]) - max(a[1], b[1]), zero)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    dx, dy = ((a[0] - b[0]) + (a[2] - b[2])) * half, ((a[1] - b[1]) + (a[3] - b[3])) * half
    wide, tall = max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1])
    result: float = shared / union - np.float32(np.float64((dx * dx + dy * dy) / (wide * wide + tall * tall)) ** beta)
    return result


@helper
def _grow_tree(table: Floats, step: int, labels: Words, end: int) -> int:
    """Above each vector of entries goes one entry that bounds it and points to it. Returns the topmost vector."""
    start = 0
    while end - start > LANES:
        parent = end
        for first in range(start, end, LANES):
            labels[parent] = first
            for axis in range(2):
                lows, highs = table + axis * step, table + (axis + 2) * step
                for child in range(first, first + LANES):
                    lows[parent], highs[parent] = min(lows[parent], lows[child]), max(highs[parent], highs[child])
            parent += 1
        start, end = end, (parent + LANES - 1) // LANES * LANES
    return start


@kernel
def suppress_sorted(tree: int, chosen: int) -> Function:
    """Goes through sorted keys (count,), moves the survivors' to the front, and returns how many there are.

    With `tree`, layout (count,) lists the ranks in the order of its leaves. With `chosen`, exactly the boxes marked
    in `suppressors` suppress, and else the survivors do. `memory` is room for the stack, each rank's entry, and the
    table (5, step).
    """

    def run(
        boxes: Floats, classes: Words, keys: Ints, count: int, threshold: float, beta: float,
        layout: Ints, suppressors: Bytes, memory: Ints, step: int,
    ) -> int:  # fmt: skip
        stack, entries, table = memory, memory + STACK, _as_floats(memory + (STACK + count))
        labels, leaves = _as_words(table + LABEL * step), (count + LANES - 1) // LANES * LANES
        for entry in range(count, step):  # empty bounds, which touch nothing
            table[entry] = table[step + entry] = np.inf
            table[2 * step + entry] = table[3 * step + entry] = -np.inf
        for entry in range(count):
            rank = layout[entry] if tree else entry
            index = keys[rank] & INDEX
            entries[rank], labels[entry] = entry, classes[index]
            for corner in range(4):
                table[corner * step + entry] = boxes[4 * index + corner]
        root, survivors = _grow_tree(table, step, labels, leaves) if tree else 0, 0
        for rank in range(count):
            index, entry = keys[rank] & INDEX, entries[rank]
            alive = labels[entry] != SUPPRESSED
            labels[entry], keys[survivors] = SUPPRESSED, keys[rank]
            survivors += alive
            if not (suppressors[index] != 0 if chosen else alive):
                continue
            box = (boxes[4 * index], boxes[4 * index + 1], boxes[4 * index + 2], boxes[4 * index + 3])
            stack[0], waiting = root if tree else rank // LANES * LANES, 1
            while waiting:
                waiting -= 1
                first = stack[waiting]
                if first >= leaves:
                    bits = _touching(table, step, first, box)
                    while bits:
                        stack[waiting] = labels[first + _lowest_bit(bits)]
                        waiting += 1
                        bits &= bits - 1
                    continue
                for at in range(first, first + 1 if tree else leaves, LANES):
                    bits = _overlapping(table, step, at, box, classes[index], threshold, beta == 0)
                    while bits:  # DIoU is below IoU, so only these need its slower test
                        hit = at + _lowest_bit(bits)
                        other = (table[hit], table[step + hit], table[2 * step + hit], table[3 * step + hit])
                        if _distance_iou(box, other, beta) > np.float32(threshold):
                            labels[hit] = SUPPRESSED
                        bits &= bits - 1
        return survivors

    return run


@unrolled
def _enter_vector(entry: Any, step: Any, boxes: Any, scores: Any, labels: Any, count: Any) -> None:
    """The first `count` boxes, or a vector's worth. The other lanes, and boxes that are not finite, are out."""
    box, score = [load(boxes + at, 4 * count - at) for at in range(0, 4 * LANES, LANES)], load(scores, count)
    for _ in range(2):  # parting even lanes from odd ones, twice, sorts them by corner
        box = [llvm.deinterleave(a, b, odd) for odd in (0, 1) for a, b in (box[:2], box[2:])]
    spoilt = llvm.is_nan((box[0] * 0 + box[1] * 0) + (box[2] * 0 + box[3] * 0) + score * 0)
    score = keep_first(select(spoilt, -math.inf, score), count, -math.inf)
    for row, values in enumerate([*box, load(labels, count), score, area(box)]):
        store(entry + row * step, values)


@unrolled
def _outlive(table: Any, step: Any, at: Any, box: Any, label: Any, threshold: Any, best: Any) -> Any:
    """Takes out the boxes of a vector that the winner suppresses. `best` holds each lane's top score, and where."""
    hits, _ = _hits(table, step, at, box, label, threshold, load(table + (AREA * step + at)))
    scores = select(hits, -math.inf, load(table + (SCORE * step + at)))
    store(table + (SCORE * step + at), scores)
    better = scores > best[0]
    return [select(better, scores, best[0]), select(better, splat(llvm.emit("sitofp", at, llvm.FLOAT)), best[1])]


@unrolled
def _first_best(best: Any) -> Any:
    """The lowest entry that has the top score."""
    scores, entries = best[0], best[1] + Value(FLOATS([*map(float, range(LANES))]))
    negated = select(scores < llvm.largest_lane(scores), -math.inf, 0 - entries)
    return llvm.emit("fptosi", 0 - llvm.largest_lane(negated), llvm.INT64)


@kernel
def suppress_unsorted() -> Function:
    """Plain greedy NMS in one call, which lists the survivors in `kept` and returns how many there are.

    Each pass over the boxes suppresses for one survivor and finds the next. The table (7, step) follows `kept`.
    """

    def run(boxes: Floats, scores: Floats, classes: Words, count: int, threshold: float, kept: Ints) -> int:
        table, step = _as_floats(kept + count), count + LANES - count % LANES
        labels, left = _as_words(table + LABEL * step), table + SCORE * step
        for i in range(0, step, LANES):
            _enter_vector(table + i, step, boxes + 4 * i, scores + i, _as_floats(classes + i), count - i)
        winner, survivors = count, 0  # the first is a spare entry, which overlaps nothing
        while True:
            box = (table[winner], table[step + winner], table[2 * step + winner], table[3 * step + winner])
            label, best = labels[winner], (splat(-math.inf), splat(0))
            for at in range(0, step, LANES):
                best = _outlive(table, step, at, box, label, threshold, best)
            winner = _first_best(best)
            if left[winner] == -math.inf:
                return survivors
            kept[survivors], left[winner] = winner, -math.inf
            survivors += 1

    return run


def _leaf_order(boxes: Array) -> Array:
    """Cuts the boxes into upright strips of equal counts, and lists each strip from the top down."""
    strip = LANES * math.ceil(math.sqrt(len(boxes) / LANES))
    by_x = np.argsort(boxes[:, 0] / 2 + boxes[:, 2] / 2)
    y = np.full(-(-len(boxes) // strip) * strip, np.inf, np.float32)
    y[: len(boxes)] = (boxes[:, 1] / 2 + boxes[:, 3] / 2)[by_x]
    within = np.argsort(y.reshape(-1, strip)) + np.arange(0, len(y), strip)[:, None]
    order: Array = by_x[within.ravel()[: len(boxes)]]
    return order


def _by_class(keys: Array, classes: Array) -> list[Array]:
    """The keys in batches of whole classes: one large class, or several small ones."""
    labels = classes.take(keys & INDEX)
    if labels.min() == labels.max():
        return [keys]
    order = labels.astype(np.int64) << 32 | np.arange(len(keys))
    order.sort()
    starts = np.flatnonzero(np.diff(order >> 32)) + 1
    return np.split(keys.take(order & INDEX), starts[np.diff(starts // CLASS_BATCH, prepend=-1) > 0])


def _survivors(
    keys: Array, corners: Any, classes: Any, threshold: float, beta: float, suppressors: Any, layout: Any = None
) -> Array:
    """Of sorted keys. A few hundred boxes take microseconds, so the arguments are pointers, and go by position."""
    count, tree = len(keys), layout is not None
    step = count + LANES - count % LANES + (count // (LANES - 1) + STACK if tree else 0)
    memory = memory_of(np.empty(STACK + count + 3 * step, np.int64))
    code = suppress_sorted(tree, suppressors is not None).positional
    return keys[: code(corners, classes, memory_of(keys), count, threshold, beta, layout, suppressors, memory, step)]


def suppress(
    boxes: Array, scores: Array, classes: Array, threshold: float, beta: float = 0, suppressors: Array | None = None
) -> Array:
    if (count := len(scores)) <= HANDFUL and not beta and suppressors is None:
        room, code = np.empty(5 * (count + LANES), INT64), suppress_unsorted().positional
        # So few bytes are copied faster than their address is found.
        return room[: code(boxes.tobytes(), scores.tobytes(), classes.tobytes(), count, threshold, memory_of(room))]
    corners, keys = memory_of(boxes), np.empty(count, np.int64)
    keys = keys[: sort_keys().positional(corners, memory_of(scores), len(keys), memory_of(keys))]
    rule = (corners, memory_of(classes), threshold, beta, None if suppressors is None else memory_of(suppressors))
    if len(keys) <= FEW:
        keys.sort()
        return _survivors(keys, *rule) & INDEX
    kept = []
    for batch in _by_class(keys, classes):
        batch.sort()
        layout = memory_of(_leaf_order(boxes.take(batch & INDEX, 0))) if len(batch) > FEW else None
        kept.append(_survivors(batch, *rule, layout))
    indices: Array = np.sort(np.concatenate(kept)) & INDEX
    return indices
