"""From pixels to the network's input, and from its output to candidate boxes."""

from functools import reduce

import numpy as np

from minidet.kernels.records import LARGEST_SIZE_LOGIT, Array, Decode, Head, Placement, Rounding, Taps
from minidet.kernels.reference.layers import sigmoid


def _terms(levels: Array, taps: Taps) -> list[Array]:
    """Of a resize along the first axis."""
    return [levels[taps.starts + tap] * weights[:, None, None] for tap, weights in enumerate(taps.weights.T)]


def _whole(levels: Array) -> Array:
    whole: Array = np.floor(levels + 0.5).clip(0, 255)
    return whole


def place(picture: Array, how: Placement, height: int, width: int) -> Array:
    """picture (H,W,3) in BGR or (H,W) grey, to (1,3,height,width)."""
    columns = picture.reshape(*picture.shape[:2], -1).swapaxes(0, 1)
    rows = reduce(np.add, _terms(columns, how.across)).swapaxes(0, 1)
    match how.rounding:
        case Rounding.NONE:
            levels = reduce(np.add, _terms(rows, how.down))
        case Rounding.PILLOW:
            levels = _whole(reduce(np.add, _terms(_whole(rows), how.down)))
        case Rounding.OPENCV:
            levels = _whole(
                reduce(np.add, (np.floor(4 * term) / 4 for term in _terms(np.floor(128 * rows) / 128, how.down)))
            )
    canvas = np.full((height, width, 3), how.pad, np.float32)
    canvas[how.top :, how.left :][: levels.shape[0], : levels.shape[1]] = levels[..., ::-1] if how.rgb else levels
    return (canvas * how.gain + how.offset).astype(np.float32).transpose(2, 0, 1)[None]


def decode(raw: Array, head: Head, conf: float, multi_label: bool) -> Array:
    """raw (A * (5 + classes), H, W) to rows of x1, y1, x2, y2, score, class, by row, column and anchor."""
    cells = raw.astype(np.float32).transpose(1, 2, 0).reshape(*raw.shape[1:], len(head.anchors), -1)
    corners = np.indices(raw.shape[1:])[::-1].transpose(1, 2, 0)[:, :, None]
    active = cells if head.decode in (Decode.NEW_COORDS, Decode.YOLOX_ACTIVATED) else sigmoid(cells)
    shift = cells[..., :2] if head.decode >= Decode.YOLOX else head.scale_xy * (active[..., :2] - 0.5) + 0.5
    if head.decode in (Decode.V5, Decode.NEW_COORDS):
        growth = (2 * active[..., 2:4]) ** 2
    else:
        growth = np.exp(np.minimum(cells[..., 2:4], LARGEST_SIZE_LOGIT))
    rows = np.concatenate(
        [(corners + shift) * head.stride, growth * head.anchors, active[..., 4:]], -1, dtype=np.float32
    )
    return candidates(rows.reshape(-1, rows.shape[-1]), conf, multi_label)


def candidates(rows: Array, conf: float, multi_label: bool) -> Array:
    """rows (n, 5 + classes) of centre, size, objectness and class probabilities, to those that score `conf`."""
    rows = rows[rows[:, 4] >= conf]
    scores = rows[:, 4:5] * rows[:, 5:]
    passing = scores >= conf
    if not multi_label:
        passing &= np.arange(scores.shape[1]) == rows[:, 5:].argmax(1)[:, None]
    box, label = passing.nonzero()
    centre, half = rows[box, :2], rows[box, 2:4] / 2
    return np.column_stack([centre - half, centre + half, scores[box, label], label]).astype(np.float32)
