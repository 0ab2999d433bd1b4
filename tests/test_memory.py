"""Views, overlap, empty and huge arrays, and the limit on scratch memory."""

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime
from cupyconv.raw_kernels import parameters

from support import BFLOAT16, PASSES, assert_close, call, compare, expected, operands

X, W = (2, 16, 8, 12), (32, 16, 3, 3)


def reversed_view(device, array):
    return device.put(array[::-1, ::-1, ::-1, ::-1])[::-1, ::-1, ::-1, ::-1]


def fortran_view(device, array):
    return device.put(array.T).T


def shifted_channels_last(device, array):
    """Starts one element into its buffer, so that no vector access is aligned."""
    moved = array.transpose(0, 2, 3, 1)
    return (
        device.put(np.append(array.dtype.type(0), moved))[1:]
        .reshape(moved.shape)
        .transpose(0, 3, 1, 2)
    )


def shifted(device, array):
    return device.put(np.append(array.dtype.type(0), array))[1:].reshape(array.shape)


def gapped(device, array):
    wide = np.full(np.multiply(array.shape, 2), np.nan, array.dtype)
    wide[::2, ::2, ::2, ::2] = array
    return device.put(wide)[::2, ::2, ::2, ::2]


@pytest.mark.parametrize(
    "view", [reversed_view, fortran_view, shifted, shifted_channels_last, gapped]
)
@pytest.mark.parametrize("direction", PASSES)
def test_views_as_operands_and_as_out(device, algo, direction, view):
    arrays = operands(X, W, padding=1)
    wanted = expected(direction, *arrays, padding=1)
    out = view(device, np.zeros(wanted.shape, "f4"))
    views = [view(device, array) for array in arrays]
    call(direction, *views, padding=1, algo=algo, out=out)
    assert_close(device.get(out), wanted, per_sample=direction != "grad_weight")
    for before, after in zip(arrays, views, strict=True):
        np.testing.assert_array_equal(device.get(after), before)


def test_broadcast_operands(device, algo):
    x, w, _ = operands(X, W)
    x, w = x[:1, :1], w[:, :, :1]
    broadcast = (
        runtime.cupy.broadcast_to
        if device.real
        else lambda *args: np.broadcast_to(*args, subok=True)
    )
    y = cc.conv(broadcast(device.put(x), X), broadcast(device.put(w), W), algo=algo)
    assert y.flags.c_contiguous
    assert_close(device.get(y), cc.conv(np.broadcast_to(x, X).astype("f8"), np.broadcast_to(w, W)))


def test_reversed_signal(device, algo):
    x, w = device.put(np.array([[[1, 2, 3]]], "f4")), device.put(np.array([[[1, 10]]], "f4"))
    y = cc.conv(x[..., ::-1], w, padding="full", flip=True, algo=algo)
    np.testing.assert_allclose(
        device.get(y), [[[3, 32, 21, 10]]], rtol=2e-6 if algo == "fft" else 0
    )


@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_the_input(device, algo, shift):
    x, w, _ = operands((3, 16, 20, 32), (16, 16, 3, 3))
    memory = device.put(x)
    cc.conv(memory[:2], device.put(w), padding=1, out=memory[shift : shift + 2], beta=1, algo=algo)
    wanted = cc.conv(x[:2].astype("f8"), w, padding=1) + x[shift : shift + 2]
    assert_close(device.get(memory[shift : shift + 2]), wanted)


def test_out_may_hold_the_filter_and_the_bias(device, algo):
    x, w, _ = operands((4, 4, 3), (4, 4, 3))
    out = device.put(w)
    cc.conv(device.put(x), out, out[:, 0, 0], padding=1, out=out, algo=algo)
    assert_close(device.get(out), cc.conv(x.astype("f8"), w, w[:, 0, 0], padding=1))


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((0, 5, 6, 8), (3, 5, 5, 6)),
        ((2, 0, 6, 8), (3, 0, 5, 6)),
        ((2, 5, 6, 8), (0, 5, 5, 6)),
        ((2, 5, 0, 8), (3, 5, 2, 6)),
    ],
)
def test_empty_axes(device, algo, x_shape, w_shape):
    arrays = operands(x_shape, w_shape, padding=1)
    for direction, like in zip(PASSES, (arrays[2], *arrays[:2]), strict=True):
        for put, get in ((np.copy, np.copy), (device.put, device.get)):
            result = get(call(direction, *map(put, arrays), padding=1, algo=algo))
            np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


def test_an_empty_sum_keeps_bias_and_beta(device, algo):
    x, w, bias, out = (
        device.put(np.ones(shape, "f4")) for shape in ((1, 0, 3), (2, 0, 2), 2, (1, 2, 2))
    )
    cc.conv(x, w, bias, out=out, alpha=2, beta=3, algo=algo)
    assert device.get(out).tolist() == [[[5, 5], [5, 5]]]


@pytest.mark.without("cudnn")
def test_sixty_four_bit_coordinates(device, algo, monkeypatch):
    def options(far):
        return {"stride": far + 2, "dilation": far, "padding": far}

    arrays = operands((2, 8, 5), (4, 8, 2), **options(11))
    for direction in PASSES:
        result = call(direction, *map(device.put, arrays), algo=algo, **options(2**31 - 3))
        assert_close(device.get(result), expected(direction, *arrays, **options(11)))
    monkeypatch.setattr(parameters, "NARROW_LIMIT", 0)
    cc.clear_caches()
    compare(device, algo, X, W, stride=2, padding=2, boundary="reflect")
    cc.clear_caches()


def test_workspace_limit_is_kept(device):
    arrays = operands((4, 64, 12, 12), (32, 64, 3, 3))
    x, w, dy = map(device.put, arrays)
    assert cc.plan(cc.conv_grad_weight, x, dy, algo="gemm").workspace > 0
    for direction in PASSES:
        result = device.get(call(direction, x, w, dy, workspace_limit=0))
        assert_close(result, expected(direction, *arrays), per_sample=direction != "grad_weight")
    assert cc.plan(cc.conv, x, w, workspace_limit=0).workspace == 0
    with pytest.raises(
        ValueError, match=r"needs \d+ bytes of scratch, but workspace_limit is 100\."
    ):
        cc.conv(x, w, algo="gemm", workspace_limit=100)


CALLERS = {
    "conv": lambda x, w, out: cc.conv(x, w, algo="gemm", out=out),
    "tune": lambda x, w, out: cc.plan(cc.conv, x, w, algo="gemm", tune=True)(x, w, out=out),
    "Operator": lambda x, w, out: cc.Operator(w, x.shape, algo="gemm")(x, out=out),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_scratch_that_cannot_be_had_loses_nothing(device, monkeypatch, caller):
    cc.clear_caches()
    arrays = operands(X, W)
    x, w, out = map(device.put, arrays)
    allocate = runtime.scratch
    with monkeypatch.context() as patch:
        patch.setattr(
            runtime, "scratch", lambda size: allocate(1 << 60) if device.real else bytes(1 << 60)
        )
        with pytest.raises(MemoryError, match=r"no room for [\d,]+ bytes.*workspace_limit"):
            caller(x, w, out)
    np.testing.assert_array_equal(device.get(out), arrays[2])
    assert_close(device.get(caller(x, w, out)), expected("forward", *arrays))


@pytest.mark.gpu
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((1, 16, 148, 1282, 722), (16, 16, 1, 3, 3)), ((1, 1, 2**31 + 5000), (1, 1, 3))],
)
@pytest.mark.without("cudnn")
def test_offsets_past_two_to_the_31(device, algo, x_shape, w_shape):
    """Only the far end is not zero, so a wrapped offset gives zeros there or values elsewhere."""
    cp = runtime.cupy
    if cp.cuda.Device().mem_info[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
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
    del x, y, result
    cp.get_default_memory_pool().free_all_blocks()
