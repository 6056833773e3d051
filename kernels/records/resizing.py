"""Resizing as tables of weights, so that one kernel serves every library's way of doing it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from minidet.kernels.records import Array


class Taps(NamedTuple):
    """One axis of a resize: output i is weights[i] . source[starts[i] : starts[i] + weights.shape[1]]."""

    starts: Array  # (n,) int64
    weights: Array  # (n, taps)

    @staticmethod
    def of(matrix: Array) -> "Taps":
        """From (n, sources), the weight of every source in every output."""
        used = matrix != 0
        first, last = used.argmax(1), matrix.shape[1] - used[:, ::-1].argmax(1)
        taps = (last - first)[used.any(1)].max(initial=1)
        starts = np.minimum(first, matrix.shape[1] - taps)
        return Taps(starts, np.take_along_axis(matrix, starts[:, None] + np.arange(taps), 1))

    def keeps(self, sources: int) -> bool:
        """Whether it leaves an axis of this length as it is."""
        return np.array_equal(self.starts, np.arange(sources)) and np.array_equal(self.weights, [[1]] * sources)


class Rounding(IntEnum):
    """A network notices even a fraction of a grey level, so each library's own rounding is kept."""

    NONE = 0
    PILLOW = 1  # to whole levels after each pass
    OPENCV = 2  # down to 1/128 after the first pass, each term of the second down to 1/4, then to whole levels


@dataclass(eq=False)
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
