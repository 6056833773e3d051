"""How an output map turns into boxes. Lengths are in the input's pixels, and pairs are (across, down)."""

from typing import NamedTuple, TypeAlias

from minidet.kernels.records import record

LARGEST_SIZE_LOGIT = 20.0  # exp(20) strides dwarf any picture, and such a box's area is still finite in float32


@record
class AnchorHead:
    """YOLOv3 to v7. For each anchor, a cell holds x, y, w, h, objectness and the classes."""

    classes: int
    stride: tuple[float, float]
    anchors: tuple[tuple[float, float], ...]
    scale_xy: float = 1.0  # how far a centre may stray: scale_xy * (sigmoid(x) - 0.5) + 0.5 cells
    squared_size: bool = False  # a size is anchor * (2 sigmoid(w))^2 as in YOLOv5, and not anchor * e^w
    activated: bool = False  # the network has applied the sigmoids


@record
class GridHead:
    """YOLOX. A cell holds x and y in cells, the logarithms of w and h in cells, objectness and the classes."""

    classes: int
    stride: tuple[float, float]
    activated: bool = False  # the network has applied the scores' sigmoids


@record
class DflHead:
    """YOLOv8 and later. A cell holds the distances from its centre to the left, top, right and bottom, then classes.

    Each distance is the mean of 0, 1, ... bins - 1 cells under the softmax of `bins` logits; with one bin, the value.
    """

    classes: int
    stride: tuple[float, float]
    bins: int = 16


Head: TypeAlias = AnchorHead | GridHead | DflHead


class Suppression(NamedTuple):
    """Greedy NMS, for a back end that applies it without leaving the device."""

    threshold: float
    beta: float = 0  # DIoU-NMS's exponent, or 0 for plain IoU
    agnostic: bool = False


class Query(NamedTuple):
    """Which boxes a frame should give. With no heads it gives none, and the caller reads the outputs itself."""

    heads: tuple[Head, ...]
    conf: float
    multi_label: bool
    nms: Suppression | None = None
