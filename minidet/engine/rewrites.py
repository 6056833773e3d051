"""Changes that leave a graph's result alone and make it cheaper. A fused node keeps the name of its last part."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from minidet.engine.graph import (
    BatchNorm,
    Binary,
    Concat,
    Constant,
    Conv,
    Copy,
    Graph,
    MaxPool,
    Node,
    Rearrange,
    Slice,
    Sum,
    Upsample,
)
from minidet.kernels.records import Array
from minidet.kernels.records.activations import LINEAR
from minidet.kernels.records.layers import POINTWISE, Filters, Operator, Window


class Earlier:
    """The nodes rewritten so far."""

    def __init__(self, graph: Graph):
        self.nodes: dict[str, Node] = {}
        self.graph, self._readers = graph, graph.readers()
        self.joined = set(graph.inputs)  # tensors whose place in memory is already decided

    def add(self, node: Node) -> Node:
        """A new node, renamed if a layer already has its name."""
        while node.name in self.graph.nodes or node.name in self.nodes:
            node = replace(node, name=f"{node.name}'")
        self.nodes[node.name] = node
        return node

    def private(self, name: str) -> Node | None:
        """The node, if it has one reader, who may therefore absorb it."""
        return self.nodes[name] if self._readers[name] == 1 else None


def fold_batch_norm(node: Node, earlier: Earlier) -> Node:
    """Into the convolution before it, or else into a 1x1 depthwise convolution of its own."""
    if not isinstance(norm := node.op, BatchNorm):
        return node
    scale = norm.gamma / np.sqrt(norm.variance + norm.eps)
    shift = norm.beta - norm.mean * scale
    match earlier.private(node.inputs[0]):
        case Node(op=Conv(filters), inputs=(x,)) if filters.activation == LINEAR:
            return replace(node, op=Conv(filters.then(scale, shift)), inputs=(x,))
    return replace(node, op=Conv(Filters(np.ones((len(scale), 1, 1, 1)), scale, shift, Window(), len(scale))))


def fold_constant(node: Node, earlier: Earlier) -> Node:
    """A scale or a shift for each channel, into a convolution that has no activation yet."""
    scales, shifts = node.op == Binary(Operator.MULTIPLY), node.op == Sum((1, 1))
    for made, other in (node.inputs, node.inputs[::-1]) if scales or shifts else ():
        match earlier.private(made), earlier.nodes[other]:
            case Node(op=Conv(filters), inputs=(x,), shape=node.shape), Node(op=Constant(values), size=(1, 1)):
                if filters.activation == LINEAR:
                    numbers, ones = values.ravel().astype(np.float64), np.ones(1)
                    folded = filters.then(numbers, 0 * ones) if scales else filters.then(ones, numbers)
                    return replace(node, op=Conv(folded), inputs=(x,))
    return node


def taken_channels(node: Node) -> Array | None:
    """The channels that a node takes from its input, if that is all it does."""
    only_takes = isinstance(node.op, Rearrange) and node.op.down == len(node.op.sources) == 1
    return node.op.sources[0, 0, :, 2] if isinstance(node.op, Rearrange) and only_takes else None


def fold_taken_channels(node: Node, earlier: Earlier) -> Node:
    """Where a dense convolution's readers only share out its channels, as q, k and v do, each takes its filters."""
    if (taken := taken_channels(node)) is None:
        return node
    source = earlier.nodes[node.inputs[0]]
    if not isinstance(source.op, Conv) or source.op.filters.groups > 1 or len(source.inputs) > 1:
        return node
    if node.size != source.size:  # it also crops
        return node
    readers = [other for other in earlier.graph.nodes.values() if source.name in other.inputs]
    if any(taken_channels(reader) is None for reader in readers) or source.name in earlier.graph.outputs:
        return node
    if sum(reader.channels for reader in readers) > source.channels:
        return node
    whole = source.op.filters
    filters = replace(whole, weight=whole.weight[taken], scale=whole.scale[taken], bias=whole.bias[taken])
    return replace(node, op=Conv(filters), inputs=source.inputs)


def merge_sums(node: Node, earlier: Earlier) -> Node:
    """A sum of plain sums is one sum."""
    if not isinstance(node.op, Sum):
        return node
    terms: list[tuple[float, str]] = []
    for factor, name in zip(node.op.factors, node.inputs, strict=True):
        match earlier.private(name):
            case Node(op=Sum(factors, activation), inputs=inputs) if activation == LINEAR:
                terms += [(factor * inner, term) for inner, term in zip(factors, inputs, strict=True)]
            case _:
                terms.append((factor, name))
    factors, inputs = zip(*terms, strict=True)
    return replace(node, op=Sum(factors, node.op.activation), inputs=inputs)


def fuse_activation(node: Node, earlier: Earlier) -> Node:
    """Into a convolution that has none yet."""
    if isinstance(node.op, Sum) and node.op.factors == (1,):
        match earlier.private(node.inputs[0]):
            case Node(op=Conv(filters), inputs=(x,)) if filters.activation == LINEAR:
                return replace(node, op=Conv(replace(filters, activation=node.op.activation)), inputs=(x,))
    return node


def fuse_residual(node: Node, earlier: Earlier) -> Node:
    """A plain sum of two whole maps moves into the convolution that makes one of them."""
    if node.op == Sum((1, 1)) and all(earlier.nodes[name].shape == node.shape for name in node.inputs):
        for made, skipped in (node.inputs[::-1], node.inputs):
            match earlier.private(made):
                case Node(op=Conv() as conv, inputs=(x,)):
                    return replace(node, op=conv, inputs=(x, skipped))
    return node


def fold_focus(node: Node, earlier: Earlier) -> Node:
    """A convolution after Focus is one convolution with twice the window, stride and padding."""
    if not isinstance(node.op, Conv) or node.op.filters.groups > 1:
        return node
    filters, focus = node.op.filters, earlier.private(node.inputs[0])
    if not (focus and isinstance(focus.op, Rearrange) and len(focus.op.sources) == 1 and focus.op.down > 1):
        return node
    x, down = earlier.nodes[focus.inputs[0]], focus.op.down
    if x.size != (focus.size[0] * down, focus.size[1] * down):
        return node
    if filters.window.dilated:
        return node
    window = replace(Window(*(down * side for side in vars(filters.window).values())), dilation_y=1, dilation_x=1)
    weight = np.zeros((len(filters.weight), x.channels, window.height, window.width), filters.weight.dtype)
    for index, (row, column, channel) in enumerate(focus.op.sources[0, 0]):
        weight[:, channel, row::down, column::down] += filters.weight[:, index]
    return replace(node, op=Conv(replace(filters, weight=weight, window=window)), inputs=(x.name, *node.inputs[1:]))


def unfold_stem(node: Node, earlier: Earlier) -> Node:
    """The reverse, for a 6x6 first layer on the CPU: three channels would leave Winograd's vectors mostly empty."""
    if not isinstance(node.op, Conv) or node.op.filters.window != Window.square(6, 2, 2, 2):
        return node
    filters, x = node.op.filters, earlier.nodes[node.inputs[0]]
    if filters.groups > 1 or x.channels > 4 or x.size[0] % 2 or x.size[1] % 2:
        return node
    sources = np.array([[[*np.ndindex(2, 2, x.channels)]]])
    cells = earlier.add(Node(f"{node.name}/cells", Rearrange(sources, 2), (x.name,), (4 * x.channels, *node.size)))
    weight = np.concatenate([filters.weight[:, :, row::2, column::2] for row, column in np.ndindex(2, 2)], 1)
    return replace(
        node,
        op=Conv(replace(filters, weight=weight, window=Window.square(3, 1, 1, 1))),
        inputs=(cells.name, *node.inputs[1:]),
    )


def convolve_before_upsampling(node: Node, earlier: Earlier) -> Node:
    """A 1x1 convolution of concat(upsample(a), b) takes a's share at a's own size, for a quarter of the work."""
    if not isinstance(node.op, Conv) or len(node.inputs) > 1:
        return node
    filters, joined = node.op.filters, earlier.nodes[node.inputs[0]]
    if filters.window != POINTWISE or filters.groups > 1 or joined.op != Concat() or len(joined.inputs) != 2:
        return node
    first, second = (earlier.nodes[name] for name in joined.inputs)
    spread, fine = (first, second) if isinstance(first.op, Upsample) else (second, first)
    # The sums are upsampled in a's place, so they should not be much wider.
    if not isinstance(spread.op, Upsample) or node.channels > spread.channels or fine.channels == 1:
        return node
    halves = np.split(filters.weight, [first.channels], 1)
    coarse_weight, fine_weight = halves if spread is first else halves[::-1]
    coarse = Conv(replace(filters, weight=coarse_weight, activation=LINEAR))
    size = earlier.nodes[spread.inputs[0]].size
    sums = earlier.add(Node(f"{node.name}/coarse", coarse, spread.inputs, (node.channels, *size)))
    sums = earlier.add(Node(f"{node.name}/upsample", spread.op, (sums.name,), node.shape))
    return replace(node, op=Conv(replace(filters, weight=fine_weight, continues=True)), inputs=(fine.name, sums.name))


def same_size_pool(node: Node) -> int:
    """The side of a max pool that keeps the map's size, or 0."""
    side = node.op.window.height if isinstance(node.op, MaxPool) else 0
    return side if side % 2 and node.op == MaxPool(Window.square(side, 1, side // 2, side // 2)) else 0


def cascade_pools(node: Node, earlier: Earlier) -> Node:
    """SPP as SPPF: a pool of 9 is the pool of 5 of the pool of 5, bit for bit."""
    if same_size_pool(node):
        source, side = node.inputs[0], same_size_pool(node)
        for other in earlier.nodes.values():
            if other.inputs == (source,) and 1 < same_size_pool(other) < side:
                source, side = other.name, side - same_size_pool(other) + 1
        return replace(node, op=MaxPool(Window.square(side, 1, side // 2, side // 2)), inputs=(source,))
    return node


def concat_in_place(node: Node, earlier: Earlier) -> Node:
    """Each part of a concat is written straight into it. A part that already lives elsewhere gets a copy."""
    if not isinstance(node.op, Concat):
        return node
    parts = []
    for index, name in enumerate(node.inputs):
        part = earlier.nodes[name]
        if name in earlier.joined or isinstance(part.op, Slice | Constant):
            part = earlier.add(Node(f"{node.name}/copy{index}", Copy(), (name,), part.shape))
        earlier.joined.add(part.name)
        parts.append(part.name)
    return replace(node, inputs=tuple(parts))


Rule = Callable[[Node, Earlier], Node]
_FUSIONS: tuple[Rule, ...] = (
    fold_batch_norm, fold_constant, merge_sums, fuse_activation, fold_taken_channels, fuse_residual, fold_focus,
    cascade_pools,
)  # fmt: skip
REWRITES = (*_FUSIONS, concat_in_place)
CPU_REWRITES = (*_FUSIONS, unfold_stem, convolve_before_upsampling, concat_in_place)


def rewrite(graph: Graph, rules: Sequence[Rule] = REWRITES) -> Graph:
    for rule in rules:
        earlier = Earlier(graph)
        for node in graph.nodes.values():
            earlier.nodes[node.name] = rule(node, earlier)
        graph = Graph.of(earlier.nodes.values(), graph.outputs)
    return graph
