"""YOLOX-s with a squeeze-excite block on each level that enters the neck."""

import minidet
from minidet.models import yolox


def squeeze_excite(g, x, name):
    """In PyTorch: x * sigmoid(self.fc2(relu(self.fc1(x.mean((2, 3), keepdim=True)))))"""
    hidden = g.activate(g.conv2d(g.global_pool(x), f"{name}.fc1", x.channels // 16), "relu")
    return g.multiply(x, g.conv2d(hidden, f"{name}.fc2", x.channels), "sigmoid", name)


# What a state dict does not record. The preset is that of Megvii's code base.
@minidet.architecture(imgsz=640, activation="silu", eps=1e-3, decode="yolox", preset="yolox")
def build(g, x, nc: int = 80):
    _, *taps = yolox.backbone(g, x)
    taps = [squeeze_excite(g, tap, f"attention.{level}") for level, tap in enumerate(taps)]
    return yolox.heads(g, yolox.neck(g, taps), nc)
