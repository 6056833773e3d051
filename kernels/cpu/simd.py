"""The vector vocabulary of the kernels. A tile is a list of rows of vectors, all held in registers."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from minidet.kernels.cpu import llvm
from minidet.kernels.cpu.isa import LANES
from minidet.kernels.cpu.llvm import FLOATS, INT64, WORDS, Value, branch, lift, select, unrolled, walk

Tile: TypeAlias = list[list[Value]]

prefetch = unrolled(llvm.prefetch_line)
sum_lanes = unrolled(llvm.sum_lanes)
load = unrolled(llvm.read_vector)


@unrolled
def splat(scalar: Any) -> Value:
    return lift(scalar, FLOATS)


@unrolled
def store(pointer: Value, vector: Value, count: Any = None) -> None:
    """Stores the first `count` lanes. Loads need no such care: every buffer ends in slack."""
    if count is None:
        llvm.write_vector(pointer, vector)
    else:
        store_tile(pointer, [[vector]], 0, 1, count)


@unrolled
def maximum(a: Any, b: Value) -> Value:
    """A NaN in b is passed on, as in `minimum`."""
    return select(b < a, a, b)


@unrolled
def minimum(a: Any, b: Value) -> Value:
    return select(b > a, a, b)


@unrolled
def floor(x: Value) -> Value:
    return llvm.intrinsic(f"llvm.floor.v{LANES}f32", FLOATS, x)


@unrolled
def exp(x: Value, sign: int = 1) -> Value:
    """e^(sign * x) = 2^n * 2^f with n whole and f from 0 to 1, to 2e-7."""
    fraction, times_two_to_the_n = llvm.split_exponent(x * (sign * math.log2(math.e)))
    series = splat(0.0018671307)
    for coefficient in (0.009017029, 0.055799914, 0.24016445, 0.69315131, 1):
        series = series * fraction + coefficient
    return times_two_to_the_n(series)


def power(x: Value, exponent: Value) -> Value:
    """For x >= 0. With x = 2^n * m and m near 1, ln m is a quick series in (m - 1) / (m + 1)."""
    whole = (x.viewed(WORDS) - 0x3F3504F3) >> 23
    mantissa = (x.viewed(WORDS) - (whole << 23)).viewed(FLOATS)
    s = (mantissa - 1) / (mantissa + 1)
    series = splat(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2):
        series = series * (s * s) + coefficient
    return select(x > 0, exp((llvm.emit("sitofp", whole, FLOATS) * math.log(2) + s * series) * exponent), x)


def root(x: Value) -> Value:
    return llvm.intrinsic(f"llvm.sqrt.v{LANES}f32", FLOATS, x)


def each(function: Callable[..., Value], *tiles: Tile) -> Tile:
    return [[function(*items) for items in zip(*rows, strict=True)] for rows in zip(*tiles, strict=True)]


@unrolled
def filled(value: Any, rows: int, columns: int) -> Tile:
    return [[splat(value)] * columns] * rows


@unrolled
def load_like(tile: Tile, pointer: Value, step: Any, rows: Any) -> Tile:
    """A tile of the same shape, with rows `step` apart. Rows past `rows` repeat the first."""
    starts = (
        select(lift(rows, INT64) > row, start, pointer) if row else start
        for row, start in zip(range(len(tile)), walk(pointer, step), strict=False)
    )
    return [[load(start + column * LANES) for column in range(len(tile[0]))] for start in starts]


def load_or_zero(pointer: Value, inside: Value) -> Value:
    return load(select(inside, pointer, llvm.zeros_address()))


def within(index: Value, size: Value) -> Value:
    return llvm.emit("icmp_unsigned", "<", index, size)  # a negative index is a huge unsigned one


@unrolled
def store_tile(pointer: Value, tile: Tile, step: Any, rows: Any, count: Any) -> None:
    """Stores the first `count` floats of the first `rows` rows, `step` apart."""
    rows, count = lift(rows, INT64), lift(count, INT64)

    def write(masked: bool) -> None:
        for row, (vectors, start) in enumerate(zip(tile, walk(pointer, step), strict=False)):
            wanted = select(rows > row, count, 0) if masked else None
            for column, vector in enumerate(vectors):
                lanes = None if wanted is None else wanted - column * LANES
                llvm.write_vector(start + column * LANES, vector, lanes)

    whole = (rows > len(tile) - 1) & (count > len(tile[0]) * LANES - 1)
    branch(whole, lambda: write(masked=False), lambda: write(masked=True))
