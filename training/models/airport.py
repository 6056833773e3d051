"""Xia, Wei, Tu and Li's YOLOv3 on a depthwise-separable backbone."""

from collections import OrderedDict

from torch import Tensor, nn

from training.models.blocks import Conv, Detector, Separable, Style, alternating, cat, up

KERAS = Style(nn.LeakyReLU(0.1), 1e-3)


class PlainBackbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.blocks = Conv(KERAS, 3, 32, 3, 2), nn.ModuleList([Separable(KERAS, 32, 64)])
        for channels, repeats in ((128, 1), (256, 1), (512, 5), (1024, 1)):
            self.blocks.append(Separable(KERAS, channels // 2, channels, 2))
            self.blocks.extend(Separable(KERAS, channels, channels) for _ in range(repeats))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.stem(x)]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return [[x for x in maps if x.shape[1] == channels][-1] for channels in (256, 512, 1024)]


class Residual(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.conv1, self.conv2 = Conv(KERAS, channels, channels // 2), Separable(KERAS, channels // 2, channels)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv2(self.conv1(x))
        return x + y


class SeparableDarknet53(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def layer(channels: int, count: int) -> nn.Module:
            residuals = {f"residual_{index}": Residual(channels) for index in range(count)}
            return nn.Sequential(
                OrderedDict[str, nn.Module](down=Separable(KERAS, channels // 2, channels, 2), **residuals)
            )

        self.stem, self.layer1, self.layer2 = Conv(KERAS, 3, 32, 3), layer(64, 1), layer(128, 2)
        self.layer3, self.layer4, self.layer5 = layer(256, 8), layer(512, 8), layer(1024, 4)

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.layer3(self.layer2(self.layer1(self.stem(x))))
        c4 = self.layer4(c3)
        return [c3, c4, self.layer5(c4)]


class Airport(Detector):
    imgsz, strides, box_loss, preset = 416, (32, 16, 8), "diou", "pil_letterbox"

    def __init__(self, nc: int = 3, backbone: str = "plain"):
        super().__init__()
        self.anchors = [
            [(116, 90), (156, 198), (373, 326)],
            [(30, 61), (62, 45), (59, 119)],
            [(10, 13), (16, 30), (33, 23)],
        ]
        self.backbone = {"plain": PlainBackbone, "darknet53_dw": SeparableDarknet53}[backbone]()
        self.last_layer0, self.last_layer1, self.last_layer2 = (
            nn.Sequential(
                *alternating(KERAS, inputs, c, 5), Conv(KERAS, c, 2 * c, 3), nn.Conv2d(2 * c, 3 * (5 + nc), 1)
            )
            for inputs, c in ((1024, 512), (768, 256), (384, 128))
        )
        self.last_layer1_conv, self.last_layer2_conv = Conv(KERAS, 512, 256), Conv(KERAS, 256, 128)

    def forward(self, x: Tensor) -> list[Tensor]:
        c3, c4, c5 = self.backbone(x)
        t5 = self.last_layer0[:5](c5)
        t4 = self.last_layer1[:5](cat(up(self.last_layer1_conv(t5)), c4))
        return [
            self.last_layer0[5:](t5),
            self.last_layer1[5:](t4),
            self.last_layer2(cat(up(self.last_layer2_conv(t4)), c3)),
        ]
