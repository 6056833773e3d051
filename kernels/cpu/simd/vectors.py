"""The vector vocabulary of the kernels.

A vector is LANES floats, and takes + - * / with another or with a number. A tile is a list of rows of vectors, all
held in registers. Loads may run past the end of a row, since every buffer ends in slack; stores take a count.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from minidet.kernels.cpu.simd import llvm
from minidet.kernels.cpu.simd.isa import LANES
from minidet.kernels.cpu.simd.llvm import FLOATS, INT64, WORDS, Value, branch, lift, select, successive, unrolled

Tile: TypeAlias = list[list[Value]]

prefetch = unrolled(llvm.prefetch_line)
sum_lanes: Callable[..., Any] = unrolled(llvm.sum_lanes)
load = unrolled(llvm.read_vector)


@unrolled
def splat(scalar: Any) -> Any:
    return lift(scalar, FLOATS)


@unrolled
def store(pointer: Value, vector: Value, count: Any = None) -> None:
    """Stores the first `count` lanes, or all."""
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


def _either(a: Value, b: Value) -> Value:
    """Of two numbers that are equal unless one is a NaN. Setting more of a NaN's bits leaves it one."""
    return llvm.emit("or_", a.viewed(WORDS), b.viewed(WORDS)).viewed(FLOATS)


@unrolled
def maximum_or_nan(a: Value, b: Value) -> Value:
    """A NaN on either side is passed on."""
    return _either(maximum(a, b), maximum(b, a))


@unrolled
def minimum_or_nan(a: Value, b: Value) -> Value:
    return _either(minimum(a, b), minimum(b, a))


@unrolled
def max_lanes(vector: Value) -> Value:
    for level in range(LANES.bit_length() - 1):
        vector = maximum_or_nan(vector, llvm.reordered(vector, [lane ^ 1 << level for lane in range(LANES)]))
    return llvm.first_lane(vector)


def add_neighbours(a: Value, b: Value) -> Value:
    """The sum of each two neighbouring lanes, first a's and then b's."""
    return llvm.deinterleave(a, b, 0) + llvm.deinterleave(a, b, 1)


@unrolled
def keep_first(vector: Value, count: Any, filler: Any) -> Value:
    """The lanes from `count` on become `filler`, so that what lies after a row stays out of a sum or a maximum."""
    return select(llvm.first_lanes(lift(count, INT64)), vector, splat(filler))


def flushed(vector: Value, floor: Any) -> Value:
    """Zero where the magnitude is below `floor`."""
    return select(magnitude(vector) < floor, 0.0, vector)


@unrolled
def floats_at(address: Value) -> Any:
    return llvm.pointer_to(address, llvm.FLOAT)


@unrolled
def integers_at(address: Value) -> Any:
    return llvm.pointer_to(address, INT64)


@unrolled
def floor(x: Value) -> Value:
    return llvm.intrinsic(f"llvm.floor.v{LANES}f32", FLOATS, x)


@unrolled
def exp(x: Value, sign: int = 1) -> Value:
    """e^(sign * x)"""
    return exp2(x * (sign * math.log2(math.e)))


def exp2(x: Value) -> Value:
    """2^x = 2^n * 2^f with n whole and f from 0 to 1, to 2e-7."""
    fraction, times_two_to_the_n = llvm.split_exponent(x)
    series = splat(0.0018671307)
    for coefficient in (0.009017029, 0.055799914, 0.24016445, 0.69315131, 1):
        series = series * fraction + coefficient
    return times_two_to_the_n(series)


@unrolled
def exp_or_nan(x: Value) -> Value:
    """`exp` is quicker for making no promise about a NaN."""
    return select(llvm.is_nan(x), x, exp(x))


def expm1(x: Value) -> Value:
    """e^x - 1. Near 0 the subtraction would lose the digits that matter, so a series takes over."""
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1):
        series = series * x + coefficient
    return select(magnitude(x) > 0.3, exp(x) - 1, series * x)


@unrolled
def magnitude(x: Value) -> Value:
    return llvm.intrinsic(f"llvm.fabs.v{LANES}f32", FLOATS, x)


def power(x: Value, exponent: Value) -> Value:
    """For x >= 0. With x = 2^n * m and m near 1, ln m is a quick series in (m - 1) / (m + 1)."""
    whole = (x.viewed(WORDS) - 0x3F3504F3) >> 23
    mantissa = (x.viewed(WORDS) - (whole << 23)).viewed(FLOATS)
    s = (mantissa - 1) / (mantissa + 1)
    series = splat(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2):
        series = series * (s * s) + coefficient
    return select(x > 0, exp((llvm.emit("sitofp", whole, FLOATS) * math.log(2) + s * series) * exponent), x)


@unrolled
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
        for row, start in zip(range(len(tile)), successive(pointer, step), strict=False)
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

    def write(wanted_of: Callable[[int], Value | None]) -> None:
        for row, (vectors, start) in enumerate(zip(tile, successive(pointer, step), strict=False)):
            wanted = wanted_of(row)
            for column, vector in enumerate(vectors):
                llvm.write_vector(start + column * LANES, vector, wanted and wanted - column * LANES)

    def all_rows() -> None:
        branch(count > len(tile[0]) * LANES - 1, lambda: write(lambda _: None), lambda: write(lambda _: count))

    branch(rows > len(tile) - 1, all_rows, lambda: write(lambda row: select(rows > row, count, 0)))


@unrolled
def add_scaled(sums: Tile, x: Any, factor: Any) -> Tile:
    """sums + factor * x, for a tile of one row."""
    return each(lambda total, value: total + value * factor, sums, load_like(sums, x, 0, 1))


def vectors_for(channels: int) -> int:
    """How many vectors of channels to take at a time. Several give the CPU independent work while each waits."""
    return 4 if channels >= 4 * LANES else 1


@unrolled
def any_above(vector: Value, floor: Any) -> Any:
    return llvm.lane_bits(vector > floor)
