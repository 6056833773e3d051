"""Which activations there are. Each back end defines every kind once, in its own `activations` file."""

from enum import IntEnum, auto
from math import inf

from minidet.kernels.records import record


class ActivationKind(IntEnum):
    RELU = 0  # slope * x below zero and min(x, cap) above: ReLU, LeakyReLU, ReLU6 and, with slope 1, the identity
    SIGMOID = auto()
    SILU = auto()
    MISH = auto()
    HARD_SIGMOID = auto()
    HARD_SWISH = auto()
    TANH = auto()
    ELU = auto()  # slope * (e^x - 1) below zero
    GELU = auto()
    GELU_TANH = auto()
    SQRT = auto()


@record
class Activation:
    kind: ActivationKind = ActivationKind.RELU
    slope: float = 1.0
    cap: float = inf


LINEAR = Activation()
ACTIVATIONS = {
    "linear": LINEAR,
    "relu": Activation(slope=0.0),
    "leaky": Activation(slope=0.1),
    "relu6": Activation(slope=0.0, cap=6.0),
    "sigmoid": Activation(ActivationKind.SIGMOID),
    "silu": Activation(ActivationKind.SILU),
    "mish": Activation(ActivationKind.MISH),
    "hardsigmoid": Activation(ActivationKind.HARD_SIGMOID),
    "hardswish": Activation(ActivationKind.HARD_SWISH),
    "tanh": Activation(ActivationKind.TANH),
    "elu": Activation(ActivationKind.ELU),
    "gelu": Activation(ActivationKind.GELU),
    "gelu_tanh": Activation(ActivationKind.GELU_TANH),
}
