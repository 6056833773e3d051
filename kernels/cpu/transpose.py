"""Between PyTorch's planes (C, pixels) and our channels-last maps (pixels, C)."""

from typing import Any

from minidet.kernels.cpu.runtime.compiler import Floats, Function, kernel
from minidet.kernels.cpu.runtime.workspace import Phase, Workspace, after
from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import Value, branch, unrolled
from minidet.kernels.cpu.simd.vectors import Tile, load, minimum, store_tile
from minidet.kernels.records.views import View

BLOCK = 256  # the side of a square that stays in the cache


def transposed(lines: list[Value]) -> Tile:
    """Interleaving the upper lines with the lower, once for each bit of a lane's number, swaps lines and lanes."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(lines, lines[LANES // 2 :], strict=False)
        lines = [llvm.interleave(a, b, half) for a, b in pairs for half in (0, 1)]
    return [[line] for line in lines]


def load_square(x: Any, x_step: Any, lines: Any, lanes: Any) -> Any:
    """Lines past the last repeat it. The user's own arrays have no slack to stray into."""
    starts = [x + minimum(line, lines - 1) * x_step for line in range(LANES)]
    return branch(
        lanes < LANES, lambda: [load(start, lanes) for start in starts], lambda: [load(start) for start in starts]
    )


@unrolled
def _transpose_square(x: Any, x_step: Any, y: Any, y_step: Any, rows: Any, columns: Any) -> None:
    store_tile(y, transposed(load_square(x, x_step, columns, rows)), y_step, rows, columns)


@kernel
def transpose(fixed_columns: int) -> Function:
    """x (columns, rows) to y (rows, columns). With three columns fixed, LLVM turns the plain loop into shuffles."""

    def run(x: Floats, x_step: int, y: Floats, y_step: int, rows: int, columns: int) -> None:
        if fixed_columns:
            for row in range(rows):
                for column in range(fixed_columns):
                    y[row * fixed_columns + column] = x[column * x_step + row]
            return
        for top in range(0, rows, BLOCK):
            for left in range(0, columns, BLOCK):
                for row in range(top, min(top + BLOCK, rows), LANES):
                    for column in range(left, min(left + BLOCK, columns), LANES):
                        source, target = x + (column * x_step + row), y + (row * y_step + column)
                        _transpose_square(source, x_step, target, y_step, rows - row, columns - column)

    return run


def from_planes(workspace: Workspace, y: View, planes: int) -> Phase:
    return [
        [transpose(3 if y.step == y.channels == 3 else 0).bind(
            x=after(planes, first), x_step=y.pixels, y=y.at(0, first), y_step=y.step,
            rows=last - first, columns=y.channels
        )]
        for first, last in workspace.share(y.pixels, y.pixels * y.channels, 16)
    ]  # fmt: skip


def to_planes(workspace: Workspace, x: View, planes: int) -> Phase:
    return [
        [transpose(0).bind(
            x=x.at(0, first), x_step=x.step, y=after(planes, first), y_step=x.pixels,
            rows=x.channels, columns=last - first
        )]
        for first, last in workspace.share(x.pixels, x.pixels * x.channels, 16)
    ]  # fmt: skip
