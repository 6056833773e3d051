"""From an output map to candidate boxes. Most cells are dismissed by their objectness logit alone."""

import math

import numpy as np

from minidet.kernels.cpu.compiler import Function, helper, routine
from minidet.kernels.records import LARGEST_SIZE_LOGIT, Array, Decode, Head, View


@helper
def _probability(value: float, decode: int) -> float:
    return value if decode == Decode.NEW_COORDS or decode == Decode.YOLOX_ACTIVATED else 1 / (1 + math.exp(-value))


@helper
def _centre(value: float, decode: int, scale_xy: float) -> float:
    return value if decode >= Decode.YOLOX else scale_xy * (_probability(value, decode) - 0.5) + 0.5


@helper
def _growth(value: float, decode: int) -> float:
    if decode == Decode.V3 or decode >= Decode.YOLOX:
        return math.exp(LARGEST_SIZE_LOGIT if value > LARGEST_SIZE_LOGIT else value)
    root: float = 2 * _probability(value, decode)
    return root * root


@routine("i8(f4[::1], i8, i8, i8, i8, f8[:, ::1], i8, f8, f8, f8, f8, f4, b1, f4[:, ::1])")
def scan_cells() -> Function:
    """Returns how many rows there are, even if `found` has no room for them all."""

    def run(
        cells: Array, step: int, pixels: int, width: int, fields: int, anchors: Array, decode: int, scale_xy: float,
        stride_x: float, stride_y: float, floor: float, conf: float, multi_label: bool, found: Array,
    ) -> int:  # fmt: skip
        count = 0
        for pixel in range(pixels):
            for anchor in range(len(anchors)):
                at = pixel * step + anchor * fields
                if not cells[at + 4] >= floor:
                    continue
                first, last = at + 5, at + fields
                if not multi_label:
                    for field in range(at + 6, at + fields):
                        if cells[field] > cells[first]:
                            first = field
                    last = first + 1
                objectness = _probability(cells[at + 4], decode)
                x = (pixel % width + _centre(cells[at], decode, scale_xy)) * stride_x
                y = (pixel // width + _centre(cells[at + 1], decode, scale_xy)) * stride_y
                half_w = _growth(cells[at + 2], decode) * anchors[anchor, 0] / 2
                half_h = _growth(cells[at + 3], decode) * anchors[anchor, 1] / 2
                for field in range(first, last):
                    score = np.float32(objectness * _probability(cells[field], decode))
                    if score >= conf:
                        if count < len(found):
                            row = found[count]
                            row[0], row[1], row[2], row[3] = x - half_w, y - half_h, x + half_w, y + half_h
                            row[4], row[5] = score, field - at - 5
                        count += 1
        return count

    return run


def decode(cells: Array, view: View, head: Head, conf: float, multi_label: bool) -> Array:
    """`cells` is the memory from the view's address on."""
    lowest = conf * 0.999
    floor = (
        lowest
        if head.decode in (Decode.NEW_COORDS, Decode.YOLOX_ACTIVATED)
        else math.log(lowest / (1 - lowest))
        if conf
        else -math.inf
    )
    layout = (
        cells,
        view.step,
        view.pixels,
        view.width,
        view.channels // len(head.anchors),
        np.array(head.anchors, float),
    )
    settings = (*layout, int(head.decode), head.scale_xy, *head.stride, floor, conf, multi_label)
    found = np.empty((1024, 6), np.float32)
    count = scan_cells()(*settings, found)
    if count > len(found):
        scan_cells()(*settings, found := np.empty((count, 6), np.float32))
    return found[:count]
