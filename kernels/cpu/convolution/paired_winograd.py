"""Winograd convolution whose matrix products go through `inner_product.py`."""

import numpy as np

from minidet.kernels.cpu.convolution.inner_product import ROWS, WIDTH
from minidet.kernels.cpu.convolution.matmul import bare_epilogue
from minidet.kernels.cpu.convolution.packing import K_BLOCK, PANEL, folded_weights, k_blocks
from minidet.kernels.cpu.convolution.paired_weights import PairedWeights, balancing_factors
from minidet.kernels.cpu.convolution.winograd import Batch, Tiling, Transformed, Winograd
from minidet.kernels.cpu.runtime.workspace import Constants, Job, Workspace, after
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.records import Array
from minidet.kernels.records.activations import ActivationKind
from minidet.kernels.records.layers import Filters


def prepare_paired_winograd(constants: Constants, filters: Filters, tiling: Tiling) -> Winograd:
    """With the inner product, unless it would lose digits with these weights."""
    if (factors := balancing_factors(folded_weights(filters))) is None:
        return Winograd(constants, filters, tiling)
    return PairedWinograd(constants, filters, tiling, factors)


class PairedWinograd(Winograd):
    """Channels must fill whole vectors, so that a tile's parts are one run of terms, and every point needs a part."""

    panel_width = 8 * WIDTH  # each panel packs the inputs again

    def __init__(self, constants: Constants, filters: Filters, tiling: Tiling, factors: Array):
        self._factors = factors
        super().__init__(constants, filters, tiling)
        self.algorithm, self.rows, self.chunk = f"{tiling.name}, inner product", ROWS // 2, 5 * ROWS

    def _pack(self, constants: Constants, filters: Filters) -> None:
        factors = np.tile(self._factors, len(self.parts))
        self._blocks: list[tuple[Batch, int, PairedWeights]] = []  # each with its first term
        for batch in self.batches:
            for low, high in batch.runs:
                for *_, first, last in k_blocks(1, (high - low) * self.part_step, K_BLOCK, LANES):
                    weights = PairedWeights(constants, factors[first:last], self.filters, batch.points)
                    self._blocks.append((batch, low * self.part_step + first, weights))
        for first in range(0, self.filters, PANEL):
            u = self._transformed(filters, first).reshape(self.points, self.depth, -1)
            for batch, term, weights in self._blocks:
                weights.fill(u[batch.first : batch.first + batch.points, term : term + weights.terms], first)

    def _products(self, workspace: Workspace, v: Transformed, m: Transformed, first: int, scratch: int) -> Job:
        job, previous = Job(), None
        for batch, term, weights in self._blocks:
            job.append(weights.multiply(
                workspace, ActivationKind.RELU, first, m.step, v.last - v.first, scratch,
                x=after(v.address, batch.first * v.stride + term), x_step=v.step, x_stride=v.stride, y_stride=m.stride,
                **bare_epilogue(workspace, after(m.address, batch.first * m.stride), m.step, batch is previous),
            ))  # fmt: skip
            previous = batch
        return job
