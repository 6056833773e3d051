"""Softmax over planes. A vector holds neighbouring pixels, so no lanes need summing."""

from math import inf

from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.runtime.workspace import SCRATCH, Phase, Workspace
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.vectors import load, maximum, splat, store
from minidet.kernels.cpu.softmax import share_of
from minidet.kernels.records.views import View


@kernel
def softmax_planes() -> Function:
    """y (planes, count) = the softmax of x down its columns, with planes `step` apart. `room` holds a vector each."""

    def run(x: Floats, y: Floats, step: int, planes: int, count: int, room: Floats) -> None:
        for first in range(0, count, LANES):
            largest, total = splat(-inf), splat(0)
            for plane in range(planes):
                logits = load(x + (plane * step + first), count - first)
                store(room + plane * LANES, logits)
                largest = maximum(logits, largest)
            for plane in range(planes):
                shares = share_of(load(room + plane * LANES) - largest)
                store(room + plane * LANES, shares)
                total = total + shares
            inverse = splat(1) / total
            for plane in range(planes):
                store(y + (plane * step + first), load(room + plane * LANES) * inverse, count - first)

    return run


def channel_softmax(workspace: Workspace, x: View, y: View, groups: int) -> Phase:
    pixels, planes = x.width * x.channels, x.height // groups
    workspace.reserve(SCRATCH, planes * LANES)
    return [
        [softmax_planes().bind(
            x=x.at(plane, 0, first), y=y.at(plane, 0, first), step=pixels, planes=planes, count=last - first,
            room=SCRATCH,
        ) for plane in range(0, x.height, planes)]
        for first, last in workspace.share(pixels, pixels * x.height / 2, LANES)
    ]  # fmt: skip
