"""Network layers on (N, C, H, W) arrays."""

from collections.abc import Iterator, Sequence

import numpy as np

from minidet.kernels.records import Activation, Array, Curve, Filters, Window


def sigmoid(x: Array) -> Array:
    result: Array = np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    return result


def activate(x: Array, activation: Activation) -> Array:
    match activation.curve:
        case Curve.RAMP:
            y = x if activation.slope == 1 else np.minimum(np.maximum(x, activation.slope * x), activation.cap)
        case Curve.SIGMOID:
            y = sigmoid(x)
        case Curve.SILU:
            y = x * sigmoid(x)
        case Curve.MISH:
            y = x * np.tanh(np.log1p(np.exp(np.minimum(x, 20))))
        case Curve.HARD_SIGMOID:
            y = np.clip(x / 6 + 0.5, 0, 1)
        case Curve.HARD_SWISH:
            y = x * np.clip(x / 6 + 0.5, 0, 1)
    return y


def softmax(x: Array, axes: int | tuple[int, ...]) -> Array:
    powers = np.exp(x - x.max(axes, keepdims=True))
    shares: Array = powers / powers.sum(axes, keepdims=True)
    return shares


def _taps(x: Array, window: Window, padding: float) -> Iterator[tuple[int, int, Array]]:
    """For each place (i, j) in the window, the input that lies under it at every output pixel."""
    height, width = window.output_size(*x.shape[2:])
    x = np.pad(x, [(0, 0), (0, 0), (window.top, window.bottom), (window.left, window.right)], constant_values=padding)
    for i, j in np.ndindex(window.height, window.width):
        yield i, j, x[:, :, i :: window.stride, j :: window.stride][:, :, :height, :width]


def convolve(x: Array, filters: Filters) -> Array:
    """x (N,C,H,W), weight (M,C/groups,KH,KW). Each tap is one matrix product per group on a shifted image."""
    count, groups, size = len(filters.weight), filters.groups, filters.window.output_size(*x.shape[2:])
    y = np.zeros((len(x), groups, count // groups, size[0] * size[1]), x.dtype)
    for i, j, shifted in _taps(x, filters.window, 0):
        weight = np.ascontiguousarray(filters.weight[:, :, i, j], x.dtype).reshape(groups, count // groups, -1)
        pixels = shifted.reshape(len(x), groups, weight.shape[2], y.shape[3])
        y += weight * pixels if weight.shape[2] == 1 else weight @ pixels
    return activate(per_channel(y.reshape(len(x), count, *size), filters.scale, filters.bias), filters.activation)


def per_channel(x: Array, scale: Array, shift: Array) -> Array:
    y: Array = x * scale.astype(x.dtype)[:, None, None] + shift.astype(x.dtype)[:, None, None]
    return y


def batch_norm(x: Array, gamma: Array, beta: Array, mean: Array, variance: Array, eps: float) -> Array:
    return per_channel(x - mean.astype(x.dtype)[:, None, None], gamma / np.sqrt(variance + eps), beta)


def layer_norm(x: Array, gamma: Array, beta: Array, eps: float) -> Array:
    return per_channel((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps), gamma, beta)


def max_pool(x: Array, window: Window, padding: float) -> Array:
    y = np.full((*x.shape[:2], *window.output_size(*x.shape[2:])), -np.inf, x.dtype)
    for _, _, shifted in _taps(x, window, padding):
        np.maximum(y, shifted, out=y)
    return y


def global_pool(x: Array, kind: str, logits: Array | None = None) -> Array:
    if logits is not None:
        x = x * softmax(logits, (2, 3))
    pooled: Array = getattr(x, "sum" if kind == "softmax" else kind)((2, 3), keepdims=True)
    return pooled


def weighted_sum(terms: Sequence[Array], factors: Sequence[float | Array]) -> Array:
    return np.asarray(sum(factor * term for factor, term in zip(factors, terms, strict=True)))


def blend(logits: Array, maps: Sequence[Array]) -> Array:
    return weighted_sum(maps, np.split(softmax(logits, 1), len(maps), 1))


def upsample(x: Array, factor: int) -> Array:
    return x.repeat(factor, 2).repeat(factor, 3)


def rearrange(x: Array, sources: Array, down: int, size: tuple[int, int]) -> Array:
    up, (rows, columns) = len(sources), np.indices(size)
    row, column, channel = sources[rows % up, columns % up].transpose(3, 2, 0, 1)  # each (C,H,W)
    return x[:, channel, rows // up * down + row, columns // up * down + column]
