"""The kernels around cuFFT's transforms. `tiling` cuts a correlation, and `steps` launches it."""
