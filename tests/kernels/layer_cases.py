"""One table of kernel cases for every back end and SIMD width. It needs only NumPy and minidet."""

from typing import NamedTuple

import numpy as np

from minidet import blocks
from minidet.engine.backends import Target
from minidet.engine.backends.reference import evaluate
from minidet.engine.builder import Builder
from minidet.kernels.records.activations import ACTIVATIONS, Activation, ActivationKind
from minidet.kernels.records.layers import Window

LAYER_BOUNDS = {"strict": 2e-6, "fp32": 1e-5, "half": 1e-2}
NETWORK_BOUNDS = {"strict": 1e-5, "fp32": 1e-4}


def error(found, exact):
    assert found.shape == exact.shape and np.linalg.norm(exact) > 0
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


class Case(NamedTuple):
    shape: tuple
    build: object  # (g, x) -> node


class RandomBuilder(Builder):
    def parameter(self, key, *shape):
        random = np.random.default_rng([len(self.nodes), len(key), *shape])
        if len(shape) > 1:
            return (random.normal(size=shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32)
        positive = key.endswith(("running_var", "weight"))
        return (random.uniform(0.5, 1.5, shape) if positive else random.normal(0, 0.3, shape)).astype(np.float32)


def conv(channels, size=1, stride=1, **options):
    return lambda g, x: g.conv(x, "conv", channels, size, stride, **{"activation": "leaky", **options})


def windowed(channels, window, groups=1):
    def build(g, x):
        weight = g.parameter("weight", channels, x.channels // groups, window.height, window.width)
        return g.convolve(x, "conv", weight, g.parameter("bias", channels), window, groups)

    return build


def random_window(random, height, width, largest_stride=3):
    """Oblong, strided, dilated and unevenly padded, each some of the time, and fitting a map of this size."""
    while True:
        size = [random.choice([1, 1, 2, 3, 3, 3, 4, 5, 7]) for _ in range(2)]
        strides = [random.choice([1, 1, 2, largest_stride]) for _ in range(2)]
        dilations = [random.choice([1, 2, 3]) for _ in range(2)] if random.random() < 0.2 else [1, 1]
        size, strides = (
            pair if random.random() < share else pair[:1] * 2 for pair, share in ((size, 0.6), (strides, 0.15))
        )
        window = Window(*size, *(random.randrange(side + 1) for side in size * 2), *strides, *dilations)
        if min(window.output_size(height, width)) > 0:
            return window


def attention(heads, depth, value_depth, areas=1, shrink=1):
    def build(g, x):
        source = g.max_pool(x, shrink) if shrink > 1 else x
        k, v = g.conv2d(source, "k", heads * depth), g.conv2d(source, "value", heads * value_depth)
        return g.attention(g.conv2d(x, "query", heads * depth), k, v, heads, areas=areas)

    return build


def fused_attention(g, x):
    """q, k and v lie head by head in one convolution's output."""
    qkv, order = g.conv(x, "qkv", 48, activation="linear"), np.arange(48).reshape(2, 3, 8)
    return g.attention(*(g.take_channels(qkv, order[:, part]) for part in range(3)), 2)


def strips(g, x):
    return g.adaptive_avg_pool(x, (None, 1)), g.adaptive_avg_pool(x, (1, None))


def levels(g, x):
    middle = g.conv(x, "middle", 2 * x.channels, 1, 2)
    return [g.conv(middle, "coarse", 4 * x.channels, 1, 2), middle, x]


CHANNELS = (1, 15, 16, 17, 255)
CASES = {
    **{f"conv1-{c}to{m}": Case((c, 5, 7), conv(m)) for c, m in zip(CHANNELS, CHANNELS[::-1], strict=True)},
    **{f"conv3-{c}to{m}": Case((c, 9, 11), conv(m, 3)) for c, m in [(1, 17), (3, 16), (15, 1), (17, 255), (64, 40)]},
    **{f"depthwise3-{c}": Case((c, 7, 19), conv(c, 3, groups=c)) for c in CHANNELS},
    **{f"pool2-{c}": Case((c, 7, 10), lambda g, x: g.max_pool(x, 2)) for c in CHANNELS},
    **{f"conv-{name}": Case((8, 4, 5), conv(19, activation=name)) for name in ACTIVATIONS},
    **{
        f"add-{name}": Case((17, 3, 5), lambda g, x, a=name: g.add(x, factors=[9], activation=a))
        for name in ACTIVATIONS
    },
    "conv1-deep": Case((1600, 3, 3), conv(70)),
    "conv1-pixel": Case((33, 1, 1), conv(130)),
    "conv1-stride2": Case((20, 9, 8), conv(24, 1, 2)),
    "conv3-pixel": Case((18, 1, 1), conv(18, 3)),
    "conv3-wide": Case((33, 22, 27), conv(49, 3, activation="silu")),
    "conv3-deep": Case((272, 13, 13), conv(136, 3)),
    "conv3-unpadded": Case((32, 14, 19), conv(32, 3, padding=0)),
    "conv3-stride2": Case((3, 21, 17), conv(32, 3, 2)),
    "conv3-stride2-wide": Case((64, 33, 30), conv(80, 3, 2)),
    "conv5-stride3": Case((7, 17, 16), conv(9, 5, 3)),
    "conv6-stride2": Case((3, 32, 40), conv(16, 6, 2, padding=2)),
    "conv7": Case((48, 17, 21), conv(40, 7)),
    "conv7-groups": Case((32, 9, 10), conv(8, 7, groups=4)),
    "conv3-multiplier": Case((5, 6, 7), conv(15, 3, groups=5)),
    "conv-lopsided": Case((18, 11, 13), windowed(20, Window(2, 5, 0, 3, 1, 0))),
    "conv-residual": Case((40, 13, 17), lambda g, x: g.add(x, g.conv(x, "conv", 40, 3))),
    "conv1-residual": Case((19, 5, 3), lambda g, x: g.add(g.conv(x, "conv", 19), x)),
    "conv-pool": Case((16, 22, 26), lambda g, x: g.max_pool(g.conv(x, "conv", 33, 3, activation="leaky"), 2)),
    "stem-pool": Case((3, 21, 30), lambda g, x: g.max_pool(g.conv(x, "conv", 16, 3, activation="leaky"), 2)),
    "conv-of-upsampled": Case((20, 6, 10), lambda g, x: g.conv(g.cat(g.upsample(g.max_pool(x, 2)), x), "conv", 17)),
    "conv-beside-upsampled": Case(
        (136, 6, 9), lambda g, x: g.conv(g.cat(g.slice(x, 3, 100), g.upsample(g.max_pool(x, 3, 3, 0), 3)), "conv", 130)
    ),
    "depthwise3-stride2": Case((33, 13, 21), conv(33, 3, 2, groups=33)),
    "depthwise5": Case((24, 3, 12), conv(24, 5, groups=24)),
    "depthwise-lopsided": Case((9, 8, 9), windowed(9, Window(3, 2, 0, 1, 2, 0, 2, 2), 9)),
    "depthwise-residual": Case((21, 6, 9), lambda g, x: g.add(x, g.conv(x, "conv", 21, 3, groups=21))),
    **{f"conv{h}x{w}": Case((64, 24, 24), conv(64, (h, w))) for h, w in [(1, 3), (3, 1), (1, 7), (2, 3), (3, 4)]},
    "conv-dilated": Case((19, 15, 17), conv(21, 3, dilation=(2, 6))),
    "conv-uneven-strides": Case((17, 9, 14), conv(18, (1, 3), (1, 2))),
    "conv1-uneven-strides": Case((17, 9, 14), conv(18, 1, (3, 2))),
    "depthwise-dilated": Case((18, 12, 21), conv(18, 5, (2, 1), groups=18, dilation=(3, 2))),
    "conv-transposed": Case((18, 5, 7), lambda g, x: g.conv_transpose2d(x, "up", 32)),
    "conv-transposed-grouped": Case((6, 5, 4), lambda g, x: g.conv_transpose2d(x, "up", 9, (3, 5), 3, 1, (2, 0), 3)),
    "conv-scaled": Case(
        (9, 4, 5), lambda g, x: g.multiply(g.conv2d(x, "conv", 7), g.constant(np.arange(7.0)[:, None, None]))
    ),
    "pool-uneven-strides": Case((17, 9, 12), lambda g, x: g.pool(x, Window(3, 2, 1, 0, 2, 1, 1, 3))),
    **{f"bilinear-{c}": Case((c, 5, 7), lambda g, x: g.resize(x, (11, 13))) for c in CHANNELS},
    "bilinear-shrink": Case((20, 17, 9), lambda g, x: g.resize(x, (5, 4), align_corners=True)),
    "average-pool": Case((70, 9, 12), lambda g, x: g.avg_pool(x, 3, 2, 1, count_include_pad=False)),
    "strip-sum": Case((17, 6, 21), lambda g, x: g.add(*strips(g, x), activation="tanh")),
    "strip-gates": Case((17, 6, 21), lambda g, x: g.multiply(x, g.multiply(*strips(g, x), "sigmoid"))),
    "add-one-channel": Case((17, 4, 5), lambda g, x: g.add(g.slice(x, 2, 3), x, g.global_pool(x), factors=[2, -1, 3])),
    "add-constant": Case((17, 4, 5), lambda g, x: g.add(x, g.constant(np.arange(20.0).reshape(4, 5)), g.constant(2))),
    "maximum": Case((17, 4, 5), lambda g, x: g.maximum(x, g.slice(x, 0, 1))),
    "minimum": Case((17, 4, 5), lambda g, x: g.minimum(g.constant(0.5), x)),
    "divide": Case(
        (17, 4, 5), lambda g, x: g.divide(x, g.activate(g.activate(x, "sigmoid"), Activation(ActivationKind.SQRT)))
    ),
    "prelu": Case((17, 4, 5), lambda g, x: g.prelu(x, "prelu")),
    "steep-leaky": Case((17, 4, 5), lambda g, x: g.conv(x, "conv", 9, activation=Activation(slope=1.5))),
    **{
        f"small-{name}": Case((17, 3, 5), lambda g, x, a=name: g.add(x, factors=[1e-3], activation=a))
        for name in ("tanh", "elu")
    },
    **{
        f"group-norm-{c}by{n}": Case((c, 7, 9), lambda g, x, n=n: g.group_norm(x, "norm", n))
        for c, n in [(1, 1), (17, 17), (72, 3), (255, 1)]
    },
    "group-norm-offset": Case((16, 40, 50), lambda g, x: g.group_norm(g.add(x, g.constant(4)), "norm", 4)),
    **{
        f"softmax-{c}by{n}": Case((c, 3, 5), lambda g, x, n=n: g.softmax(x, n))
        for c, n in [(1, 1), (64, 4), (100, 4), (255, 1)]
    },
    **{
        f"channel-{kind}-{c}": Case((c, 3, 7), lambda g, x, k=kind: g.channel_pool(x, k))
        for kind in ("mean", "max")
        for c in (3, 67)
    },
    "attention": Case((12, 9, 10), attention(2, 32, 64)),
    "attention-odd": Case((12, 7, 5), attention(3, 5, 70)),
    "attention-areas": Case((12, 6, 10), attention(2, 16, 16, areas=4)),
    "attention-fewer-keys": Case((12, 8, 10), attention(1, 8, 3, shrink=2)),
    "attention-fused": Case((12, 5, 7), fused_attention),
    "take-channels": Case((9, 3, 5), lambda g, x: g.take_channels(x, [8, 0, 0, 3])),
    "general": Case(
        (17, 4, 5), lambda g, x: g.conv(g.apply(lambda a, b: np.sin(a) + b[:, ::-1], x, g.activate(x)), "conv", 9)
    ),
    "batch-norm": Case((17, 4, 5), lambda g, x: g.batch_norm(x, "bn")),
    "separable": Case((17, 9, 12), lambda g, x: blocks.separable(g, x, "block", 31, 2)),
    "inverted-residual": Case((12, 11, 9), lambda g, x: blocks.inverted_residual(g, x, "block", 12)),
    "inverted-residual-bands": Case((16, 101, 75), lambda g, x: blocks.inverted_residual(g, x, "block", 20, 2)),
    "csp": Case((24, 6, 7), lambda g, x: blocks.csp(g, x, "block", 36, 2, skip=True)),
    "pool2-stride1": Case((17, 13, 13), lambda g, x: g.max_pool(x, 2, 1)),
    "pool2-zero-padded": Case((17, 5, 6), lambda g, x: g.pool(x, Window.square(2, 1, 0, 1), zero_padded=True)),
    "pool3-stride2": Case((70, 9, 12), lambda g, x: g.max_pool(x, 3, 2)),
    "spp": Case((67, 13, 10), lambda g, x: g.cat(*blocks.pyramid(g, x))),
    "spp-tiny": Case((3, 2, 1), lambda g, x: g.cat(*blocks.pyramid(g, x)[::-1])),
    "mean": Case((67, 19, 23), lambda g, x: g.global_pool(x)),
    "max": Case((255, 5, 3), lambda g, x: g.global_pool(x, "max")),
    "upsample2": Case((17, 3, 5), lambda g, x: g.upsample(x)),
    "upsample3": Case((1, 4, 2), lambda g, x: g.upsample(x, 3)),
    "pixel-shuffle": Case((68, 3, 5), lambda g, x: g.pixel_shuffle(x, 2)),
    "pixel-shuffle-cropped": Case((48, 2, 3), lambda g, x: g.pixel_shuffle(x, 4, (6, 10))),
    "pixel-shuffle-vectors": Case((128, 3, 5), lambda g, x: g.pixel_shuffle(x, 2)),
    "pixel-shuffle-vectors-cropped": Case((256, 2, 3), lambda g, x: g.pixel_shuffle(x, 4, (6, 10))),
    "any-order": Case((70, 3, 5), lambda g, x: g.take_channels(x, np.random.default_rng(0).permutation(70)[:53])),
    "channel-shuffle": Case((20, 3, 5), lambda g, x: g.channel_shuffle(x, 4)),
    "focus": Case((3, 6, 10), lambda g, x: g.focus(x)),
    "focus-conv": Case((3, 26, 22), lambda g, x: g.conv(g.focus(x), "conv", 24, 3)),
    "layer-norm": Case((19, 2, 3), lambda g, x: g.layer_norm(x, "norm")),
    "gate-channels": Case((17, 4, 5), lambda g, x: g.multiply(x, g.global_pool(x), "sigmoid")),
    "gate-pixels": Case((17, 4, 5), lambda g, x: g.multiply(x, g.slice(x, 3, 4), "hardsigmoid")),
    "gc": Case((65, 9, 7), lambda g, x: blocks.global_context(g, x, "block", 12)),
    "gam": Case((20, 8, 9), lambda g, x: blocks.global_attention(g, x, "block")),
    "gam-grouped": Case((32, 5, 6), lambda g, x: blocks.global_attention(g, x, "block", 4, True, False)),
    "cag": Case((17, 6, 5), lambda g, x: blocks.channel_guide(g, x, "block")),
    "sce": Case((24, 5, 3), lambda g, x: blocks.subpixel_context(g, x, "block")),
    "ssf": Case((10, 6, 8), lambda g, x: blocks.subpixel_skip(g, x, g.max_pool(x, 2), "block", 5)),
    "bifpn": Case((17, 5, 4), lambda g, x: blocks.fuse(g, [x, g.activate(x), g.max_pool(x, 3, 1)], "block")),
    **{f"asff{t}": Case((9, 12, 8), lambda g, x, t=t: blocks.asff(g, levels(g, x), "block", t)) for t in range(3)},
}


MARGIN = 2.0**15  # exact in every precision


def check(case, device, precision, threads=2):
    """Runs a case, or the one of that name, twice at batch 2, with other inputs and all working memory poisoned.

    It lies between margin channels: the input's must not leak in, and the output's must survive.
    """
    (channels, height, width), build = CASES.get(case, case)
    draft = RandomBuilder((channels, height, width))
    size = build(draft, draft.input).size
    g = RandomBuilder((channels + 4, height, width))
    corner = g.global_pool(g.slice(g.input, 0, 1), "max")
    before, after = (g.add(corner, g.constant(np.zeros(size))) for _ in range(2))
    graph = g.finish([g.cat(before, build(g, g.slice(g.input, 1, channels + 1)), after)])
    program, worst = Target(device, precision, threads).prepare(graph), 0
    for seed in (1, 2):
        x = np.random.default_rng(seed).normal(size=(2, *g.input.shape)).astype(np.float32)
        x[:, 0], x[:, channels + 1 :] = MARGIN, np.nan
        program.poison()
        (found,), (exact,) = program.forward(x), evaluate(graph, x.astype(float))
        assert (found[:, [0, -1]] == MARGIN).all(), "a margin was overwritten"
        measured = error(found[:, 1:-1], exact[:, 1:-1])
        assert measured <= LAYER_BOUNDS[precision], f"{case}: error {measured:.1e} on call {seed}"
        worst = max(worst, measured)
    return worst
