"""Makes a function of arrays from a function that records one block."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import update_wrapper
from math import prod
from typing import Any

import numpy as np

from minidet.engine.arrays import numbers, on_gpu
from minidet.engine.backends import Target
from minidet.engine.builder import Builder
from minidet.engine.graph import Input, Node
from minidet.errors import MinidetError
from minidet.kernels.records import Array

MOST_MAPS = 100
LITTLE_WORK = 80_000  # values, which one thread gets through before a second could join it
_recent = threading.local()


def plain(value: Any) -> Any:
    """PyTorch's tensors as NumPy's arrays, sharing their memory. NumPy has no bfloat16."""
    if not hasattr(value, "detach"):
        return value
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).detach().cpu().numpy()


def _snapshot(value: Any) -> Any:
    """Equal only for equal contents."""
    if isinstance(value, Mapping):
        value = [*value.items()]
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    value = value.get() if on_gpu(value) else plain(value)
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


def _is_channels_last(x: Any) -> bool:
    return type(x) is np.ndarray and x.ndim == 4 and x.strides[1] == x.itemsize < x.strides[3]


def _dense(x: Any, shape: tuple[int | None, ...], channels_last: bool, device: str) -> Array:
    if channels_last and x.shape[1:] == shape[1:] and shape[0] in (None, len(x)):
        return numbers(x.transpose(0, 2, 3, 1), "a map", None, None, None, None).transpose(0, 3, 1, 2)
    return numbers(x, "a map", *shape, device=device)


class Op:
    def __init__(self, record: Callable[..., Node]):
        update_wrapper(self, record)
        self.record = record
        self.__signature__ = inspect.Signature([*inspect.signature(record).parameters.values()][1:])
        parameters = self.__signature__.parameters.values()
        self._maps = [entry.name for entry in parameters if entry.annotation in (Node, list[Node])]  # the feature maps

    def __call__(self, *arguments: Any, **options: Any) -> Array:
        target, maps, others = self._parse(*arguments, **options)
        key, recent = (
            (self, target, [x.shape[1:] for x in maps], _snapshot(others)),
            vars(_recent).setdefault("calls", deque(maxlen=8)),
        )
        if not (run := next((run for known, run in recent if known == key), None)):
            recent.appendleft((key, run := self._prepare(target, maps, others)))
        y: Array = run(*maps)
        return y

    def prepare(self, *arguments: Any, **options: Any) -> Callable[..., Array]:
        """Takes what a call takes, and returns a function of the maps alone, for one thread at a time."""
        return self._prepare(*self._parse(*arguments, **options))

    def _parse(
        self, *arguments: Any, device: str = "cpu", precision: str = "fp32", threads: int | None = None, **options: Any
    ) -> tuple[Target, list[Array], dict[str, Any]]:
        target, given = Target(device, precision, threads), self.__signature__.bind(*arguments, **options).arguments
        listed = [
            (name, plain(x))
            for name in self._maps
            if name in given
            for x in (given[name] if name == "maps" else [given[name]])
        ]
        if not 0 < len(listed) <= MOST_MAPS:
            raise MinidetError(f"maps must hold from 1 to {MOST_MAPS} arrays, not {len(listed)}")
        maps = [
            x if _is_channels_last(x) else numbers(x, name, None, None, None, None, device=device) for name, x in listed
        ]
        return target, maps, {name: value for name, value in given.items() if name not in self._maps}

    def _prepare(self, target: Target, maps: Sequence[Array], others: Mapping[str, Any]) -> Callable[..., Array]:
        first, *later = shapes = [x.shape[1:] for x in maps]
        g = Builder(first, activation="linear")  # which is what activation=None then means
        inputs = [g.input, *(g.add_node(None, Input(), [], shape) for shape in later)]
        given = (
            {"maps": inputs} if "maps" in self.__signature__.parameters else dict(zip(self._maps, inputs, strict=False))
        )
        graph = g.finish([self.record(g, **given, **others)])
        work = sum(prod(node.shape) + graph.macs(node) // 16 for node in graph.nodes.values())
        function_for = (target if work > LITTLE_WORK else replace(target, threads=1)).prepare_block(graph)
        function_for(all(map(_is_channels_last, maps)))
        return _checking(function_for, shapes, target.device)


def _checking(
    function_for: Callable[[bool], Callable[..., Array]], shapes: Sequence[tuple[int, ...]], device: str
) -> Callable[..., Array]:
    """On a small map, checks cost more than the work, so arrays that lie as the last ones did go straight through."""
    known: list[object] | None = None
    function: Any = None

    def run(*arrays: Any) -> Array:
        nonlocal known, function
        if [type(x) is np.ndarray and (x.shape, x.strides, x.dtype) for x in arrays] != known:
            arrays = tuple(map(plain, arrays))
            if len(arrays) != len(shapes):
                raise MinidetError(f"this op was prepared for {len(shapes)} maps, not {len(arrays)}")
            last = all(map(_is_channels_last, arrays))
            first = _dense(arrays[0], (None, *shapes[0]), last, device)
            later = (
                _dense(x, (len(first), *shape), last, device) for x, shape in zip(arrays[1:], shapes[1:], strict=True)
            )
            arrays = (first, *later)
            function, known = function_for(last), [(x.shape, x.strides, x.dtype) for x in arrays]
        y: Array = function(*arrays)
        return y

    return run
