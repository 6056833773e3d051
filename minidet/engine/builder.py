"""Records a graph while a model function runs. Weights are looked up under their PyTorch keys."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Literal

import numpy as np

from minidet.engine import graph, resampling
from minidet.engine.arrays import one_of
from minidet.engine.graph import Graph, Node, Op, Shape
from minidet.errors import MinidetError
from minidet.kernels.records import Array
from minidet.kernels.records.activations import ACTIVATIONS, LINEAR, Activation
from minidet.kernels.records.layers import Filters, Operator, Window
from minidet.kernels.records.resizing import Taps

MOST_VALUES = 2**31  # in one map
POOLS = ("mean", "max")
ActivationName = str | Activation
Pair = int | Sequence[int]  # one number for both axes, or (down, across)


def activation_named(name: ActivationName) -> Activation:
    if isinstance(name, Activation):
        return name
    if name not in ACTIVATIONS:
        raise MinidetError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _pair(sides: Pair) -> tuple[int, int]:
    down, across = sides if isinstance(sides, Sequence) else (sides, sides)
    return down, across


class Builder:
    """`tensors=None` only lists the keys and shapes that the model needs, in `wanted`."""

    def __init__(
        self,
        shape: Shape,
        tensors: Mapping[str, Array] | None = None,
        activation: ActivationName = "silu",
        eps: float = 1e-5,
        fused: bool = False,
        zero_padded_pool: bool = False,
    ):
        self.tensors, self.activation, self.eps = tensors, activation, eps
        self.fused, self.zero_padded_pool = fused, zero_padded_pool
        self.wanted: dict[str, tuple[int, ...]] = {}
        self.nodes: dict[str, Node] = {}
        self.label = "input"  # of the latest layer
        self.input = self.add_node("input", graph.Input(), [], shape)

    def finish(self, outputs: Sequence[Node]) -> Graph:
        return Graph.of(self.nodes.values(), [node.name for node in outputs])

    def add_node(self, name: str | None, op: Op, inputs: Sequence[Node], shape: Shape) -> Node:
        """A node with no name, or with one that is taken, is named after the layer before it."""
        if name is None or name in self.nodes:
            name = f"{name or self.label}/{type(op).__name__.lower()}{len(self.nodes)}"
        else:
            self.label = name
        if min(shape) < 1 or shape[0] * shape[1] * shape[2] > MOST_VALUES:
            raise MinidetError(
                f"layer {name!r} would be {_sides(shape)}; a map holds from 1 to 2^31 values. Check imgsz."
            )
        self.nodes[name] = Node(name, op, tuple(node.name for node in inputs), shape)
        return self.nodes[name]

    def parameter(self, key: str, *shape: int) -> Array:
        self.wanted[key] = shape
        if self.tensors is None:
            return np.broadcast_to(np.float32(0), shape)
        if key not in self.tensors:
            raise MinidetError(f"the weights have no {key!r}")
        found = self.tensors[key]
        if found.shape == shape:
            return found
        if [side for side in found.shape if side != 1] != [side for side in shape if side != 1]:
            raise MinidetError(f"{key!r} is {_sides(found.shape)} in the weights, but the model needs {_sides(shape)}")
        return found.reshape(shape)

    # Layers with weights

    def convolve(
        self, x: Node, name: str | None, weight: Array, bias: Array | None, window: Window, groups: int = 1
    ) -> Node:
        """A convolution whose weights are given as arrays."""
        if groups < 1 or len(weight) % groups or weight.shape[1] * groups != x.channels:
            raise MinidetError(
                f"{name or self.label}: {_sides(weight.shape)} weights in {groups} groups "
                f"do not fit {x.channels} channels"
            )
        shape = (len(weight), *_output_size(window, x, name or self.label))
        shift = np.zeros(len(weight)) if bias is None else bias.astype(np.float64)
        return self.add_node(name, graph.Conv(Filters(weight, np.ones(len(weight)), shift, window, groups)), [x], shape)

    def conv2d(
        self, x: Node, name: str, channels: int, size: Pair = 1, stride: Pair = 1,
        padding: Pair | None = None, groups: int = 1, bias: bool = True, dilation: Pair = 1,
    ) -> Node:  # fmt: skip
        """nn.Conv2d, or nn.Linear applied at every pixel. Padding defaults to dilation * (size // 2)."""
        size, dilation = _pair(size), _pair(dilation)
        padding = (dilation[0] * (size[0] // 2), dilation[1] * (size[1] // 2)) if padding is None else _pair(padding)
        weight = self.parameter(f"{name}.weight", channels, x.channels // groups, *size)
        shift = self.parameter(f"{name}.bias", channels) if bias else None
        return self.convolve(
            x, name, weight, shift, Window(*size, *padding, *padding, *_pair(stride), *dilation), groups
        )

    def convolve_transposed(
        self, x: Node, name: str | None, weight: Array, bias: Array | None, stride: int,
        padding: Pair = 0, output_padding: Pair = 0, groups: int = 1,
    ) -> Node:  # fmt: skip
        """A transposed convolution, with weight (C, M/groups, KH, KW), as a convolution and a pixel shuffle.

        Output stride * q + r gets input q - t times tap stride * t + r + padding. So the outputs with the same
        remainder r are a plain convolution with every stride-th tap, and multiply no inserted zeros.
        """
        if groups < 1 or len(weight) != x.channels or x.channels % groups:
            raise MinidetError(f"{name or self.label}: {_sides(weight.shape)} weights do not fit {x.channels} channels")
        size, before, after = [], [], []
        for axis, pad, extra in zip((2, 3), _pair(padding), _pair(output_padding), strict=True):
            side, count = x.shape[axis - 1], weight.shape[axis]
            size.append((side - 1) * stride - 2 * pad + count + extra)
            behind, ahead = max(0, (count - 1 - pad) // stride), (stride - 1 + pad) // stride
            taps = stride * np.arange(behind, -ahead - 1, -1) + np.arange(stride)[:, None] + pad  # (stride, window)
            weight = np.insert(weight, count, 0, axis).take(
                np.where((taps < 0) | (taps > count), count, taps).ravel(), axis
            )
            before.append(behind)
            after.append(max(0, -(-size[-1] // stride) + ahead - side))
        tall, wide = weight.shape[2] // stride, weight.shape[3] // stride
        weight = weight.reshape(groups, x.channels // groups, -1, stride, tall, stride, wide)
        weight = weight.transpose(0, 2, 3, 5, 1, 4, 6).reshape(-1, x.channels // groups, tall, wide)
        bias = None if bias is None else bias.repeat(stride**2)
        phases = self.convolve(x, name and f"{name}/phases", weight, bias, Window(tall, wide, *before, *after), groups)
        return self.pixel_shuffle(phases, stride, _pair(size), name)

    def conv_transpose2d(
        self, x: Node, name: str, channels: int, size: Pair = 2, stride: int = 2,
        padding: Pair = 0, output_padding: Pair = 0, groups: int = 1, bias: bool = True,
    ) -> Node:  # fmt: skip
        """nn.ConvTranspose2d."""
        weight = self.parameter(f"{name}.weight", x.channels, channels // groups, *_pair(size))
        shift = self.parameter(f"{name}.bias", channels) if bias else None
        return self.convolve_transposed(x, name, weight, shift, stride, padding, output_padding, groups)

    def batch_norm(self, x: Node, name: str, eps: float | None = None) -> Node:
        parts = ("weight", "bias", "running_mean", "running_var")
        gamma, beta, mean, variance = (
            self.parameter(f"{name}.{part}", x.channels).astype(np.float64) for part in parts
        )
        eps = self.eps if eps is None else eps
        return self.add_node(name, graph.BatchNorm(gamma, beta, mean, variance, eps), [x], x.shape)

    def layer_norm(self, x: Node, name: str, eps: float = 1e-5) -> Node:
        gamma, beta = (self.parameter(f"{name}.{part}", x.channels) for part in ("weight", "bias"))
        return self.add_node(name, graph.LayerNorm(gamma, beta, eps), [x], x.shape)

    def group_norm(self, x: Node, name: str, groups: int, eps: float = 1e-5, affine: bool = True) -> Node:
        """nn.GroupNorm. A group for each channel makes nn.InstanceNorm2d."""
        _check_groups("GroupNorm", x, groups)
        gamma, beta = np.ones(x.channels), np.zeros(x.channels)
        if affine:
            gamma, beta = (self.parameter(f"{name}.{part}", x.channels) for part in ("weight", "bias"))
        return self.add_node(name, graph.GroupNorm(groups, gamma, beta, eps), [x], x.shape)

    def prelu(self, x: Node, name: str, shared: bool = False) -> Node:
        """nn.PReLU, with a slope for each channel or one that all share."""
        slopes = self.parameter(f"{name}.weight", 1 if shared else x.channels)
        return self.binary(Operator.PRELU, x, self.constant(slopes[:, None, None]), name=name)

    def conv(
        self, x: Node, name: str, channels: int, size: Pair = 1, stride: Pair = 1, padding: Pair | None = None,
        groups: int = 1, activation: ActivationName | None = None, dilation: Pair = 1,
    ) -> Node:  # fmt: skip
        """The usual block: `name.conv`, `name.bn`, then the model's activation."""
        x = self.conv2d(x, f"{name}.conv", channels, size, stride, padding, groups, self.fused, dilation)
        return self.activate(x if self.fused else self.batch_norm(x, f"{name}.bn"), activation, name)

    # Layers without weights

    def activate(self, x: Node, activation: ActivationName | None = None, name: str | None = None) -> Node:
        return self.add(x, activation=activation or self.activation, name=name)

    def add(
        self,
        *terms: Node,
        factors: Sequence[float] | None = None,
        activation: ActivationName = LINEAR,
        name: str | None = None,
    ) -> Node:
        """activation(the sum of factor * term). Any side of 1 is broadcast, as in all the arithmetic below."""
        if factors is not None and len(factors) != len(terms):
            raise MinidetError(f"add at {name or self.label!r}: {len(terms)} maps, but {len(factors)} factors")
        op = graph.Sum(
            (1.0,) * len(terms) if factors is None else tuple(map(float, factors)), activation_named(activation)
        )
        return self.add_node(name, op, terms, _broadcast("add", name or self.label, terms))

    def binary(
        self, operator: Operator, a: Node, b: Node, activation: ActivationName = LINEAR, name: str | None = None
    ) -> Node:
        """operator(a, activation(b))."""
        shape = _broadcast(operator.name.lower(), name or self.label, [a, b])
        return self.add_node(name, graph.Binary(operator, activation_named(activation)), [a, b], shape)

    def multiply(self, x: Node, gate: Node, activation: ActivationName = LINEAR, name: str | None = None) -> Node:
        """x * activation(gate)."""
        return self.binary(Operator.MULTIPLY, x, gate, activation, name)

    def divide(self, a: Node, b: Node, name: str | None = None) -> Node:
        return self.binary(Operator.DIVIDE, a, b, name=name)

    def maximum(self, a: Node, b: Node, name: str | None = None) -> Node:
        return self.binary(Operator.MAXIMUM, a, b, name=name)

    def minimum(self, a: Node, b: Node, name: str | None = None) -> Node:
        return self.binary(Operator.MINIMUM, a, b, name=name)

    def constant(self, values: Array | float, name: str | None = None) -> Node:
        """A number, or an array (C,H,W) such as a scale for each channel, (C,1,1)."""
        values = np.array(values, ndmin=3)
        if values.ndim != 3:
            raise MinidetError(f"a constant after {self.label!r} is a number or (C,H,W), not {_sides(values.shape)}")
        return self.add_node(name, graph.Constant(values), [], values.shape)

    def apply(self, function: Callable[..., Array], *maps: Node, name: str | None = None) -> Node:
        """Any NumPy function of maps (1,C,H,W) as a layer. It is tried once on noise, to learn its result's shape."""
        random = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            shape = np.shape(function(*(random.random((1, *x.shape), np.float32) for x in maps)))
        if not maps or len(shape) != 4 or shape[0] != 1:
            raise MinidetError(f"the function at {name or self.label!r} must take maps and give (1,C,H,W), not {shape}")

        def on_copies(*arrays: Array) -> Array:  # the function may work in place, and other layers read these maps too
            return function(*(x.copy("K") for x in arrays))

        return self.add_node(name, graph.General(on_copies, getattr(function, "__name__", "function")), maps, shape[1:])

    def softmax(self, x: Node, groups: int = 1, name: str | None = None) -> Node:
        """At each pixel, over each run of C / groups channels."""
        _check_groups("softmax", x, groups)
        return self.add_node(name, graph.Softmax(groups), [x], x.shape)

    def attention(
        self, q: Node, k: Node, v: Node, heads: int = 1, scale: float | None = None, areas: int = 1,
        name: str | None = None,
    ) -> Node:  # fmt: skip
        """softmax(scale * q k^T) v with pixels as tokens. The scale defaults to 1 / sqrt(a head's channels in q).

        With `areas`, as in YOLO12, the pixels are cut row by row into equal runs that attend within themselves.
        """
        _check_groups("attention", q, heads)
        _check_groups("attention", v, heads)
        if q.channels != k.channels or k.size != v.size or areas < 1 or prod(q.size) % areas or prod(k.size) % areas:
            raise _misfit("attention", name or self.label, [q, k, v])
        op = graph.Attention(heads, (q.channels // heads) ** -0.5 if scale is None else float(scale), areas)
        return self.add_node(name, op, [q, k, v], (v.channels, *q.size))

    def blend(self, logits: Node, maps: Sequence[Node], name: str | None = None) -> Node:
        """The maps, weighted at each pixel by the softmax of the logits' channels."""
        if logits.shape != (len(maps), *maps[0].size) or any(x.shape != maps[0].shape for x in maps):
            raise _misfit("blend", name or self.label, [logits, *maps])
        return self.add_node(name, graph.Blend(), [logits, *maps], maps[0].shape)

    def pool(self, x: Node, window: Window, zero_padded: bool = False, name: str | None = None) -> Node:
        if max(window.top, window.bottom) >= window.height or max(window.left, window.right) >= window.width:
            raise MinidetError(f"max pool {name or self.label!r}: the padding must be smaller than the window")
        if window.dilated:
            raise MinidetError(f"max pool {name or self.label!r}: the window cannot be dilated")
        size = _output_size(window, x, name or self.label)
        return self.add_node(name, graph.MaxPool(window, zero_padded), [x], (x.channels, *size))

    def max_pool(self, x: Node, size: int, stride: int | None = None, name: str | None = None) -> Node:
        """The stride defaults to the size. An odd size pads by size // 2; size 2 at stride 1 looks right and down."""
        stride = stride or size
        if size % 2 == 0 and stride == 1:
            return self.pool(x, Window.square(size, 1, size // 2 - 1, size // 2), self.zero_padded_pool, name)
        padding = 0 if size == stride else size // 2
        return self.pool(x, Window.square(size, stride, padding, padding), name=name)

    def global_pool(self, x: Node, kind: Literal["mean", "max"] = "mean", name: str | None = None) -> Node:
        return self.add_node(name, graph.GlobalPool(one_of(kind, "pool", POOLS)), [x], (x.channels, 1, 1))

    def channel_pool(self, x: Node, kind: Literal["mean", "max"] = "mean", name: str | None = None) -> Node:
        return self.add_node(name, graph.ChannelPool(one_of(kind, "pool", POOLS)), [x], (1, *x.size))

    def resample(self, x: Node, down: Array, across: Array, name: str | None = None) -> Node:
        """down (H',H) and across (W',W) hold the weight of each row and column of x in each of the result's."""
        if (down.shape[1:], across.shape[1:]) != (x.size[:1], x.size[1:]):
            raise MinidetError(f"resample after {x.name!r} needs a weight for each of its {_sides(x.size)} lines")
        return self._resampled(x, Taps.of(down), Taps.of(across), name)

    def _resampled(self, x: Node, down: Taps, across: Taps, name: str | None) -> Node:
        return self.add_node(
            name, graph.Resample(down, across), [x], (x.channels, len(down.starts), len(across.starts))
        )

    def resize(
        self, x: Node, size: Pair, mode: Literal["bilinear", "nearest"] = "bilinear", align_corners: bool = False,
        name: str | None = None,
    ) -> Node:  # fmt: skip
        """functional.interpolate, to any size."""
        if mode not in ("bilinear", "nearest"):
            raise MinidetError(f"resize takes the mode bilinear or nearest, not {mode!r:.40}")
        down, across = (
            resampling.linear(*sides, align_corners) if mode == "bilinear" else resampling.nearest(*sides)
            for sides in zip(x.size, _pair(size), strict=True)
        )
        return self._resampled(x, down, across, name)

    def avg_pool(
        self, x: Node, size: Pair, stride: Pair | None = None, padding: Pair = 0, count_include_pad: bool = True,
        name: str | None = None,
    ) -> Node:  # fmt: skip
        """nn.AvgPool2d."""
        if any(pad >= side for pad, side in zip(_pair(padding), _pair(size), strict=True)):
            raise MinidetError(f"average pool {name or self.label!r}: the padding must be smaller than the window")
        axes = zip(x.size, _pair(size), _pair(stride or size), _pair(padding), strict=True)
        down, across = (resampling.average(*axis, count_include_pad) for axis in axes)
        return self._resampled(x, down, across, name)

    def adaptive_avg_pool(self, x: Node, size: tuple[int | None, int | None], name: str | None = None) -> Node:
        """nn.AdaptiveAvgPool2d. None keeps a side, so (None, 1) and (1, None) are strip pooling."""
        down, across = (resampling.adaptive_average(old, new or old) for old, new in zip(x.size, size, strict=True))
        return self._resampled(x, down, across, name)

    def softmax_pool(self, x: Node, logits: Node, name: str | None = None) -> Node:
        """The sum of x's pixels, weighted by the softmax of a one-channel map over all positions."""
        if logits.shape != (1, *x.size):
            raise _misfit("softmax pool", name or self.label, [x, logits])
        return self.add_node(name, graph.SoftmaxPool(), [x, logits], (x.channels, 1, 1))

    def upsample(self, x: Node, factor: int = 2, name: str | None = None) -> Node:
        return self.add_node(name, graph.Upsample(factor), [x], (x.channels, x.size[0] * factor, x.size[1] * factor))

    def cat(self, *maps: Node, name: str | None = None) -> Node:
        if any(x.size != maps[0].size for x in maps):
            raise _misfit("concat", name or self.label, maps)
        return self.add_node(name, graph.Concat(), maps, (sum(x.channels for x in maps), *maps[0].size))

    def slice(self, x: Node, first: int, last: int, name: str | None = None) -> Node:
        """Channels first to last (exclusive)."""
        if not 0 <= first < last <= x.channels:
            raise MinidetError(f"slice after {x.name!r}: it has {x.channels} channels, not {first} to {last}")
        return self.add_node(name, graph.Slice(first), [x], (last - first, *x.size))

    def pixel_shuffle(self, x: Node, factor: int, size: tuple[int, int] | None = None, name: str | None = None) -> Node:
        """PyTorch's order. `size` keeps only the top left of the result."""
        if factor < 1 or x.channels % factor**2:
            raise MinidetError(f"pixel shuffle by {factor} needs a multiple of {factor**2} channels, not {x.channels}")
        order = np.arange(x.channels).reshape(-1, factor, factor).transpose(1, 2, 0)
        height, width = x.size[0] * factor, x.size[1] * factor
        shape = (order.shape[2], *((min(size[0], height), min(size[1], width)) if size else (height, width)))
        return self.add_node(name, graph.Rearrange(order[..., None] * [0, 0, 1]), [x], shape)

    def take_channels(self, x: Node, channels: Sequence[int] | Array, name: str | None = None) -> Node:
        """Any channels in any order. After a convolution this is free, since its filters are chosen instead."""
        order = np.reshape(channels, (1, 1, -1, 1))
        if not order.size or order.min() < 0 or order.max() >= x.channels:
            raise MinidetError(f"channels taken after {x.name!r} must be from 0 to {x.channels - 1}")
        return self.add_node(name, graph.Rearrange(order * [0, 0, 1]), [x], (order.size, *x.size))

    def channel_shuffle(self, x: Node, groups: int, name: str | None = None) -> Node:
        _check_groups("channel shuffle", x, groups)
        return self.take_channels(x, np.arange(x.channels).reshape(groups, -1).T, name)

    def focus(self, x: Node, name: str | None = None) -> Node:
        """Each 2x2 cell to channels: top left, bottom left, top right, bottom right."""
        if x.size[0] % 2 or x.size[1] % 2:
            raise MinidetError(f"Focus needs even sides, not {_sides(x.size)}")
        sources = np.array([[[(i, j, c) for j in (0, 1) for i in (0, 1) for c in range(x.channels)]]])
        return self.add_node(name, graph.Rearrange(sources, 2), [x], (4 * x.channels, x.size[0] // 2, x.size[1] // 2))


def _sides(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def _output_size(window: Window, x: Node, near: str) -> tuple[int, int]:
    steps = (window.stride_y, window.stride_x, window.dilation_y, window.dilation_x)
    if min(steps) < 1 or min(window.top, window.left, window.bottom, window.right) < 0:
        raise MinidetError(f"layer {near!r}: stride and dilation must be at least 1, and padding at least 0")
    return window.output_size(*x.size)


def _check_groups(kind: str, x: Node, groups: int) -> None:
    if groups < 1 or x.channels % groups:
        raise MinidetError(f"{kind} after {x.name!r}: {x.channels} channels do not split into {groups} groups")


def _broadcast(kind: str, near: str, maps: Sequence[Node]) -> Shape:
    if len(maps) == 1:
        return maps[0].shape
    axes = [set(sides) - {1} or {1} for sides in zip(*(x.shape for x in maps), strict=True)]
    if any(len(sides) > 1 for sides in axes):
        raise _misfit(kind, near, maps)
    (channels,), (height,), (width,) = axes
    return channels, height, width


def _misfit(kind: str, near: str, maps: Sequence[Node]) -> MinidetError:
    shapes = " and ".join(_sides(x.shape) for x in maps)
    return MinidetError(f"{kind} at {near!r}: maps of {shapes} do not fit. Is imgsz a multiple of the largest stride?")
