"""Places every tensor of a rewritten graph in one arena. Tensors that are never alive together share bytes."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from minidet.engine.graph import Concat, Constant, Graph, Input, Node, Slice
from minidet.kernels.records.views import FLOAT32, View


def computed(graph: Graph) -> list[Node]:
    """The nodes that take any work: a concat or a slice is only a view."""
    return [node for node in graph.nodes.values() if not isinstance(node.op, Input | Constant | Concat | Slice)]


def pack(sizes: dict[str, int], lives: dict[str, tuple[int, int]]) -> dict[str, int]:
    """Offsets, largest block first, each in the lowest gap among the blocks whose lives overlap its own."""
    offsets: dict[str, int] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        rivals = [other for other in offsets if lives[other][0] <= lives[name][1] and lives[name][0] <= lives[other][1]]
        offset = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[name] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[name] = offset
    return offsets


def pack_alike(sizes: dict[str, int], lives: dict[str, tuple[int, int]]) -> dict[str, int]:
    """As `pack`, but a block takes the exact place of a dead one of its size. `sizes` is in the order of birth.

    Each thread writes its own share of every map, and so finds those bytes in its own cache and not in another's.
    """
    first: dict[str, str] = {}  # for each block, the first that lay in its place
    taken: dict[str, tuple[int, int]] = {}  # by that name, from when until when
    for name, size in sizes.items():
        born, dead = lives[name]
        free = [other for other in taken if sizes[other] == size and taken[other][1] < born]
        first[name] = max(free, key=lambda other: taken[other][1], default=name)
        taken[first[name]] = lives[first[name]][0], dead
    offsets = pack({name: sizes[name] for name in taken}, taken)
    return {name: offsets[first[name]] for name in sizes}


def homes(graph: Graph) -> dict[str, tuple[str, int]]:
    """For each tensor, the one that owns its memory and its first channel there. Concats and slices own none twice."""
    inside: dict[str, tuple[str, int]] = {}
    for node in graph.nodes.values():
        if isinstance(node.op, Slice):
            inside[node.name] = node.inputs[0], node.op.first
        elif isinstance(node.op, Concat):
            first = 0
            for name in node.inputs:
                inside[name] = node.name, first
                first += graph.nodes[name].channels

    def home(name: str) -> tuple[str, int]:
        channel = 0
        while name in inside:
            name, channel = inside[name][0], channel + inside[name][1]
        return name, channel

    return {name: home(name) for name in graph.nodes}


def plan(
    graph: Graph,
    steps: Sequence[Sequence[Node]],
    unstored: set[str],
    batch: int = 1,
    lent: Mapping[str, int] | None = None,
    dtypes: Mapping[str, np.dtype[Any]] | None = None,
    threads: int = 1,
) -> tuple[dict[str, View], int]:
    """Each tensor's view, with addresses counted from 0, and the arena's size in bytes.

    `lent` gives the addresses of tensors that lie densely in other memory, such as the caller's arrays and constants.
    `dtypes` gives the element type of owners (see `homes`) that are not float32. `threads` counts the CPU's.
    """
    home, lent, dtypes = homes(graph), lent or {}, dtypes or {}
    uses = [
        graph.inputs,
        *([name for node in step for name in (node.name, *node.inputs)] for step in steps),
        graph.outputs,
    ]
    lives: dict[str, tuple[int, int]] = {}
    for time, names in enumerate(uses):
        for owner in (home[name][0] for name in names if name not in unstored):
            lives[owner] = lives.get(owner, (time, time))[0], time
    pixel_steps, sizes = {name: graph.nodes[name].channels for name in lent}, {}
    for name in (name for name in lives if name not in lent):
        node = graph.nodes[name]
        pixel_steps[name] = node.channels if node.channels < 80 else -(-node.channels // 16) * 16  # whole cache lines
        sizes[name] = -(-batch * prod(node.size) * pixel_steps[name] * dtypes.get(name, FLOAT32).itemsize // 256) * 256
    offsets = (pack if threads == 1 else pack_alike)(sizes, lives)
    addresses, views = offsets | dict(lent), {}
    for node in graph.nodes.values():
        owner, channel = home[node.name]
        dtype = dtypes.get(owner, FLOAT32)
        address = addresses.get(owner, 0) + channel * dtype.itemsize
        views[node.name] = View(address, *node.size, node.channels, pixel_steps.get(owner, 0), dtype=dtype)
    return views, max((offsets[name] + sizes[name] for name in offsets), default=0)
