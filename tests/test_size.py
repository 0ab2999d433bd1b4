"""Axes past the limits of a grid, and arrays past 2**31 elements."""

import fcntl

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime

from support import BFLOAT16, PASSES, assert_close, call, expected, operands

pytestmark = pytest.mark.gpu


@pytest.fixture
def cp(device):
    """CuPy, for one test at a time of those that fill a card, also among several workers."""
    with open(__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        pool = runtime.cupy.get_default_memory_pool()
        if runtime.cupy.cuda.Device().mem_info[0] < 36 << 30:
            pytest.skip("needs 36 GiB of free GPU memory")
        yield runtime.cupy
        cc.clear_caches()
        pool.free_all_blocks()


def at_both_ends(cp, samples, batch):
    """A batch of zeros, but for the first and the last of these two."""
    array = cp.zeros((batch, *samples.shape[1:]), samples.dtype)
    array[:: batch - 1] = cp.asarray(samples)
    return array


def ends_of(array):
    """Of 16-bit floats, which have to be zero in between."""
    assert not (array[1:-1].view("u2") & 0x7FFF).any()
    return array[:: len(array) - 1].get()


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((70000, 2, 3), (2, 2, 2), 1),
        ((1, 70000, 3), (2, 70000, 2), 1),
        ((2, 70000, 3), (70000, 1, 2), 70000),
    ],
)
def test_axes_past_the_grid_limit(device, algo, x_shape, w_shape, groups):
    x, w, dy = operands(x_shape, w_shape, "f8", groups=groups)
    windows = np.lib.stride_tricks.sliding_window_view(x, 2, axis=2).reshape(
        len(x), groups, -1, 2, 2
    )
    grouped_w, grouped_dy = w.reshape(groups, -1, *w_shape[1:]), dy.reshape(len(x), groups, -1, 2)
    y, dx, dw = (
        device.get(call(d, *map(device.put, (x, w, dy)), groups=groups, algo=algo)) for d in PASSES
    )
    assert_close(y, np.einsum("ngcot,gfct->ngfo", windows, grouped_w).reshape(y.shape))
    assert_close(
        dw, np.einsum("ngcot,ngfo->gfct", windows, grouped_dy).reshape(w_shape), per_sample=False
    )
    assert np.vdot(dx, x) == pytest.approx(np.vdot(dy, y), rel=1e-10)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((1, 16, 148, 1282, 722), (16, 16, 1, 3, 3)), ((1, 1, 2**31 + 5000), (1, 1, 3))],
)
@pytest.mark.without("cudnn")
def test_offsets_past_two_to_the_31(device, cp, algo, x_shape, w_shape):
    """Only the far end is not zero, so a wrapped offset gives zeros there or values elsewhere."""
    end = (..., *[slice(-8, None)] * (len(x_shape) - 2))
    x = cp.zeros(x_shape, BFLOAT16)
    small_x, w, small_dy = operands(x[end].shape, w_shape, BFLOAT16, padding="causal")
    x[end] = device.put(small_x)
    y = cc.conv(x, device.put(w), padding="causal", algo=algo)
    assert_close(device.get(y[end]), expected("forward", small_x, w, small_dy, padding="causal"))
    y[end] = 0
    largest = device.get((y.view("u2") & 0x7FFF).max()).view(BFLOAT16)
    assert largest <= (1e-5 if algo == "fft" else 0)  # FFT leaves noise in the last tile

    y.fill(0)
    y[end] = device.put(small_dy)
    for direction, part in (("grad_weight", ...), ("grad_input", end)):
        result = call(direction, x, device.put(w), y, padding="causal", algo=algo)
        assert_close(
            device.get(result[part]),
            expected(direction, small_x, w, small_dy, padding="causal"),
            per_sample=False,
        )


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [((50000, 8, 1, 3840), (16, 1, 1, 1), 8), ((522240, 3, 2, 14, 14), (4, 3, 2, 14, 14), 1)],
)
@pytest.mark.without("cudnn")
def test_each_sample_of_a_huge_batch_is_as_if_alone(cp, algo, x_shape, w_shape, groups):
    x, w, dy = arrays = operands((2, *x_shape[1:]), w_shape, BFLOAT16, groups=groups)
    large = at_both_ends(cp, x, x_shape[0]), cp.asarray(w), at_both_ends(cp, dy, x_shape[0])
    for direction in PASSES:
        result = call(direction, *large, groups=groups, algo=algo)
        result = result.get() if direction == "grad_weight" else ends_of(result)
        assert_close(result, expected(direction, *arrays, groups=groups), per_sample=False)


@pytest.mark.parametrize("mode", ["max", "average_exc_pad"])
@pytest.mark.parametrize("window", [(3, 3), (1, 70)], ids=["tiles", "lines"])
def test_pooling_past_two_to_the_31(cp, window, mode):
    batch, options = 70000, {"stride": 1, "padding": "same", "mode": mode}
    x, dy = np.random.default_rng(0).integers(1, 12, (2, 2, 3, 80, 130)).astype("f2")
    large = at_both_ends(cp, x, batch)
    y = ends_of(cc.pool(large, window, **options))
    assert_close(y, cc.pool(x.astype("f8"), window, **options))
    dx = ends_of(cc.pool_grad(large, at_both_ends(cp, dy, batch), window, **options))
    assert_close(dx, cc.pool_grad(x, dy.astype("f8"), window, **options))
