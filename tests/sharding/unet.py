"""A U-Net: convolutions, pooling, transposed convolutions and skip connections."""

import torch
from torch import nn


def block(given, made):
    layers = nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(2, made), nn.SiLU()
    return nn.Sequential(*layers, nn.Conv2d(made, made, 3, padding=1), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[:-1])
        self.merge = nn.ModuleList(block(2 * w, w) for w in widths[:-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skips = [x := self.down[0](x)]
        for down in self.down[1:]:
            skips.append(x := down(nn.functional.max_pool2d(x, 2)))
        for up, merge, skip in reversed(list(zip(self.up, self.merge, skips))):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)
