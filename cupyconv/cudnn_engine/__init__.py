"""The cuDNN engine. It hands cuDNN only what cuDNN is known to get right.

That is dense, aligned tensors under 2**31 bytes, with equal zero padding at both ends: with unequal
padding, cuDNN 9.19 returned wrong weight gradients. Anything else is copied into that form, and
bias, alpha and beta are applied by our own kernel on the way out.
"""

from cupyconv.cudnn_engine import convolution, pooling

__all__ = ["convolution", "pooling"]
