"""From what the user names, a built-in or a file, to a `Model` with weights."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from minidet.errors import MinidetError
from minidet.loading import binding
from minidet.loading.choices import check_effects
from minidet.loading.scripts import Script
from minidet.models import CARDS, FUNCTIONS, ModelFunction, card_of, darknet
from minidet.models.card import Card
from minidet.models.model import Model, blaming
from minidet.weights_io.converted import read_safetensors, write_safetensors
from minidet.weights_io.darknet import read_cfg, read_names, read_weights

PathLike: TypeAlias = str | os.PathLike[str]
SHIPPED = Path(__file__).parents[1] / "weights"
# A checkpoint's own tree of modules outranks these architectures.
FROM_ULTRALYTICS = ("yolov5", "yolov3", "yolov3_tiny", "yolov8n", "yolo11n", "yolo26n")


def shipped_weights(name: str) -> Path | None:
    return path if (path := SHIPPED / f"{name}.safetensors").is_file() else None


def _built_in(name: str) -> Model | None:
    spellings = {**{family: card_of(FUNCTIONS[family]) for family in ("yolox", "yolov5")}, **CARDS}
    card = {known.replace("-", "_"): card for known, card in spellings.items()}.get(name.lower().replace("-", "_"))
    return Model(card, FUNCTIONS[card.architecture]) if card else None


def _architecture(source: PathLike | ModelFunction) -> Model | None:
    """The model without weights, or None if `source` is a file that holds its own."""
    name = "" if callable(source) else os.fspath(source)
    script, _, function_name = name.rpartition(":") if ".py:" in name else (name, "", "build")
    if callable(source) or script.endswith(".py"):
        function = source if callable(source) else Script(Path(script).resolve(), function_name)
        return Model(card_of(function, architecture="custom"), function)
    if model := _built_in(name):
        return model
    if name.lower().endswith(".cfg"):
        return Model(card_of(darknet.darknet, **darknet.facts_of(read_cfg(Path(name)))), darknet.darknet)
    if not Path(name).exists():
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, CARDS, 1, 0.75))
        raise MinidetError(f"no such file or built-in model; `minidet models` lists those.{close}")
    if name.lower().endswith(".weights"):
        raise MinidetError("Darknet weights do not describe their network; give --model NET.cfg --weights NET.weights")
    return None


def _from_converted(
    model: Model | None, tensors: Mapping[str, Any], stored: Mapping[str, Any], choices: Mapping[str, Any]
) -> Model:
    card = Card().updated(**stored)
    if model and card.architecture == "ultralytics" and model.card.architecture in FROM_ULTRALYTICS:
        model = None
    if model and model.card.architecture != card.architecture:
        raise MinidetError(f"these weights are for {card.architecture}, not {model.card.architecture}")
    if not model and card.architecture not in FUNCTIONS:
        raise MinidetError(
            "these weights are for a network of your own; give --model FILE.py:build --weights with them"
        )
    model = Model(card, model.function if model else FUNCTIONS[card.architecture])
    if card.architecture == "ultralytics":
        from minidet.loading import trees

        model = trees.with_choices(model, choices)
    else:
        model = binding.changed(model, **choices)
    if unused := sorted(set(tensors) - set(model.shapes())):
        raise MinidetError(f"the weights hold {unused[0]!r}, which the model lacks with these options")
    return binding.checked(model, tensors, {"used": [f"{len(tensors)} tensors"]})


def _from_file(model: Model | None, path: Path, choices: Mapping[str, Any], ignore_unused: bool) -> Model:
    if path.suffix.lower() == ".weights" and model:
        return binding.bind_darknet(model, read_weights(path), choices)
    tensors, stored = read_safetensors(path) if path.suffix.lower() == ".safetensors" else (None, None)
    if tensors is not None and stored is not None:
        return _from_converted(model, tensors, stored, choices)
    # Imported here, since the README's command needs none of them and should start quickly.
    from minidet.loading import schemes, trees
    from minidet.weights_io.pytorch import Checkpoint, read_checkpoint

    checkpoint = read_checkpoint(path) if tensors is None else Checkpoint(tensors)
    family = model.card.architecture if model else None
    if trees.holds_a_tree(checkpoint) and family in (None, *FROM_ULTRALYTICS):
        return trees.bind_tree(checkpoint, choices, ignore_unused)
    if model is None or (family in ("yolox", "yolov5") and not model.card.options):
        model = _built_in(str(checkpoint.facts.get("architecture")))
        if model is None:
            name, size = schemes.recognise(checkpoint.tensors)
            model = Model(card_of(FUNCTIONS[name], **size), FUNCTIONS[name])
            model = binding.changed(model, imgsz=416) if name == "yolox" and size["width"] < 0.5 else model
    return binding.bind_checkpoint(model, checkpoint, choices, ignore_unused)


def open_model(
    source: PathLike | ModelFunction,
    weights: PathLike | None = None,
    *,
    names: PathLike | Sequence[str] | Mapping[int, str] | None = None,
    ignore_unused: bool = False,
    stand_in: bool = False,
    **choices: Any,
) -> Model:
    """`choices` are facts of the card or options of the model. `stand_in` takes random weights if there are none."""
    if not callable(source) and not isinstance(source, str | os.PathLike):
        raise MinidetError(f"a model is a name, a path or a function, not {type(source).__name__}")
    model = _open(source, weights, choices, ignore_unused, stand_in)
    with blaming(getattr(source, "__name__", source)):
        check_effects(model, choices)
    return _named(model, names)


def _open(
    source: PathLike | ModelFunction, weights: PathLike | None, choices: Mapping[str, Any], ignore_unused: bool,
    stand_in: bool,
) -> Model:  # fmt: skip
    with blaming(getattr(source, "__name__", source)):
        if str(source).lower().endswith(".onnx"):
            from minidet.loading.onnx import open_onnx

            if weights:
                raise MinidetError("an ONNX file holds its own weights")
            return open_onnx(Path(str(source)), choices)
        model = _architecture(source)
        if model is None and weights:
            raise MinidetError("this file holds its own weights, so --weights has no use")
        if model is not None:
            shapes = binding.changed(model, **choices).shapes()  # a fault in the network is not the weights' fault
            shipped = None if stand_in and shapes != model.shapes() else shipped_weights(model.card.architecture)
            weights = weights or shipped or ("random" if stand_in or not shapes else None)
            if weights is None:
                raise MinidetError(
                    "no weights come with this model; give --weights FILE (.pth, .weights or .safetensors)"
                )
            if weights == "random":
                from minidet.loading.random_weights import with_random_weights

                model = binding.changed(model, **{"preset": model.card.preset or "pil_imagenet", **choices})
                return with_random_weights(model)
    path = Path(weights or str(source))
    with blaming(path):
        return _from_file(model, path, choices, ignore_unused)


def _named(model: Model, names: PathLike | Sequence[str] | Mapping[int, str] | None) -> Model:
    """Names that do not match the class count are an error if the user gave them, and else give way to ids."""
    count = model.class_count()
    with blaming(names if isinstance(names, str | os.PathLike) else "names"):
        if isinstance(names, str | os.PathLike):
            names = read_names(Path(names))
        if names is not None and count not in (None, len(names)):
            raise MinidetError(f"there are {len(names)} names for {count} classes")
    if names is None:
        names = (
            model.card.names if count in (None, len(model.card.names)) else [str(index) for index in range(count or 0)]
        )
    return binding.changed(model, names=[names[key] for key in sorted(names)] if isinstance(names, Mapping) else names)


def save_model(model: Model, path: Path, float16: bool = False) -> None:
    """With `float16` only the kernels are narrowed: BatchNorm's variances need the range, and are few."""
    if model.tensors is None:
        raise MinidetError("an ONNX file needs no converting: give it to --model as it is")
    tensors = dict(model.tensors)
    if float16:
        with np.errstate(over="ignore"):
            tensors = {key: values.astype(np.float16) if values.ndim > 1 else values for key, values in tensors.items()}
        binding.checked(model, tensors, {})
    write_safetensors(path, tensors, asdict(model.card))
