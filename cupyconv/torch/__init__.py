"""PyTorch's convolutions, computed by cupyconv on the tensors' own memory and stream.

>>> import torch, cupyconv.torch
>>> cupyconv.torch.conv1d(torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[[1.0, 10]]]))
tensor([[[21., 32.]]])
>>> cupyconv.torch.swap(torch.nn.Conv3d(1, 8, 3))
Conv3d(1, 8, kernel_size=(3, 3, 3), stride=(1, 1, 1), cupyconv='full')
"""

from cupyconv.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from cupyconv.torch.layers import swap

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "swap",
]
