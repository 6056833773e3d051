"""Read a YOLO-format data set, and draw augmented training pictures from it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
BACKGROUND_SHARE = 0.3
MOSAIC_SHARE = 0.4


@dataclass(frozen=True)
class Photo:
    path: Path
    labels: Array  # (N,5): class, centre x, centre y, width, height, as fractions of the picture


def pictures_in(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise SystemExit(f"no pictures in {folder}")
    return paths


def read_split(data: Path, split: str) -> tuple[list[Photo], list[str]]:
    """The photographs of one split and the class names. A picture with no label file holds no object."""
    config = yaml.safe_load(data.read_bytes())
    photos = []
    for path in pictures_in(data.parent / config.get("path", "") / config[split]):
        label_file = Path("/labels/".join(path.absolute().as_posix().rsplit("/images/", 1))).with_suffix(".txt")
        values = label_file.read_text("utf-8-sig").split() if label_file.exists() else []
        photos.append(Photo(path, np.array(values, np.float32).reshape(-1, 5)))
    names = config["names"]
    return photos, [str(names[index]) for index in range(len(names))]


@lru_cache(maxsize=2048)
def read_rgb(path: Path, longest_side: int) -> Array:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise SystemExit(f"cannot read {path}")
    shrink = longest_side / max(pixels.shape[:2])
    return cv2.resize(pixels, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA) if shrink < 1 else pixels


class Augmenter:
    """Draws square pictures of any side in which objects keep about the size they have at `imgsz`."""

    def __init__(self, photos: list[Photo], backgrounds: list[Path], imgsz: int, seed: int):
        self.photos, self.backgrounds, self.imgsz = photos, backgrounds, imgsz
        self.random = np.random.default_rng(seed)
        crowding = np.sqrt([max(len(photo.labels), 1) for photo in photos])  # a crop shows little of a crowded frame
        self.chances = crowding / crowding.sum()

    def draw(self, side: int) -> tuple[Array, Array]:
        """RGB pixels (side,side,3) and labels (N,5): class, centre x, centre y, width, height in pixels."""
        cuts = [[0, side], [0, side]]
        if self.random.random() < MOSAIC_SHARE:
            for axis in self.random.permutation(2)[: self.random.integers(1, 3)]:
                cuts[axis].insert(1, int(side * self.random.uniform(0.3, 0.7)))
        canvas, found = np.empty((side, side, 3), np.uint8), [np.empty((0, 5))]
        for top, bottom in zip(cuts[0], cuts[0][1:], strict=False):
            for left, right in zip(cuts[1], cuts[1][1:], strict=False):
                size = np.array([right - left, bottom - top])
                if self.backgrounds and self.random.random() < BACKGROUND_SHARE:
                    tile = self._background(size)
                else:
                    tile, labels = self._objects(size)
                    found.append(labels + np.array([0, left, top, 0, 0]))
                canvas[top:bottom, left:right] = self._relight(tile)
        return canvas, np.concatenate(found).astype(np.float32)

    def _photo(self) -> Photo:
        return self.photos[int(self.random.choice(len(self.photos), p=self.chances))]

    def _turn(self) -> Array:
        """A random mirror, quarter turn, tilt and change of aspect, as a 2x2 matrix."""
        angle = self.random.integers(4) * np.pi / 2 + self.random.normal(0, 0.13)
        aspect = np.exp(self.random.normal(0, 0.12))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix: Array = rotation * [aspect * self.random.choice([-1, 1]), 1 / aspect]
        return matrix

    def _warp(self, pixels: Array, matrix: Array, offset: Array, size: Array, border: int) -> Array:
        fill = [int(self.random.choice([0, 0, 128]))] * 3
        affine = np.column_stack([matrix, offset + matrix.sum(1) / 2 - 0.5])  # OpenCV counts from pixel centres
        return cv2.warpAffine(pixels, affine, size.tolist(), borderMode=border, borderValue=fill)

    def _objects(self, size: Array) -> tuple[Array, Array]:
        photo = self._photo()
        pixels = read_rgb(photo.path, 2 * self.imgsz)
        extent = np.array(pixels.shape[1::-1])
        centres, sides = photo.labels[:, 1:3] * extent, photo.labels[:, 3:] * extent
        matrix = self._turn() * self.imgsz / extent.max() * np.exp(self.random.normal(0, 0.22))
        focus, room = extent / 2, size / 2
        if len(centres):  # keep one object whole, shrinking the picture if the tile is too small for it
            chosen = self.random.integers(len(centres))
            matrix *= min(1, (size / _turned_sides(sides[chosen], matrix)).min() * self.random.uniform(0.65, 1.05))
            spare = np.maximum(size - _turned_sides(sides[chosen], matrix), 0.1 * size) / 2
            focus, room = centres[chosen], spare
        offset = size / 2 + self.random.uniform(-room, room) - matrix @ focus
        centres, sides = centres @ matrix.T + offset, _turned_sides(sides, matrix)
        low, high = np.clip(centres - sides / 2, 0, size), np.clip(centres + sides / 2, 0, size)
        visible = ((high - low).prod(1) > 0.3 * sides.prod(1)) & ((high - low).min(1) > 3)
        tile = self._warp(pixels, matrix, offset, size, cv2.BORDER_CONSTANT)
        if self.backgrounds and self.random.random() < 0.4:  # other surroundings, where the photograph ends
            outside = cv2.warpAffine(np.ones(pixels.shape[:2], np.uint8), np.c_[matrix, offset], size.tolist()) == 0
            tile[outside] = self._background(size)[outside]
        return tile, np.column_stack([photo.labels[:, 0], (low + high) / 2, high - low])[visible]

    def _background(self, size: Array) -> Array:
        pixels = read_rgb(self.backgrounds[self.random.integers(len(self.backgrounds))], 2 * self.imgsz)
        extent = np.array(pixels.shape[1::-1])
        matrix = self._turn() * self.imgsz / extent.max() * np.exp(self.random.uniform(-0.5, 1.2))
        offset = size / 2 - matrix @ (extent * self.random.uniform(0.15, 0.85, 2))
        border = cv2.BORDER_REFLECT if self.random.random() < 0.7 else cv2.BORDER_CONSTANT
        tile = self._warp(pixels, matrix, offset, size, border)
        chance = self.random.random()
        if chance < 0.25:  # in the colours of a real photograph, so that colour alone proves nothing
            mean, spread = cv2.meanStdDev(read_rgb(self._photo().path, 2 * self.imgsz))
            muted = cv2.addWeighted(tile, 0.3, _grey(tile), 0.7, 0)
            own_mean, own_spread = cv2.meanStdDev(muted)
            gain = (spread / (own_spread + 1)).ravel()
            return cv2.transform(muted, np.c_[np.diag(gain), mean.ravel() - gain * own_mean.ravel()])
        return np.ascontiguousarray(tile[..., self.random.permutation(3)]) if chance < 0.5 else tile

    def _relight(self, tile: Array) -> Array:
        random = self.random
        hue = random.uniform(0, 180) if random.random() < 0.06 else random.normal(0, 4)
        saturation = 0 if random.random() < 0.06 else np.exp(random.normal(0, 0.35))
        levels = np.arange(256)
        value = 255 * (levels / 255) ** np.exp(random.normal(0, 0.25)) * np.exp(random.normal(0, 0.2))
        table = np.stack([(levels + hue) % 180, levels * saturation, value], -1).clip(0, 255).astype(np.uint8)
        tile = cv2.cvtColor(cv2.LUT(cv2.cvtColor(tile, cv2.COLOR_RGB2HSV), table[None]), cv2.COLOR_HSV2RGB)
        if random.random() < 0.3:  # patches of sun and shade
            shade = cv2.resize(random.normal(0, 1, (4, 4)).astype(np.float32), tile.shape[1::-1], None, 0, 0, 2)
            gain = 1 + 0.35 * np.tanh(shade * np.float32(random.choice([1, 20])))
            tile = cv2.convertScaleAbs(tile * gain[..., None])
        if random.random() < 0.25:
            tile = cv2.GaussianBlur(tile, (0, 0), random.uniform(0.5, 1.6))
        if random.random() < 0.15:
            noise = random.standard_normal((*tile.shape[:2], 1), np.float32) * random.uniform(2, 10)
            tile = cv2.convertScaleAbs(tile + noise)
        return tile


def _turned_sides(sides: Array, matrix: Array) -> Array:
    """Between the bounds of the turned box (too loose) and of its inscribed ellipse (too tight)."""
    turned: Array = (sides @ np.abs(matrix).T + 2 * np.sqrt(sides**2 @ (matrix**2).T)) / 3
    return turned


def _grey(pixels: Array) -> Array:
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def fit_anchors(sizes: Array, count: int) -> Array:
    """k-means on 1 - IoU, started from quantiles of area: (N,2) sizes to (count,2) anchors by rising area."""
    centres = sizes[np.argsort(sizes.prod(1))[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]]
    for _ in range(100):
        shared = np.minimum(sizes[:, None], centres).prod(2)
        nearest = (shared / (sizes.prod(1)[:, None] + centres.prod(1) - shared)).argmax(1)
        for cluster in np.unique(nearest):
            centres[cluster] = np.median(sizes[nearest == cluster], 0)
    anchors: Array = centres[np.argsort(centres.prod(1))].round()
    return anchors
