"""The settings of layers: a sliding window, a convolution's numbers, and element-wise operators."""

from dataclasses import dataclass, replace
from enum import IntEnum, auto

from minidet.kernels.records import Array, record
from minidet.kernels.records.activations import LINEAR, Activation


@record
class Window:
    """How a convolution or a pool slides over its input. The padding's sides are in ONNX's order."""

    height: int = 1
    width: int = 1
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0
    stride_y: int = 1
    stride_x: int = 1
    dilation_y: int = 1
    dilation_x: int = 1

    @staticmethod
    def square(size: int, stride: int, before: int, after: int) -> "Window":
        return Window(size, size, before, before, after, after, stride, stride)

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns from the first tap to the last."""
        return (self.height - 1) * self.dilation_y + 1, (self.width - 1) * self.dilation_x + 1

    @property
    def dilated(self) -> bool:
        return self.span != (self.height, self.width)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.span
        return (
            (height + self.top + self.bottom - rows) // self.stride_y + 1,
            (width + self.left + self.right - columns) // self.stride_x + 1,
        )

    def rows_read(self, first: int, last: int) -> tuple[int, int]:
        """The input rows, padding included, behind output rows first to last (exclusive)."""
        return first * self.stride_y - self.top, (last - 1) * self.stride_y - self.top + self.span[0]


POINTWISE = Window()


@dataclass(eq=False)
class Filters:
    """A convolution's numbers: activation(scale * (weight . x) + bias)."""

    weight: Array  # (M, C/groups, KH, KW), in the type it was stored in
    scale: Array  # (M,) float64. Kept apart so that folding BatchNorm does not copy every weight.
    bias: Array  # (M,) float64
    window: Window
    groups: int = 1
    activation: Activation = LINEAR
    continues: bool = False  # CPU only: a second input takes the bias's place, with the sums of other channels

    @property
    def depthwise(self) -> bool:
        return self.groups == len(self.weight) and self.weight.shape[1] == 1

    def scaled(self, first: int = 0, last: int | None = None) -> Array:
        """The float64 weights of a range of filters, as (M, KH, KW, C/groups)."""
        scaled: Array = self.weight[first:last] * self.scale[first:last, None, None, None]
        return scaled.transpose(0, 2, 3, 1)

    def then(self, scale: Array, shift: Array) -> "Filters":
        return replace(self, scale=self.scale * scale, bias=self.bias * scale + shift)


class Operator(IntEnum):
    """Between two maps a and b, value by value. A NaN on either side gives a NaN."""

    MULTIPLY = 0
    DIVIDE = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    PRELU = auto()  # a where it is positive, and a * b elsewhere
