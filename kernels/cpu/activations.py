"""Every kind of activation, on one vector."""

import math
from typing import Any, assert_never

from minidet.kernels.cpu.simd.llvm import Value, is_nan, select, unrolled
from minidet.kernels.cpu.simd.vectors import exp, exp2, expm1, magnitude, maximum, minimum, root, splat
from minidet.kernels.records.activations import ActivationKind

SLOPE, CAP, APPLIES = range(3)  # the floats of a kernel's `activation`, as `Workspace.settings_of` writes them


@unrolled
def activate(x: Value, kind: int, activation: Any) -> Value:
    """A NaN stays one."""
    match known := ActivationKind(kind):
        case ActivationKind.RELU:
            return select(x < 0, x * activation[SLOPE], minimum(splat(activation[CAP]), x))
        case ActivationKind.SIGMOID:
            return select(is_nan(x), x, 1 / (1 + exp(x, -1)))
        case ActivationKind.SILU:
            return x / (1 + exp(x, -1))
        case ActivationKind.MISH:  # tanh(ln(1 + e)) = n / (n + 2), with n = e * (e + 2)
            e = exp(minimum(20.0, x))
            n = e * (e + 2)
            return x * (n / (n + 2))
        case ActivationKind.HARD_SIGMOID:
            return minimum(1.0, maximum(0.0, x * (1 / 6) + 0.5))
        case ActivationKind.HARD_SWISH:
            return x * activate(x, ActivationKind.HARD_SIGMOID, activation)
        case ActivationKind.TANH:
            return _tanh(x)
        case ActivationKind.ELU:
            return select(x < 0, expm1(x) * activation[SLOPE], x)
        case ActivationKind.GELU:
            size = minimum(9.0, magnitude(x))
            return maximum(0.0, x) - size * _normal_tail(size)
        case ActivationKind.GELU_TANH:  # (1 + tanh(z)) / 2 = sigmoid(2 z)
            return x / (1 + exp(x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)), -1))
        case ActivationKind.SQRT:
            return root(x)
        case _:
            assert_never(known)


def _tanh(x: Value) -> Value:
    """A ratio of polynomials, fitted up to 9. It passes 1 before 10, so that the ends are exact."""
    x = minimum(10.0, maximum(-10.0, x))
    square, above, below = x * x, splat(1.34198259e-08), splat(7.80473098e-07)
    for a, b in ((2.06612653e-05, 0.000329103864), (0.00349899624, 0.025890207), (0.133839804, 0.467173019), (1, 1)):
        above, below = above * square + a, below * square + b
    return minimum(1.0, maximum(-1.0, x * above / below))


def _normal_tail(x: Value) -> Value:
    """The chance that a normal variable exceeds x, from 0 to 9, to 2e-7. The polynomial is fitted to its logarithm."""
    square, odd, even = x * x, splat(4.6712508e-06), splat(-1.7129719e-05)
    for a, b in ((-0.00055724415, 0.0076318516), (-0.052907135, -0.45906413), (-1.1511242, -0.9999996)):
        odd, even = odd * square + a, even * square + b  # two short chains, since each step waits for the last
    return exp2(odd * x + even)
