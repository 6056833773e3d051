"""The two containers of `torch.save`: a pickle, and the flat storages that its tensors are views of."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidet.weights_io.files import Array, FormatError, from_bfloat16, refuse_impostor
from minidet.weights_io.pickles import Instance, read_pickle

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MOST_EXPANSION = 20  # times the file's size, for unpacked members and for all tensors together
DTYPES = {
    "Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Double": "<f8", "Long": "<i8", "Int": "<i4", "Short": "<i2",
    "Char": "i1", "Byte": "u1", "Bool": "?",
}  # fmt: skip


class Storage(NamedTuple):
    key: str
    kind: str

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind not in DTYPES:
            raise FormatError(f"tensors of type {self.kind} are not supported")
        return np.dtype(DTYPES[self.kind])


def is_tensor(value: Any) -> bool:
    return isinstance(value, Instance) and value.kind.startswith(("torch._utils._rebuild_", "torch._tensor._rebuild_"))


class Container:
    """`root` is the saved object; `tensor` gives the values of a tensor in it."""

    def __init__(self, path: Path):
        refuse_impostor(path)
        self._allowance = MOST_EXPANSION * path.stat().st_size + (1 << 20)
        self._storages: dict[str, Storage] = {}
        self._bytes: dict[str, bytes | memoryview] = {}
        with path.open("rb") as file:
            start = file.read(2)
        if start not in (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise FormatError("this is not a PyTorch checkpoint")
        self.root = self._open_zip(path) if start == b"PK" else self._open_legacy(path.read_bytes())

    def _persistent(self, record: Any) -> Any:
        if record[0] == "module":  # the legacy container saves each class beside its source
            return record[1]
        if record[0] != "storage" or not isinstance(record[2], str):
            raise ValueError("an unknown persistent record")
        return self._storages.setdefault(
            record[2], Storage(record[2], record[1].kind.split(".")[-1].removesuffix("Storage"))
        )

    def _open_zip(self, path: Path) -> Any:
        try:
            with zipfile.ZipFile(path) as archive:
                members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
                if "constants.pkl" in members:
                    raise FormatError("this is a TorchScript file; save the state dict, or export to ONNX")
                if "data.pkl" not in members:
                    raise FormatError("this is a zip archive, but not a PyTorch checkpoint")
                if sum(member.file_size for member in members.values()) > self._allowance:
                    raise FormatError(f"the archive unpacks to more than {MOST_EXPANSION} times its size")
                if any(
                    member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                    for member in members.values()
                ):
                    raise FormatError("the archive uses a compression that PyTorch does not")

                def unpack(name: str) -> bytes:
                    with archive.open(members[name]) as member:
                        return member.read(members[name].file_size)

                if "byteorder" in members and unpack("byteorder") != b"little":
                    raise FormatError("big-endian checkpoints are not supported")
                root = read_pickle(io.BytesIO(unpack("data.pkl")), self._persistent)
                self._bytes = {key: unpack(f"data/{key}") for key in self._storages}
                return root
        except FormatError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise FormatError(f"the archive is truncated or damaged ({error!s:.100})") from None

    def _open_legacy(self, data: bytes) -> Any:
        stream = io.BytesIO(data)
        read: Callable[[], Any] = lambda: read_pickle(stream, self._persistent)  # noqa: E731
        if read() != LEGACY_MAGIC:
            raise FormatError("this is a pickle, but not a PyTorch checkpoint")
        _, _, root, keys = read(), read(), read(), read()
        position = stream.tell()
        for key in keys if isinstance(keys, list) else ():
            if not isinstance(key, str) or key not in self._storages:
                raise FormatError("the list of storages is damaged")
            size = int.from_bytes(data[position : position + 8], "little") * self._storages[key].dtype.itemsize
            position += 8 + size
            if position > len(data):
                raise FormatError("the file is truncated")
            self._bytes[key] = memoryview(data)[position - size : position]
        return root

    def tensor(self, name: str, record: Instance) -> Array:
        arguments: Any = record.arguments
        try:
            if "_rebuild_parameter" in record.kind:
                arguments = arguments[0].arguments
            elif "_from_type" in record.kind:
                arguments = arguments[2]
            storage, offset, shape, strides = arguments[:4]
            dtype, data = storage.dtype, self._bytes[storage.key]
            if len(shape) > 16 or not all(type(n) is int and 0 <= n < 2**40 for n in (offset, *shape, *strides[:17])):
                raise ValueError
            end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if not math.prod(shape):
                return np.zeros(shape, dtype)
        except FormatError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError):
            raise FormatError(f"{name!r} is damaged, or is not a plain dense tensor") from None
        if end * dtype.itemsize > len(data):
            raise FormatError(f"{name!r} reaches past its storage")
        self._allowance -= math.prod(shape) * dtype.itemsize
        if self._allowance < 0:
            raise FormatError(f"the tensors add up to more than {MOST_EXPANSION} times the file's size")
        values: Array = np.ndarray(shape, dtype, data, offset * dtype.itemsize, [s * dtype.itemsize for s in strides])
        return from_bfloat16(values) if storage.kind == "BFloat16" else values
