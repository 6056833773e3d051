"""Device memory is host memory, full of NaN when new. Nothing may be allocated while a graph is captured."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

state = SimpleNamespace(backwards=False, captured=None, allocations=0, replays=0, launches=0)
_folder = tempfile.TemporaryDirectory()


class ndarray(np.ndarray):
    __module__ = "cupy"

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


def empty(shape, dtype):
    assert state.captured is None
    state.allocations += 1
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 255
    return array.view(ndarray)


def asarray(values):
    if isinstance(values, ndarray):
        return values
    array = empty(values.shape, values.dtype)
    array[...] = values
    return array


def _enqueue(work):
    if state.captured is None:
        state.launches += 1
        work()
    else:
        state.captured.append(work)


@cache
def _library(code, options):
    entries = [
        f'extern "C" int launch_{name}(void** a, const unsigned* s) {{ return host::launch({name}, a, s); }}'
        for name in re.findall(r"^KERNEL (?:__launch_bounds__\(.+?\) )?(\w+)", code, re.MULTILINE)
    ]
    path = Path(_folder.name, f"{abs(hash((code, options)))}.so")
    flags = [
        "-O2",
        "-march=native",
        "-shared",
        "-fPIC",
        "-U_FORTIFY_SOURCE",
        "-fcf-protection=none",
        "-fno-gnu-unique",
        "-Wl,-Bsymbolic",
    ]
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    header = ["-include", Path(__file__).with_name("cuda_on_host.h")]
    subprocess.run(
        ["g++", *flags, *checks, *options, *header, "-xc++", "-", "-o", path],
        input="\n".join([code, *entries]),
        text=True,
        check=True,
    )
    return ctypes.CDLL(str(path))


def _launch(function, grid, block, arguments):
    assert min(grid) > 0 and max([0, *grid[1:]]) < 65536
    assert all(
        isinstance(value, ndarray) or (isinstance(value, np.ndarray | np.generic) and value.size == 1)
        for value in arguments
    )
    values = [
        np.array(value.data.ptr, np.uint64) if isinstance(value, ndarray) else np.array(value) for value in arguments
    ]

    def work():
        shape = np.array(
            [*[*grid, 1, 1][:3], *block, state.backwards, len(values), *(value.nbytes for value in values)], np.uint32
        )
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        status = function(addresses.ctypes, shape.ctypes)
        assert not status, f"{function.__name__}: " + (
            "the arguments do not fit" if status == 1 else "threads wait for ever"
        )

    _enqueue(work)


class RawModule:
    def __init__(self, *, code, options):
        self._library = _library(code, options)

    def get_function(self, name):
        return partial(_launch, getattr(self._library, f"launch_{name}"))


class Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__()

    def synchronize(self):
        assert state.captured is None

    def begin_capture(self):
        state.captured = []

    def end_capture(self):
        works, state.captured = state.captured, None

        def launch(stream):
            state.replays += 1
            for work in works:
                work()

        return SimpleNamespace(launch=launch)


class Device(contextlib.nullcontext):
    compute_capability, attributes = "75", {"MultiProcessorCount": 4}


class Event:
    def record(self, stream):
        self.seconds = time.perf_counter()


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    alloc_pinned_memory=lambda size: memoryview(empty(size, np.uint8)),
    get_current_stream=Stream,
    get_elapsed_time=lambda start, end: 1000 * (end.seconds - start.seconds),
    nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        runtimeGetVersion=lambda: 12040,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyAsync=lambda target, source, size, kind, stream: _enqueue(partial(ctypes.memmove, target, source, size)),
        memsetAsync=lambda target, value, size, stream: _enqueue(partial(ctypes.memset, target, value, size)),
    ),
)
