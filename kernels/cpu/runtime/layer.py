"""Layers that can produce any band of their output rows, and chains of them that never leave the cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

from minidet.kernels.cpu.runtime.workspace import (
    CACHE_BYTES,
    FLOAT_BYTES,
    SCRATCH,
    Job,
    Phase,
    Workspace,
    ceil_div,
    cut,
    round_up,
)
from minidet.kernels.records.layers import POINTWISE, Window
from minidet.kernels.records.views import ALL_ROWS, NO_VIEW, View

# Summed over two cores that share no cache, as on many servers. Chaining costs little where they do share one.
MEETING_CYCLES = 8000  # at the end of a phase
FOREIGN_CYCLES = 3  # to read a value that the other has written


class Layer(ABC):
    """Holds packed weights and nothing that depends on the input's size, so one serves every size and thread."""

    algorithm: str
    granule = 1  # bands start at multiples of this many rows
    weight_bytes = 0

    def __init__(self, window: Window, cycles_per_pixel: float):
        self.window, self.cycles_per_pixel = window, cycles_per_pixel

    @property
    def halo(self) -> int:
        """The rows of x that two neighbouring bands both read."""
        return max(0, self.window.span[0] - self.window.stride_y)

    @abstractmethod
    def band(self, workspace: Workspace, x: View, y: View, residual: View, first: int, last: int, scratch: int) -> Job:
        """The calls that write rows first to last of y, using memory from `scratch` up."""

    def rows_read(self, first: int, last: int) -> tuple[int, int]:
        """The rows of x whose values reach that band."""
        return self.window.rows_read(first, last)

    def phases(self, workspace: Workspace, x: View, y: View, residual: View) -> list[Phase]:
        bands = workspace.share(y.height, y.pixels * self.cycles_per_pixel, self.granule)
        return [[self.band(workspace, x, y, residual, first, last, SCRATCH) for first, last in bands]]


def pays_to_chain(layers: Sequence[Layer], between: Sequence[tuple[int, int, int]], threads: int) -> bool:
    """Whether the last layer should join the others. `between` holds the (C,H,W) of the maps that they pass on."""
    rows, recomputed, cycles = 0, 0.0, 0.0  # what two neighbouring jobs both compute: rows, a share, and its time
    for (writer, reader), (_, height, width) in [*zip(pairwise(layers), between, strict=True)][::-1]:
        added = reader.halo + writer.granule - 1
        rows = rows * reader.window.stride_y + added
        recomputed, cycles = recomputed + added / height, cycles + rows * width * writer.cycles_per_pixel
    (channels, height, width), weight_bytes = between[-1], sum(layer.weight_bytes for layer in layers)
    if FLOAT_BYTES * channels * height * width > CACHE_BYTES // 2 * threads:  # the map would leave the cache
        return weight_bytes < CACHE_BYTES * 0.7 and recomputed * threads < 0.1
    # A small map stays there anyway, but the threads are spared a meeting, and reading each other's rows.
    spared = MEETING_CYCLES + FOREIGN_CYCLES * layers[-1].halo * width * channels
    return threads > 1 and weight_bytes < CACHE_BYTES / 5 and cycles < spared


def chain(workspace: Workspace, layers: Sequence[Layer], maps: Sequence[View], residual: View) -> Phase:
    """Runs layers[i] from maps[i] to maps[i + 1], a few rows at a time. Only the two ends are in main memory.

    A map between two layers is a ring of rows. With a ring of 4, and a 3x3 reader that makes 2 rows at a time:

        place in the ring     0  1  2  3
        for rows 1 and 2      0  1  2  3
        for rows 3 and 4      4  5  2  3      rows 2 and 3 stay, and the writer adds only 4 and 5
    """
    y, granule = maps[-1], layers[-1].granule
    row_bytes = sum(view.nbytes for view in maps[1:-1]) / y.height
    room = max(CACHE_BYTES - sum(layer.weight_bytes for layer in layers), CACHE_BYTES // 2)
    rows = round_up(max(1, int(room / 2 / row_bytes)), granule)
    # Each job recomputes the rows that it shares with its neighbours, so jobs are kept tall.
    per_thread = max(1, min(4, y.height // (24 * workspace.threads))) if workspace.threads > 1 else 1
    phase = []
    for top, bottom in cut(y.height, workspace.threads * per_thread, granule):
        bands = [(top + first, top + last) for first, last in cut(bottom - top, ceil_div(bottom - top, rows), granule)]
        phase.append(_slide(workspace, layers, maps, residual, bands))
    return phase


def _slide(
    workspace: Workspace, layers: Sequence[Layer], maps: Sequence[View], residual: View, bands: list[tuple[int, int]]
) -> Job:
    needs = [bands]  # for each layer, the rows of its output that each band needs
    for index in range(len(layers) - 1, 0, -1):
        read, unit = [layers[index].rows_read(*band) for band in needs[0]], layers[index - 1].granule
        needs.insert(0, [(max(0, a) // unit * unit, min(maps[index].height, round_up(b, unit))) for a, b in read])
    views, free = [*maps], SCRATCH
    for index, view in enumerate(maps[1:-1]):
        ring = round_up(max(1, *(last - first for first, last in needs[index])), layers[index].granule)
        views[index + 1] = View(free, view.height, view.width, view.channels, view.channels, ring)
        free = workspace.reserve(free, ring * view.width * view.channels)
    job: Job = []
    made = [0] * len(layers)  # each layer's next row
    for band in zip(*needs, strict=True):
        for index, layer in enumerate(layers):
            x, y, skip = views[index], views[index + 1], residual if layer is layers[-1] else NO_VIEW
            first, last = max(band[index][0], made[index]), band[index][1]
            made[index] = last
            while first < last:
                # Kernels write rows that follow one another in memory, and a pointwise one also reads them so.
                end = min(last, round_up(first + 1, y.ring))
                if layer.window == POINTWISE:
                    end = min(end, round_up(first + 1, x.ring))
                job += layer.band(workspace, x, _unwound(y, first), skip, first, end, free)
                first = end
    return job


def _unwound(view: View, row: int) -> View:
    """A plain view in which this row, and those after it up to the ring's end, lie where they do in the ring."""
    laps = row // view.ring * view.ring * view.width * view.step * view.dtype.itemsize
    return View(view.address - laps, view.height, view.width, view.channels, view.step, ALL_ROWS)
