"""Pictures, and records as `Result.to_dict` gives them, in other tools' formats."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from minidet.images import jpeg
from minidet.images.drawing import printable
from minidet.kernels.records import Array

Record: TypeAlias = dict[str, Any]
CORNERS = ("xmin", "ymin", "xmax", "ymax")
COLUMNS = ("source", "frame", "status", "x1", "y1", "x2", "y2", "score", "class_id", "name", "error", "time")
LONGEST_SIDE = {".jpg": 65500, ".jpeg": 65500, ".webp": 16383, ".bmp": 10**9, ".tif": 10**9, ".tiff": 10**9}


def encoded(picture: Array, suffix: str) -> tuple[str, bytes]:
    """The suffix and the bytes: in the format asked for where that can be written, and otherwise as PNG."""
    if suffix.lower() != ".png" and max(picture.shape) > LONGEST_SIDE.get(suffix.lower(), 0):
        suffix = ".png" if max(picture.shape) <= 10**6 else ".tif"  # libpng's own limit
    if suffix.lower() in (".jpg", ".jpeg"):
        return suffix, jpeg.encode(picture)
    import cv2  # slow to import, so a run on JPEG files does without it

    return suffix, cv2.imencode(suffix.lower(), picture)[1].tobytes()


def moment(record: Record) -> str:
    """Which frame it is, in words; nothing for a plain picture."""
    if "time" not in record:
        return f"frame {record['frame']}" if "frame" in record else ""
    minutes, hundredths = divmod(round(100 * record["time"]), 6000)
    return f"frame {record['frame']} at {minutes // 60}:{minutes % 60:02}:{hundredths / 100:05.2f}"


def yolo_text(record: Record, with_scores: bool) -> bytes:
    lines, width, height = [], record["width"], record["height"]
    for found in record["detections"]:
        x1, y1, x2, y2 = found["box"]
        numbers = [(x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height]
        numbers += [found["score"]] * with_scores
        lines.append(" ".join([str(found["class_id"]), *(f"{number:.6f}" for number in numbers)]) + "\n")
    return "".join(lines).encode()


def voc_xml(record: Record) -> bytes:
    from xml.etree import ElementTree

    def element(tag: str, content: Any) -> ElementTree.Element:
        made = ElementTree.Element(tag)
        if isinstance(content, list):
            made.extend(element(*child) for child in content)
        else:
            made.text = printable(str(content))
        return made

    size = [("width", record["width"]), ("height", record["height"]), ("depth", 3)]
    parts: list[Any] = [("filename", PurePath(record["source"]).name), ("size", size)]
    for found in record["detections"]:
        box = list(zip(CORNERS, map(round, found["box"]), strict=True))
        parts.append(
            ("object", [("name", found["name"]), ("difficult", 0), ("score", found["score"]), ("bndbox", box)])
        )
    ElementTree.indent(root := element("annotation", parts))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def cell(text: str) -> str:
    """A spreadsheet would run these as formulas."""
    return "'" + text if (text := printable(text)).lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(path: Path, records: Iterable[Record]) -> None:
    """A row per detection, and a row for each picture that has none or failed."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        table.writerow(COLUMNS)
        for record in records:
            where, time = [cell(record["source"]), record.get("frame")], record.get("time")
            for found in record.get("detections", []):
                what = [*found["box"], found["score"], found["class_id"], cell(found["name"])]
                table.writerow([*where, "capped" if "capped" in record else "found", *what, "", time])
            if not record.get("detections"):
                status = "failed" if "error" in record else "nothing"
                table.writerow([*where, status, *[""] * 7, cell(record.get("error", "")), time])


# COCO's 80 classes keep the ids that they had among the original 91.
COCO_IDS = [index for index in range(1, 91) if index not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def write_coco(path: Path, records: Iterable[Record], names: tuple[str, ...]) -> None:
    """An image's id is its file's stem, as a number if it is one; `file_name` tells equal stems apart."""
    is_coco = len(names) == 80 and (names[0], names[-1]) == ("person", "toothbrush")
    with path.open("w", encoding="ascii") as file:
        separator = "["
        for record in records:
            stem = PurePath(record["source"]).stem + (f"_{record['frame']}" if "frame" in record else "")
            image = {"image_id": int(stem) if stem.isdecimal() else stem, "file_name": record["source"]}
            for found in record.get("detections", []):
                x1, y1, x2, y2 = found["box"]
                category = COCO_IDS[found["class_id"]] if is_coco else found["class_id"]
                box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
                file.write(
                    separator
                    + "\n"
                    + json.dumps({**image, "category_id": category, "bbox": box, "score": found["score"]})
                )
                separator = ","
        file.write("[]\n" if separator == "[" else "\n]\n")
