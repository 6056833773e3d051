"""Compiling, keeping and replaying kernels."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import minidet
from minidet.engine.backends import Target
from minidet.kernels.cpu import activations
from minidet.kernels.cpu.decode import is_finite
from minidet.kernels.cpu.runtime import cache
from minidet.kernels.cpu.runtime.compiler import kernel
from minidet.kernels.records.activations import Activation
from minidet.kernels.reference.activations import activate
from tests.kernels.layer_cases import RandomBuilder

NMS = "import minidet; assert minidet.nms([[0, 0, 9, 9], [1, 0, 9, 9]], [0.5, 0.9]).tolist() == [1]"


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_arguments_are_checked_by_name():
    with pytest.raises(TypeError, match=r"missing arguments \['pixels'\], unknown \['rows'\]"):
        is_finite().bind(x=0, step=1, rows=1, channels=1)


def test_a_constant_is_never_truncated():
    with pytest.raises(TypeError, match=r"whole numbers, not \(0.5,\)"):
        kernel(lambda scale: None)(0.5)


def test_a_back_end_that_lacks_an_activation_fails_loudly():
    with pytest.raises(AssertionError, match="unreachable"):
        activate(np.ones(1), Activation(99))
    with pytest.raises(ValueError, match="99"):
        activations.activate(None, 99, None)


def test_a_damaged_cache_compiles_again_and_a_whole_one_needs_no_numba(tmp_path):
    code, where = f"{NMS}; import sys; print('numba' in sys.modules)", {"NUMBA_CACHE_DIR": str(tmp_path)}
    minidet.nms([[0, 0, 1, 1]], [1])
    folder = tmp_path / cache.folder().name
    folder.mkdir()
    for path in cache.folder().glob("nms_*"):
        shutil.copy(path, folder)
    assert python(code, **where) == "False\n"
    victim = folder / "nms_suppress_unsorted"
    whole = victim.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:200] + bytes(400) + whole[600:]):
        victim.write_bytes(damaged)
        assert python(code, **where) == "True\n"
    assert python(code, **where) == "False\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = f"""
import os, signal, sys, threading, time
from minidet import nms
def first():
    {NMS}
threading.Thread(target=first).start()
while "numba" not in sys.modules:
    time.sleep(0.001)
if not (child := os.fork()):
    signal.alarm(50)
    first()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    python(code, NUMBA_CACHE_DIR=str(tmp_path))


def test_a_wrong_instruction_set_is_a_minidet_error():
    code = """
import minidet
for call in (lambda: minidet.load("yolov3tiny_fastener"), lambda: minidet.nms([], [])):
    try:
        call()
    except minidet.MinidetError as error:
        print(error)
"""
    assert python(code, MINIDET_ISA="avx3").count("MINIDET_ISA is 'avx3'") == 2


def test_step_times_cannot_collapse():
    """With more threads than cores, the caller is often away while a step runs."""
    g = RandomBuilder((128, 40, 40))
    x = g.input
    for index in range(6):
        x = g.conv(x, f"conv{index}", 128, 3)
    program = Target("cpu", "strict", 16).prepare(g.finish([x]))
    program.load_input(np.ones((1, *g.input.shape), np.float32))
    fastest = min(min(program.time_steps()) for _ in range(20))
    assert 2 * 128 * 128 * 9 * 40 * 40 / fastest < 16 * 1e12  # a thread does well under a TFLOP/s


def test_another_size_shares_the_packed_weights():
    def graph(side):
        g = RandomBuilder((24, side, side + 3))
        return g.finish([g.conv(g.conv(g.input, "first", 40, 3), "second", 8)])

    target = Target("cpu", threads=2)
    first = target.prepare(graph(20))
    second = target.prepare(graph(13), like=first)
    assert second._layers == first._layers
    x = np.random.default_rng(0).normal(size=(1, 24, 13, 16)).astype(np.float32)
    np.testing.assert_allclose(second.forward(x)[0], Target("numpy").prepare(graph(13)).forward(x)[0], atol=1e-4)
