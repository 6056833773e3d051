"""All the work on one frame except writing, so that it can run on any thread or machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from minidet.detection.detector import Detector
from minidet.detection.results import Failure, Result
from minidet.detection.selection import Selector
from minidet.images.drawing import draw
from minidet.images.sources import OUTPUT_MARK, Frame
from minidet.kernels.records import Array
from minidet.outputs import formats, layout, sheets


class Outcome(NamedTuple):
    record: formats.Record
    labels: Sequence[tuple[str, str, bytes]] = ()  # label files and crops: the folder, the name's ending, the bytes
    still: tuple[str, bytes] | None = None  # the annotated picture and its suffix
    clip: tuple[Array, float, float] | None = None  # an annotated frame, its video's rate, and its time
    thumbnails: Sequence[bytes] = ()  # for the contact sheets, one per detection


@dataclass(frozen=True)
class Job:
    detector: Detector
    settings: dict[str, Any]
    style: dict[str, Any]  # for `draw`
    saves: frozenset[str]  # "pictures", and the NAME of each --save-NAME

    @cached_property
    def _selector(self) -> Selector:
        return self.detector.selector(**self.settings)

    def __call__(self, frame: Frame) -> Outcome:
        result = self.detector.detect(self._selector, frame, keep_picture=True)
        record = result.to_dict()
        if isinstance(result, Failure):
            return Outcome(record)
        outcome = Outcome(record, self._labels(result, record))
        if "sheets" in self.saves:
            thumbnails = [sheets.thumbnail(result.picture(), found) for found in record["detections"]]
            outcome = outcome._replace(thumbnails=thumbnails)
        if not ("pictures" in self.saves or ("found" in self.saves and record["detections"])):
            return outcome
        annotated = draw(result.picture(), result.boxes.data, result.names, **self.style)
        if frame.rate and "pictures" in self.saves:
            return outcome._replace(clip=(annotated, frame.rate, frame.time or 0))
        suffix = ".jpg" if frame.rate else PurePath(record["source"]).suffix
        return outcome._replace(still=formats.encoded(annotated, suffix))

    def _labels(self, result: Result, record: formats.Record) -> list[tuple[str, str, bytes]]:
        files = []
        if "txt" in self.saves:
            files.append((layout.YOLO, ".txt", formats.yolo_text(record, "conf" in self.saves)))
        if "xml" in self.saves:
            files.append((layout.VOC, ".xml", formats.voc_xml(record)))
        if "crop" in self.saves:
            for index, (x1, y1, x2, y2, _, class_id) in enumerate(result.boxes.data.tolist()):
                crop = result.picture()[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
                suffix, data = formats.encoded(crop, ".jpg")
                folder = f"{layout.CROPS}/{layout.safe(result.names[int(class_id)])}"
                files.append((folder, f"_{index}{OUTPUT_MARK}{suffix}", data))
        return files
