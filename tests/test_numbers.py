"""The contract's accuracy, range, treatment of NaN and infinity, and repeatability."""

import numpy as np
import pytest

import cupyconv as cc

from support import (
    BFLOAT16,
    PASSES,
    assert_close,
    assert_close_where_finite,
    call,
    expected,
    operands,
)

pytestmark = [pytest.mark.each_gemm_method, pytest.mark.one_in(2)]

X, W = (3, 16, 9, 12), (32, 16, 3, 3)


def run(device, direction, *arrays, **options):
    return device.get(call(direction, *map(device.put, arrays), **options))


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    ("data", "weights"), [(1e-30, 1), (1e30, 1), (1e-30, 1e30), (1e18, 1e18), (1e-34, 1e20)]
)
def test_magnitudes(device, algo, direction, data, weights):
    x, w, dy = operands(X, W, padding=1)
    x, w, dy = x * data, w * weights, dy * (weights if direction == "grad_weight" else data)
    result = run(device, direction, x, w, dy, padding=1, algo=algo)
    assert_close(
        result, expected(direction, x, w, dy, padding=1), per_sample=direction != "grad_weight"
    )


def test_the_largest_float_does_not_overflow(device, algo):
    largest = np.finfo("f4").max
    x = (largest * np.linspace(0.4, 1, 64)).astype("f4").reshape(1, 1, 64)
    w = np.full((1, 1, 1), 0.7, "f4")
    for first, second in ((x, w), (w, x.reshape(64, 1, 1))):
        y = device.get(cc.conv(device.put(first), device.put(second), algo=algo))
        np.testing.assert_allclose(y.ravel(), x.ravel().astype("f8") * w.item(), rtol=2e-6)


@pytest.mark.without("fft")
def test_a_hot_pixel_harms_only_its_neighbours(device, algo):
    x, w, dy = operands(X, W, padding=1)
    x[0, 3, 4, 4], x[1], x[2, :, :5] = 1e30, x[1] * 1e-20, 0
    y = run(device, "forward", x, w, dy, padding=1, algo=algo)
    wide = x.astype("f8")
    bound = 1e-5 * cc.conv(abs(wide), abs(w), padding=1, algo="direct")
    assert (abs(y - cc.conv(wide, w, padding=1, algo="direct")) <= bound).all()
    assert not y[2, :, :4].any()


def test_no_tf32_unasked(device, algo):
    x = np.full((1, 64, 4, 8), 1 + 2**-14, "f4")
    y = cc.conv(device.put(x), device.put(np.eye(64, dtype="f4")[..., None, None]), algo=algo)
    np.testing.assert_allclose(device.get(y), x, rtol=2e-6 if algo == "fft" else 0)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
@pytest.mark.parametrize("direction", PASSES[:2])
@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "dilation": 3, "padding": 2}], ids=str
)
@pytest.mark.without("cudnn")
@pytest.mark.one_in(3)
def test_nan_and_infinity_reach_exactly_their_outputs(device, algo, direction, dtype, options):
    x, w, dy = operands(X, W, dtype, **options)
    for data in (x, dy):
        data[0, 1, 2, 2], data[1, 0, 0, 0], data[1, 5, 1, 1], data[2, -1, -1, -1] = (
            np.nan,
            np.inf,
            -np.inf,
            np.inf,
        )
    w[::2] = np.round(w[::2])  # exact in every format, and sometimes zero
    result, wanted = (
        run(device, direction, x, w, dy, algo=algo, **options),
        expected(direction, x, w, dy, **options),
    )
    assert np.isnan(wanted).any()
    assert np.isinf(wanted).any()
    assert_close_where_finite(result, wanted)


def test_a_nan_that_no_tap_reads_spares_the_weight_gradient(device, algo):
    x, w, dy = operands((1, 8, 10, 10), (16, 8, 3, 3), stride=2)
    x[:, :, -1], x[..., -1] = np.nan, np.nan
    result = run(device, "grad_weight", x, w, dy, stride=2, algo=algo)
    assert_close(result, expected("grad_weight", x, w, dy, stride=2), per_sample=False)


def test_sixteen_bit_sums_do_not_stall(device, algo):
    x, w = np.ones((1, 1, 64, 64), "f2"), np.full((1, 1, 64, 64), 2**-12, "f2")
    assert device.get(cc.conv(device.put(x), device.put(w), algo=algo)).item() == 1


def test_wide_integers_are_exact(device):
    def product(a, b):
        return device.get(
            cc.conv(device.put(a.reshape(1, 1, 1)), device.put(b.reshape(1, 1, 1)))
        ).item()

    assert product(np.array(257, "u8"), np.array(1, "u1")) == 257
    assert product(np.array(314159265), np.array(314159265)) == 98696043785340225


@pytest.mark.parametrize("kind", ["positive", "equal"])
@pytest.mark.parametrize("dtype", ["f4", "f8", BFLOAT16])
@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
@pytest.mark.one_in(3)
def test_long_sums(device, algo, direction, dtype, kind):
    """On our own kernels the limit leaves no room to split the sum, so one block takes it all."""
    if (algo, dtype, kind) == ("cudnn", "f8", "equal"):
        pytest.skip("cuDNN does not compensate, and there is no wider type; see docs/contract.md")
    terms = 10_000_000 if device.real else 40_000
    rng = np.random.default_rng(0)
    a, b = (rng.random(terms) if kind == "positive" else np.full(terms, v) for v in (0.1, 0.7))
    a, b = a.astype(dtype), b.astype(dtype)
    limit = None if algo in ("fft", "cudnn") else 0
    if direction == "forward":
        if algo == "gemm":
            limit = terms * (32 if dtype is BFLOAT16 else 128)  # the packed filters
        result = cc.conv(
            *(device.put(v.reshape(1, -1, 5)) for v in (a, b)), algo=algo, workspace_limit=limit
        )
    else:
        result = cc.conv_grad_weight(
            *(device.put(v.reshape(1, 1, -1)) for v in (a, b)), algo=algo, workspace_limit=limit
        )
    assert_close(device.get(result), np.sum(a.astype("f8") * b.astype("f8")).reshape(1, 1, 1))


@pytest.mark.parametrize("direction", PASSES)
def test_results_repeat_bit_for_bit(device, algo, direction):
    arrays = operands(
        (8, 32, 40, 40) if device.real else X, (32, 32, 3, 3) if device.real else W, padding=1
    )
    first = run(device, direction, *arrays, padding=1, algo=algo)
    for _ in range(3):
        cc.clear_caches()
        assert run(device, direction, *arrays, padding=1, algo=algo).tobytes() == first.tobytes()
