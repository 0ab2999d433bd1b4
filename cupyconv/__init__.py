"""Convolution, its two gradients and transposed convolution for CuPy arrays."""

from cupyconv.ops import clear_caches, conv, conv_grad_input, conv_grad_weight, conv_transpose, plan
from cupyconv.planner import Plan

__all__ = [
    "Plan",
    "clear_caches",
    "conv",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "plan",
]
__version__ = "0.1.0"
