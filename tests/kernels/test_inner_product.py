"""The inner product adds inputs to weights, so it needs tests of scale that a plain product does not."""

import ctypes
import mmap
import os

import numpy as np
import pytest

from minidet import ops
from minidet.engine.backends import Target
from minidet.kernels.cpu.convolution import algorithms
from minidet.kernels.cpu.convolution.winograd import Tiling
from tests.kernels.layer_cases import RandomBuilder, error

random = np.random.default_rng(0)
X, W = random.normal(size=(256, 42)), random.normal(size=(256, 256))
SCALES, LIVE = 10 ** random.uniform(-3, 3, (256, 1)), np.arange(256)[:, None] % 4 > 0
LAYERS = {
    "channels of any scale": (X * SCALES, W / SCALES.T),
    "filters of any scale": (X, W * SCALES),
    "a large mean": (X + 1000, W),
    "equal weights": (X, 0 * W + 1),
    "pixels of zeros": (X * LIVE[:42].T, W),
    "large inputs": (X * 1e25, W),
    "small inputs": (X * 1e-25, W),
    "large weights": (X, W * 1e20),
    "small weights": (X, W * 1e-18),
    "large channels that no filter reads": (np.where(LIVE, X, 1e30), W * LIVE.T),
    "a diagonal that undoes the scales": (X * SCALES, np.eye(256) / SCALES),
    "nearly that diagonal": (X * SCALES, np.eye(256) / SCALES + 1e-12 * W),
}


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(algorithms, "choose", lambda problem: algorithms.InnerProductAlgorithm())


def product(x, weight):
    maps = x.astype(np.float32).reshape(1, 256, 6, 7)
    return ops.conv2d.prepare(maps, weight[..., None, None], threads=1)(maps).reshape(x.shape).astype(float)


@pytest.mark.parametrize("name", LAYERS)
def test_cpu_keeps_the_bound(name):
    x, weight = LAYERS[name]
    assert error(product(x, weight), weight @ x) < 2e-6


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("outputs", [2, 5])
def test_cpu_keeps_the_bound_inside_winograd(name, outputs, monkeypatch):
    monkeypatch.setattr(algorithms, "choose", lambda _: algorithms.WinogradAlgorithm(Tiling(outputs, 3), paired=True))
    x, weight = LAYERS[name]
    maps, weight = (
        x.reshape(1, 256, 6, 7),
        weight[..., None, None] * np.random.default_rng(1).normal(size=(256, 256, 3, 3)),
    )
    exact = ops.conv2d(maps, weight, padding=1, device="numpy").astype(float)
    assert error(ops.conv2d.prepare(maps, weight, padding=1)(maps).astype(float), exact) < 1e-5


def test_cpu_keeps_small_channels_through_an_identity():
    np.testing.assert_allclose(product(X * SCALES, np.eye(256)), X * SCALES, rtol=1e-6)


def test_cpu_takes_it_for_usual_weights():
    g = RandomBuilder((256, 6, 7))
    program = Target("cpu").prepare(g.finish([g.conv(g.input, "conv", 256)]))
    assert [step.algorithm for step in program.steps] == ["inner product"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs mprotect and fork")
def test_cpu_reads_nothing_after_the_callers_array():
    size = -(-4 * X.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    x = memory[size - 4 * X.size : size].view(np.float32).reshape(1, 6, 7, 256).transpose(0, 3, 1, 2)
    x[...] = X.reshape(x.shape)
    run = ops.conv2d.prepare(x, W[..., None, None], threads=1)
    if not (child := os.fork()):  # so that a crash fails this test alone
        try:
            os._exit(int(not error(run(x).reshape(X.shape), W @ X) < 2e-6))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
