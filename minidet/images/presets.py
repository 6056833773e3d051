"""How each code base turns a picture into its network's input."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from minidet.kernels.records import Array, record
from minidet.kernels.records.resizing import Placement, Rounding, Taps

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _between(positions: Array, source: int) -> Taps:
    positions = positions.clip(0, source - 1)
    starts = np.minimum(positions.astype(np.int64), max(source - 2, 0))
    return Taps(starts, np.column_stack([1 - (positions - starts), positions - starts])[:, :source].astype(np.float32))


def aligned_linear(source: int, target: int) -> Taps:
    """Darknet: the corner pixels coincide."""
    return _between(np.linspace(0, source - 1, target), source)


def linear(source: int, target: int) -> Taps:
    """OpenCV: the pictures' edges coincide, shrinking does not average, and weights have 11 bits."""
    if source == target:
        return nearest(source, target)
    starts, weights = _between(((np.arange(target) + 0.5) * source / target - 0.5).astype(np.float32), source)
    return Taps(starts, np.round(weights * 2048) / 2048)


def nearest(source: int, target: int) -> Taps:
    return Taps(np.arange(target) * source // target, np.ones((target, 1), np.float32))


def bicubic(source: int, target: int) -> Taps:
    """Pillow: the kernel widens when shrinking, and is renormalised at the edges."""
    spread, centres = max(source / target, 1), (np.arange(target) + 0.5) * source / target
    count = min(source, int(np.ceil(4 * spread)))
    starts = np.floor(centres - 2 * spread + 0.5).astype(np.int64).clip(0, source - count)
    d = np.abs(starts[:, None] + np.arange(count) + 0.5 - centres[:, None]) / spread
    weights = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))
    return Taps(starts, (weights / weights.sum(1, keepdims=True)).astype(np.float32))


ROUNDINGS: dict[object, Rounding] = {linear: Rounding.OPENCV, bicubic: Rounding.PILLOW}


@record
class Preset:
    resize: Callable[[int, int], Taps]
    fit: Callable[[float], int] | None = None  # how a side is made whole when the shape is kept; None stretches
    pad: float = 0
    centred: bool = True
    rgb: bool = True
    divisor: float = 255
    imagenet: bool = False
    tight: bool = False  # pads only up to a multiple of the stride, so the input's size follows the picture's shape
    by_ratio: bool = False  # maps boxes back by the exact ratio, and not by the rounded sides

    def normalisation(self) -> tuple[Array, Array]:
        """Each channel's gain and offset, from grey levels to the network's input."""
        mean, deviation = np.array([IMAGENET_MEAN, IMAGENET_DEVIATION] if self.imagenet else [[0] * 3, [1] * 3], float)
        return 1 / self.divisor / deviation, -mean / deviation


PRESETS = {
    "darknet": Preset(aligned_linear),
    "darknet_letterbox": Preset(aligned_linear, int, 127.5),
    "yolox": Preset(linear, int, 114, centred=False, rgb=False, divisor=1, by_ratio=True),
    "yolox_legacy": Preset(linear, int, 114, centred=False, imagenet=True, by_ratio=True),
    "pil_stretch": Preset(bicubic),
    "pil_letterbox": Preset(bicubic, int, 128),
    "pil_imagenet": Preset(bicubic, int, 128, imagenet=True),
    "ultralytics": Preset(linear, round, 114, by_ratio=True),
    "ultralytics_square": Preset(linear, round, 114),
    "ultralytics_rect": Preset(linear, round, 114, tight=True),
    "rgb_255": Preset(linear, divisor=1),
    "imagenet_stretch": Preset(linear, imagenet=True),
    "pad_nearest": Preset(nearest, round, 0),
}


@record
class Fit:
    """A placement, and the way back: picture = (input - origin) * scale, for x1, y1, x2, y2."""

    placement: Placement
    origin: Array
    scale: Array
    size: tuple[int, int]  # of the network's input


@lru_cache(32)
def fit(name: str, picture: tuple[int, int], canvas: tuple[int, int], multiple: int | None = None) -> Fit:
    """Sizes are (height, width). With a `multiple`, a tight preset drops as many such runs of padding as it can."""
    preset, ratio = PRESETS[name], min(canvas[0] / picture[0], canvas[1] / picture[1])
    slack = 1e-9 if preset.resize is aligned_linear else 0  # Darknet divides whole numbers, and so never falls short
    sizes = [max(1, preset.fit(side * ratio + slack)) for side in picture] if preset.fit else list(canvas)
    if preset.tight and multiple:
        height, width = (size + (side - size) % multiple for side, size in zip(canvas, sizes, strict=True))
        canvas = height, width
    top, left = ((side - size) // 2 if preset.centred else 0 for side, size in zip(canvas, sizes, strict=True))
    origin, scale = [float(left), float(top)], [picture[1] / sizes[1], picture[0] / sizes[0]]
    down, across = (preset.resize(side, size) for side, size in zip(picture, sizes, strict=True))
    if preset.resize is nearest:
        (top, down, above), (left, across, beside) = (
            _padded_first(*pair, ratio) for pair in zip(picture, canvas, strict=True)
        )
        origin, scale = [beside, above], [1 / ratio] * 2
    elif preset.by_ratio:
        scale = [1 / ratio] * 2
        origin = [
            (side - size * ratio) / 2 * preset.centred for side, size in zip(canvas[::-1], picture[::-1], strict=True)
        ]
    gain, offset = (tuple(numbers) for numbers in preset.normalisation())
    rounding = ROUNDINGS.get(preset.resize, Rounding.NONE)
    placement = Placement(across, down, left, top, preset.pad, rounding, preset.rgb, gain, offset)
    return Fit(placement, np.array(origin * 2, np.float32), np.array(scale * 2, np.float32), canvas)


def _padded_first(side: int, canvas: int, ratio: float) -> tuple[int, Taps, float]:
    """One axis of a picture that is padded and then resized: its first output, its taps, and its exact origin."""
    padded = round(canvas / ratio)
    before = (padded - side) // 2
    sources = nearest(padded, canvas).starts - before
    first = min(int(np.searchsorted(sources, 0)), canvas - 1)
    inside = sources[first : max(first + 1, int(np.searchsorted(sources, side)))].clip(0, side - 1)
    return first, Taps(inside, np.ones((len(inside), 1), np.float32)), before * ratio
