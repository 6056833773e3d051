"""Draws track.jpg: a rail from above, with its clip on one sleeper and none on the next. No photograph is used."""

from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

WIDTH, HEIGHT = 800, 600
random = np.random.default_rng(3)
ys, xs = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
relief, colours = np.zeros((HEIGHT, WIDTH), np.float32), np.full((HEIGHT, WIDTH, 3), 55, np.float32)


def grain(across, down=None):
    noise = cv2.GaussianBlur(
        random.normal(size=(HEIGHT, WIDTH)).astype(np.float32), (0, 0), across, sigmaY=down or across
    )
    return noise / noise.std()


def lay(mask, height, colour):
    """Puts a solid where it is higher than what is there."""
    top = mask & (height > relief)
    relief[top], colours[top] = np.broadcast_to(height, top.shape)[top], np.broadcast_to(colour, colours.shape)[top]


def inside(outline):
    """Each pixel's distance from the polygon's edge; 0 outside."""
    return cv2.distanceTransform(
        cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [np.int32(outline)], 1), cv2.DIST_L2, 5
    )


def slab(x1, y1, x2, y2, height, colour, bevel=5):
    depth = inside([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    lay(depth > 0, height + np.minimum(depth, bevel), colour)


def worn(colour, stain, amount, pattern):
    share = np.clip(0.3 * pattern + amount, 0, 1)[..., None]
    return (1 - share) * np.float32(colour) + share * np.float32(stain)


for _ in range(420):
    angles = np.sort(random.uniform(0, 2 * np.pi, 8))
    stone = random.uniform(0, [WIDTH, HEIGHT]) + np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(25, 60)
    depth = inside(stone)
    lay(
        depth > 0,
        random.uniform(0, 18) + np.minimum(1.5 * depth, 9 + 0.2 * depth),
        random.uniform(115, 175) + np.array([-8, 0, 8]),
    )
rust = worn((105, 115, 130), (125, 135, 148), 0.5, grain(14) + 0.6 * grain(2))
for centre in (200, 600):
    slab(
        centre - 168,
        -20,
        centre + 168,
        520,
        36,
        worn((128, 141, 156), (100, 118, 146), 0.4, grain(25) + 0.5 * grain(3)),
    )
    wander = 2.5 * grain(9)  # cast iron has no straight edge
    ends = np.clip((100 - abs(xs - centre + 17 + wander)) / 14, 0, 1) ** 0.5
    barrel = np.clip(1 - ((ys - 318 + wander) / 44) ** 2, 0, 1) ** 0.5
    foot = np.clip((42 - abs(ys - 354 + wander)) / 14, 0, 1) ** 0.5
    shoulder = ends * np.maximum(barrel, 0.45 * foot)
    lay(shoulder > 0, 37 + 33 * shoulder + 0.5 * grain(2), rust)
slab(-20, -20, WIDTH + 20, 255, 58, worn((78, 90, 116), (92, 104, 122), 0.5, grain(50, 4)))
slab(-20, 25, WIDTH + 20, 150, 110, worn((150, 140, 134), (112, 114, 122), 0.4, grain(60, 1.2)), 12)

path = np.zeros((HEIGHT, WIDTH), np.uint8)
bends = [
    (228, 222),
    (160, 212),
    (122, 245),
    (116, 330),
    (128, 405),
    (190, 425),
    (270, 420),
    (318, 392),
    (318, 340),
    (278, 326),
]
for _ in range(4):  # cutting corners smooths the path
    middles = [np.add(np.multiply(a, t), np.multiply(b, 1 - t)) for a, b in pairwise(bends) for t in (0.75, 0.25)]
    bends = [bends[0], *middles, bends[-1]]
cv2.polylines(path, [np.int32(bends)], False, 1)
rod = 1 - (cv2.distanceTransform(1 - path, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) / 21) ** 2
lay(rod > 0, 96 + 21 * np.sqrt(np.abs(rod)), worn((190, 145, 55), (95, 110, 130), 0, grain(4) + 0.5 * grain(1.5)))

surface = cv2.GaussianBlur(relief, (0, 0), 1.2) + 0.16 * grain(1) + 0.3 * grain(3)
down, across = np.gradient(surface)
light = np.clip((0.85 + 0.25 * across + 0.4 * down) / np.sqrt(1 + across**2 + down**2), 0, 1)
shade = np.clip(1 - (np.roll(cv2.GaussianBlur(relief, (0, 0), 9), (7, 4), (0, 1)) - relief) / 32, 0.3, 1)
picture = cv2.GaussianBlur(colours * ((0.4 + 0.75 * light) * shade)[..., None], (0, 0), 0.7)
cv2.imwrite(
    str(Path(__file__).with_name("track.jpg")), picture.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 85]
)
