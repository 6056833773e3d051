"""Works out how a file's outputs become boxes: which columns hold what, or else which raw maps they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from minidet.errors import MinidetError
from minidet.kernels.records import Array
from minidet.loading.onnx.columns import BOXES, Columns
from minidet.loading.onnx.decoders import Levels, matching_decoder
from minidet.loading.onnx.lowering.scripts import Script
from minidet.loading.onnx.network import Imported
from minidet.loading.onnx.probes import Probe
from minidet.loading.onnx.raw import RawHead
from minidet.loading.onnx.tables import Table, tables

MOST_FINAL_ROWS = 300  # a top-k of more only thins out the candidates for NMS
ONE_SCALE = (
    "its output is quantised with one scale for boxes and scores, which leaves little of the scores. "
    "Quantise it again without the operators that follow its last convolutions"
)


@dataclass(frozen=True)
class Reading:
    """How a file gives boxes. It has `columns`, a `question` about them, or `raw` maps."""

    columns: Columns | None = None
    classes: int | None = None
    question: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)  # for the card
    levels: Levels = ()  # for our own decoder, if one matched
    raw: RawHead | None = None


def _kinds(rows: Array) -> str:
    """A letter for each column: p for a probability, 1 for ones, i for whole numbers from 0, and x for the rest."""
    low, high = rows.min(0), rows.max(0)
    whole = (rows[:2000] % 1 == 0).all(0) & (high % 1 == 0)
    likely = (low >= 0) & (high <= 1.01)  # quantising may round past 1
    return "".join(np.select([(low == 1) & (high == 1), whole & (low >= -1), likely], [*"1ip"], "x"))


def _box_word(rows: Array, score: int, apart: Array, size: tuple[int, int]) -> tuple[str, int] | None:
    """The box's form and its first column, from what changes between the rows of two equal objects."""
    pair = rows[np.isclose(rows[:, score], rows[:, score].max(initial=-np.inf), 1e-6, 0)]
    if len(pair) < 2 or not apart.any():
        return None
    moved, (across, down) = np.abs(pair[-1] - pair[0]), apart
    forms = np.array([[across, down, 0, 0], [across, down, across, down], [down, across, down, across]])
    forms = np.vstack([forms, forms / [size[::-1] * 2, size[::-1] * 2, size * 2]])
    for first in range(min(4, rows.shape[1] - 3)):  # an image, a class and a score may come before it
        errors = np.abs(forms - moved[first : first + 4]).max(1) / forms.max(1)
        if errors.min() < 0.25:
            return BOXES[errors.argmin()], first
    return None


def _centre_or_corner(probe: Probe, size: tuple[int, int], table: Table, score: int, word: str, first: int) -> str:
    """A size may follow the box's centre or its top left corner, and both move alike from one object to the next."""
    if "wh" not in word:
        return word
    outputs, left_of_centre = probe.large_object(size)
    rows = table.rows(outputs)
    x = rows[rows[:, score].argmax(), first] * (probe.imported.size[1] if word.endswith("n") else 1)
    return word.replace("xy", "lt") if x < left_of_centre else word


def _find_boxes(probe: Probe) -> tuple[Table, str, int] | None:
    """Which table has boxes, their form and their first column."""
    try:
        noisy = {table: table.rows(probe.noise[1]) for table in tables(probe.noise[1])}
    except MinidetError:  # its array code cannot take made-up maps, which does not stop `forward`
        return None
    noisy = {table: rows for table, rows in noisy.items() if rows.size and rows.shape[1] >= 5}
    kinds = {table: _kinds(rows) for table, rows in noisy.items()}
    for size in probe.sizes[:3] if noisy else ():
        outputs, apart = probe.twins(size)
        usable = [table for table in tables(outputs) if table in noisy]
        for table in sorted(usable, key=lambda table: "p" not in kinds[table]):  # those with scores first
            if (rows := table.rows(outputs)).shape[1] != noisy[table].shape[1]:
                continue
            own = kinds[table]
            for score in (own.find("p", 4), -1, own.find("p")):  # the first probability may be the background's
                if box := _box_word(rows, score, apart, probe.imported.size):
                    return table, _centre_or_corner(probe, size, table, score, *box), box[1]
    return None


def _has_objectness(kinds: str, others: int, way: str, widths: set[int], names: int) -> bool | None:
    """Whether the first of some probabilities is an objectness, by the names or the last layers' widths.

    None if those do not tell. A row has `others` more columns.
    """
    count = len(kinds)
    if names and names in (count, count - 1):
        return names < count
    if count == 1 or kinds[0] == "1":
        return count > 1
    if {1, count - 1} <= widths and not (count in widths and way == "columns"):
        return True
    if count in widths:
        return False
    anchors = {width / (count + others) for width in widths}  # if each of a level's rows comes from one layer
    return True if anchors and all(own % 1 == 0 for own in anchors) and way != "separate" else None


def _chosen_rows(before: str, box: str, after: str) -> str | None:
    """The words for rows of one score and its class, in any order. Of two whole numbers, the first is the image."""
    kinds = before + after
    if sorted(kinds) not in ([*"ip"], [*"iip"]):
        return None
    whole = ["class", "image"][: kinds.count("i")]
    words = ["score" if kind == "p" else whole.pop() for kind in kinds]
    return ",".join([*words[: len(before)], box, *words[len(before) :]])


def _read_columns(probe: Probe, table: Table, box: str, first: int, names: int) -> Reading:
    rows = table.rows(probe.noise[1])
    every = _kinds(rows)
    before, kinds = every[:first], every[first + 4 :]
    if words := _chosen_rows(before, box, kinds):
        return Reading(Columns(words, table))
    ask = f"its rows have {rows.shape[1]} columns, which may hold landmarks or masks, so say which are the classes"
    if before not in ("", "i"):
        return Reading(question=f"{ask}, with --set columns=... (see docs/onnx.md)")
    start, count = f"{'image,' * first}{box}", len(kinds) - len(kinds.lstrip("p1"))  # the probabilities that follow
    rest = f",skip:{len(kinds) - count}" * (count < len(kinds))
    runs = [len([*run]) for _, run in groupby(kind in "p1" for kind in kinds)]
    if not count:
        return Reading(
            question="it decodes its boxes, but no scores from 0 to 1 follow them; export it with its sigmoids"
        )
    if count > 1 and np.allclose(rows[:, first + 4 : first + 4 + count].sum(1), 1, 0, 1e-3):
        return Reading(
            question="its scores add up to 1, so say which is the background's. If it is the first, as in SSD, give "
            f"--set columns={start},skip:1,classes:{count - 1}{rest} and if the last, put the skip:1 after the classes"
        )
    widths = {layer.channels for layer in probe.layers}
    if kinds.startswith("pi"):
        words = f"{start},score,class,skip:{len(kinds) - 2}"
    elif len(runs) == 3 and count == 1 and table.way != "columns":
        words = f"{start},objectness,skip:{runs[1]},classes:{runs[2]}"
    else:
        choices = {True: f"{start},objectness,classes:{count - 1}{rest}", False: f"{start},classes:{count}{rest}"}
        if (objectness := _has_objectness(kinds[:count], rows.shape[1] - count, table.way, widths, names)) is None:
            return Reading(
                question=f"say whether the first of its {count} scores is an objectness. If so, give "
                f"--set columns={choices[True]} and if not, --set columns={choices[False]}"
            )
        words = choices[objectness]
    if not rest and names in (0, count, count - 1):
        return Reading(Columns(words, table))
    return Reading(question=f"{ask}. By their values it is --set columns={words}")


def _described(probe: Probe, words: str) -> Columns:
    """The table that the user's words are about: the one with boxes, or else the first that is as wide."""
    outputs, width, found = probe.noise[1], Columns(words).width, _find_boxes(probe)
    for table in [*(found or ())[:1], *tables(outputs)]:
        if table.rows(outputs).shape[1] == width:
            return Columns(words, table)
    shapes = " and ".join(str(np.shape(y)) for y in outputs)
    raise MinidetError(f"columns names {width} columns, but the outputs are {shapes:.200}")


def _scores_are_lost(probe: Probe) -> bool:
    """Whether an output's levels lie so far apart that they cannot hold a score, as when they also hold pixels."""
    imported = probe.imported
    last = [operation for operation in imported.body.operations if operation.outputs[0] in imported.body.outputs]
    steps = [imported.values[operation.inputs[1]] for operation in last if operation.kind == "DequantizeLinear"]
    squashed = any(operation.kind == "Sigmoid" for operation in imported.tail.operations)
    return squashed and any(isinstance(step, np.ndarray) and step.min() > 0.1 for step in steps)


def read_boxes(imported: Imported, names: int, words: str | None) -> Reading:
    """`names` is how many the file lists, and `words` the user's own account of the columns."""
    probe = Probe(imported)
    if words:
        reading = Reading(_described(probe, words))
    elif _scores_are_lost(probe):
        return Reading(question=ONE_SCALE)
    elif found := _find_boxes(probe):
        reading = _read_columns(probe, *found, names)
    else:
        return Reading(facts=(raw := RawHead.of(probe)).facts(), raw=raw)
    if not (columns := reading.columns):
        return reading
    places, rows = columns.places(), columns.table.rows(probe.noise[1])
    if "class" in places:
        classes = max(names, int(rows[:, places["class"]].max(initial=0)) + 1)
    else:
        classes = places["classes"].stop - places["classes"].start if "classes" in places else 1
    # NMS counts only if the table comes after it. Some files give all boxes, and its choice as another output.
    members = [imported.values[imported.body.outputs[index]] for index in columns.table.members]
    kinds = {operation.kind for operation in Script(members).operations}
    suppresses, ranks = "NonMaxSuppression" in kinds, "TopK" in kinds
    final = suppresses or (ranks and "class" in places and len(rows) <= MOST_FINAL_ROWS)
    usual_cap = final and len(rows) >= min(MOST_FINAL_ROWS, sum(map(prod, probe.sizes)))
    facts, levels = ({}, ()) if suppresses or (ranks and not usual_cap) else matching_decoder(probe, columns, classes)
    return Reading(columns, classes, facts={"end2end": final, **facts}, levels=levels)
