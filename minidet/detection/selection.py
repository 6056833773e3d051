"""The settings of one call of a detector, and the choice of boxes that they make."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidet.boxes import suppression
from minidet.engine.arrays import one_of, within
from minidet.errors import MinidetError
from minidet.images.roi import parse_roi
from minidet.kernels.records import Array, record
from minidet.kernels.records.heads import Head, Query, Suppression
from minidet.models.card import LARGEST_SIDE, Card

METHODS = (*suppression.METHODS, "soft", "soft-linear", "matrix", "matrix-linear", "wbf")
END2END_BOXES = 300  # the best that an NMS-free head gives for each picture or tile


@record
class Settings:
    """None leaves a choice to the model's card."""

    conf: float | None = None
    class_conf: Mapping[str | int, float] | None = None  # thresholds of their own, by class name or id
    iou: float | None = None
    classes: Sequence[str | int] | None = None
    max_det: int | None = None
    agnostic_nms: bool = False
    nms: str | bool | None = None  # False, as in Ultralytics, insists on an NMS-free head
    multi_label: bool | None = None
    roi: Any = None
    tile: int | bool | None = None  # a tile's side in the picture's pixels; True for the network's own size
    overlap: float = 0.2
    bit_depth: int | None = None
    rgb: bool = False  # the channel order of arrays


def _method(asked: str | bool | None, card: Card) -> str | None:
    """None for no NMS."""
    if card.end2end and not asked:
        return None
    if asked is False:
        raise MinidetError("nms=False needs an NMS-free head; load the model with end2end=True")
    usual = "diou" if card.diou_beta else "greedy"
    return str(one_of(usual if asked in (None, True) else asked, "NMS method", METHODS))


class Selector:
    """Settings, checked and resolved against a model."""

    def __init__(self, settings: Settings, card: Card, heads: Sequence[Head], device: str):
        self.settings, self.card, self.device = settings, card, device
        conf = card.conf if settings.conf is None else within(settings.conf, "conf", 0, 1)
        self.thresholds = np.full(len(card.names), conf, np.float32)
        for name, own in (settings.class_conf or {}).items():
            self.thresholds[self._class_ids(name)] = within(own, f"the conf of {name}", 0, 1)
        if settings.classes is not None:
            chosen = [settings.classes] if isinstance(settings.classes, str | int) else settings.classes
            unwanted = np.ones(len(card.names), bool)
            unwanted[[index for name in chosen for index in self._class_ids(name)]] = False
            self.thresholds[unwanted] = 2
        self.lowest = float(self.thresholds.min(initial=1))
        self.method = _method(settings.nms, card)
        usually_multi_label = card.multi_label or (self.method is None and not settings.agnostic_nms)
        multi_label = usually_multi_label if settings.multi_label is None else settings.multi_label
        self.roi = parse_roi(card.roi if settings.roi is None else settings.roi)
        self.iou = card.iou if settings.iou is None else within(settings.iou, "iou", 0, 1)
        within(settings.overlap, "overlap", 0.02, 0.9)
        for name, low, high in (("max_det", 1, 2**31), ("bit_depth", 8, 16), ("tile", 32, LARGEST_SIDE)):
            if not isinstance(value := getattr(settings, name), bool | None) and within(value, name, low, high) % 1:
                raise MinidetError(f"{name} must be a whole number, not {value}")
        self._filters = bool(settings.class_conf) or settings.classes is not None
        self._beta = card.diou_beta or 1
        self._in_shares = self.method == "diou" and bool(card.diou_beta) and card.diou_in_shares
        rule = Suppression(self.iou, self._beta * (self.method == "diou"), bool(settings.agnostic_nms))
        plain = self.method in ("greedy", "diou") and bool(heads) and not self._filters and not self._in_shares
        self.query = Query(tuple(heads), self.lowest, bool(multi_label), rule if plain else None)
        self.pad_multiple = max([card.pad_multiple, *(round(head.stride[0]) for head in heads)])

    def _class_ids(self, name: str | int) -> list[int]:
        names = self.card.names
        if name in names:
            return [index for index, known in enumerate(names) if known == name]
        if str(name).isdecimal() and int(name) < len(names):
            return [int(name)]
        raise MinidetError(
            f"the model has no class {name!r}; it has ids 0 to {len(names) - 1}: {', '.join(names):.200}"
        )

    def _passing(self, rows: Array) -> Array:
        return rows[rows[:, 4] >= self.thresholds[rows[:, 5].astype(np.intp)]]

    def suppress(self, rows: Array, extent: Array) -> Array:
        """Candidates (n,6) to the survivors, by falling score. `extent` is the picture's width and height, twice."""
        if self._filters:
            rows = self._passing(rows)
        if not len(rows):
            return rows
        if self.method is None:
            return rows[np.argsort(-rows[:, 4], kind="stable")]
        boxes, scores, iou, device = rows[:, :4], rows[:, 4], self.iou, self.device
        if self._in_shares:  # as Darknet measures the distance between centres; IoU itself does not change
            boxes = boxes / extent
        classes = np.zeros(len(rows), np.int32) if self.settings.agnostic_nms else rows[:, 5].astype(np.int32)
        method, _, decay = self.method.partition("-")
        if method in suppression.METHODS:
            return rows[suppression.nms(boxes, scores, iou, classes, device, method=method, beta=self._beta)]
        if method == "wbf":
            kept, corners, scores = suppression.fuse_clusters(boxes, scores, classes, iou, device, np.ones(1), False)
            return np.column_stack([corners, scores, rows[kept, 5]])
        options: dict[str, Any] = {
            "classes": classes,
            "device": device,
            "decay": decay or "gaussian",
            "min_score": self.lowest,
        }
        if method == "soft":
            kept, scores = suppression.soft_nms(boxes, scores, iou, **options)
        else:
            kept, scores = suppression.matrix_nms(boxes, scores, **options)
        return self._passing(np.column_stack([boxes[kept], scores, rows[kept, 5]]))

    def cap(self, rows: Array, tiles: int) -> Array:
        """The user's limit on a picture's boxes replaces the model's limits."""
        if self.settings.max_det or not self.card.max_per_class:
            return rows[: int(self.settings.max_det or (len(rows) if self.method else tiles * END2END_BOXES))]
        order = np.argsort(rows[:, 5], kind="stable")
        place_in_class = np.arange(len(rows)) - np.searchsorted(rows[order, 5], rows[order, 5])
        return rows[np.sort(order[place_in_class < self.card.max_per_class])]  # type: ignore[no-any-return]
