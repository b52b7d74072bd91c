"""Two kinds of network that the libraries of the zoo lack."""

import torch
from torch import nn


def conv(inputs, outputs, size=1, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitAndJoin(nn.Module):
    """Half of the channels go through residual blocks, and every stage is concatenated."""

    def __init__(self, inputs, outputs, depth, by_chunk):
        super().__init__()
        self.width, self.by_chunk = outputs // 2, by_chunk
        self.first, self.last = conv(inputs, outputs), conv((2 + depth) * self.width, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(self.width, self.width, 3), conv(self.width, self.width, 3))
            for _ in range(depth)
        )

    def forward(self, x):
        x = self.first(x)
        parts = list(x.chunk(2, 1) if self.by_chunk else x.split((self.width, self.width), 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class YoloLike(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 16, 3, 2), conv(16, 32, 3, 2))
        self.fine = nn.Sequential(SplitAndJoin(32, 32, 1, True), conv(32, 64, 3, 2))
        self.coarse = nn.Sequential(SplitAndJoin(64, 64, 2, False), conv(64, 128, 3, 2))
        self.narrow, self.pool, self.widen = conv(128, 64), nn.MaxPool2d(5, 1, 2), conv(256, 128)
        self.neck = SplitAndJoin(192, 64, 1, True)
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 + 10, 1) for width in (64, 128))

    def forward(self, x):
        fine = self.fine(self.stem(x))
        pooled = [self.narrow(self.coarse(fine))]
        for _ in range(3):
            pooled.append(self.pool(pooled[-1]))
        coarse = self.widen(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([nn.functional.interpolate(coarse, scale_factor=2), fine], 1))
        found = [head(each) for head, each in zip(self.heads, (fine, coarse), strict=True)]
        boxes, classes = torch.cat([each.flatten(2) for each in found], 2).split((4, 10), 1)
        return torch.cat([boxes, classes.sigmoid()], 1)


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (3, *widths), widths))
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*step, 2, 2) for step in steps)
        self.up = nn.ModuleList(self.block(*step) for step in steps)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(conv(inputs, outputs, 3), conv(outputs, outputs, 3))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for enlarge, block, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, enlarge(x)], 1))
        return self.head(x)
