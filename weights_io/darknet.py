"""Darknet's .cfg, .weights and .names files."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from minidet.weights_io.files import Array, FormatError, read_text, refuse_impostor

LARGEST_TEXT = 4 << 20
ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}


@dataclass(frozen=True)
class Section:
    kind: str
    line: int
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, message: str, key: str = "") -> FormatError:
        return FormatError(f"line {self.lines.get(key, self.line)}: {message}")

    def numbers(self, key: str, *default: float) -> list[float]:
        try:
            numbers = [float(item) for item in self.values.get(key, "").split(",") if item] or [*default]
        except ValueError:
            numbers = []
        if not numbers or not all(math.isfinite(number) and abs(number) <= 1e6 for number in numbers):
            raise self.error(f"[{self.kind}] needs {key} to be numbers, up to a million", key)
        return numbers

    def integers(self, key: str, *default: int) -> list[int]:
        numbers = self.numbers(key, *default)
        if any(number % 1 for number in numbers):
            raise self.error(f"{key} must be whole", key)
        return [int(number) for number in numbers]

    def integer(self, key: str, default: int, least: int = 1) -> int:
        first, *others = self.integers(key, default)
        if others or first < least:
            raise self.error(f"{key} must be one number, at least {least}", key)
        return first


def read_cfg(path: Path) -> str:
    refuse_impostor(path)
    return read_text(path, LARGEST_TEXT, "replace")  # only comments hold anything but ASCII


def parse_cfg(text: str) -> list[Section]:
    sections: list[Section] = []
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = re.sub(r"[#;].*|[\s\ufeff\x1a]", "", raw)
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(ALIASES.get(line[1:-1], line[1:-1]), number))
        elif equals and sections[1:] and key != key.lower():
            raise FormatError(f"line {number}: write {key[:40]!r} in lower case; Darknet would pass over it")
        elif equals and sections:
            sections[-1].values.setdefault(key, value)  # as in Darknet, the first of two wins
            sections[-1].lines.setdefault(key, number)
        elif line:
            raise FormatError(f"line {number}: {raw.strip()[:40]!r} is neither a [section] nor a key=value within one")
    if len(sections) < 2 or sections[0].kind != "net":
        raise FormatError("a cfg starts with [net], and has layers after it")
    return sections


def read_weights(path: Path) -> Array:
    """Every float after the header."""
    refuse_impostor(path)
    data = path.read_bytes()
    major, minor = (int.from_bytes(data[start : start + 4], "little") for start in (0, 4))
    header = 20 if major * 10 + minor >= 2 else 16
    if max(major, minor) > 1000:
        raise FormatError("this is not a Darknet weights file")
    if len(data) < header or (len(data) - header) % 4:
        raise FormatError(
            f"its {len(data):,} bytes are not a header and whole floats; the file is truncated or damaged"
        )
    return np.frombuffer(data, "<f4", offset=header)


def read_names(path: Path) -> list[str]:
    """One class per line. Blank lines are skipped, as Darknet's own count of classes would."""
    lines = [line.strip(" \t\xa0,\x1a\ufeff") for line in read_text(path, LARGEST_TEXT).splitlines()]
    return [line for line in lines if line and not line.startswith("# ")]
