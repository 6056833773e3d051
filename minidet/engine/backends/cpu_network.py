"""What the CPU's programs for one network have in common, whatever their threads: its graph and packed weights."""

from minidet.engine import graph as ops
from minidet.engine import on_demand
from minidet.engine.graph import Graph, Node
from minidet.engine.rewrites import CPU_REWRITES, rewrite
from minidet.kernels.cpu import pooling, shuffle
from minidet.kernels.cpu.convolution.algorithms import Problem, prepare_convolution
from minidet.kernels.cpu.convolution.direct import Direct
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.workspace import Constants
from minidet.kernels.forking import preparing
from minidet.kernels.records.layers import Filters


class PackedWeights:
    """Each convolution is packed once, for the first input size that it meets, and then serves every size."""

    def __init__(self, precision: str):
        self._precision, self._constants = precision, Constants()
        self._layers: dict[tuple[object, ...], Layer] = {}
        self._plain: dict[Layer, Direct] = {}

    def layer(self, node: Node, filters: Filters) -> Layer:
        key = (node.name, filters.weight.shape, filters.window, filters.activation, _digest(filters))
        if key not in self._layers:
            self._layers[key] = prepare_convolution(self._constants, Problem(filters, *node.size, self._precision))
        return self._layers[key]

    def plain_layer(self, layer: Layer, node: Node) -> Direct:
        """Winograd's weights serve only whole tiles, so a branch gets a second, plain copy when it first needs one."""
        if layer not in self._plain and (filters := on_demand.filters_of(node)):
            with preparing:
                self._plain[layer] = Direct(self._constants, filters, bfloat16=False)
        return self._plain[layer]


class CpuNetwork:
    """A rewritten graph, with a `Layer` for each node that can work in bands of rows."""

    def __init__(self, graph: Graph, weights: PackedWeights):
        graph = rewrite(graph, CPU_REWRITES)
        self.weights, self.branches = weights, on_demand.branches(graph)
        self.graph = on_demand.branches_last(graph, self.branches)
        self.layers: dict[str, Layer] = {}
        for node in self.graph.nodes.values():
            match node.op:
                case ops.Conv(filters):
                    self.layers[node.name] = weights.layer(node, filters)
                case ops.MaxPool(window, zero_padded):
                    self.layers[node.name] = pooling.MaxPool(window, node.channels, zero_padded)
                case ops.Rearrange(sources, down):
                    channels = graph.nodes[node.inputs[0]].channels
                    if order := shuffle.Focus.order_of(sources, down, channels):
                        self.layers[node.name] = shuffle.Focus(channels, order)


def _digest(filters: Filters) -> bytes:
    """Tells apart the rare layers whose numbers depend on the input's size, without reading all their weights."""
    sample = filters.weight.flat[:: 1 + filters.weight.size // 64]
    return filters.scale.tobytes() + filters.bias.tobytes() + bytes(sample.tobytes())
