"""The plain records in which every back end's kernels take their settings."""

from dataclasses import dataclass, replace
from enum import IntEnum
from math import inf
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Curve(IntEnum):
    RAMP = 0  # min(max(x, slope * x), cap): the identity, ReLU, LeakyReLU and ReLU6
    SIGMOID = 1
    SILU = 2
    MISH = 3
    HARD_SIGMOID = 4
    HARD_SWISH = 5


@dataclass(frozen=True)
class Activation:
    curve: Curve = Curve.RAMP
    slope: float = 1.0
    cap: float = inf


LINEAR = Activation()
ACTIVATIONS = {
    "linear": LINEAR,
    "relu": Activation(slope=0.0),
    "leaky": Activation(slope=0.1),
    "relu6": Activation(slope=0.0, cap=6.0),
    "sigmoid": Activation(Curve.SIGMOID),
    "silu": Activation(Curve.SILU),
    "mish": Activation(Curve.MISH),
    "hardsigmoid": Activation(Curve.HARD_SIGMOID),
    "hardswish": Activation(Curve.HARD_SWISH),
}


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides over its input."""

    height: int = 1
    width: int = 1
    stride: int = 1
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0

    @staticmethod
    def square(size: int, stride: int, before: int, after: int) -> "Window":
        return Window(size, size, stride, before, before, after, after)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return (
            (height + self.top + self.bottom - self.height) // self.stride + 1,
            (width + self.left + self.right - self.width) // self.stride + 1,
        )

    def rows_read(self, first: int, last: int) -> tuple[int, int]:
        """The input rows, padding included, behind output rows first to last (exclusive)."""
        return first * self.stride - self.top, (last - 1) * self.stride - self.top + self.height


class View(NamedTuple):
    """A channels-last float32 map in memory. Pixels lie `step` floats apart, so a range of channels is a view too."""

    address: int
    height: int
    width: int
    channels: int
    step: int
    ring: int = 2**40  # rows in memory; a CPU chain keeps only the latest few of a map, and row r lies at r % ring

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def at(self, row: int, channel: int = 0) -> int:
        return self.address + 4 * (row % self.ring * self.width * self.step + channel)

    def part(self, first: int, channels: int) -> "View":
        return self._replace(address=self.address + 4 * first, channels=channels)


NO_VIEW = View(0, 0, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class Filters:
    """A convolution's numbers: activation(scale * (weight . x) + bias)."""

    weight: Array  # (M, C/groups, KH, KW), in the type it was stored in
    scale: Array  # (M,) float64. Kept apart so that folding BatchNorm does not copy every weight.
    bias: Array  # (M,) float64
    window: Window
    groups: int = 1
    activation: Activation = LINEAR

    @property
    def depthwise(self) -> bool:
        return self.groups == len(self.weight) and self.weight.shape[1] == 1

    def scaled(self, first: int = 0, last: int | None = None) -> Array:
        """The float64 weights of a range of filters, as (M, KH, KW, C/groups)."""
        scaled: Array = self.weight[first:last] * self.scale[first:last, None, None, None]
        return scaled.transpose(0, 2, 3, 1)

    def then(self, scale: Array, shift: Array) -> "Filters":
        return replace(self, scale=self.scale * scale, bias=self.bias * scale + shift)


class Decode(IntEnum):
    V3 = 0
    V5 = 1
    NEW_COORDS = 2
    YOLOX = 3
    YOLOX_ACTIVATED = 4  # its scores are probabilities already, as all of NEW_COORDS' fields are


@dataclass(frozen=True)
class Head:
    """How one output map turns into boxes."""

    decode: Decode
    stride: tuple[float, float]  # input pixels per cell, across and down
    anchors: tuple[tuple[float, float], ...]  # (width, height) in input pixels; the stride itself for YOLOX
    scale_xy: float = 1.0


class Query(NamedTuple):
    """Which boxes a frame should give."""

    heads: tuple[Head, ...]
    conf: float
    multi_label: bool
    nms: tuple[float, float, bool] | None = None  # greedy NMS's threshold and beta, and whether it ignores classes


LARGEST_SIZE_LOGIT = 20.0  # exp(20) strides dwarf any picture, and such a box's area is still finite in float32


class Taps(NamedTuple):
    """One axis of a resize: output i is weights[i] . source[starts[i] : starts[i] + weights.shape[1]]."""

    starts: Array  # (n,) int64
    weights: Array  # (n, taps) float32


class Rounding(IntEnum):
    """A network notices even a fraction of a grey level, so each library's own rounding is kept."""

    NONE = 0
    PILLOW = 1  # to whole levels after each pass
    OPENCV = 2  # down to 1/128 after the first pass, each term of the second down to 1/4, then to whole levels


@dataclass(frozen=True, eq=False)
class Placement:
    """How a BGR or grey picture of one size becomes the network's input: resize, pad, then level * gain + offset."""

    across: Taps
    down: Taps
    left: int
    top: int
    pad: float  # a grey level
    rounding: Rounding
    rgb: bool
    gain: tuple[float, float, float]
    offset: tuple[float, float, float]


class Overlap(IntEnum):
    IOU = 0
    IOA = 1
    GIOU = 2
    DIOU = 3
    CIOU = 4
    EIOU = 5
    SIOU = 6
    MPDIOU = 7
    SHAPE_IOU = 8
    NWD = 9
    ROTATED = 10
    PROBIOU = 11


class Measure(NamedTuple):
    kind: Overlap = Overlap.IOU
    alpha: float = 1.0
    inner: float = 1.0  # Inner-IoU's ratio
    constant: float = 0.0  # MPDIoU's squared image diagonal, Shape-IoU's scale, or NWD's K
