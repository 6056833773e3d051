"""The Numba back end: decides once how every layer runs, then replays those calls for each image."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import assert_never

import numpy as np

from minidet.engine import graph as ops
from minidet.engine import memory, on_demand
from minidet.engine.backends import Program, Step, joined_candidates, timed
from minidet.engine.backends.cpu_network import CpuNetwork
from minidet.engine.graph import Graph, Node
from minidet.kernels.cpu import (
    attention,
    decode,
    elementwise,
    normalisation,
    pooling,
    preprocess,
    resample,
    shuffle,
    softmax,
    transpose,
)
from minidet.kernels.cpu.convolution.sparse import convolve_at, most_cells
from minidet.kernels.cpu.runtime.layer import chain, pays_to_chain
from minidet.kernels.cpu.runtime.schedule import MOST_ARRAYS, Schedule
from minidet.kernels.cpu.runtime.workspace import (
    Phase,
    Workspace,
    argument,
    as_array,
    empty,
    working_memory,
)
from minidet.kernels.records import Array
from minidet.kernels.records.heads import Head, Query
from minidet.kernels.records.resizing import Placement
from minidet.kernels.records.views import NO_VIEW, View


class CpuProgram(Program):
    def __init__(self, network: CpuNetwork, threads: int, in_place: bool = False, lender: "CpuProgram | None" = None):
        """`in_place` works on the caller's own channels-last arrays. `lender` shares its working memory."""
        self._network, self._layers, self._branches = network, network.layers, network.branches
        self.graph = graph = network.graph
        self._threads, workspace = threads, Workspace(threads)
        groups = self._groups()
        self._unstored = {node.name for group in groups for node in group[:-1]}
        ends = [(name, argument(index)) for index, name in enumerate([*graph.inputs, *graph.outputs][:MOST_ARRAYS])]
        lent = dict(ends) if in_place else {}
        for node in graph.nodes.values():
            if isinstance(node.op, ops.Constant):
                lent[node.name] = workspace.keep(node.op.values.transpose(1, 2, 0))
        views, size = memory.plan(graph, groups, self._unstored, lent=lent, threads=threads)
        self._arena: Array = working_memory(size, lender._arena if lender else None)
        start, homes = self._arena.ctypes.data, memory.homes(graph)
        self._views = {name: x if homes[name][0] in lent else x.moved(start + x.address) for name, x in views.items()}
        self.steps = [Step(tuple(group), self._algorithm(group)) for group in groups]
        given = [] if in_place else [(self._views[name], address) for name, address in ends]
        entering = [transpose.from_planes(workspace, *pair) for pair in given[: len(graph.inputs)]]
        leaving = [transpose.to_planes(workspace, *pair) for pair in given[len(graph.inputs) :]]
        stages = [entering, *(self._phases(workspace, group) for group in groups), leaving]
        self._starts = list(accumulate(map(len, stages)))  # each step's first phase, then leaving's, then the end
        self._phases_of = {group[0].name: span for group, span in zip(groups, pairwise(self._starts), strict=False)}
        self._workspace = workspace
        self._general = [
            (first, group[0]) for first, group in zip(self._starts, groups, strict=False) if _is_general(group)
        ]
        phases = [phase for stage in stages for phase in stage]
        self.schedule = Schedule(phases, workspace, lender._largest_scratch if lender else None)
        self._largest_scratch: Array = self.schedule.scratch  # that this program, or any that borrows, has needed
        if lender:
            lender._largest_scratch = self._largest_scratch
        self._placer = lru_cache(8)(partial(_placer, threads, self._views[graph.input.name], self.schedule.scratch))

    def resized(self, graph: Graph) -> "CpuProgram":
        return CpuProgram(CpuNetwork(graph, self._network.weights), self._threads, lender=self)

    def spare(self) -> "CpuProgram":
        return CpuProgram(self._network, threads=1)

    def _groups(self) -> list[list[Node]]:
        """The nodes that run as one step: a chain of layers, or one alone."""
        groups: list[list[Node]] = []
        readers = self.graph.readers()
        for node in memory.computed(self.graph):
            group = groups[-1] if groups and groups[-1][-1].name == node.inputs[0] else []
            if group and readers[node.inputs[0]] == 1 and self._chains(group, node):
                group.append(node)
            else:
                groups.append([node])
        return groups

    def _chains(self, group: list[Node], node: Node) -> bool:
        members = [*group, node]
        if len(group[-1].inputs) > 1 or any(m.name not in self._layers for m in members):
            return False
        layers = [self._layers[member.name] for member in members]
        return pays_to_chain(layers, [member.shape for member in group], self._threads)

    def _algorithm(self, group: list[Node]) -> str:
        return " + ".join(self._layers[n.name].algorithm if n.name in self._layers else n.kind for n in group)

    def _phases(self, workspace: Workspace, group: list[Node]) -> list[Phase]:
        node = group[-1]
        inputs, y = [self._views[name] for name in node.inputs], self._views[node.name]
        x, second = [*inputs, NO_VIEW][:2]
        if len(group) > 1:
            maps = [self._views[name] for name in (group[0].inputs[0], *(member.name for member in group))]
            return [chain(workspace, [self._layers[member.name] for member in group], maps, second)]
        if node.name in self._layers:
            return self._layers[node.name].phases(workspace, x, y, second)
        match op := node.op:
            case ops.LayerNorm():
                return [normalisation.layer_norm(workspace, x, y, op.gamma, op.beta, op.eps)]
            case ops.GroupNorm():
                return normalisation.group_norm(workspace, x, y, op.groups, op.gamma, op.beta, op.eps)
            case ops.Sum(factors, activation):
                return [elementwise.weighted_sum(workspace, inputs, y, factors, activation)]
            case ops.Binary(operator, activation):
                return [elementwise.binary(workspace, operator, x, second, y, activation)]
            case ops.Softmax(groups):
                return [softmax.channel_softmax(workspace, x, y, groups)]
            case ops.SoftmaxPool():
                return softmax.softmax_pool(workspace, x, second, y)
            case ops.Blend():
                return [softmax.blend(workspace, x, inputs[1:], y)]
            case ops.Attention(heads, scale, areas):
                return [attention.attention(workspace, x, second, inputs[2], y, heads, scale, areas)]
            case ops.GlobalPool(kind):
                return [pooling.global_pool(workspace, x, y, kind)]
            case ops.ChannelPool(kind):
                return [pooling.channel_pool(workspace, x, y, kind)]
            case ops.Upsample(factor):
                return [resample.upsample(workspace, x, y, factor)]
            case ops.Resample(down, across):
                return [resample.resample(workspace, x, y, down, across)]
            case ops.Rearrange(sources, down):
                return [shuffle.rearrange(workspace, x, y, sources, down)]
            case ops.Copy():
                return [resample.copy(workspace, x, y)]
            case ops.General():
                return [[[]]]  # an empty phase holds its place, and `_run` calls it
            case (
                ops.Conv() | ops.MaxPool() | ops.Input() | ops.Constant() | ops.Concat() | ops.Slice() | ops.BatchNorm()
            ):
                raise AssertionError(f"{node.name} is a layer, or takes no work once the graph is rewritten")
            case _:
                assert_never(op)

    def _run(self, first: int, last: int, *arrays: Array) -> None:
        """Phases first to last: stretches of kernels, with the general nodes between them."""
        for phase, node in self._general:
            if first <= phase < last:
                if first < phase:
                    self.schedule.run(*arrays, phases=(first, phase))
                self._call(node)
                first = phase + 1
        if first < last:
            self.schedule.run(*arrays, phases=(first, last))

    def _call(self, node: Node) -> None:
        assert isinstance(node.op, ops.General)
        with np.errstate(all="ignore"):
            result = node.op.function(*(self.peek(name) for name in node.inputs))
        as_array(self._views[node.name], writable=True)[...] = result

    def forward(self, *inputs: Array) -> list[Array]:
        outputs = [empty((len(inputs[0]), *self.graph.nodes[name].shape)) for name in self.graph.outputs]
        for arrays in zip(*inputs, *outputs, strict=True):
            self._run(0, self._starts[-1], *arrays[:MOST_ARRAYS])
            for name, y in zip(self.graph.outputs[MOST_ARRAYS - len(inputs) :], arrays[MOST_ARRAYS:], strict=True):
                y[...] = self.peek(name)[0]  # only `tensors` asks for so many
        return outputs

    def detect(self, picture: Array, how: Placement, query: Query, speed: dict[str, float]) -> Array:
        with timed(speed, "preprocess"):
            if not picture[0].flags.c_contiguous:  # rows may lie anywhere, as those of a crop do
                picture = np.ascontiguousarray(picture)
            layout = (picture.strides[0], picture[0].size, picture.ndim == 2)
            self._placer(*layout, how).run(picture)
        heads = dict(zip(self.graph.outputs, query.heads, strict=False))
        with timed(speed, "inference"):
            first_branch = next((self._phases_of[branch.nodes[0].name][0] for branch in self._branches.values()), None)
            self._run(self._starts[0], self._starts[-2] if first_branch is None else first_branch)
            sparse = {
                name: self._run_branch(branch, heads.get(name), query.conf) for name, branch in self._branches.items()
            }
        with timed(speed, "postprocess"):
            levels = []
            for name, head in heads.items():
                finite = decode.all_finite(self._views[name]) if sparse.get(name) is None else sparse[name]
                levels.append(decode.decode(self._views[name], head, query.conf, query.multi_label) if finite else None)
            return joined_candidates(levels)

    def _run_branch(self, branch: on_demand.Branch, head: Head | None, conf: float) -> bool | None:
        """If few cells pass, only at those, and then it returns whether the output is finite where it was computed."""
        gate, cells = self._views[branch.gate.name], None
        if head and branch.suits(head):
            most = most_cells([self._layers[node.name] for node in branch.nodes], gate.pixels)
            cells = decode.passing_cells(gate, head, conf, most)
        if cells is None:
            spans = [self._phases_of[node.name] for node in branch.nodes if node.name in self._phases_of]
            self._run(spans[0][0], spans[-1][1])
            return None
        if len(cells):
            x, y = self._views[branch.nodes[0].inputs[0]], self._views[branch.nodes[-1].name]
            layers = [self._network.weights.plain_layer(self._layers[node.name], node) for node in branch.nodes]
            values = convolve_at(self._workspace, layers, x, cells)
            as_array(y, writable=True)[0, :, cells // y.width, cells % y.width] = values
            if not np.isfinite(values).all():
                return False
        return all(decode.all_finite(self._views[part.name]) for part in branch.others)

    def load_input(self, x: Array) -> None:
        self._run(0, self._starts[0], x)

    def run(self) -> None:
        self._run(self._starts[0], self._starts[-2])

    def read(self, name: str) -> Array:
        return self.peek(name).copy("K")

    def peek(self, name: str) -> Array:
        return as_array(self._views[name], writable=False)

    def trace(self) -> Iterator[list[str]]:
        for step, (first, last) in zip(self.steps, pairwise(self._starts), strict=False):
            self._run(first, last)
            yield [node.name for node in step.nodes if node.name not in self._unstored]

    def time_steps(self) -> list[float]:
        first, seconds = self._starts[0], [0.0] * self._starts[0]
        for phase, node in self._general:
            seconds += self.schedule.timed((first, phase))
            started = time.perf_counter()
            self._call(node)
            seconds.append(time.perf_counter() - started)
            first = phase + 1
        seconds += self.schedule.timed((first, self._starts[-2]))
        return [sum(seconds[a:b]) for a, b in pairwise(self._starts[:-1])]

    def poison(self) -> None:
        self._arena.fill(0xFF)  # four such bytes are a NaN
        self.schedule.scratch.fill(0xFF)


def _is_general(group: Sequence[Node]) -> bool:
    return isinstance(group[0].op, ops.General)


def _placer(threads: int, y: View, scratch: Array, row_bytes: int, length: int, grey: bool, how: Placement) -> Schedule:
    workspace = Workspace(threads)
    return Schedule([preprocess.place(workspace, argument(0), row_bytes, length, grey, how, y)], workspace, scratch)
