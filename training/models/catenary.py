"""Min and Hou's YOLOv4-tiny with multi-branch blocks, SPP and a path aggregation neck."""

from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from training.models.blocks import LEAKY, Conv, Detector, alternating, cat, up


class Stage(nn.Module):
    def __init__(self, channels: int, multi_branch: bool):
        super().__init__()
        half, self.multi_branch = channels // 2, multi_branch
        self.conv1 = Conv(LEAKY, channels, channels, 3)
        if multi_branch:
            self.b1, self.b3 = Conv(LEAKY, half, half), Conv(LEAKY, half, half, 3)
            self.b5 = nn.Sequential(Conv(LEAKY, half, half, 3), Conv(LEAKY, half, half, 3))
        else:
            self.conv2, self.conv3 = Conv(LEAKY, half, half, 3), Conv(LEAKY, half, half, 3)
        self.conv4 = Conv(LEAKY, (3 if multi_branch else 2) * half, channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        a = self.conv1(x)
        half = a.chunk(2, 1)[1]
        if self.multi_branch:
            tap = self.conv4(cat(self.b5(half), self.b3(half), self.b1(half)))
        else:
            once = self.conv2(half)
            tap = self.conv4(cat(self.conv3(once), once))
        return max_pool2d(cat(a, tap), 2), tap


class Backbone(nn.Module):
    def __init__(self, multi_branch: bool):
        super().__init__()
        self.conv1, self.conv2 = Conv(LEAKY, 3, 32, 3, 2), Conv(LEAKY, 32, 64, 3, 2)
        self.resblock_body1, self.resblock_body2, self.resblock_body3 = (Stage(c, multi_branch) for c in (64, 128, 256))
        self.conv3 = Conv(LEAKY, 512, 512, 3)

    def forward(self, x: Tensor) -> list[Tensor]:
        x, _ = self.resblock_body1(self.conv2(self.conv1(x)))
        x, c3 = self.resblock_body2(x)
        x, c4 = self.resblock_body3(x)
        return [c3, c4, self.conv3(x)]


class Catenary(Detector):
    imgsz, strides, box_loss, preset = 416, (32, 16, 8), "ciou", "pil_letterbox"

    def __init__(self, nc: int = 9, multi_branch: bool = True):
        super().__init__()
        self.anchors = [[(68, 90), (68, 67), (74, 109)], [(29, 36), (32, 50), (63, 54)], [(15, 33), (19, 39), (23, 46)]]

        def stack(inputs: int, width: int, count: int = 5) -> nn.Module:
            return nn.Sequential(*alternating(LEAKY, inputs, width, count))

        self.backbone = Backbone(multi_branch)
        self.conv1, self.conv2 = stack(512, 256, 3), stack(1024, 256, 3)
        self.upsample1, self.conv_for_P4, self.make_five_conv1 = (
            Conv(LEAKY, 256, 128),
            Conv(LEAKY, 256, 128),
            stack(256, 128),
        )
        self.upsample2, self.conv_for_P3, self.make_five_conv2 = (
            Conv(LEAKY, 128, 64),
            Conv(LEAKY, 128, 64),
            stack(128, 64),
        )
        self.down_sample1, self.make_five_conv3 = Conv(LEAKY, 64, 128, 3, 2), stack(256, 128)
        self.down_sample2, self.make_five_conv4 = Conv(LEAKY, 128, 256, 3, 2), stack(512, 256)
        self.yolo_head1, self.yolo_head2, self.yolo_head3 = (
            nn.Sequential(Conv(LEAKY, c, 2 * c, 3), nn.Conv2d(2 * c, 3 * (5 + nc), 1)) for c in (256, 128, 64)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        c3, c4, c5 = self.backbone(x)
        x = self.conv1(c5)
        t5 = self.conv2(cat(*(max_pool2d(x, size, 1, size // 2) for size in (13, 9, 5)), x))
        t4 = self.make_five_conv1(cat(self.conv_for_P4(c4), up(self.upsample1(t5))))
        n3 = self.make_five_conv2(cat(self.conv_for_P3(c3), up(self.upsample2(t4))))
        n4 = self.make_five_conv3(cat(self.down_sample1(n3), t4))
        n5 = self.make_five_conv4(cat(self.down_sample2(n4), t5))
        return [self.yolo_head1(n5), self.yolo_head2(n4), self.yolo_head3(n3)]
