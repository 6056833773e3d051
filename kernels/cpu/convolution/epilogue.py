"""What happens to a tile of sums on its way to memory: the activation, then the residual."""

from typing import Any

from minidet.kernels.cpu.activations import APPLIES, CAP, SLOPE, activate
from minidet.kernels.cpu.simd.llvm import Value, branch, unrolled
from minidet.kernels.cpu.simd.vectors import Tile, each, load_like, store_tile


@unrolled
def activated(sums: Tile, kind: int, activation: Any) -> Any:
    settings = [activation[SLOPE], activation[CAP]]
    return branch(activation[APPLIES] > 0, lambda: each(lambda x: activate(x, kind, settings), sums), lambda: sums)


@unrolled
def finish(
    sums: Tile,
    kind: int,
    activation: Any,
    residual: Any,
    residual_step: Any,
    y: Any,
    y_step: Any,
    rows: Any,
    count: Any,
) -> None:
    """y (rows, count) = activation(sums) + residual. With no residual, its step is 0."""
    values = activated(sums, kind, activation)
    result = branch(
        residual_step > 0,
        lambda: each(Value.__add__, values, load_like(values, residual, residual_step, rows)),
        lambda: values,
    )
    store_tile(y, result, y_step, rows, count)
