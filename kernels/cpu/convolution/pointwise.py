"""1x1 convolution through `inner_product.py`."""

from minidet.kernels.cpu.convolution.direct import Direct, Panel, Patches
from minidet.kernels.cpu.convolution.inner_product import ROWS, WIDTH
from minidet.kernels.cpu.convolution.packing import K_BLOCK, Block, folded_weights, k_blocks
from minidet.kernels.cpu.convolution.paired_weights import PairedWeights, balancing_factors
from minidet.kernels.cpu.runtime.workspace import (
    CACHE_BYTES,
    FLOAT_BYTES,
    Constants,
    Job,
    Workspace,
    after,
    ceil_div,
    cut,
)
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.records import Array
from minidet.kernels.records.layers import Filters
from minidet.kernels.records.views import View


def prepare_pointwise(constants: Constants, filters: Filters) -> Direct:
    """The inner product, unless it would lose digits with these weights."""
    weights = folded_weights(filters)
    if (factors := balancing_factors(weights)) is None:
        return Direct(constants, filters, bfloat16=False)
    return InnerProduct(constants, filters, weights[0], factors)


class InnerProduct(Direct):
    def __init__(self, constants: Constants, filters: Filters, weights: Array, factors: Array):
        """weights (1, channels, filters)"""
        self._blocks: dict[Block, PairedWeights] = {}
        for *_, first, last in k_blocks(1, len(factors), K_BLOCK, LANES):
            paired = PairedWeights(constants, factors[first:last], weights.shape[2])
            paired.fill(weights[:, first:last])
            self._blocks[Block(0, 1, first, last - first, weights=0)] = paired
        super().__init__(constants, filters, bfloat16=False)
        self.algorithm = "inner product"

    def _pack_panels(self, constants: Constants, filters: Filters) -> list[Panel]:
        count, blocks = len(filters.weight), [*self._blocks]
        return [Panel(first, min(WIDTH, count - first), blocks) for first in range(0, count, WIDTH)]

    def _panel_shares(self, workspace: Workspace, y: View) -> list[tuple[int, int]]:
        """Every share packs all the inputs again, so there is only one for each thread."""
        return cut(len(self.panels), workspace.threads)

    def _multiply(
        self, workspace: Workspace, patches: Patches, y: View, residual: View, scratch: int, panels: list[Panel]
    ) -> Job:
        job, filters = Job(), sum(panel.filters for panel in panels)
        for block, weights in self._blocks.items():
            most = max(CACHE_BYTES // 2 // (FLOAT_BYTES * block.length), 200)
            job += [
                weights.multiply(
                    workspace, self.activation.kind, panels[0].first, filters, last - first, scratch,
                    x=after(patches.of(block), first * patches.step), x_step=patches.step, x_stride=0, y_stride=0,
                    **self._epilogue(workspace, panels[0], block, y, residual, first),
                )
                for first, last in cut(patches.pixels, ceil_div(patches.pixels, most), ROWS)
            ]  # fmt: skip
        return job
