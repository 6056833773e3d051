"""The YOLOX that two of the papers modify."""

from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from training.models.blocks import SILU, Conv, Detector, cat, up


class Focus(nn.Module):
    def __init__(self, outputs: int):
        super().__init__()
        self.conv = Conv(SILU, 12, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(cat(*(x[..., row::2, column::2] for column in (0, 1) for row in (0, 1))))
        return y


class Bottleneck(nn.Module):
    def __init__(self, channels: int, skip: bool):
        super().__init__()
        self.conv1, self.conv2, self.skip = Conv(SILU, channels, channels), Conv(SILU, channels, channels, 3), skip

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv2(self.conv1(x))
        return x + y if self.skip else y


class Csp(nn.Module):
    def __init__(self, inputs: int, outputs: int, count: int = 1, skip: bool = False):
        super().__init__()
        self.conv1, self.conv2 = Conv(SILU, inputs, outputs // 2), Conv(SILU, inputs, outputs // 2)
        self.m = nn.Sequential(*(Bottleneck(outputs // 2, skip) for _ in range(count)))
        self.conv3 = Conv(SILU, outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv3(cat(self.m(self.conv1(x)), self.conv2(x)))
        return y


class Spp(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.conv1, self.conv2 = Conv(SILU, channels, channels // 2), Conv(SILU, 2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        y: Tensor = self.conv2(cat(x, *(max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13))))
        return y


class Head(nn.Module):
    def __init__(self, c: int, nc: int):
        super().__init__()
        self.stems = nn.ModuleList(Conv(SILU, c << level, c) for level in range(3))
        self.cls_convs, self.reg_convs = (
            nn.ModuleList(nn.Sequential(Conv(SILU, c, c, 3), Conv(SILU, c, c, 3)) for _ in range(3)) for _ in range(2)
        )
        self.cls_preds, self.reg_preds, self.obj_preds = (
            nn.ModuleList(nn.Conv2d(c, outputs, 1) for _ in range(3)) for outputs in (nc, 4, 1)
        )

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        maps = []
        for i, level in enumerate(levels):
            stem = self.stems[i](level)
            place, kind = self.reg_convs[i](stem), self.cls_convs[i](stem)
            maps.append(cat(self.reg_preds[i](place), self.obj_preds[i](place), self.cls_preds[i](kind)))
        return maps


class Yolox(Detector):
    """`c` is the width at stride 8. With `own_neck` false, a subclass supplies the neck."""

    imgsz, strides, box_loss, preset = 640, (8, 16, 32), "iou", "pil_imagenet"

    def __init__(self, nc: int = 80, depth: float = 0.33, width: float = 0.5, own_neck: bool = True):
        super().__init__()
        self.c, self.n = c, n = 4 * int(64 * width), max(round(3 * depth), 1)
        self.stem = Focus(c // 4)
        self.dark2, self.dark3, self.dark4 = (
            nn.Sequential(Conv(SILU, channels // 2, channels, 3, 2), Csp(channels, channels, count, skip=True))
            for channels, count in ((c // 2, n), (c, 3 * n), (2 * c, 3 * n))
        )
        self.dark5 = nn.Sequential(Conv(SILU, 2 * c, 4 * c, 3, 2), Spp(4 * c), Csp(4 * c, 4 * c, n))
        self.head = Head(c, nc)
        if own_neck:
            self.lateral_conv0, self.C3_p4 = Conv(SILU, 4 * c, 2 * c), Csp(4 * c, 2 * c, n)
            self.reduce_conv1, self.C3_p3 = Conv(SILU, 2 * c, c), Csp(2 * c, c, n)
            self.bu_conv2, self.C3_n3 = Conv(SILU, c, c, 3, 2), Csp(2 * c, 2 * c, n)
            self.bu_conv1, self.C3_n4 = Conv(SILU, 2 * c, 2 * c, 3, 2), Csp(4 * c, 4 * c, n)

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.dark3(self.dark2(self.stem(x)))
        c4 = self.dark4(c3)
        return list(self.head(self.neck(c3, c4, self.dark5(c4))))

    def neck(self, c3: Tensor, c4: Tensor, c5: Tensor) -> list[Tensor]:
        l5 = self.lateral_conv0(c5)
        l4 = self.reduce_conv1(self.C3_p4(cat(up(l5), c4)))
        n3 = self.C3_p3(cat(up(l4), c3))
        n4 = self.C3_n3(cat(self.bu_conv2(n3), l4))
        return [n3, n4, self.C3_n4(cat(self.bu_conv1(n4), l5))]
