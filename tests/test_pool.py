"""Pooling: the reference against a plain loop, then both GPU engines against the reference."""

import math

import numpy as np
import pytest
import scipy.ndimage

import cupyconv as cc
from cupyconv.options import POOL_MODES
from cupyconv.raw_kernels import parameters

from support import (
    BFLOAT16,
    SEEDS,
    assert_close,
    channels_last_view,
    draw_pooling,
    planned,
    random,
    widen,
)

pytestmark = pytest.mark.one_in(2)


@pytest.fixture(params=["direct", "cudnn"])
def engine(request):
    if request.param == "cudnn":
        request.getfixturevalue("any_cudnn")
    return request.param


def by_loops(x, dy, window, stride, padding, mode):
    """Both passes, a window at a time, for the output size that dy has."""
    y, dx = np.empty_like(dy), np.zeros_like(x)
    for index in np.ndindex(dy.shape):
        starts = np.multiply(index[2:], stride) - padding
        box = (*index[:2], *map(slice, np.maximum(starts, 0), starts + window))
        cells = x[box]
        if mode == "max":
            y[index] = cells.max()
            dx[box][np.unravel_index(cells.argmax(), cells.shape)] += dy[index]
            continue
        padded = np.prod(np.minimum(starts + window, np.add(x.shape[2:], padding)) - starts)
        count = {"sum": 1, "average_inc_pad": padded, "average_exc_pad": cells.size}[mode]
        y[index] = cells.sum() / count
        dx[box] += dy[index] / count
    return y, dx


def compare(device, algo, x, window, put=None, **options):
    """Both passes against the reference. Small integers make ties, and their maxima are exact."""
    wanted = cc.pool(widen(x) if x.dtype != bool else x, window, **options)
    dy = random(np.random.default_rng(1), wanted.shape, "f4" if x.dtype == bool else x.dtype)
    x_there, dy_there = map(put or device.put, (x, dy))
    y = device.get(cc.pool(x_there, window, algo=algo, **options))
    assert y.dtype == x.dtype
    if options.get("mode", "max") == "max":
        np.testing.assert_array_equal(y.astype(wanted.dtype), wanted)
    else:
        assert_close(y, wanted)
    dx = device.get(cc.pool_grad(x_there, dy_there, window, algo=algo, **options))
    assert_close(dx, cc.pool_grad(x, widen(dy), window, **options))


def data(shape, dtype="f4", seed=0):
    """Positive, so that no sum cancels, and with many ties."""
    return np.random.default_rng(seed).integers(1, 12, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(40))
def test_reference_against_loops(seed):
    shape, window, options = draw_pooling(np.random.default_rng(seed), most=(12, 6, 4))
    x, mode = data(shape, "f8", seed) - 20, POOL_MODES[seed % 4]
    y = cc.pool(x, window, mode=mode, **options)
    dy = random(np.random.default_rng(seed), y.shape, "f8")
    wanted = by_loops(x, dy, window, options["stride"], options["padding"], mode)
    np.testing.assert_allclose(y, wanted[0], rtol=1e-13)
    np.testing.assert_allclose(
        cc.pool_grad(x, dy, window, mode=mode, **options), wanted[1], atol=1e-13
    )


def test_reference_against_scipy():
    x, window = random(np.random.default_rng(0), (2, 3, 9, 8, 7), "f8"), (1, 1, 3, 5, 3)
    options = {"stride": 1, "padding": "same"}
    maxima = scipy.ndimage.maximum_filter(x, window, mode="constant", cval=-np.inf)
    np.testing.assert_array_equal(cc.pool(x, window[2:], **options), maxima)
    means = scipy.ndimage.uniform_filter(x, window, mode="constant")
    assert_close(cc.pool(x, window[2:], mode="average_inc_pad", **options), means)


@pytest.mark.parametrize(
    ("n", "k", "s", "p", "floor", "ceil"),
    [
        (8, 3, 3, 0, 2, 3),
        (8, 3, 4, 0, 2, 2),
        (5, 2, 2, 1, 3, 3),
        (6, 3, 2, 1, 3, 4),
        (4, 3, 3, 2, 2, 2),
    ],
)
def test_sizes(n, k, s, p, floor, ceil):
    for ceil_mode, size in ((False, floor), (True, ceil)):
        y = cc.pool(np.ones((1, 1, n)), k, stride=s, padding=p, ceil_mode=ceil_mode)
        assert y.tolist() == [[[1] * size]]


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_geometry(device, engine, seed):
    rng = np.random.default_rng(seed)
    shape, window, options = draw_pooling(rng)
    if seed % 3 == 0:  # rows that allow vector accesses
        shape = (*shape[:-1], 8 * math.ceil(shape[-1] / 8))
    x = data(shape, [BFLOAT16, "f2", "f4", "f4", "f8"][rng.integers(5)], seed)
    put = (lambda a: channels_last_view(device, a)) if rng.random() < 0.4 else None
    compare(device, engine, x, window, put, mode=POOL_MODES[seed % 4 * (seed % 5 > 0)], **options)


@pytest.mark.parametrize("mode", ["max", "average_exc_pad"])
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 3, 40, 50), (35, 41), {"stride": (2, 3), "padding": (7, 40), "ceil_mode": True}),
        ((2, 3, 50, 60), (50, 60), {}),
        ((2, 3, 6, 4, 5), (2, 4, 5), {}),
        ((1, 2, 9, 10, 40), (9, 9, 9), {"stride": 1, "padding": 4}),
        ((1, 1, 3000), 2, {"stride": 700}),
        ((1, 2, 5), 10**6, {"ceil_mode": True}),
    ],
    ids=["overlapping", "global", "partly global", "dense", "sparse", "only window"],
)
def test_large_windows(device, engine, shape, window, options, mode):
    compare(device, engine, data(shape), window, mode=mode, **options)


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [("i1", "max"), ("u8", "max"), ("?", "max"), ("i2", "sum"), ("c8", "average_exc_pad")],
)
@pytest.mark.parametrize("window", [3, (2, 33)], ids=str)
def test_other_types(device, dtype, mode, window):
    x = random(np.random.default_rng(0), (2, 2, 7, 48), dtype)
    compare(device, "auto", x, window, stride=2, padding=1, mode=mode)


def test_high_rank_and_wide_indices(device, monkeypatch):
    monkeypatch.setattr(parameters, "NARROW_LIMIT", 0)
    compare(device, "auto", data((2, 2, 3, 4, 3, 4, 40)), (2, 1, 2, 2, 33), stride=1)
    cc.clear_caches()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 3, "stride": 2, "padding": 2},
        {"window": (2, 34), "stride": (1, 9), "padding": (1, 20)},
    ],
    ids=["tiles", "lines"],
)
def test_nan_and_infinity_in_a_maximum(device, options):
    """Padding never wins, not even against -inf, and a non-finite gradient goes to one cell."""
    x = data((3, 1, 9, 40))
    x[0], x[1, 0, 2:4, 5], x[1, 0, 2, 6], x[2, 0, 4, 4] = -np.inf, np.nan, np.nan, np.inf
    y = cc.pool(x, **options)
    dy = data(y.shape)
    dy[2, 0, 1, 1], dy[2, 0, 4, 3] = np.nan, np.inf
    np.testing.assert_array_equal(device.get(cc.pool(device.put(x), **options)), y)
    dx = device.get(cc.pool_grad(device.put(x), device.put(dy), **options))
    np.testing.assert_array_equal(dx, cc.pool_grad(x, dy, **options))
    assert (dx[0].sum(), np.isnan(dx).sum()) == (dy[0].sum(), 1)


def test_nan_and_infinity_pass_through_a_maximum(device, engine):
    x = np.array([[[-np.inf, 0, 1, np.nan, np.nan, 2, 3, np.inf]]], "f4")
    y = device.get(cc.pool(device.put(x), 2, algo=engine))
    np.testing.assert_array_equal(y, [[[0, np.nan, np.nan, np.inf]]])


@pytest.mark.parametrize("mode", POOL_MODES)
@pytest.mark.parametrize("padding", ["same", "causal", ((0, 3), (2, 1))], ids=str)
def test_unequal_padding(device, engine, mode, padding):
    compare(device, engine, data((1, 2, 7, 9)), 4, stride=(1, 2), padding=padding, mode=mode)


def test_long_sums_do_not_stall(device, engine):
    ones = device.put(np.ones((1, 1, 64, 64), "f2"))
    assert device.get(cc.pool(ones, 64, mode="average_inc_pad", algo=engine)).item() == 1
    x = np.full((1, 1, 1000, 1000) if device.real else (1, 1, 50, 3000), 0.1, "f4")
    y = device.get(cc.pool(device.put(x), x.shape[2:], mode="sum", algo=engine))
    assert_close(y, x.sum((2, 3), "f8", keepdims=True))


@pytest.mark.parametrize("mode", POOL_MODES)
def test_gradient_against_central_differences(device, engine, mode):
    options = {"window": (3, 2), "stride": (2, 1), "padding": (1, 1), "ceil_mode": True}
    options |= {"mode": mode, "algo": engine}
    x = np.random.default_rng(0).permutation(48).reshape(1, 2, 6, 4).astype("f8")
    dy = random(np.random.default_rng(1), cc.plan(cc.pool, x, **options).shape, "f8")
    steps = np.eye(x.size).reshape(-1, *x.shape[1:]) / 4  # too short to change which cell wins
    high, low = (device.get(cc.pool(device.put(x + s), **options)) for s in (steps, -steps))
    numerical = 2 * ((high - low) * dy).sum((1, 2, 3)).reshape(x.shape)
    dx = cc.pool_grad(device.put(x), device.put(dy), **options)
    np.testing.assert_allclose(device.get(dx), numerical, rtol=0, atol=1e-12)


def test_gradient_repeats_bit_for_bit(device, engine):
    x = data((4, 8, 40, 40, 40) if device.real else (1, 2, 6, 6, 8))
    x, dy = device.put(x), device.put(random(np.random.default_rng(0), x.shape, "f4"))
    results = [cc.pool_grad(x, dy, 3, stride=1, padding=1, algo=engine) for _ in range(4)]
    assert len({device.get(result).tobytes() for result in results}) == 1


def test_views_and_out(device, engine):
    x, options = data((2, 3, 8, 16)), {"stride": 1, "padding": 1, "algo": engine}
    dy, wanted = data(x.shape, seed=1), cc.pool(x, 3, **options)
    reversed_x, fortran_dy = device.put(x[..., ::-1])[..., ::-1], device.put(dy.T).T
    shifted = device.put(np.zeros(x.size + 1, "f4"))[1:].reshape(x.shape)
    assert cc.pool_grad(reversed_x, fortran_dy, 3, out=shifted, **options) is shifted
    np.testing.assert_array_equal(device.get(shifted), cc.pool_grad(x, dy, 3, **options))
    shifted[...] = reversed_x
    np.testing.assert_array_equal(device.get(cc.pool(shifted, 3, out=shifted, **options)), wanted)


def test_memory_order_follows_x(device, engine):
    x = data((2, 8, 6, 6))
    y = cc.pool(channels_last_view(device, x), 2, algo=engine)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    named = cc.pool(device.put(x.transpose(0, 2, 3, 1)), 2, channels_last=True, algo=engine)
    assert named.flags.c_contiguous
    for result in (device.get(y), device.get(named).transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(result, cc.pool(x, 2))


def test_empty_batch(device, engine):
    x, dy = np.ones((0, 3, 4, 4), "f4"), np.ones((0, 3, 2, 2), "f4")
    for put in (np.copy, device.put):
        assert cc.pool(put(x), 2, algo=engine).shape == dy.shape
        assert cc.pool_grad(put(x), put(dy), 2, algo=engine).shape == x.shape


def test_plan(device):
    x = data((2, 3, 8, 8))
    plan = cc.plan(cc.pool, device.put(x), [2, 2], mode="sum")
    assert "window=(2, 2) stride=(2, 2)" in repr(plan)
    y = plan(device.put(x))
    np.testing.assert_array_equal(device.get(y), cc.pool(x, 2, mode="sum"))
    gradient = cc.plan(cc.pool_grad, device.put(x), y, window=2, tune=True)
    np.testing.assert_array_equal(
        device.get(gradient(device.put(x), y)), cc.pool_grad(x, device.get(y), 2)
    )
    with pytest.raises(TypeError, match="no bias, alpha or beta"):
        plan(device.put(x), alpha=2)


def test_new_image_sizes_reuse_a_handful_of_kernels():
    sizes = np.random.default_rng(0).integers(400, 601, (200, 2)).tolist()
    plans = [planned("pool", (8, 16, *size), None, 3, stride=2, padding=1) for size in sizes]
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= 8


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "message"),
    [
        ((4, 4), "f4", {}, ValueError, "batch axis"),
        ((1, 1, 2), "f4", {}, ValueError, "ceil_mode=True"),
        ((1, 1, 0), "f4", {"padding": 2}, ValueError, "is empty"),
        ((1, 1, 9), "f4", {"padding": 3}, ValueError, "padding below the window"),
        ((1, 1, 9), "f4", {"stride": 0}, ValueError, "stride must be at least 1"),
        ((1, 1, 9), "f4", {"stride": (1, 1)}, ValueError, "1 spatial axes"),
        ((1, 1, 9), "f4", {"mode": "mean"}, ValueError, "average_inc_pad"),
        ((1, 1, 9), "f4", {"algo": "fft"}, ValueError, "'auto', 'direct', 'cudnn'"),
        ((1, 1, 9), "f4", {"out": np.ones((1, 1, 3))}, TypeError, "float32"),
        ((1, 1, 9), "c8", {}, TypeError, "no maximum"),
        ((1, 1, 9), "u1", {"mode": "average_exc_pad"}, TypeError, "Cast to a float"),
        ((1, 1, 9), "?", {"mode": "sum"}, TypeError, "sums of bool"),
    ],
)
def test_bad_input(shape, dtype, options, error, message):
    with pytest.raises(error, match=message) as caught:
        cc.pool(np.ones(shape, dtype), 3, **options)
    assert f"x: {shape}" in str(caught.value)


def test_dy_must_fit():
    with pytest.raises(ValueError, match=r"shape that pool gives, \(1, 1, 3\)"):
        cc.pool_grad(np.ones((1, 1, 9)), np.ones((1, 1, 4)), 3)
