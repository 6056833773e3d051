"""The one file that writes LLVM instructions: `Value`, and the machine operations on it.

An `unrolled` function is ordinary Python that runs while a kernel is being compiled. Its loops and lists vanish,
and each operation on a `Value` leaves one instruction behind. That is how a tile of sums stays in registers.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from llvmlite import ir

from minidet.kernels.cpu.simd.isa import FEATURES, LANES

F = TypeVar("F", bound=Callable[..., Any])
FLOAT, BYTE, INT32, INT64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
HALF, FLOATS, WORDS = ir.HalfType(), ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
_STORED = {FLOAT: ("f32", 4, "bitcast"), HALF: ("f16", 2, "fpext"), BYTE: ("i8", 1, "uitofp")}
builders: list[Any] = []  # the last is where instructions go; Numba compiles one function at a time
# The functions that kernels may call. `bridge.py` hands them to Numba, which a run with a warm cache never imports.
waiting_unrolled: list[Callable[..., Any]] = []
waiting_helpers: list[Callable[..., Any]] = []


def unrolled(function: F) -> F:
    """Lets kernels call `function`. Constant integers arrive as `int`, tuples as lists, the rest as `Value`."""
    waiting_unrolled.append(function)
    return function


def helper(function: F) -> F:
    """Lets kernels call a function that is written as they are, with real loops. It is compiled into each."""
    waiting_helpers.append(function)
    return function


def emit(instruction: str, *operands: Any, **options: Any) -> "Value":
    unwrapped = [operand.ir if isinstance(operand, Value) else operand for operand in operands]
    return Value(getattr(builders[-1], instruction)(*unwrapped, **options))


def intrinsic(name: str, result: Any, *operands: "Value") -> "Value":
    module, signature = builders[-1].module, ir.FunctionType(result, [operand.ir.type for operand in operands])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return emit("call", function, [operand.ir for operand in operands])


def _arithmetic(on_integers: str, on_floats: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        if isinstance(self.ir.type, ir.PointerType):
            return emit("gep", self, [lift(other, INT64).ir])
        a, b = _alike(other, self) if reflected else _alike(self, other)
        return emit(on_floats, a, b, flags=["contract"]) if a.is_float else emit(on_integers, a, b)

    return apply


class Value:
    """An integer, float, pointer or vector that exists when the kernel runs. Scalars spread over vectors."""

    def __init__(self, value: Any):
        self.ir = value

    @property
    def is_float(self) -> bool:
        return self.ir.type in (FLOAT, FLOATS)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv"), _arithmetic("sdiv", "fdiv", reflected=True)
    __and__, __lshift__, __rshift__ = _arithmetic("and_", ""), _arithmetic("shl", ""), _arithmetic("ashr", "")

    def __lt__(self, other: Any) -> "Value":
        return emit("fcmp_ordered" if self.is_float else "icmp_signed", "<", *_alike(self, other))

    def __gt__(self, other: Any) -> "Value":
        return emit("fcmp_ordered" if self.is_float else "icmp_signed", ">", *_alike(self, other))

    def __getitem__(self, index: Any) -> "Value":
        return emit("load", self + index)

    def viewed(self, kind: Any) -> "Value":
        return emit("bitcast", self, kind)


def lift(value: Any, kind: Any) -> Value:
    """A Python number or a scalar as a `Value` of this LLVM type."""
    if not isinstance(value, Value):
        number = float(value) if kind in (FLOAT, FLOATS) else int(value)
        return Value(kind([number] * kind.count if isinstance(kind, ir.VectorType) else number))
    if isinstance(kind, ir.VectorType) and not isinstance(value.ir.type, ir.VectorType):
        first = emit("insert_element", kind(ir.Undefined), value, INT32(0))
        return emit("shuffle_vector", first, first, ir.VectorType(INT32, kind.count)([0] * kind.count))
    return value


def _alike(a: Any, b: Any) -> tuple[Value, Value]:
    kinds = [value.ir.type for value in (a, b) if isinstance(value, Value)] or [INT64]
    kind = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType))
    return lift(a, kind), lift(b, kind)


def select(condition: Value, a: Any, b: Any) -> Value:
    return emit("select", condition, *_alike(a, b))


def branch(condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A real `if`. Both sides return nothing, or nested lists of one shape."""
    builder, sides = builders[-1], []
    with builder.if_else(condition.ir) as blocks:
        for block, side in zip(blocks, (then, otherwise), strict=True):
            with block:
                sides.append((side(), builder.block))

    def merge(a: Any, b: Any) -> Any:
        if not isinstance(a, Value):
            return a and [merge(*pair) for pair in zip(a, b, strict=True)]
        phi = builder.phi(a.ir.type)
        phi.add_incoming(a.ir, sides[0][1])
        phi.add_incoming(b.ir, sides[1][1])
        return Value(phi)

    return merge(sides[0][0], sides[1][0])


def successive(pointer: Value, step: Any) -> Iterator[Value]:
    """pointer, pointer + step, and so on, one addition each.

    The empty assembly hides the pattern from LLVM, which would work out dozens of addresses ahead and spill them.
    """
    while True:
        pointer = emit("asm", ir.FunctionType(pointer.ir.type, [pointer.ir.type]), "", "=r,0", [pointer.ir], False)
        pointer.ir.attributes.add("readnone")
        yield pointer
        pointer = pointer + step


def add_product_in_place(total: Value, a: Value, b: Value) -> Value:
    """total + a * b in total's own register, exactly here. With nearly all in use, LLVM's own choices would spill."""
    if "+fma" not in FEATURES or (LANES == 16 and "+avx512f" not in FEATURES):
        return total + a * b
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return emit("asm", signature, "vfmadd231ps $3, $2, $0", "=v,0,v,v", [total.ir, a.ir, b.ir], True)


def first_lanes(count: Value) -> Value:
    return Value(WORDS(list(range(LANES)))) < emit("trunc", count, INT32)


def _mark_as_vector_code() -> None:
    """Keeps each spilled vector within one cache line, and loops as written: most are too short to unroll."""
    attributes = builders[-1].function.attributes
    attributes.alignstack = 4 * LANES
    attributes.add("optsize")


def read_vector(pointer: Value, lanes: Any = None) -> Value:
    """The first `lanes` lanes and zeros, or all. Bytes and float16 become float32."""
    _mark_as_vector_code()
    name, size, widen = _STORED[pointer.ir.type.pointee]
    kind = ir.VectorType(pointer.ir.type.pointee, LANES)
    source = pointer.viewed(kind.as_pointer())
    if lanes is None:
        values = emit("load", source, align=size)
    else:
        operands = source, lift(size, INT32), first_lanes(lanes), Value(kind(None))
        values = intrinsic(f"llvm.masked.load.v{LANES}{name}.p0", kind, *operands)
    return emit(widen, values, FLOATS)


def read_pair(pointer: Value) -> Value:
    """Two neighbouring floats, in turn across all lanes."""
    pair = emit("load", pointer.viewed(ir.DoubleType().as_pointer()), align=4)
    return lift(pair, ir.VectorType(ir.DoubleType(), LANES // 2)).viewed(FLOATS)


def write_vector(pointer: Value, vector: Value, lanes: Value | None = None) -> None:
    """Stores the first `lanes` lanes (none if that is negative), or all."""
    target = pointer.viewed(vector.ir.type.as_pointer())
    if lanes is None:
        emit("store", vector, target, align=4)
    else:
        intrinsic(
            f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, target, lift(4, INT32), first_lanes(lanes)
        )


def zeros_address() -> Value:
    module = builders[-1].module
    zeros = ir.GlobalVariable(module, FLOATS, module.get_unique_name("zeros"))
    zeros.linkage, zeros.global_constant, zeros.initializer = "internal", True, FLOATS([0.0] * LANES)
    return Value(zeros).viewed(FLOAT.as_pointer())


def sum_lanes(vector: Value) -> Value:
    total = intrinsic(f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, lift(0, FLOAT), vector)
    total.ir.fastmath.add("reassoc")
    return total


def largest_lane(vector: Value) -> Value:
    """Of a vector that holds no NaN. It is quicker than `max_lanes`, which passes one on."""
    largest = intrinsic(f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, vector)
    largest.ir.fastmath.add("nnan")
    return largest


def is_nan(x: Value) -> Value:
    return emit("fcmp_unordered", "uno", x, x)


def reordered(vector: Value, sources: list[int]) -> Value:
    return emit("shuffle_vector", vector, vector, WORDS(sources))


def picked(vector: Value, sources: Value) -> Value:
    """As `reordered`, by a vector of lane numbers that is known only at run time. LLVM makes one instruction of it."""
    result = lift(0, FLOATS)
    for lane in map(INT32, range(LANES)):
        source = emit("extract_element", sources & (LANES - 1), lane)
        result = emit("insert_element", result, emit("extract_element", vector, source), lane)
    return result


def first_lane(vector: Value) -> Value:
    return emit("extract_element", vector, INT32(0))


def pointer_to(address: Value, element: Any) -> Value:
    return emit("inttoptr", address, element.as_pointer())


def split_exponent(power: Value) -> tuple[Value, Callable[[Value], Value]]:
    """power - floor(power), and a function that multiplies by 2^floor(power). AVX-512 has an instruction for each."""
    if LANES == 16 and "+avx512dq" in FEATURES:
        every_lane = (lift(0, FLOATS), lift(-1, ir.IntType(16)), lift(4, INT32))
        fraction = intrinsic("llvm.x86.avx512.mask.reduce.ps.512", FLOATS, power, lift(9, INT32), *every_lane)
        return fraction, lambda x: intrinsic("llvm.x86.avx512.mask.scalef.ps.512", FLOATS, x, power, *every_lane)
    power = select(power > -100, select(power > 100, 100, power), -100)
    whole = intrinsic(f"llvm.floor.v{LANES}f32", FLOATS, power)
    return power - whole, lambda x: (x.viewed(WORDS) + (emit("fptosi", whole, WORDS) << 23)).viewed(FLOATS)


def lowest_bit(bits: Value) -> Value:
    return emit("cttz", bits, ir.IntType(1)(1))


def interleave(a: Value, b: Value, half: int) -> Value:
    """The lower (0) or upper (1) halves of a and b, lane by lane in turn."""
    return emit("shuffle_vector", a, b, WORDS([half * LANES // 2 + i // 2 + i % 2 * LANES for i in range(LANES)]))


def deinterleave(a: Value, b: Value, odd: int) -> Value:
    """The even (0) or odd (1) lanes of a and then b."""
    return emit("shuffle_vector", a, b, WORDS([2 * i + odd for i in range(LANES)]))


def lane_bits(mask: Value) -> Value:
    """A vector of conditions as the bits of an integer."""
    return emit("zext", mask.viewed(ir.IntType(LANES)), INT64)


def prefetch_line(pointer: Value) -> None:
    """Asks for a cache line to be brought into L2. Any address is allowed."""
    intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, *(lift(flag, INT32) for flag in (0, 2, 1)))


def dot_bfloat16_pairs(sums: Value, a: Value, b: Value) -> Value:
    """Each 32-bit lane of a and b holds two bfloat16. Written as assembly because llvmlite has no such type."""
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return emit("asm", signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [sums.ir, a.ir, b.ir], False)


def to_bfloat16_pairs(low: Value, high: Value) -> Value:
    signature = ir.FunctionType(FLOATS, [FLOATS] * 2)
    return emit("asm", signature, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", [low.ir, high.ir], False)


def tile_instruction(name: str, *operands: Any) -> None:
    """One of AMX's. An `int` names a tile register."""
    values = [lift(x, BYTE) if isinstance(x, int) else x for x in operands]
    values = [x.viewed(BYTE.as_pointer()) if isinstance(x.ir.type, ir.PointerType) else x for x in values]
    intrinsic(f"llvm.x86.{name}", ir.VoidType(), *values)


def atomic_add(pointer: Value, amount: Any) -> Value:
    return emit("atomic_rmw", "add", pointer, lift(amount, INT64), "seq_cst")


def atomic_read(pointer: Value) -> Value:
    return emit("load_atomic", pointer, "seq_cst", 8)


def call_address(address: Value, arguments: list[Value]) -> None:
    """In the C conventions of x86-64 and AArch64 the caller cleans up, so a callee may ignore later arguments."""
    signature = ir.FunctionType(ir.VoidType(), [INT64] * len(arguments))
    emit("call", emit("inttoptr", address, signature.as_pointer()), [argument.ir for argument in arguments])
