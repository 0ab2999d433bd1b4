"""Views, overlap, empty arrays, and the limit on scratch memory."""

import gc
import weakref

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime
from cupyconv.raw_kernels import parameters

from support import PASSES, assert_close, call, compare, expected, operands

pytestmark = pytest.mark.one_in(2)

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


def test_clear_caches_keeps_nothing_of_a_call(device, algo):
    x, w, _ = map(device.put, operands(X, W))
    plans = [cc.plan(cc.conv, x, w, algo=algo, tune=tune) for tune in (False, device.real)]
    problems = [weakref.ref(plan.problem) for plan in plans]
    cc.clear_caches()
    assert_close(*[device.get(plan(x, w)) for plan in plans], 1e-5)  # they keep working
    del plans
    cc.clear_caches()
    gc.collect()
    assert [problem() for problem in problems] == [None, None]
