"""A block that works on the caller's own arrays, with as little Python as can be: a small one takes microseconds."""

from collections.abc import Callable
from math import prod
from operator import methodcaller

import numpy as np

from minidet.engine import graph as ops
from minidet.engine.backends.cpu import CpuProgram
from minidet.engine.backends.cpu_network import CpuNetwork
from minidet.engine.backends.cpu_planar import NeedsTransposing, PlanarProgram
from minidet.engine.graph import Graph
from minidet.kernels.cpu.runtime.compiler import address_of
from minidet.kernels.cpu.runtime.workspace import FLOAT_BYTES, SLACK, copy_with_slack
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.forking import preparing
from minidet.kernels.records import Array
from minidet.kernels.records.views import FLOAT32

PIXELS_FIRST = methodcaller("transpose", 0, 2, 3, 1)


def block_function(network: CpuNetwork, threads: int, channels_last: bool) -> Callable[..., Array]:
    """A function of dense (N,C,H,W) arrays, whose result has their memory order."""
    with preparing:
        try:
            program = (CpuProgram if channels_last else PlanarProgram)(network, threads, in_place=True)
        except NeedsTransposing:
            program = CpuProgram(network, threads)
    return Block(program, channels_last).run


class Block:
    def __init__(self, program: CpuProgram, channels_last: bool):
        graph, self._program, self._channels_last = program.graph, program, channels_last
        channels, height, width = self._shape = graph.nodes[graph.outputs[0]].shape
        self._floats, self._copies = prod(self._shape), channels_last and _reads_past_pixels(graph)
        steps = (1, width * channels, channels) if channels_last else (height * width, width, 1)
        self._strides = tuple(FLOAT_BYTES * step for step in (self._floats, *steps))
        self._call = program.schedule.caller(len(graph.inputs) + 1)

    def run(self, *inputs: Array) -> Array:
        if self._channels_last:
            inputs = tuple(map(PIXELS_FIRST, inputs))
            if self._copies:  # the caller's arrays have no slack
                inputs = tuple(map(copy_with_slack, inputs))
        count = len(inputs[0])
        start = address_of(raw := np.empty(count * self._floats + SLACK, FLOAT32))
        gap = -start % 64  # to a cache line
        if count == 1:
            self._call(*map(address_of, inputs), start + gap)
        else:
            for image, maps in enumerate(zip(*inputs, strict=True)):
                self._call(*map(address_of, maps), start + gap + image * self._strides[0])
        return np.ndarray((count, *self._shape), FLOAT32, raw, gap, self._strides)


def _reads_past_pixels(graph: Graph) -> bool:
    """Whether whole vectors would be loaded from a part of a pixel's channels, and so from beyond the last."""
    nodes = graph.nodes.values()
    if all(isinstance(node.op, ops.Input | ops.Constant | ops.Sum | ops.Binary | ops.Softmax) for node in nodes):
        return False
    return any(
        (isinstance(op := node.op, ops.Input) and node.channels % 64)
        or (isinstance(op, ops.Attention) and node.channels // op.heads % LANES)
        or (isinstance(op, ops.Conv) and op.filters.groups > 1 and not op.filters.depthwise)
        or isinstance(op, ops.Slice)
        for node in nodes
    )
