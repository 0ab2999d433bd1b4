"""Stands in for cuFFT and cuDNN, so that the kernels and plans around them run on the host."""

import math

import numpy as np
import scipy.fft

import cupyconv as cc
from cupyconv.libraries import cudnn, cufft


def call(job, device, arrays):
    run = {cufft.Transform: transform, cudnn.Convolution: convolve, cudnn.Pooling: pool}[type(job)]
    run(job, *map(np.asarray, arrays[:-1]))


def transform(job, memory):
    tiles = memory[: job.tiles * job.distance * job.dtype.itemsize].view(job.dtype)
    *outer, last = job.shape
    real, axes = job.dtype.kind != "c", range(1, len(job.shape) + 1)
    shape = (*outer, last + 2 * real)
    tiles = tiles.reshape(job.tiles, -1)[:, : math.prod(shape)].reshape(-1, *shape)
    if not real:
        fft = scipy.fft.ifftn if job.inverse else scipy.fft.fftn
        tiles[...] = fft(tiles, axes=axes, norm="forward" if job.inverse else "backward")
    elif job.inverse:
        spectra = tiles.view(job.dtype.char.upper())
        tiles[..., :last] = scipy.fft.irfftn(spectra, job.shape, axes, norm="forward")
        tiles[..., last:] = np.nan  # cuFFT leaves these undefined
    else:
        tiles.view(job.dtype.char.upper())[...] = scipy.fft.rfftn(tiles[..., :last], axes=axes)


def tensor(job, array, shape):
    """What cuDNN sees: the dense tensor at an array's address."""
    size = math.prod(shape) * job.dtype.itemsize
    assert array.ctypes.data % 16 == 0
    assert array.nbytes >= size
    memory = np.lib.stride_tricks.as_strided(
        array[(0,) * array.ndim + (None,)].view("u1"), [size], [1]
    )
    strides = [step * job.dtype.itemsize for step in cudnn.steps_of(shape, job.channels_last)]
    return np.ndarray(shape, job.dtype, memory, strides=strides)


def convolve(job, *arrays):
    first, second, out = (tensor(job, *pair) for pair in zip(arrays, job.shapes, strict=True))
    function, x, w = {
        "fprop": (cc.conv, first, second),
        "dgrad": (cc.conv_grad_input, out, second),
        "wgrad": (cc.conv_grad_weight, first, out),
    }[job.operation]
    geometry = {"stride": job.stride, "padding": job.padding, "dilation": job.dilation}
    function(first, second, out=out, groups=x.shape[1] // w.shape[1], algo="direct", **geometry)


def pool(job, *arrays):
    shapes = [job.y_shape] * 2 + [job.x_shape] * 2 if job.gradient else [job.x_shape, job.y_shape]
    *_, out = tensors = [tensor(job, *pair) for pair in zip(arrays, shapes, strict=True)]
    # The size of y decides how far windows overhang.
    axes = zip(job.x_shape[2:], job.y_shape[2:], job.window, job.stride, job.padding, strict=True)
    padding = [(p, max((o - 1) * s + k - n - p, 0)) for n, o, k, s, p in axes]
    assert job.mode in ("max", "average_exc_pad") or all(after <= p for p, after in padding)
    function, *operands = (
        (cc.pool_grad, tensors[2], tensors[1]) if job.gradient else (cc.pool, tensors[0])
    )
    function(*operands, job.window, stride=job.stride, padding=padding, mode=job.mode, out=out)
