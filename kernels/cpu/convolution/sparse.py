"""A few convolutions in a row, computed only at chosen cells of the last.

Going backwards, each 3x3 layer needs one more ring of neighbours. Going forwards, the windows of the needed cells
are copied into rows, which the matrix kernel multiplies.
"""

from collections.abc import Sequence

import numpy as np

from minidet.kernels.cpu.convolution.direct import Direct
from minidet.kernels.cpu.runtime.compiler import Floats, Function, Ints, kernel, run_now
from minidet.kernels.cpu.runtime.layer import Layer
from minidet.kernels.cpu.runtime.workspace import Workspace, empty
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.vectors import load, splat, store
from minidet.kernels.records import Array
from minidet.kernels.records.views import View

SHARE = 0.04  # a cell with its neighbours, and without Winograd, costs as much as 25 of the whole map's
START_CYCLES = 700_000  # for the Python here, and for weights that are not in the cache


@kernel
def with_neighbours() -> Function:
    """Lists every cell within `reach` of cells (count,) in `found`, and returns how many there are.

    rows (height * width,) comes as -1 throughout, and gets each listed cell's place in the list.
    """

    def run(cells: Ints, count: int, height: int, width: int, reach: int, rows: Ints, found: Ints) -> int:
        listed = 0
        for index in range(count):
            row, column = cells[index] // width, cells[index] % width
            for i in range(max(0, row - reach), min(height, row + reach + 1)):
                for cell in range(i * width + max(0, column - reach), i * width + min(width, column + reach + 1)):
                    if rows[cell] < 0:
                        rows[cell], found[listed] = listed, cell
                        listed += 1
        return listed

    return run


@kernel
def gather_windows(listed: int) -> Function:
    """y (count, side, side, channels) = the windows round cells (count,), with zeros outside the map.

    x is the whole map or, if `listed`, only some cells of it, with each one's place in rows (height * width,).
    """

    def run(
        x: Floats, x_step: int, rows: Ints, height: int, width: int, channels: int, cells: Ints, count: int, reach: int,
        y: Floats,
    ) -> None:  # fmt: skip
        for index in range(count):
            row, column = cells[index] // width, cells[index] % width
            for i in range(row - reach, row + reach + 1):
                for j in range(column - reach, column + reach + 1):
                    inside = 0 <= i < height and 0 <= j < width
                    source = x + (rows[i * width + j] if listed and inside else i * width + j) * x_step
                    for c in range(0, channels, LANES):
                        store(y + c, load(source + c) if inside else splat(0))
                    y += channels

    return run


def most_cells(layers: Sequence[Layer], pixels: int) -> int:
    """Up to how many cells `convolve_at` is quicker than running these layers on the whole map."""
    return max(0, int(SHARE * (pixels - START_CYCLES / sum(layer.cycles_per_pixel for layer in layers))))


def convolve_at(workspace: Workspace, layers: Sequence[Direct], x: View, cells: Array) -> Array:
    """The last layer's values (cells, filters), for cells that are numbered row by row."""
    size = {"height": x.height, "width": x.width}
    needed: list[tuple[Array, Array | None]] = [(cells, None)]  # each layer's cells, and their places in that list
    for layer in layers[:0:-1]:
        rows, found, later = np.full(x.pixels, -1), np.empty(x.pixels, np.int64), needed[0][0]
        count = with_neighbours().run(
            cells=later, count=len(later), **size, reach=layer.window.top, rows=rows, found=found
        )
        needed.insert(0, (found[:count], rows))
    values: Array | int = x.address
    step, places = x.step, None
    for layer, (own, own_places) in zip(layers, needed, strict=True):
        windows = empty((len(own), layer.window.height, layer.window.width * layer.channels))
        gather_windows(places is not None).run(
            x=values, x_step=step, rows=places, **size, channels=layer.channels, cells=own, count=len(own),
            reach=layer.window.top, y=windows,
        )  # fmt: skip
        values = y = empty((len(own), layer.per_group))
        starts = np.arange(len(own)) * windows[0].size
        run_now(layer.on_windows(workspace, windows, starts, y))
        step, places = layer.per_group, own_places
    return y
