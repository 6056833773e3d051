"""A network as named nodes in running order. Shapes are (C, H, W); the batch is the back end's business."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Literal, TypeAlias

from minidet.kernels.records import Array, record
from minidet.kernels.records.activations import LINEAR, Activation
from minidet.kernels.records.layers import Filters, Operator, Window
from minidet.kernels.records.resizing import Taps

Shape: TypeAlias = tuple[int, int, int]


@record
class Input:
    pass


@dataclass(eq=False)
class Constant:
    values: Array  # (C,H,W), the same for every image


@record
class Conv:
    """A second input is the residual, added after the activation."""

    filters: Filters


@dataclass(eq=False)
class BatchNorm:
    """Only the reference runs this; `rewrite` turns it into a convolution."""

    gamma: Array
    beta: Array
    mean: Array
    variance: Array
    eps: float


@dataclass(eq=False)
class LayerNorm:
    """Over the channels of each pixel."""

    gamma: Array
    beta: Array
    eps: float


@dataclass(eq=False)
class GroupNorm:
    """Over all pixels of each group of channels."""

    groups: int
    gamma: Array
    beta: Array
    eps: float


@record
class Sum:
    """activation(sum of factor * input), where any side of 1 is broadcast. One input makes a plain activation."""

    factors: tuple[float, ...]
    activation: Activation = LINEAR


@record
class Binary:
    """operator(a, activation(b)), where any side of 1 is broadcast. A gate is a * sigmoid(b)."""

    operator: Operator
    activation: Activation = LINEAR


@record
class Softmax:
    """At each pixel, over each run of C / groups channels."""

    groups: int = 1


@record
class SoftmaxPool:
    """The sum of x's pixels, weighted by the softmax over positions of a second input with one channel."""


@record
class Blend:
    """The first input's softmax over channels weights the other inputs, pixel by pixel."""


@record
class Attention:
    """softmax(scale * q k^T) v for each head, with pixels as tokens. A head's channels lie together in each input.

    The pixels, row by row, are cut into `areas` equal runs, and a query sees only the keys of its own run.
    """

    heads: int
    scale: float
    areas: int = 1


@record
class MaxPool:
    """Its window is never dilated."""

    window: Window
    zero_padded: bool = False


@record
class GlobalPool:
    """Over all pixels, to (C,1,1)."""

    kind: Literal["mean", "max"]


@record
class ChannelPool:
    """Over all channels, to (1,H,W)."""

    kind: Literal["mean", "max"]


@record
class Upsample:
    """Nearest, by a whole factor."""

    factor: int


@dataclass(eq=False)
class Resample:
    """Weighted sums of a few rows and then of a few columns: any resize, average or strip pool, crop or padding."""

    down: Taps
    across: Taps


@dataclass(eq=False)
class Rearrange:
    """Pixel shuffle, Focus and any choice of channels: each down x down cell of the input becomes an up x up cell."""

    sources: Array  # (up, up, C, 3): the row and column within the input's cell, and the input channel
    down: int = 1


@record
class Copy:
    pass


@record
class Concat:
    pass


@record
class Slice:
    first: int  # channel


@dataclass(eq=False)
class General:
    """Array code with no kernel of its own. It gets NumPy arrays (1,C,H,W) of one image, and must not change them."""

    function: Callable[..., Array]
    label: str  # what it does, for `profile`


Op: TypeAlias = (
    Input | Constant | Conv | BatchNorm | LayerNorm | GroupNorm | Sum | Binary | Softmax | SoftmaxPool | Blend
    | Attention | MaxPool | GlobalPool | ChannelPool | Upsample | Resample | Rearrange | Copy | Concat | Slice | General
)  # fmt: skip


@record
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    shape: Shape

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1:]

    @property
    def kind(self) -> str:
        """What it does, in a word or two."""
        return f"general: {self.op.label}" if isinstance(self.op, General) else type(self.op).__name__.lower()


@record
class Graph:
    nodes: dict[str, Node]
    outputs: tuple[str, ...]

    @staticmethod
    def of(nodes: Iterable[Node], outputs: Iterable[str]) -> "Graph":
        """Leaves out the nodes that no output depends on, except the inputs."""
        ordered, outputs = list(nodes), tuple(outputs)
        needed = {*outputs, *(node.name for node in ordered if isinstance(node.op, Input))}
        for node in reversed(ordered):
            if node.name in needed:
                needed.update(node.inputs)
        return Graph({node.name: node for node in ordered if node.name in needed}, outputs)

    @property
    def input(self) -> Node:
        return next(iter(self.nodes.values()))

    @property
    def inputs(self) -> list[str]:
        """A detector has one; a block that is run alone may have several."""
        return [node.name for node in self.nodes.values() if isinstance(node.op, Input)]

    def readers(self) -> Counter[str]:
        """How often each tensor is read, counting the graph's outputs."""
        return Counter([*(name for node in self.nodes.values() for name in node.inputs), *self.outputs])

    def macs(self, node: Node) -> int:
        match node.op:
            case Conv(filters):
                return filters.weight.size * prod(node.size)
            case SoftmaxPool():
                return prod(self.nodes[node.inputs[0]].shape)
            case Attention(areas=areas):
                q, k, v = (self.nodes[name] for name in node.inputs)
                return prod(q.size) * prod(k.size) // areas * (q.channels + v.channels)
        return 0
