"""Times a training step of two 3-D networks, on PyTorch's convolutions and on ours."""

from __future__ import annotations

import copy
import sys

import torch
from torch import Tensor, nn

import cupyconv.torch
from benchmarks import measure

INPUT = (2, 1, 96, 96, 96)
CLASSES = 3
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}  # of a whole network, whose kinks magnify rounding


def activated(conv: nn.Module) -> list[nn.Module]:
    return [conv, nn.LeakyReLU(inplace=True)]


def twice(channels: int, filters: int) -> nn.Module:
    convs = [nn.Conv3d(count, filters, 3, padding=1) for count in (channels, filters)]
    return nn.Sequential(*activated(convs[0]), *activated(convs[1]))


class Level(nn.Module):
    """Of a U-Net, with all the coarser ones inside it."""

    def __init__(self, channels: int, width: int, *coarser: int) -> None:
        super().__init__()
        self.first, self.inner = twice(channels, width), None
        if coarser:
            self.inner = nn.Sequential(
                nn.Conv3d(width, width, 2, stride=2),
                Level(width, *coarser),
                nn.ConvTranspose3d(coarser[0], width, 2, stride=2),
            )
            self.last = twice(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        return self.last(torch.cat([x, self.inner(x)], 1)) if self.inner else x


def unet() -> nn.Module:
    return nn.Sequential(Level(1, 32, 64, 128), nn.Conv3d(32, CLASSES, 1))


def depthwise(width: int = 64) -> nn.Module:
    layers = activated(nn.Conv3d(1, width, 2, stride=2))
    for _ in range(4):
        layers.append(nn.Conv3d(width, width, 5, padding=2, groups=width))
        layers += activated(nn.Conv3d(width, width, 1))
    return nn.Sequential(*layers, nn.ConvTranspose3d(width, CLASSES, 2, stride=2))


def train(model: nn.Module, x: Tensor, target: Tensor, dtype: str) -> tuple[Tensor, float]:
    """The first step's gradients, and the seconds of a step."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == "bfloat16"):
            nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()

    step()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
    return gradients, measure.device_seconds(step)


def main() -> int:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    x = torch.randn(INPUT, device="cuda")
    target = x.repeat(1, CLASSES, 1, 1, 1)
    print(
        f"{'network':11}{'type':10}{'torch ms':>9}{'ours ms':>9}{'speed-up':>10}{'gradients':>11}"
    )
    agree = True
    for network in (unet, depthwise):
        for dtype, tolerance in TOLERANCE.items():
            model = network().cuda()
            swapped = cupyconv.torch.swap(copy.deepcopy(model))
            (wanted, theirs), (found, ours) = (train(m, x, target, dtype) for m in (model, swapped))
            error = float((found - wanted).norm() / wanted.norm())
            agree &= error <= tolerance
            print(
                f"{network.__name__:11}{dtype:10}{theirs * 1e3:9.2f}{ours * 1e3:9.2f}"
                f"{theirs / ours:9.2f}x{error:11.1e}"
            )
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
