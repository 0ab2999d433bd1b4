"""Convolution, transposed convolution and pooling, with their gradients, for CuPy arrays."""

from cupyconv import dnn, ndimage, signal, theano
from cupyconv.comparison import Comparison
from cupyconv.linear import Operator
from cupyconv.ops import (
    clear_caches,
    compare,
    conv,
    conv_grad_input,
    conv_grad_weight,
    conv_transpose,
    plan,
    pool,
    pool_grad,
)
from cupyconv.plans import Plan

__all__ = [
    "Comparison",
    "Operator",
    "Plan",
    "clear_caches",
    "compare",
    "conv",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "dnn",
    "ndimage",
    "plan",
    "pool",
    "pool_grad",
    "signal",
    "theano",
]
__version__ = "0.6.5"
