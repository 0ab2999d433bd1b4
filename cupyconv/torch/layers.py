"""Subclasses of PyTorch's convolution layers, and the call that swaps them into a model."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor, nn

from cupyconv import options
from cupyconv.torch import functional

Model = TypeVar("Model", bound=nn.Module)

DEVICES = ("cuda",)  # on others, PyTorch's own kernels are far quicker than our reference
BOUNDARIES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Swapped(nn.Module):
    precision = "full"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cupyconv={self.precision!r}"


class _Conv(_Swapped):
    def forward(self, input: Tensor) -> Tensor:
        if input.device.type not in DEVICES:
            return super().forward(input)
        return getattr(functional, f"conv{len(self.stride)}d")(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            boundary=BOUNDARIES[self.padding_mode],
            precision=self.precision,
        )


class _ConvTranspose(_Swapped):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if input.device.type not in DEVICES:
            return super().forward(input, output_size)
        rank, geometry = len(self.stride), (self.stride, self.padding)
        extra = self._output_padding(
            input, output_size, *geometry, self.kernel_size, rank, self.dilation
        )
        return getattr(functional, f"conv_transpose{rank}d")(
            input,
            self.weight,
            self.bias,
            *geometry,
            extra,
            self.groups,
            self.dilation,
            precision=self.precision,
        )


class Conv1d(_Conv, nn.Conv1d): ...


class Conv2d(_Conv, nn.Conv2d): ...


class Conv3d(_Conv, nn.Conv3d): ...


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d): ...


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d): ...


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d): ...


OURS = Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
SWAPS = {kind: ours for ours in OURS for kind in (ours, ours.__bases__[1])}


def swap(model: Model, precision: str = "full") -> Model:
    """Have the model's convolution layers run on cupyconv, in place, and return the model.

    Parameters, hooks and the state dict stay as they are. Subclasses of PyTorch's layers may
    compute anything, so they are left alone. `precision="tf32"` lets float32 be rounded to TF32.
    """
    options.choice("precision", precision, options.PRECISIONS)
    for module in model.modules():
        if ours := SWAPS.get(type(module)):
            module.__class__, module.precision = ours, precision
    return model
