"""Every convolution algorithm and tiling, forced, on seeded random layers. MINIDET_LAYERS=5000 runs the full count."""

import os
from random import Random

import pytest

from minidet.kernels.cpu.convolution import algorithms
from minidet.kernels.cpu.convolution.algorithms import ALGORITHMS
from tests.kernels.layer_cases import Case, check, conv, random_window


def forcing(monkeypatch, pick):
    """Returns the list of the algorithms that `pick` takes from those that apply."""
    taken = []

    def choose(problem):
        taken.append(pick([algorithm for algorithm in ALGORITHMS if algorithm.applies(problem)]))
        return taken[-1]

    monkeypatch.setattr(algorithms, "choose", choose)
    return taken


@pytest.mark.parametrize("tiling", algorithms.TILINGS, ids=lambda tiling: tiling.name)
def test_cpu_tiling(tiling, monkeypatch):
    wanted = algorithms.WinogradAlgorithm(tiling)
    taken = forcing(monkeypatch, lambda usable: usable[usable.index(wanted)])
    for size, stride in [(3, 1), (3, 2), ((1, 3), 1), ((5, 2), 1)]:
        check(Case((17, 15, 22), conv(35, size, stride)), "cpu", "fp32")
    assert taken == [wanted] * 4


@pytest.mark.parametrize("tiling", algorithms.TILINGS, ids=lambda tiling: tiling.name)
def test_cpu_tiling_with_inner_products(tiling, monkeypatch):
    wanted = algorithms.WinogradAlgorithm(tiling, paired=True)
    taken = forcing(monkeypatch, lambda usable: usable[usable.index(wanted)])
    for size, stride in [(tiling.taps, 1), (2 * tiling.taps - 1, 2), ((5, 4), 1)]:
        check(Case((16, 15, 22), conv(35, size, stride)), "cpu", "fp32")
    assert taken == [wanted] * 3


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 11])
def test_cpu_tiling_of_many_channels_and_filters(paired, threads, monkeypatch):
    """Several blocks of terms and panels of filters, which the threads share out."""
    forcing(monkeypatch, lambda _: algorithms.WinogradAlgorithm(algorithms.Tiling(2, 2), paired))
    check(Case((208, 9, 10), conv(300, 3, 2)), "cpu", "fp32", threads)


def random_layer(random):
    groups = random.choice([1] * 6 + [2, 3, 0])
    channels, filters = (random.choice([1, 3, 15, 16, 17, 32, 40, 64, 70, 130]) for _ in range(2))
    if not groups:  # depthwise
        groups, channels, filters = channels, 1, 1
    size = random.randrange(1, 28), random.randrange(1, 28)
    window, activation = random_window(random, *size), random.choice(["linear", "leaky", "silu"])

    def build(g, x):
        weight = g.parameter("weight", filters * groups, channels, window.height, window.width)
        y = g.activate(g.convolve(x, "conv", weight, g.parameter("bias", len(weight)), window, groups), activation)
        return g.add(y, x) if y.shape == x.shape else y

    return Case((channels * groups, *size), build)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MINIDET_LAYERS", 40))))
def test_cpu_random_layer(seed, monkeypatch):
    random = Random(seed)
    layer, precision = random_layer(random), random.choice(["strict", "fp32", "fp32", "fp32", "half"])
    taken = forcing(monkeypatch, random.choice)
    check(layer, "cpu", precision, threads=random.choice([1, 2, 3]))
    assert len(taken) == 1
