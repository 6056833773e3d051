"""Lays weights out in the order in which the matrix kernel reads them."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.runtime.workspace import Constants, ceil_div, cut, empty
from minidet.kernels.cpu.simd.isa import HAS_FLOAT16, ISA, LANES
from minidet.kernels.cpu.simd.llvm import HALF, unrolled
from minidet.kernels.cpu.simd.vectors import each, flushed, load, store_tile
from minidet.kernels.cpu.transpose import load_square, transposed
from minidet.kernels.records import Array
from minidet.kernels.records.layers import Filters

PANEL = ISA.columns * LANES  # filters in one register tile
K_BLOCK = 768  # terms summed in one go: their weights stay in L2, and rounding errors stay short


class Form(IntEnum):
    """What a lane of packed weights holds."""

    PLAIN = 0  # one term of one filter
    BFLOAT16 = 1  # two terms of one filter
    NARROW = 2  # one term, beside the same filter's next. A few filters then fill their vectors, and share each load.


class Block(NamedTuple):
    """A share of a sum's terms: `length` of them from `offset` on, in each of `runs` runs from `run` on."""

    run: int
    runs: int
    offset: int
    length: int
    weights: int  # the address of theirs
    columns: int = 1  # vectors across them
    form: Form = Form.PLAIN
    row: int = 0  # the window's row, where each has runs of its own


@unrolled
def _fold_square(
    weights: Any, first: Any, scales: Any, filters: Any, terms: Any, term: Any, y: Any, float16: int
) -> None:
    """Dead channels become 0, since subnormal products are slow."""
    source = weights.viewed(HALF.as_pointer()) if float16 else weights
    square = transposed(load_square(source + (first * terms + term), terms, filters - first, terms - term))
    scale = load(scales + first, filters - first)
    folded = each(lambda values: flushed(values * scale, 1e-24), square)
    store_tile(y + (term * filters + first), folded, filters, terms - term, filters - first)


@kernel
def fold_scales(float16: int) -> Function:
    """y (terms, filters) = weights (filters, terms), transposed, times scales (filters,)."""

    def run(weights: Floats, scales: Floats, filters: int, terms: int, y: Floats) -> None:
        for term in range(0, terms, LANES):
            for first in range(0, filters, LANES):
                _fold_square(weights, first, scales, filters, terms, term, y, float16)

    return run


def folded_weights(filters: Filters, first: int = 0, last: int | None = None) -> Array:
    """float32 (KH, KW, C/groups, M), with BatchNorm's scale. Packing is most of a short run, so it has kernels too."""
    float16 = filters.weight.dtype == np.float16 and HAS_FLOAT16
    stored = np.ascontiguousarray(filters.weight[first:last], np.float16 if float16 else np.float32)
    weights, scales = empty((*stored.shape[1:], len(stored))), filters.scale[first:last].astype(np.float32)
    fold_scales(float16).run(
        weights=stored.ctypes.data, scales=scales, filters=len(stored), terms=stored[0].size, y=weights
    )
    return weights.transpose(1, 2, 0, 3)


def pack_blocks(constants: Constants, weights: Array, bfloat16: bool = False) -> list[Block]:
    """weights (products, runs, length, filters), for one panel of filters."""
    _, runs, length, filters = weights.shape
    narrow = 2 * filters <= min(3, ISA.columns) * LANES and length % 2 == 0
    form = Form.BFLOAT16 if bfloat16 else Form.NARROW if narrow else Form.PLAIN
    across = LANES // 2 if form == Form.NARROW else LANES  # filters in a vector
    if filters % across:
        weights = np.pad(weights, [(0, 0)] * 3 + [(0, -filters % across)])
    if form == Form.BFLOAT16:
        weights, length = paired(to_bfloat16(weights)), length // 2
    blocks, columns = [], ceil_div(filters, across)
    for run, last, offset, end in k_blocks(runs, length, K_BLOCK, LANES):
        part = weights[:, run:last, offset:end]
        if form == Form.NARROW:
            part = part.reshape(len(part), -1, 2, part.shape[3]).swapaxes(2, 3)
        blocks.append(Block(run, last - run, offset, end - offset, constants.keep(part), columns, form))
    return blocks


def k_blocks(runs: int, length: int, terms: int, granule: int) -> list[tuple[int, int, int, int]]:
    """Shares of about `terms` terms, each as a range of runs and a range within them."""
    within = cut(length, ceil_div(length, terms), granule)
    return [(*these, *those) for these in cut(runs, ceil_div(runs * length, terms)) for those in within]


def to_bfloat16(weights: Array) -> Array:
    """Rounded, and still float32."""
    rounded: Array = (weights.astype(np.float32).view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
    return rounded


def paired(weights: Array) -> Array:
    """(..., terms, filters) in bfloat16, with two neighbouring terms to a 32-bit word."""
    bits = weights.view(np.uint32)
    words: Array = (bits[..., ::2, :] >> 16 | bits[..., 1::2, :]).view(np.float32)
    return words
