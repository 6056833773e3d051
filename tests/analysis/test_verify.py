import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import minidet
from minidet.commands import main
from minidet.engine.backends import Target
from minidet.kernels.cpu import softmax
from tests.twins import PAPERS, noise, randomised, twin
from training.models import yolox
from training.models.blocks import cat

TUTORIAL = f"{Path(__file__).parents[2]}/docs/examples/yolox_se.py:build"
X = noise(1, 3, 96, 128)


class SqueezeExcite(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(c, c // 16, 1), nn.Conv2d(c // 16, c, 1)

    def forward(self, x):
        return x * self.fc2(self.fc1(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


class Attentive(yolox.Yolox):
    def __init__(self):
        super().__init__(nc=3)
        self.attention = nn.ModuleList(SqueezeExcite(c) for c in (128, 256, 512))

    def forward(self, x):
        c3 = self.dark3(self.dark2(self.stem(x)))
        taps = c3, (c4 := self.dark4(c3)), self.dark5(c4)
        return self.head(self.neck(*(block(tap) for block, tap in zip(self.attention, taps, strict=True))))


@pytest.fixture
def verdict(tmp_path, capsys):
    def verify(module, model=TUTORIAL, x=X, **extra):
        torch.save(module.state_dict(), tmp_path / "best.pth")
        minidet.dump(module, x, tmp_path / "dump.npz", **extra)
        status = main(
            [
                "verify",
                "--model",
                model,
                "--weights",
                f"{tmp_path}/best.pth",
                "--against",
                f"{tmp_path}/dump.npz",
                "--json",
            ]
        )
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["passed"]) and len(report["layers"]) > 100
        return report["first_difference"], report["cause"]

    return verify


def test_the_tutorial_matches_pytorch(verdict):
    assert verdict(randomised(Attentive(), X)) == (None, None)


@pytest.mark.parametrize("name", PAPERS)
def test_clean_paper_models_pass(name, verdict):
    assert verdict(twin(name), name) == (None, None)


def swap_concat(module):
    csp = module.C3_p4
    csp.forward = lambda x: csp.conv3(cat(csp.conv2(x), csp.m(csp.conv1(x))))


def pad_with_zeros(module):
    spp = module.dark5[1]
    spp.forward = lambda x: spp.conv2(
        cat(y := spp.conv1(x), *(functional.max_pool2d(functional.pad(y, [k // 2] * 4), k, 1) for k in (5, 9, 13)))
    )


@pytest.mark.parametrize(
    ("plant", "layer", "cause"),
    [
        (lambda m: setattr(m.dark3[0].bn, "eps", 1e-5), "dark3.0.bn", "eps: their BatchNorm uses 1e-05"),
        (lambda m: m.stem.register_forward_pre_hook(lambda _, x: x[0].flip(1)), "stem.conv.conv", "BGR"),
        (lambda m: m.stem.register_forward_pre_hook(lambda _, x: x[0] / 255), "stem.conv.conv", "input scale"),
        (lambda m: setattr(m.bu_conv2, "activation", nn.Mish()), "bu_conv2", "is mish"),
        (swap_concat, "C3_p4.conv3.conv", "concat joins C3_p4.conv2, "),
        (pad_with_zeros, "dark5.1.conv2.conv", "pads with zeros"),
    ],
)
def test_planted_faults_are_traced(plant, layer, cause, verdict):
    plant(module := randomised(Attentive(), X))
    found = verdict(module)
    assert found[0] == layer and cause in found[1]


def test_the_input_is_checked_against_the_picture(verdict):
    picture = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    x = torch.from_numpy(picture).permute(2, 0, 1)[None].float()
    module = randomised(Attentive(), x)
    assert verdict(module, x=x, picture=picture) == (None, None)
    layer, cause = verdict(module, x=x.flip(1), picture=picture)
    assert layer == "input" and "BGR" in cause


def test_a_faulty_kernel_is_named(monkeypatch, capsys):
    arguments = ["verify", "--model", "iyolox_runway", "--imgsz", "64"]
    assert main(arguments) == 0 and "PASS" in capsys.readouterr().out
    blend = softmax.blend
    monkeypatch.setattr(softmax, "blend", lambda workspace, logits, maps, y: blend(workspace, logits, maps[::-1], y))
    assert main(arguments) == 1 and "first layer that differs is asff3" in capsys.readouterr().out


def test_named_tensors():
    module, seen = twin("yolov3tiny_fastener"), []
    module.ir2.expand.conv.register_forward_hook(lambda _, __, y: seen.append(y))
    module(X)
    model = minidet.load("yolov3tiny_fastener").model
    detector = minidet.Detector(
        type(model)(model.card, model.function, {k: v.numpy() for k, v in module.state_dict().items()}),
        Target(),
    )
    np.testing.assert_allclose(detector.tensors(X, ["ir2.expand.conv"])["ir2.expand.conv"], seen[0], atol=1e-4)


def test_every_tensor_of_a_deep_network():
    """More of them than a schedule takes arrays."""
    x = np.concatenate([X, -X])
    found, exact = (minidet.load("yolov3tiny_fastener", device=device).tensors(x) for device in ("cpu", "numpy"))
    assert len(found) > 125
    for name, values in exact.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4 * abs(values).max(), err_msg=name)
