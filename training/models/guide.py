"""Liu and others' CE-YOLOX: YOLOX-s with a channel-enhancing neck and global attention."""

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, max_pool2d, pixel_shuffle

from training.models.blocks import SILU, Conv, cat, up
from training.models.yolox import Csp, Yolox


class Gam(nn.Module):
    def __init__(self, c: int, groups: int = 1, shuffle: bool = False, channel_sigmoid: bool = True):
        super().__init__()
        self.shuffle, self.channel_sigmoid = shuffle, channel_sigmoid
        self.channel_attention = nn.Sequential(nn.Linear(c, c // 4), nn.ReLU(), nn.Linear(c // 4, c))
        self.spatial_attention = nn.Sequential(
            nn.Conv2d(c, c // 4, 7, padding=3, groups=groups),
            nn.BatchNorm2d(c // 4, SILU.eps),
            nn.ReLU(),
            nn.Conv2d(c // 4, c, 7, padding=3, groups=groups),
            nn.BatchNorm2d(c, SILU.eps),
        )

    def forward(self, x: Tensor) -> Tensor:
        mask = self.channel_attention(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        y: Tensor = x * (mask.sigmoid() if self.channel_sigmoid else mask)
        gate: Tensor = self.spatial_attention(y).sigmoid()
        if self.shuffle:
            gate = torch.unflatten(gate, 1, (4, -1)).transpose(1, 2).flatten(1, 2)
        return y * gate


class Ssf(nn.Module):
    def __init__(self, inputs: int, c: int):
        super().__init__()
        self.lateral = Conv(SILU, inputs, c)
        self.squeeze = Conv(SILU, 2 * inputs, 4 * c) if inputs > 2 * c else nn.Identity()

    def forward(self, x: Tensor, deeper: Tensor) -> Tensor:
        y: Tensor = self.lateral(x) + pixel_shuffle(self.squeeze(deeper), 2)
        return y


class Sce(nn.Module):
    def __init__(self, c: int):
        super().__init__()
        self.local, self.wide, self.overall = (
            nn.Conv2d(8 * c, 4 * c, 3, padding=1),
            nn.Conv2d(8 * c, 16 * c, 1),
            nn.Conv2d(8 * c, c, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        local, wide = pixel_shuffle(self.local(x), 2), pixel_shuffle(self.wide(max_pool2d(x, 3, 2, 1)), 4)
        y: Tensor = local + wide[..., : local.shape[2], : local.shape[3]] + self.overall(adaptive_avg_pool2d(x, 1))
        return y


class Cag(nn.Module):
    def __init__(self, c: int):
        super().__init__()
        self.from_mean, self.from_max = nn.Linear(c, c), nn.Linear(c, c)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.from_mean(x.mean((2, 3))) + self.from_max(x.amax((2, 3)))
        return logits.sigmoid()[..., None, None]


class Guide(Yolox):
    box_loss = "siou"

    def __init__(
        self, nc: int = 20, ce_neck: bool = True, gam: str | None = "after",
        groups: int = 1, shuffle: bool = False, channel_sigmoid: bool = True,
    ):  # fmt: skip
        super().__init__(nc, own_neck=not ce_neck)
        self.ce_neck, self.gam = ce_neck, gam
        if gam in ("before", "after"):
            self.gam3, self.gam4, self.gam5 = (Gam(c, groups, shuffle, channel_sigmoid) for c in (128, 256, 512))
        if ce_neck:
            self.ssf4, self.ssf3, self.lat2 = Ssf(256, 64), Ssf(128, 64), Conv(SILU, 64, 64)
            self.sce, self.cag, self.out3 = Sce(64), Cag(64), Csp(64, 128)
            self.down3, self.out4 = Conv(SILU, 128, 128, 3, 2), Csp(192, 256)
            self.down4, self.out5 = Conv(SILU, 256, 256, 3, 2), Csp(320, 512)

    def enhancing_neck(self, c2: Tensor, c3: Tensor, c4: Tensor, c5: Tensor) -> list[Tensor]:
        p4 = self.ssf4(c4, c5)
        p3 = self.ssf3(c3, c4) + up(p4)
        p2 = self.lat2(c2) + up(p3)
        integrated = (p4 + max_pool2d(p3, 2) + max_pool2d(p2, 4) + self.sce(c5)) / 4
        guide = self.cag(integrated)
        n3 = self.out3(guide * (p3 + up(integrated)))
        n4 = self.out4(cat(self.down3(n3), guide * (p4 + integrated)))
        return [n3, n4, self.out5(cat(self.down4(n4), guide * max_pool2d(integrated, 2)))]

    def attend(self, maps: list[Tensor], place: str) -> list[Tensor]:
        return [self.gam3(maps[0]), self.gam4(maps[1]), self.gam5(maps[2])] if self.gam == place else maps

    def forward(self, x: Tensor) -> list[Tensor]:
        c2 = self.dark2(self.stem(x))
        c3 = self.dark3(c2)
        c4 = self.dark4(c3)
        taps = self.attend([c3, c4, self.dark5(c4)], "before")
        return list(
            self.head(self.attend(self.enhancing_neck(c2, *taps) if self.ce_neck else self.neck(*taps), "after"))
        )
