import numpy as np
import pytest

from minidet import MinidetError, ops
from minidet.engine.backends import Target
from minidet.engine.backends.reference import evaluate
from minidet.kernels.cpu.convolution import algorithms
from tests.kernels.layer_cases import RandomBuilder, error

X = np.random.default_rng(0).normal(size=(1, 32, 5, 6)).astype(np.float32)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_a_function_may_work_in_place(device):
    g = RandomBuilder(X.shape[1:])
    y = g.add(g.apply(lambda x: np.multiply(x, 3, out=x), g.input), g.input)
    assert error(Target(device).prepare(g.finish([y])).forward(X.copy())[0], 4 * X) < 1e-6


def test_cpu_crops_after_a_convolution(monkeypatch):
    monkeypatch.setattr(algorithms, "choose", lambda problem: algorithms.InnerProductAlgorithm())
    g = RandomBuilder(X.shape[1:])
    graph = g.finish([g.pixel_shuffle(g.conv2d(g.input, "conv", 32), 1, (4, 3))])
    assert error(Target("cpu").prepare(graph).forward(X)[0], evaluate(graph, X.astype(float))[0]) < 1e-5


def test_cpu_leaves_layers_alone_that_have_the_names_of_its_own():
    g = RandomBuilder(X.shape[1:])
    fine, spread = g.conv2d(g.upsample(g.input), "fine", 8), g.upsample(g.input, name="neck/upsample")
    graph = g.finish([g.conv2d(g.cat(spread, fine), "neck", 16), g.conv2d(spread, "neck/coarse", 8, 3)])
    assert max(map(error, Target("cpu").prepare(graph).forward(X), evaluate(graph, X.astype(float)))) < 1e-5


def test_an_eps_of_zero_is_kept():
    g = RandomBuilder(X.shape[1:])
    assert g.batch_norm(g.input, "bn", eps=0.0).op.eps == 0


def test_no_activation_is_none():
    np.testing.assert_array_equal(ops.conv2d(X, np.eye(32)[..., None, None], activation=None, device="numpy"), X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.global_pool(x, "min"), "mean, max"),
        (lambda g, x: g.channel_pool(x, "sum"), "mean, max"),
        (lambda g, x: g.add(x, x, factors=[2]), "2 maps, but 1 factors"),
        (lambda g, x: g.conv2d(x, "conv", 4, padding=-1), "padding at least 0"),
        (lambda g, x: g.conv2d(x, "conv", 4, 3, stride=0), "at least 1"),
        (lambda g, x: g.conv2d(x, "conv", 4, 3, dilation=0), "at least 1"),
        (lambda g, x: g.resample(x, np.eye(9), np.eye(6)), "5x6"),
        (lambda g, x: ops.conv2d(X, X, padding="same"), "'same'"),
        (lambda g, x: ops.conv2d(X, X, stride=np.array([1, 2])), "stride"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    g = RandomBuilder(X.shape[1:])
    with pytest.raises(MinidetError, match=message):
        mistake(g, g.input)
