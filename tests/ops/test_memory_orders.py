"""Light ops work on the caller's own arrays in either memory order, and must read nothing beyond them."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from minidet import ops
from minidet.kernels.cpu import transpose
from tests.kernels.layer_cases import error
from tests.twins import noise


def before_a_wall(x, channels_last):
    """A copy that ends where memory that may not be read begins."""
    x = x.numpy().transpose(0, 2, 3, 1) if channels_last else x.numpy()
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    if sys.platform != "win32":
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - x.nbytes : size].view(np.float32).reshape(x.shape)
    copy[...] = x
    return copy.transpose(0, 3, 1, 2) if channels_last else copy


def depthwise(x, n):
    shape = (x.shape[1], 1, 1 + n % 3, 1 + n % 5)
    weight, bias, stride, dilation = noise(*shape).double(), noise(shape[0]).double(), (1 + n % 2, 1), 1 + (n > 6)
    exact = functional.silu(functional.conv2d(x, weight, bias, stride, 4, dilation, shape[0]))
    return ops.conv2d, [], (weight, bias, stride, 4, shape[0], "silu", dilation), exact


def product(x, n):
    other = noise(len(x), *(side if n >> axis & 1 else 1 for axis, side in enumerate(x.shape[1:])))
    return ops.arithmetic, [other], ("multiply",), x * other


def group_norm(x, n):
    groups, numbers = x.shape[1] if n % 2 else 1, noise(2, x.shape[1]).double()
    return ops.group_norm, [], (groups, *numbers), functional.group_norm(x, groups, *numbers)


def pool(op, oracle):
    def case(x, n):
        arguments = (2 + n % 4, 1 + n % 3, n % 2)
        return op, [], arguments, oracle(x, *arguments)

    return case


def sized(op, oracle, sizes):
    return lambda x, n: (op, [], (sizes(n),), oracle(x, sizes(n)))


# From float64 x and a small number that varies the settings: the op, its further maps and arguments, and the result.
CASES = {
    "depthwise": depthwise,
    "product": product,
    "group norm": group_norm,
    "max pool": pool(ops.max_pool, functional.max_pool2d),
    "average pool": pool(ops.avg_pool, functional.avg_pool2d),
    "adaptive pool": sized(
        ops.adaptive_avg_pool, functional.adaptive_avg_pool2d, lambda n: ((None, 1, 3)[n % 3], (1, None, 2)[n // 3])
    ),
    "bilinear": sized(
        ops.resize, lambda x, size: functional.interpolate(x, size, mode="bilinear"), lambda n: (30 - 3 * n, 3 + 9 * n)
    ),
    "upsample": sized(ops.upsample, lambda x, n: functional.interpolate(x, scale_factor=n), lambda n: 1 + n % 3),
    "focus": lambda x, _: (ops.focus, [], (), torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1)),
    "spp": lambda x, _: (
        ops.spp,
        [],
        (),
        torch.cat([x, *(functional.max_pool2d(x, k, 1, k // 2) for k in (5, 9, 13))], 1),
    ),
    "prelu": lambda x, _: (ops.prelu, [], (x[0, :, 0, 0],), functional.prelu(x, x[0, :, 0, 0])),
    "gelu": lambda x, _: (ops.activate, [], ("gelu",), functional.gelu(x)),
    "linear": lambda x, _: (ops.activate, [], ("linear",), x),
    "softmax": lambda x, _: (ops.softmax, [], (), x.softmax(1)),
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=30)
@given(
    batch=st.integers(1, 2), channels=st.sampled_from([3, 9, 64]), height=st.integers(3, 20), width=st.integers(3, 40),
    n=st.integers(0, 8), channels_last=st.booleans(), threads=st.sampled_from([1, 3]),
)  # fmt: skip
def test_light_ops_match_pytorch(name, batch, channels, height, width, n, channels_last, threads):
    x = noise(batch, channels, 2 * height, 2 * width)
    op, others, arguments, exact = CASES[name](x.double(), n)
    maps = [before_a_wall(one, channels_last) for one in (x, *others)]
    run = op.prepare(*maps, *arguments, threads=threads)
    assert max(error(run(*maps), exact.numpy()) for _ in range(2)) < 2e-6


@pytest.mark.parametrize("name", CASES)
def test_planes_are_not_transposed(name, monkeypatch):
    monkeypatch.delattr(transpose, "from_planes")
    op, others, arguments, exact = CASES[name]((x := noise(1, 3, 120, 130)).double(), 5)
    assert error(op.prepare(x, *others, *arguments, threads=3)(x, *others), exact.numpy()) < 2e-6


def test_a_prepared_op_follows_changes_of_order_and_type():
    x = noise(1, 64, 6, 18)
    run, exact = ops.max_pool.prepare(x, 2), functional.max_pool2d(x, 2).numpy()
    last, frozen = before_a_wall(x, True), np.broadcast_to(x.numpy(), x.shape)
    for given_x in (x.numpy(), last, last, x.double().numpy(), frozen, np.asfortranarray(x), last.astype(">f4"), x):
        np.testing.assert_array_equal(run(given_x), exact)


def test_a_large_plane_keeps_its_mean():
    x = np.full((1, 2, 1000, 1000), 0.1, np.float32)
    np.testing.assert_allclose(ops.adaptive_avg_pool(x, 1), 0.1, rtol=1e-6)


def test_gelu_holds_over_the_whole_range():
    x = torch.cat([torch.linspace(-12, 12, 4000), torch.tensor([-3e38, 3e38, 0, 1e-20])]).reshape(1, 1, 1, -1)
    np.testing.assert_allclose(ops.activate(x, "gelu"), functional.gelu(x.double()), rtol=5e-7, atol=1e-7)
