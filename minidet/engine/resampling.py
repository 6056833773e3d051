"""One axis of a resize or an average pool, as the weights of the few sources behind each output."""

import numpy as np

from minidet.kernels.records import Array
from minidet.kernels.records.resizing import Taps


def linear(sources: int, outputs: int, align_corners: bool) -> Taps:
    """PyTorch's bilinear rule: the corner pixels' centres coincide, or else the maps' edges do."""
    places = np.arange(outputs)
    positions = np.linspace(0, sources - 1, outputs) if align_corners else (places + 0.5) * sources / outputs - 0.5
    positions = positions.clip(0, sources - 1)
    starts, inside = _between(sources, np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64) + 1)
    distances = np.abs(positions[:, None] - starts[:, None] - np.arange(inside.shape[1]))
    return Taps(starts, np.maximum(0, 1 - distances))


def nearest(sources: int, outputs: int) -> Taps:
    """PyTorch rounds the scale to float32, and so now and then takes the source before the exact one."""
    starts = (np.arange(outputs, dtype=np.float32) * np.float32(sources / outputs)).astype(np.int64)
    return Taps(np.minimum(starts, sources - 1), np.ones((outputs, 1)))


def average(sources: int, size: int, stride: int, padding: int, count_padding: bool) -> Taps:
    firsts = np.arange(-padding, sources + padding - size + 1, stride)
    starts, inside = _between(sources, firsts, firsts + size)
    return Taps(starts, inside / (size if count_padding else inside.sum(1, keepdims=True)))


def adaptive_average(sources: int, outputs: int) -> Taps:
    edges = np.arange(outputs + 1) * sources
    starts, inside = _between(sources, edges[:-1] // outputs, -(-edges[1:] // outputs))
    return Taps(starts, inside / inside.sum(1, keepdims=True))


def _between(sources: int, firsts: Array, ends: Array) -> Taps:
    """Whether each tap lies from its output's first source up to its end. All taps lie within the map."""
    count = (np.minimum(ends, sources) - np.maximum(firsts, 0)).max(initial=1)
    places = firsts.clip(0, sources - count)[:, None] + np.arange(count)
    return Taps(places[:, 0], (firsts[:, None] <= places) & (places < ends[:, None]))
