"""Each kernel and block alone, on NCHW arrays and PyTorch-shaped weights.

Every op also takes `device`, `precision` and `threads`. A block's `weights` is its module's state dict. As in
PyTorch, a result has its input's memory order, and channels-last is the faster one. `run = op.prepare(x, ...)` checks
and packs the weights once, so that `run(x)` only computes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidet import blocks
from minidet.engine.arrays import numbers, on_gpu, one_of, within
from minidet.engine.builder import Builder
from minidet.engine.graph import Node
from minidet.errors import MinidetError
from minidet.kernels.records import Array
from minidet.kernels.records.layers import Operator, Window
from minidet.ops.runner import Op, plain

Weights = Mapping[str, Any]


def _array(values: Any, name: str, *shape: int | None) -> Array:
    values = values.get() if on_gpu(values) else plain(values)
    # A copy, since a prepared op outlives this call and the caller may change the array.
    return numbers(values, name, *(shape or [None] * getattr(values, "ndim", 1))).copy()


def _bind(g: Builder, weights: Weights, activation: str = "silu", eps: float = 1e-5) -> None:
    if not isinstance(weights, Mapping):
        raise MinidetError("weights must map PyTorch's keys to arrays, as a state dict does")
    g.tensors = {f"block.{key}": _array(values, key) for key, values in weights.items()}
    g.activation, g.eps = activation, eps


def _side(g: Builder, key: str, axis: int = 0) -> int:
    if f"block.{key}" not in (g.tensors or {}) or (shape := (g.tensors or {})[f"block.{key}"].shape)[axis:][:1] in (
        (),
        (0,),
    ):
        raise MinidetError(f"the weights have no usable {key!r}")
    return int(shape[axis])


def _whole(value: Any, name: str, least: int = 1) -> int:
    if (isinstance(value, np.ndarray) and value.size != 1) or value not in range(least, 2**16):
        raise MinidetError(f"{name} must be one whole number, at least {least}, not {value!r:.40}")
    return int(value)


def _pair(value: Any, name: str, least: int = 1) -> tuple[int, int]:
    sides = [*value] if isinstance(value, Sequence) else [value]
    if len(sides) not in (1, 2):
        raise MinidetError(f"{name} is one number or (height, width), not {value!r:.40}")
    return _whole(sides[0], name, least), _whole(sides[-1], name, least)


def _convolution(
    g: Builder,
    x: Node,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    groups: int,
    activation: str,
    dilation: Any = 1,
) -> Node:
    weight = _array(weight, "weight", None, None, None, None)
    bias = None if bias is None else _array(bias, "bias", len(weight))
    if padding is None:
        padding = [weight.shape[2] // 2, weight.shape[3] // 2]
    sides = [*padding] if isinstance(padding, Sequence) and not isinstance(padding, str) else [padding]
    if len(sides) not in (1, 2, 4) or not weight.size:
        raise MinidetError("padding has 1, 2 or 4 sides (top, left, bottom, right), and weight cannot be empty")
    top, left, bottom, right = [_whole(side, "padding", 0) for side in sides * 4][:4]
    window = Window(
        weight.shape[2],
        weight.shape[3],
        top,
        left,
        bottom,
        right,
        *_pair(stride, "stride"),
        *_pair(dilation, "dilation"),
    )
    return g.activate(g.convolve(x, "conv2d", weight, bias, window, _whole(groups, "groups")), activation)


@Op
def conv2d(
    g: Builder, x: Node, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, groups: int = 1,
    activation: str = "linear", dilation: Any = 1,
) -> Node:  # fmt: skip
    """`padding` is a number, (height, width) or (top, left, bottom, right)."""
    return _convolution(g, x, weight, bias, stride, padding, groups, activation, dilation)


@Op
def conv_transpose2d(
    g: Builder, x: Node, weight: Any, bias: Any = None, stride: int = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1,
) -> Node:  # fmt: skip
    """Weight (C, M/groups, KH, KW)."""
    weight, groups = _array(weight, "weight", None, None, None, None), _whole(groups, "groups")
    bias = None if bias is None else _array(bias, "bias", weight.shape[1] * groups)
    paddings = _pair(padding, "padding", 0), _pair(output_padding, "output_padding", 0)
    return g.convolve_transposed(x, "conv_transpose2d", weight, bias, _whole(stride, "stride"), *paddings, groups)


@Op
def depthwise_separable(
    g: Builder, x: Node, depthwise: Any, pointwise: Any, depthwise_bias: Any = None, pointwise_bias: Any = None,
    stride: int = 1, padding: Any = None, activation: str = "linear",
) -> Node:  # fmt: skip
    """Weights (C,1,K,K) and then (M,C,1,1), each followed by the activation. Padding defaults to K // 2."""
    x = _convolution(g, x, depthwise, depthwise_bias, stride, padding, x.channels, activation)
    return _convolution(g, x, pointwise, pointwise_bias, 1, 0, 1, activation)


@Op
def inverted_residual(g: Builder, x: Node, weights: Weights, stride: int = 1, eps: float = 1e-5) -> Node:
    """Keys: `expand`, `dconv` and `project`, each with `.conv` and `.bn`."""
    _bind(g, weights, eps=eps)
    expansion = _side(g, "dconv.conv.weight") // x.channels
    return blocks.inverted_residual(g, x, "block", _side(g, "project.conv.weight"), _whole(stride, "stride"), expansion)


@Op
def activate(g: Builder, x: Node, activation: str) -> Node:
    return g.activate(x, activation)


@Op
def prelu(g: Builder, x: Node, weight: Any) -> Node:
    """A slope for each channel, or one for all."""
    _bind(g, {"weight": (slopes := _array(weight, "weight", None))})
    return g.prelu(x, "block", shared=len(slopes) == 1)


@Op
def arithmetic(g: Builder, a: Node, b: Node, operator: str) -> Node:
    """add, subtract, multiply, divide, maximum or minimum. Any of C, H and W is broadcast where it is 1."""
    if one_of(operator, "operator", ("add", "subtract", "multiply", "divide", "maximum", "minimum")) in (
        "add",
        "subtract",
    ):
        return g.add(a, b, factors=[1, 1 if operator == "add" else -1])
    return g.binary(Operator[operator.upper()], a, b)


@Op
def softmax(g: Builder, x: Node, groups: int = 1) -> Node:
    """At each pixel, over each run of C / groups channels."""
    return g.softmax(x, _whole(groups, "groups"))


@Op
def attention(
    g: Builder, q: Node, k: Node, v: Node, heads: int = 1, scale: float | None = None, areas: int = 1
) -> Node:
    """softmax(scale * q k^T) v, with pixels as tokens and each head's channels together. See `Builder.attention`."""
    scale = None if scale is None else within(scale, "scale", -1e30, 1e30)
    return g.attention(q, k, v, _whole(heads, "heads"), scale, _whole(areas, "areas"))


@Op
def group_norm(g: Builder, x: Node, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    ones = np.ones(x.channels)
    given = {"weight": ones if weight is None else weight, "bias": 0 * ones if bias is None else bias}
    _bind(g, {key: _array(values, key, x.channels) for key, values in given.items()})
    return g.group_norm(x, "block", _whole(groups, "groups"), within(eps, "eps", 0, 1))


@Op
def instance_norm(g: Builder, x: Node, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    return group_norm.record(g, x, x.channels, weight, bias, eps)


@Op
def resize(g: Builder, x: Node, size: Any, mode: Any = "bilinear", align_corners: bool = False) -> Node:
    """`mode` is "bilinear" or "nearest"."""
    return g.resize(x, _pair(size, "size"), mode, align_corners)


@Op
def avg_pool(
    g: Builder, x: Node, size: Any, stride: Any = None, padding: Any = 0, count_include_pad: bool = True
) -> Node:
    sides = _pair(size, "size"), _pair(stride or size, "stride"), _pair(padding, "padding", 0)
    return g.avg_pool(x, *sides, count_include_pad)


@Op
def adaptive_avg_pool(g: Builder, x: Node, size: Any) -> Node:
    """None keeps a side, so the sizes (None, 1) and (1, None) are strip pooling."""
    if isinstance(size, Sequence) and len(size) == 2:
        size = [old if new is None else new for old, new in zip(x.size, size, strict=True)]
    return g.adaptive_avg_pool(x, _pair(size, "size"))


@Op
def max_pool(g: Builder, x: Node, size: int, stride: int | None = None, padding: int = 0) -> Node:
    padding = _whole(padding, "padding", 0)
    return g.pool(x, Window.square(_whole(size, "size"), _whole(stride or size, "stride"), padding, padding))


@Op
def spp(g: Builder, x: Node, sizes: Sequence[int] = (5, 9, 13)) -> Node:
    """x and its same-size max pools, joined in that order."""
    return g.cat(*blocks.pyramid(g, x, [_whole(size, "a size") for size in sizes]))


@Op
def sppf(g: Builder, x: Node, size: int = 5) -> Node:
    maps = [x]
    for _ in range(3):
        maps.append(g.max_pool(maps[-1], _whole(size, "size"), 1))
    return g.cat(*maps)


@Op
def upsample(g: Builder, x: Node, factor: int = 2) -> Node:
    return g.upsample(x, _whole(factor, "factor"))


@Op
def pixel_shuffle(g: Builder, x: Node, factor: int = 2) -> Node:
    return g.pixel_shuffle(x, _whole(factor, "factor"))


@Op
def channel_shuffle(g: Builder, x: Node, groups: int) -> Node:
    return g.channel_shuffle(x, _whole(groups, "groups"))


@Op
def focus(g: Builder, x: Node) -> Node:
    return g.focus(x)


@Op
def gc_block(g: Builder, x: Node, weights: Weights) -> Node:
    """Keys: `conv_mask` and `channel_add_conv.{0,1,3}`."""
    _bind(g, weights)
    return blocks.global_context(g, x, "block", _side(g, "channel_add_conv.0.weight"))


@Op
def gam(
    g: Builder, x: Node, weights: Weights, shuffle: bool = False, channel_sigmoid: bool = True, eps: float = 1e-5
) -> Node:
    """Keys: `channel_attention.{0,2}` and `spatial_attention.{0,1,3,4}`. The rate and groups follow from the shapes."""
    _bind(g, weights, eps=eps)
    rate, groups = (max(1, x.channels // _side(g, "spatial_attention.0.weight", axis)) for axis in (0, 1))
    return blocks.global_attention(g, x, "block", groups, shuffle, channel_sigmoid, rate)


@Op
def cag(g: Builder, x: Node, weights: Weights) -> Node:
    """The gate, (N,C,1,1). Keys: `from_mean` and `from_max`."""
    _bind(g, weights)
    return blocks.channel_guide(g, x, "block")


@Op
def ssf(g: Builder, x: Node, deeper: Node, weights: Weights, activation: str = "silu", eps: float = 1e-3) -> Node:
    """Keys: `lateral`, and `squeeze` unless `deeper` has four times the output's channels."""
    _bind(g, weights, activation, eps)
    return blocks.subpixel_skip(g, x, deeper, "block", _side(g, "lateral.conv.weight"))


@Op
def sce(g: Builder, x: Node, weights: Weights) -> Node:
    """Keys: `local`, `wide` and `overall`."""
    _bind(g, weights)
    return blocks.subpixel_context(g, x, "block")


@Op
def bifpn_fuse(g: Builder, maps: list[Node], weights: Any) -> Node:
    """One weight per map."""
    _bind(g, {"weight": _array(weights, "weights", len(maps))})
    return blocks.fuse(g, maps, "block")


@Op
def asff(
    g: Builder, maps: list[Node], weights: Weights, level: int, activation: str = "silu", eps: float = 1e-3
) -> Node:
    """`maps` run from the coarsest to the finest, and `level` picks the one whose shape the result has.

    Keys: `compress_level_i`, `stride_level_i`, `weight_level_i`, `weight_levels` and `expand`.
    """
    if level not in range(len(maps)):
        raise MinidetError(f"level must be from 0 to {len(maps) - 1}, not {level!r:.40}")
    _bind(g, weights, activation, eps)
    return blocks.asff(g, maps, "block", level, _side(g, "weight_level_0.conv.weight"))
