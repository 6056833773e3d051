import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional

import minidet
from minidet import ops
from minidet.kernels.records.activations import ACTIVATIONS
from tests.kernels.layer_cases import error
from tests.twins import noise, randomised
from training.models.fastener import InvertedResidual
from training.models.guide import Cag, Gam, Sce, Ssf
from training.models.runway import Asff, Fuse, GlobalContext

X, LEVELS = noise(2, 32, 7, 9), [noise(2, 32 >> i, 3 << i, 2 << i) for i in range(3)]
BLOCKS = {
    "inverted_residual": (lambda: InvertedResidual(32, 1), [X], lambda w, **o: ops.inverted_residual(X, w, **o)),
    "strided_residual": (lambda: InvertedResidual(32, 2, 1), [X], lambda w, **o: ops.inverted_residual(X, w, 2, **o)),
    "gc": (lambda: GlobalContext(128), [X.tile(4, 1, 1)], lambda w, **o: ops.gc_block(X.tile(4, 1, 1), w, **o)),
    "gam": (lambda: Gam(32), [X], lambda w, **o: ops.gam(X, w, eps=1e-3, **o)),
    "gam_grouped": (lambda: Gam(32, 4, True, False), [X], lambda w, **o: ops.gam(X, w, True, False, 1e-3, **o)),
    "cag": (lambda: Cag(32), [X], lambda w, **o: ops.cag(X, w, **o)),
    "sce": (lambda: Sce(4), [X], lambda w, **o: ops.sce(X, w, **o)),
    "ssf": (lambda: Ssf(16, 4), LEVELS[1::-1], lambda w, **o: ops.ssf(LEVELS[1], LEVELS[0], w, **o)),
    "bifpn": (lambda: Fuse(3), [X, X**2, -X], lambda w, **o: ops.bifpn_fuse([X, X**2, -X], w["weight"], **o)),
    **{
        f"asff{t}": (lambda t=t: Asff([32, 16, 8], t), LEVELS, lambda w, t=t, **o: ops.asff(LEVELS, w, t, **o))
        for t in range(3)
    },
}
devices = pytest.mark.parametrize("device", ["cpu", "numpy"])


@devices
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_match_pytorch(name, device):
    make, inputs, call = BLOCKS[name]
    module = randomised(make(), *inputs)
    assert error(call(module.state_dict(), device=device), module(*inputs).numpy()) < 1e-5


@devices
def test_layers_match_pytorch(device):
    w, b, depthwise, pointwise = noise(12, 8, 3, 5), noise(12), noise(32, 1, 3, 3), noise(5, 32, 1, 1)
    pyramid = torch.cat([X, *(functional.max_pool2d(X, k, 1, k // 2) for k in (5, 9, 13))], 1)
    pairs = [
        (ops.conv2d(X, w, b, 2, (1, 2), 4, device=device), functional.conv2d(X, w, b, 2, (1, 2), 1, 4)),
        (
            ops.depthwise_separable(X, depthwise, pointwise, activation="relu6", device=device),
            functional.conv2d(functional.conv2d(X, depthwise, padding=1, groups=32).clamp(0, 6), pointwise).clamp(0, 6),
        ),
        (ops.conv2d(X, w, b, (1, 2), 3, 4, dilation=2, device=device), functional.conv2d(X, w, b, (1, 2), 3, 2, 4)),
        (ops.prelu(X, X[0, :, 0, 0], device=device), functional.prelu(X, X[0, :, 0, 0])),
        (ops.arithmetic(X[:, :1], X[..., :1], "subtract", device=device), X[:, :1] - X[..., :1]),
        (ops.arithmetic(X, X[:, :, :1], "divide", device=device), X / X[:, :, :1]),
        (ops.softmax(9 * X, device=device), (9 * X).softmax(1)),
        (ops.group_norm(X, 4, *X[0, :, 0, :2].T, device=device), functional.group_norm(X, 4, *X[0, :, 0, :2].T)),
        (ops.instance_norm(X, device=device), functional.instance_norm(X)),
        (ops.resize(X, (16, 5), device=device), functional.interpolate(X, (16, 5), mode="bilinear")),
        (ops.resize(X, 12, "nearest", device=device), functional.interpolate(X, 12)),
        (
            ops.resize(X, 12, align_corners=True, device=device),
            functional.interpolate(X, 12, mode="bilinear", align_corners=True),
        ),
        (ops.avg_pool(X, (3, 4), 2, 1, device=device), functional.avg_pool2d(X, (3, 4), 2, 1)),
        (ops.avg_pool(X, 3, 1, 1, False, device=device), functional.avg_pool2d(X, 3, 1, 1, False, False)),
        (ops.adaptive_avg_pool(X, (None, 1), device=device), X.mean(3, keepdim=True)),
        (ops.adaptive_avg_pool(X, 4, device=device), functional.adaptive_avg_pool2d(X, 4)),
        (ops.activate(3 * X, "gelu_tanh", device=device), functional.gelu(3 * X, approximate="tanh")),
        *(
            (ops.activate(3 * X, name, device=device), getattr(functional, name)(3 * X))
            for name in ("gelu", "elu", "tanh")
        ),
        (ops.spp(X, device=device), pyramid),
        (ops.sppf(X, device=device), pyramid),
        (ops.max_pool(X, 3, 2, 1, device=device), functional.max_pool2d(X, 3, 2, 1)),
        (ops.upsample(X, 3, device=device), functional.interpolate(X, scale_factor=3)),
        (ops.pixel_shuffle(X, 4, device=device), functional.pixel_shuffle(X, 4)),
        (ops.channel_shuffle(X, 4, device=device), functional.channel_shuffle(X, 4)),
        *(
            (ops.activate(30 * X, name, device=device), getattr(functional, name)(30 * X))
            for name in ("silu", "mish", "hardswish", "sigmoid")
        ),
    ]
    assert max(error(found, exact.numpy()) for found, exact in pairs) < 2e-6


@devices
@pytest.mark.parametrize(
    ("size", "stride", "padding", "extra"), [(2, 2, 0, 0), (3, 2, 1, 1), (4, 2, 1, 0), (1, 3, 0, 2), (5, 1, 2, 0)]
)
def test_transposed_convolution_matches_pytorch(size, stride, padding, extra, device):
    arguments = (X, noise(32, 3, size, size + 1), noise(6), stride, padding, extra, 2)
    assert (
        error(ops.conv_transpose2d(*arguments, device=device), functional.conv_transpose2d(*arguments).numpy()) < 2e-6
    )


@devices
def test_attention_matches_pytorch(device):
    """More keys than one block of a sum holds."""
    q, k, v = noise(2, 24, 5, 6), noise(2, 24, 30, 31), noise(2, 9, 30, 31) + 1
    tokens = [x.flatten(2).unflatten(1, (3, -1)).transpose(2, 3).double() for x in (q, k, v)]
    exact = functional.scaled_dot_product_attention(*tokens).transpose(2, 3).reshape(2, 9, 5, 6)
    assert error(ops.attention(q, k, v, 3, device=device), exact.numpy()) < 2e-6


@devices
@pytest.mark.parametrize("shape", [(1, 3, 6, 6), (1, 70, 6, 6)])
def test_a_nan_is_never_dropped(shape, device):
    calls = [
        lambda x: ops.max_pool(x, 2, device=device),
        lambda x: ops.spp(x, device=device)[:, shape[1] :],
        lambda x: ops.softmax(x, device=device),
        *(lambda x, name=name: ops.activate(x, name, device=device) for name in ACTIVATIONS),
        *(
            lambda x, name=name: ops.arithmetic(x, np.ones(shape), name, device=device)
            for name in ("maximum", "minimum")
        ),
        *(
            lambda x, name=name: ops.arithmetic(np.ones(shape), x, name, device=device)
            for name in ("maximum", "minimum")
        ),
    ]
    for row, column in np.ndindex(2, 2):
        x = np.ones(shape, np.float32)
        x[0, -1, row, column] = np.nan
        assert all(np.isnan(call(x)).any() for call in calls)


@pytest.mark.parametrize("size", [(1, 3), (3, 1), (1, 7), (2, 3), (3, 4)])
def test_an_oblong_convolution_is_right_on_every_call(size):
    x, weight = noise(1, 64, 80, 80), noise(64, 64, *size)
    exact = functional.conv2d(x.double(), weight.double()).numpy()
    assert max(error(ops.conv2d(x, weight), exact) for _ in range(2)) < 1e-5


@devices
def test_focus_order(device):
    assert ops.focus(np.arange(8).reshape(1, 2, 2, 2), device=device).ravel().tolist() == [0, 4, 2, 6, 1, 5, 3, 7]


def test_nearest_takes_pytorchs_pixels():
    for old, new in [*np.random.default_rng(0).integers(1, 200, (300, 2)).tolist(), [168, 40]]:
        x = torch.arange(float(old)).reshape(1, 1, 1, -1)
        np.testing.assert_array_equal(
            ops.resize(x, (1, new), "nearest", device="numpy"), functional.interpolate(x, (1, new))
        )


def test_a_long_side_takes_little_memory():
    x = noise(1, 1, 2, 8000)
    ops.resize(x[..., :99], (4, 198)), ops.avg_pool(x[..., :99], 3, 1, 1)  # compiles
    tracemalloc.start()
    found = ops.resize(x, (4, 16000)), ops.avg_pool(x, 3, 1, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 50e6 and error(found[0], functional.interpolate(x.double(), (4, 16000), mode="bilinear").numpy()) < 2e-6
    )


def test_a_bfloat16_tensor_is_widened():
    np.testing.assert_array_equal(ops.max_pool(X.bfloat16(), 2), functional.max_pool2d(X, 2).bfloat16().float())


def test_small_integers_convolve_exactly():
    x, w = (3 * X).round(), (2 * noise(20, 32, 3, 3)).round()
    np.testing.assert_array_equal(ops.conv2d(x, w, padding=1, precision="strict"), functional.conv2d(x, w, padding=1))


def test_a_mean_in_half_precision_does_not_overflow():
    weights = {"from_mean.weight": np.eye(16) / 20, "from_max.weight": np.zeros((16, 16))}
    weights |= {"from_mean.bias": -np.ones(16), "from_max.bias": np.zeros(16)}
    np.testing.assert_allclose(ops.cag(np.full((1, 16, 80, 80), 20), weights, precision="half"), 0.5, atol=1e-3)


@devices
def test_channels_last_arrays_give_the_same_values(device):
    maps = [noise(2, 256 >> i, 3 << i, 2 << i) for i in range(3)]
    module = randomised(Asff([256, 128, 64], 2), *maps)
    last = [x.contiguous(memory_format=torch.channels_last) for x in maps]
    assert error(ops.asff(last, module.state_dict(), 2, device=device), module(*maps).numpy()) < 1e-5
    for x in (last[1], last[2][:, :19], maps[2]):
        np.testing.assert_array_equal(ops.spp(x, device=device), ops.spp(x.numpy().copy(), device=device))
        assert error(ops.activate(x, "silu", device=device), functional.silu(x).numpy()) < 1e-6


def test_a_repeated_call_sees_changed_weights():
    weight = np.ones((4, 32, 1, 1), np.float32)
    before = ops.conv2d(X, weight)
    weight[2] = 0
    assert before[:, 2].any() and not ops.conv2d(X, weight)[:, 2].any()


@devices
def test_a_kept_call_does_not_follow_the_callers_array(device):
    weight = np.ones((5, 32, 1, 1), np.float32)
    original, before = weight.copy(), ops.conv2d(X, weight, device=device)
    weight[:] = 0
    np.testing.assert_array_equal(ops.conv2d(X, original, device=device), before)


def test_prepared_ops_take_any_batch():
    run = ops.spp.prepare(X)
    np.testing.assert_array_equal(run(X[1:]), ops.spp(X)[1:])
    assert run(X[:0]).shape == (0, 128, 7, 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv2d(X[0], noise(1, 32, 1, 1)), "x must have shape"),
        (lambda: ops.conv2d(X, noise(1, 31, 1, 1)), "do not fit 32 channels"),
        (lambda: ops.conv2d(X, noise(1, 32, 1, 1), stride=0), "stride"),
        (lambda: ops.conv2d(X, noise(1, 32, 9, 9)), "would be"),
        (lambda: ops.pixel_shuffle(X, 3), "multiple of 9"),
        (lambda: ops.gc_block(X, {}), "channel_add_conv.0.weight"),
        (lambda: ops.bifpn_fuse([X, X[:1]], [1, 1]), "must have shape"),
        (lambda: ops.bifpn_fuse([X] * 130, [1] * 130), "from 1 to 100 arrays"),
        (lambda: ops.focus.prepare(X[..., :6, :6])(None), "must hold numbers"),
        (lambda: ops.activate(X, "best"), "unknown activation"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(minidet.MinidetError, match=message):
        call()


def test_tanh_keeps_its_digits_and_its_ends():
    sizes = np.concatenate([np.linspace(0, 12, 50_000), np.geomspace(1e-30, 3e38, 1000), [np.inf, np.nan]])
    x = np.stack([sizes, -sizes]).astype(np.float32)[None, None]
    y = ops.activate(x, "tanh")
    np.testing.assert_allclose(y, np.tanh(x.astype(float)), rtol=5e-7)
    assert np.nanmax(abs(y)) == 1 and (abs(y[abs(x) >= 10]) == 1).all()
