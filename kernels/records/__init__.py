"""The plain records in which every back end's kernels take their settings."""

from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, dataclass_transform

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(kind: type[T]) -> type[T]:
    """A dataclass that is equal and hashed by its fields. mypy keeps it frozen: Python's own guard slows each start."""
    return dataclass(kind, unsafe_hash=True)
