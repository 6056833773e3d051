"""Checks on the arrays and numbers that users hand to the public functions."""

from typing import Any

import numpy as np

from minidet.errors import MinidetError
from minidet.kernels.records import Array

FLOAT32 = np.dtype(np.float32)
NUMBER = (float, int, np.floating, np.integer)


def on_gpu(values: Any) -> bool:
    return type(values).__module__.startswith("cupy")


def numbers(values: Any, name: str, *shape: int | None, device: str = "cpu", dtype: np.dtype[Any] = FLOAT32) -> Array:
    """Contiguous and of this shape, where None is any length. A CuPy array stays one if the device is a GPU."""
    if type(values) is not np.ndarray and not (device.startswith("cuda") and on_gpu(values)):
        try:
            values = np.asarray(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise MinidetError(f"{name} must be an array of numbers ({error})") from None
    if values.dtype is not dtype and values.dtype.kind not in "fiu":
        raise MinidetError(f"{name} must hold numbers, not {values.dtype}")
    if values.shape == (0,) and len(shape) == 2:
        values = values.reshape(0, shape[1] or 0)
    fits = values.ndim == len(shape)
    for axis in range(len(shape) if fits else 0):
        fits &= shape[axis] in (None, values.shape[axis])
    if not fits:
        wanted = ", ".join("any" if side is None else str(side) for side in shape)
        raise MinidetError(f"{name} must have shape ({wanted}), not {values.shape}")
    checked: Array = values.astype(dtype, order="C", copy=not getattr(values.flags, "writeable", True))
    return checked


def within(value: Any, name: str, low: float, high: float) -> float:
    if not isinstance(value, NUMBER) or not low <= value <= high:
        raise MinidetError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
    return float(value)


def one_of(value: Any, name: str, choices: Any) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise MinidetError(f"unknown {name} {value!r:.40}; choose from {', '.join(choices)}")
    return value
