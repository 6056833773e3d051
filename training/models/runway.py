"""Xing, Kan, Liu, Li and Luo's YOLOX-s with global context, a BiFPN and ASFF."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from training.models.blocks import SILU, Conv, cat, up
from training.models.yolox import Csp, Yolox


class GlobalContext(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        hidden, self.conv_mask = channels // 16, nn.Conv2d(channels, 1, 1)
        self.channel_add_conv = nn.Sequential(
            nn.Conv2d(channels, hidden, 1), nn.LayerNorm([hidden, 1, 1]), nn.ReLU(), nn.Conv2d(hidden, channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        attention = self.conv_mask(x).flatten(2).softmax(2)  # (N,1,HW)
        change: Tensor = self.channel_add_conv((x.flatten(2) @ attention.transpose(1, 2)).unsqueeze(3))
        return x + change


class Fuse(nn.Module):
    def __init__(self, count: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count))

    def forward(self, *maps: Tensor) -> Tensor:
        weights = self.weight.relu()
        total = weights[0] * maps[0]
        for index in range(1, len(maps)):
            total = total + weights[index] * maps[index]
        return total / (weights.sum() + 1e-4)


class FusedCsp(Csp):
    def __init__(self, channels: int, count: int, inputs: int):
        super().__init__(channels, channels, count)
        self.fuse = Fuse(inputs)

    def forward(self, *maps: Tensor) -> Tensor:
        return super().forward(self.fuse(*maps))


class Asff(nn.Module):
    """Level 0 is the coarsest."""

    def __init__(self, widths: list[int], target: int):
        super().__init__()
        self.target, c = target, widths[target]
        for level, width in enumerate(widths):
            if level < target:
                self.add_module(f"compress_level_{level}", Conv(SILU, width, c))
            if level > target:
                self.add_module(f"stride_level_{level}", Conv(SILU, width, c, 3, 2))
            self.add_module(f"weight_level_{level}", Conv(SILU, c, 16))
        self.weight_levels, self.expand = nn.Conv2d(48, 3, 1), Conv(SILU, c, c, 3)

    def forward(self, *levels: Tensor) -> Tensor:
        maps = list(levels)
        for i in range(self.target):
            maps[i] = up(self.get_submodule(f"compress_level_{i}")(maps[i]), 1 << self.target - i)
        for i in range(self.target + 1, 3):
            maps[i] = self.get_submodule(f"stride_level_{i}")(
                max_pool2d(maps[i], 3, 2, 1) if i - self.target == 2 else maps[i]
            )
        shares = self.weight_levels(cat(*(self.get_submodule(f"weight_level_{i}")(maps[i]) for i in range(3)))).softmax(
            1
        )
        y: Tensor = self.expand(maps[0] * shares[:, :1] + maps[1] * shares[:, 1:2] + maps[2] * shares[:, 2:])
        return y


class Runway(Yolox):
    box_loss = "alpha_eiou"

    def __init__(
        self,
        nc: int = 6,
        gc: bool = True,
        bifpn: bool = True,
        asff: bool = True,
        depth: float = 0.33,
        width: float = 0.5,
    ):
        super().__init__(nc, depth, width, own_neck=not bifpn)
        c, n, self.bifpn, self.asff = self.c, self.n, bifpn, asff
        self.gc3, self.gc4, self.gc5 = (GlobalContext(c << i) if gc else nn.Identity() for i in range(3))
        if bifpn:
            self.up5, self.td4 = Conv(SILU, 4 * c, 2 * c), FusedCsp(2 * c, n, 2)
            self.up4, self.out3 = Conv(SILU, 2 * c, c), FusedCsp(c, n, 2)
            self.down3, self.out4 = Conv(SILU, c, 2 * c, 3, 2), FusedCsp(2 * c, n, 3)
            self.down4, self.out5 = Conv(SILU, 2 * c, 4 * c, 3, 2), FusedCsp(4 * c, n, 2)
        if asff:
            self.asff5, self.asff4, self.asff3 = (Asff([4 * c, 2 * c, c], target) for target in range(3))

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.gc3(self.dark3(self.dark2(self.stem(x))))
        c4 = self.gc4(self.dark4(c3))
        c5 = self.gc5(self.dark5(c4))
        if self.bifpn:
            t4 = self.td4(c4, up(self.up5(c5)))
            n3 = self.out3(c3, up(self.up4(t4)))
            n4 = self.out4(c4, t4, self.down3(n3))
            levels = [n3, n4, self.out5(c5, self.down4(n4))]
        else:
            levels = self.neck(c3, c4, c5)
        if self.asff:
            levels = [block(*levels[::-1]) for block in (self.asff3, self.asff4, self.asff5)]
        return list(self.head(levels))
