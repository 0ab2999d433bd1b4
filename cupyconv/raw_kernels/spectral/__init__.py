"""The kernels of the FFT engine. `tiling` cuts a correlation, and `fused` or `library` runs it."""
