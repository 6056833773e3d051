"""Seeded random networks, so that rewrites, chains, rings and the memory plan meet in ways that no model lists."""

import os
from random import Random

import numpy as np
import pytest

from minidet.engine.backends import Target
from minidet.engine.backends.reference import evaluate
from minidet.kernels.cpu.convolution import direct, paired_weights, winograd
from minidet.kernels.cpu.runtime import layer
from tests.kernels.layer_cases import RandomBuilder, error, random_window

KINDS = ["conv", "odd"] * 4 + ["depthwise", "other"] * 2 + ["pool", "residual", "concat", "slice", "focus"]
OTHERS = [
    lambda g, x, name: g.avg_pool(x, 3, 1, 1),
    lambda g, x, name: g.group_norm(x, name, 1),
    lambda g, x, name: g.multiply(x, g.adaptive_avg_pool(x, (None, 1)), "sigmoid"),
    lambda g, x, name: g.apply(np.tanh, x),
    lambda g, x, name: g.prelu(x, name),
]


def random_graph(random):
    g = RandomBuilder(
        (random.choice([3, 8, 19]), random.randrange(90, 200), random.randrange(9, 50)), activation="leaky"
    )
    maps = [g.input]
    for index in range(random.randrange(2, 8)):
        x, name = maps[-1] if random.random() < 0.8 else random.choice(maps), f"layer{index}"
        channels, stride = random.choice([5, 16, 24, 40, 70]), random.choice([1, 1, 2]) if min(x.size) > 4 else 1
        other = random.choice([earlier for earlier in maps if earlier.size == x.size])
        match random.choice(KINDS):
            case "conv":
                y = g.conv(x, name, channels, random.choice([1, 1, 3, 3, 5]), stride)
            case "odd":
                groups = random.choice([n for n in (1, 1, 1, 2, 4, x.channels) if not x.channels % n])
                window = random_window(random, *x.size, largest_stride=2)
                weight = g.parameter(
                    name, -(-channels // groups) * groups, x.channels // groups, window.height, window.width
                )
                y = g.activate(g.convolve(x, name, weight, None, window, groups))
            case "other":
                y = random.choice(OTHERS)(g, x, name)
            case "depthwise":
                y = g.conv(x, name, x.channels, 3, stride, groups=x.channels)
            case "pool":
                y = g.max_pool(x, random.choice([2, 3]), stride)
            case "residual":
                y = g.add(other, g.conv(x, name, other.channels, random.choice([1, 3])))
            case "concat":
                y = g.cat(x, other)
            case "focus" if not x.size[0] % 2 and not x.size[1] % 2:
                y = g.focus(x)
            case _:
                y = g.slice(x, x.channels // 3, x.channels)
        maps.append(y)
    return g.finish([maps[-1], random.choice(maps)])


@pytest.mark.parametrize("seed", range(int(os.environ.get("MINIDET_GRAPHS", 60))))
def test_cpu_random_graph(seed, monkeypatch):
    random = Random(seed)
    graph, cache = random_graph(random), random.choice([20, 80, 300]) << 10  # small, so that small maps are chained
    for module in (direct, layer, paired_weights, winograd):
        monkeypatch.setattr(module, "CACHE_BYTES", cache)
    program = Target("cpu", "fp32", random.choice([1, 1, 2, 3])).prepare(graph)
    for x in np.random.default_rng(seed).normal(size=(2, 1, *graph.input.shape)).astype(np.float32):
        program.poison()
        assert all(e < 2e-5 for e in map(error, program.forward(x), evaluate(graph, x.astype(float))))
