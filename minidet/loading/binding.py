"""Gives a model its weights, accounting for every key and byte."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from minidet.errors import MinidetError
from minidet.kernels.records import Array
from minidet.loading import schemes
from minidet.models.card import options_of
from minidet.models.model import Model

if TYPE_CHECKING:
    from minidet.weights_io.pytorch import Checkpoint

Shapes = Mapping[str, tuple[int, ...]]
BOOKKEEPING = ("num_batches_tracked", ".anchors", ".anchor_grid")  # the ends of keys that no layer reads


def changed(model: Model, **changes: Any) -> Model:
    return replace(model, card=model.card.updated(model.users_parameters, **changes))


def _with_class_count(model: Model, measure: Callable[[Shapes], int], found: int) -> Model:
    """The class count at which `measure` of the model's shapes comes to `found`. Shapes grow linearly with it."""
    if "nc" not in options_of(model.function) or measure(model.shapes()) == found:
        return model
    one, two = (measure(changed(model, nc=count).shapes()) for count in (1, 2))
    return (
        changed(model, nc=(found - one) // (two - one) + 1)
        if two > one <= found and (found - one) % (two - one) == 0
        else model
    )


def _finite(values: Array) -> bool:
    if values.dtype == np.float16:  # NumPy's own test is slow for these. Only inf and NaN set all five exponent bits.
        return bool(values.view(np.int16).max(initial=0) < 0x7C00 and values.view(np.uint16).max(initial=0) < 0xFC00)
    return values.dtype.kind == "f" and bool(np.isfinite(values).all())


def checked(model: Model, tensors: Mapping[str, Array], notes: Mapping[str, list[str]]) -> Model:
    model = replace(model, tensors=tensors, notes=notes)
    model.record()
    for key, values in tensors.items():
        if not _finite(values):
            raise MinidetError(f"{key!r} holds values that are not finite floating-point numbers")
        if key.endswith(".running_var") and (values < 0).any():
            raise MinidetError(f"{key!r} holds a negative variance")
    return model


def bind_darknet(model: Model, floats: Array, choices: Mapping[str, Any]) -> Model:
    def total(shapes: Shapes) -> int:
        return sum(map(prod, shapes.values()))

    model = changed(_with_class_count(changed(model, **choices), total, len(floats)), **choices)
    shapes = model.shapes()
    if total(shapes) != len(floats):
        raise MinidetError(
            f"it holds {len(floats):,} floats but this network needs {total(shapes):,}. Another class count?"
        )
    layers: list[list[str]] = []
    for key, shape in shapes.items():
        if len(shape) == 4 or not layers:
            layers.append([])
        layers[-1].append(key)
    tensors, start = {}, 0
    for kernel, *vectors in layers:  # the file has the bias or beta, then gamma, mean and variance, then the kernel
        for key in [*sorted(vectors, key=lambda key: not key.endswith(".bias")), kernel]:
            tensors[key] = floats[start : (start := start + prod(shapes[key]))].reshape(shapes[key])
    return checked(model, tensors, {"used": [f"all {len(floats):,} floats"]})


def recorded_size(checkpoint: "Checkpoint", stride: int = 32) -> dict[str, Any]:
    """The training size as a fact, if there is one, rounded up to whole strides as the trainer did."""
    sides = checkpoint.training_size if isinstance(checkpoint.training_size, list) else [checkpoint.training_size]
    if len(sides) not in (1, 2) or not all(type(side) is int for side in sides):
        return {}
    return {"imgsz": [side + -side % stride for side in (sides[0], sides[-1])]}


def _stated_facts(model: Model, checkpoint: "Checkpoint") -> dict[str, Any]:
    """What the checkpoint itself says, beside the weights or by their shapes."""
    facts = dict(checkpoint.facts)
    if facts.pop("architecture", None) == model.card.architecture:
        return {**model.card.updated(options=facts.pop("options", {})).options, **facts}
    facts = {key: value for key, value in facts.items() if key == "names" and isinstance(value, list)}
    for key, values in checkpoint.tensors.items():
        if key.endswith(".cv3.0.2.bias") and "nc" in options_of(model.function):  # YOLOv8's heads widen with it
            facts["nc"] = values.size
    return facts | recorded_size(checkpoint)


def _stored_anchors(model: Model, tensors: Mapping[str, Array]) -> list[Any]:
    """PyTorch-YOLOv3 keeps each head's in pixels. YOLOv5's Detect keeps them all together, in cells."""
    by_layer = {int(match[1]): key for key in tensors if (match := re.search(r"\.yolo_(\d{1,9})\.anchors$", key))}
    for key, cells in tensors.items():
        if key.endswith(".anchors") and key.replace(".anchors", ".m.0.weight") in tensors and cells.ndim == 3:
            graph = model.network().graph
            strides = [round(graph.input.size[0] / graph.nodes[name].size[0]) for name in graph.outputs]
            return [(level.astype(float) * s).tolist() for level, s in zip(cells, sorted(strides), strict=False)]
    return [tensors[key].tolist() for _, key in sorted(by_layer.items())]


def bind_checkpoint(model: Model, checkpoint: "Checkpoint", choices: Mapping[str, Any], ignore_unused: bool) -> Model:
    """The user's `choices` outrank what the file says, which outranks its code base's habits and the model's card."""
    tensors = checkpoint.tensors
    origin, habits = schemes.code_base(model.card, tensors, choices)
    stated = _stated_facts(model, checkpoint)
    if not any(key.endswith(".running_var") for key in tensors):
        stated["fused"] = True
    model = changed(model, **{**habits, **stated, **choices})
    if anchors := "anchors" not in choices and _stored_anchors(model, tensors):
        model, stated["anchors"] = changed(model, anchors=anchors), anchors
    wanted, known = list(model.shapes()), {schemes.canonical(key): key for key in tensors}
    numbered = origin not in ("", "bubbliiiing") and model.card.architecture != "darknet"
    sources = (
        schemes.in_layer_order(wanted, tensors)
        if numbered
        else {key: known.get(schemes.canonical(key), key) for key in wanted}
    )
    if missing := [source for source in sources.values() if source not in tensors]:
        more = (
            f" and {len(missing) - 1} other keys. Are they for another model or other options?" if missing[1:] else ""
        )
        raise MinidetError(f"the weights lack {missing[0]!r}{more}")
    found = {key: tensors[source] for key, source in sources.items()}
    biases = [key for key in wanted if key.endswith(".bias")]
    model = _with_class_count(
        model, lambda shapes: sum(prod(shapes[key]) for key in biases), sum(found[key].size for key in biases)
    )
    used = set(sources.values())
    unused = [key for key in tensors if key not in used and not key.endswith(BOOKKEEPING)]
    layers = [key for key in unused if key.endswith(".weight") and tensors[key].ndim > 1]
    own = ("eps", "activation", "preset", "decode", "anchors", "imgsz")
    assumed = [name for name in own if name not in {**stated, **choices} and getattr(model.card, name)]
    notes = {
        "used": [
            f"{len(used)} tensors"
            + (f" under {checkpoint.place!r}" if checkpoint.place else "")
            + (f", named as in {origin}" if origin else "")
        ],
        "ignored": unused,
        "assumed": [f"{name} = {getattr(model.card, name)}" for name in assumed],
    }
    model = checked(changed(model, **choices), found, notes)
    if layers and not ignore_unused:
        raise MinidetError(
            f"the weights hold layers that this model lacks, such as {layers[0]!r}. Check the model and its options, "
            "or give --ignore-unused if they served only in training"
        )
    return model
