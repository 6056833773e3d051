"""A block that works on the caller's own arrays, with as little Python as can be: a small one takes a microsecond."""

from collections.abc import Callable
from math import prod

import numpy as np

from minidet.engine import graph as ops
from minidet.engine.backends.cpu import CpuProgram
from minidet.engine.backends.cpu_network import CpuNetwork
from minidet.engine.backends.cpu_planar import NeedsTransposing, PlanarProgram
from minidet.engine.graph import Graph
from minidet.kernels.cpu.runtime.compiler import address_of
from minidet.kernels.cpu.runtime.workspace import FLOAT_BYTES, SLACK, copy_with_slack
from minidet.kernels.forking import preparing
from minidet.kernels.records import Array
from minidet.kernels.records.views import FLOAT32


def block_function(network: CpuNetwork, threads: int, channels_last: bool) -> Callable[..., Array]:
    """A function of dense (N,C,H,W) arrays, whose result has their memory order."""
    with preparing:
        try:
            program = (CpuProgram if channels_last else PlanarProgram)(network, threads, in_place=True)
        except NeedsTransposing:
            forward = CpuProgram(network, threads).forward
            return lambda *inputs: forward(*inputs)[0]
    channels, height, width = shape = network.graph.nodes[network.graph.outputs[0]].shape
    steps = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    floats, strides = prod(shape), tuple(FLOAT_BYTES * step for step in (prod(shape), *steps))
    copies = channels_last and _reads_past_pixels(network.graph)

    def run(*inputs: Array) -> Array:
        count, addresses, kept = len(inputs[0]), [], []
        for x in inputs:
            x = x.transpose(0, 2, 3, 1) if channels_last else x
            if copies:  # the caller's arrays have no slack
                kept.append(x := copy_with_slack(x))
            addresses.append(address_of(x))
        start = address_of(raw := np.empty(count * floats + SLACK, FLOAT32))
        addresses.append(start + -start % 64)
        for image in range(count):
            if image:
                sizes = [*(x.nbytes // count for x in inputs), strides[0]]
                addresses = [address + size for address, size in zip(addresses, sizes, strict=True)]
            program.schedule.run_at(addresses)
        return np.ndarray((count, channels, height, width), FLOAT32, raw, -start % 64, strides)

    return run


def _reads_past_pixels(graph: Graph) -> bool:
    """Whether whole vectors would be loaded from a part of a pixel's channels, and so from beyond the last."""
    kinds = [node.op for node in graph.nodes.values()]
    if all(isinstance(op, ops.Input | ops.Constant | ops.Sum | ops.Binary) for op in kinds):
        return False
    return any(graph.nodes[name].channels % 64 for name in graph.inputs) or any(
        isinstance(op, ops.Attention | ops.Softmax | ops.Slice)
        or (isinstance(op, ops.Conv) and op.filters.groups > 1 and not op.filters.depthwise)
        for op in kinds
    )
