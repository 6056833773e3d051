"""A light block on the caller's NCHW arrays as they lie. `kernels/cpu/planar/` says how a `View` describes planes."""

from minidet.engine import graph as ops
from minidet.engine import memory
from minidet.engine.backends.cpu import CpuProgram
from minidet.engine.graph import Node
from minidet.kernels.cpu import elementwise, pooling, shuffle
from minidet.kernels.cpu.planar import normalisation, softmax, windows
from minidet.kernels.cpu.planar.windows import as_rows
from minidet.kernels.cpu.runtime.workspace import Phase, Workspace, after
from minidet.kernels.records.activations import LINEAR
from minidet.kernels.records.resizing import Taps
from minidet.kernels.records.views import View


class NeedsTransposing(Exception):
    pass


class PlanarProgram(CpuProgram):
    """Raises `NeedsTransposing` unless every node is quicker on planes."""

    def _groups(self) -> list[list[Node]]:
        return [[node] for node in memory.computed(self.graph)]

    def _planes(self, name: str) -> View:
        node, (owner, channel) = self.graph.nodes[name], memory.homes(self.graph)[name]
        if isinstance(node.op, ops.Constant) and 1 not in (node.channels, self._views[name].pixels):
            raise NeedsTransposing
        address = after(self._views[owner].address, channel * self._views[owner].pixels)
        return View(address, *node.shape, step=node.size[1])

    def _phases(self, workspace: Workspace, group: list[Node]) -> list[Phase]:
        (node,) = group
        # Maps of one pixel lie alike in both orders, so any kernel serves, except on the inputs, which have no slack.
        if all(self._views[name].pixels == 1 and name not in self.graph.inputs for name in (node.name, *node.inputs)):
            return super()._phases(workspace, group)
        if (phase := self._on_planes(workspace, node)) is None:
            raise NeedsTransposing
        return [phase]

    def _on_planes(self, workspace: Workspace, node: Node) -> Phase | None:
        y, *inputs = map(self._planes, (node.name, *node.inputs))
        x = inputs[0]
        match op := node.op:
            case ops.Sum(factors, activation):
                y, *inputs = _with_long_rows(y, *inputs)
                return elementwise.weighted_sum(workspace, inputs, y, factors, activation)
            case ops.Binary(operator, activation):
                y, a, b = _with_long_rows(y, *inputs)
                return elementwise.binary(workspace, operator, a, b, y, activation)
            case ops.GlobalPool(kind):
                return pooling.channel_pool(workspace, as_rows(x), y, kind)
            case ops.Resample(down, across) if y.channels == 1 and _is_mean(across, x.channels):
                if down.keeps(x.width):
                    return pooling.channel_pool(workspace, x, y, "mean")
                if y.width == 1 and _is_mean(down, x.width):
                    return pooling.channel_pool(workspace, as_rows(x), y, "mean")
            case ops.Resample(down, across):
                return windows.resample(workspace, x, y, down, across)
            case ops.GroupNorm():
                return normalisation.group_norm(workspace, x, y, op.groups, op.gamma, op.beta, op.eps)
            case ops.Softmax(groups):
                return softmax.channel_softmax(workspace, x, y, groups)
            case ops.Conv(filters) if filters.depthwise and len(inputs) == 1:
                return windows.depthwise(workspace, x, y, filters)
            case ops.MaxPool(window, zero_padded=False):
                return windows.max_pool(workspace, x, y, window)
            case ops.Upsample(factor):
                return windows.upsample(workspace, x, y, factor)
            case ops.Rearrange(sources, down) if order := shuffle.Focus.order_of(sources, down, x.height):
                return windows.focus(workspace, x, y, order)
            case ops.Copy():
                return elementwise.weighted_sum(workspace, [x], y, [1], LINEAR)
        return None


def _with_long_rows(whole: View, *others: View) -> list[View]:
    """Each plane as one row, where that spreads a channel's one value in fewer steps."""
    sizes, maps = {x.width * x.channels for x in others}, [whole, *others]
    return [*map(as_rows, maps)] if 1 in sizes and sizes <= {1, whole.width * whole.channels} else maps


def _is_mean(taps: Taps, sources: int) -> bool:
    return taps.weights.shape == (1, sources) and bool((taps.weights == 1 / sources).all())
