"""GroupNorm on planes, where a group is one run of memory and stays in the cache for all three passes."""

from math import sqrt

import numpy as np

from minidet.kernels.cpu.pooling import mean_of, variance_of
from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.runtime.workspace import Phase, Workspace, after
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.vectors import load, store
from minidet.kernels.records import Array
from minidet.kernels.records.views import View


@kernel
def normalise_planes() -> Function:
    """y (groups, size, pixels) = each group of x at mean 0 and variance 1, times gamma plus beta (groups, size)."""

    def run(
        x: Floats, gamma: Floats, beta: Floats, eps: Floats, y: Floats, groups: int, size: int, pixels: int
    ) -> None:
        whole = pixels - pixels % LANES
        for group in range(groups):
            mean = mean_of(x, size * pixels, 0.0)
            inverse = 1 / sqrt(variance_of(x, size * pixels, mean) + eps[0])
            for c in range(group * size, (group + 1) * size):
                scale, shift = gamma[c] * inverse, beta[c]
                for at in range(0, whole, LANES):
                    store(y + at, (load(x + at) - mean) * scale + shift)
                store(y + whole, (load(x + whole, pixels - whole) - mean) * scale + shift, pixels - whole)
                x, y = x + pixels, y + pixels

    return run


def group_norm(workspace: Workspace, x: View, y: View, groups: int, gamma: Array, beta: Array, eps: float) -> Phase:
    size, gammas, betas = x.height // groups, workspace.keep(gamma), workspace.keep(beta)
    return [
        [normalise_planes().bind(
            x=x.at(first * size), gamma=after(gammas, first * size), beta=after(betas, first * size),
            eps=workspace.keep(np.array([eps])), y=y.at(first * size),
            groups=last - first, size=size, pixels=x.width * x.channels,
        )]
        for first, last in workspace.share(groups, x.nbytes / LANES)
    ]  # fmt: skip
