"""What the comparison tests share: random operands, tolerances, and the comparison itself."""

import os

import ml_dtypes
import numpy as np
import pytest

import cupyconv as cc
from cupyconv import planner, runtime
from cupyconv.arrays import Array
from cupyconv.pool_problem import POOLS, describe_pool
from cupyconv.problem import describe

import host

BFLOAT16 = ml_dtypes.bfloat16
TOLERANCE = {"float16": 1e-3, "bfloat16": 4e-3, "float32": 2e-6, "float64": 1e-13}
TOLERANCE |= {"complex64": 2e-6, "complex128": 1e-13}
NO_GPU = (
    "CUPYCONV_TEST_ON_HOST is set" if os.getenv("CUPYCONV_TEST_ON_HOST") else runtime.missing_gpu()
)
# Without a GPU, most of the time goes on building kernels with g++.
SAMPLES = bool(NO_GPU) and not os.getenv("CUPYCONV_TEST_ALL")
SEEDS = int(os.getenv("CUPYCONV_TEST_SEEDS", "12" if SAMPLES else "36"))
PASSES = ("forward", "grad_input", "grad_weight")


def random(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iub":
        return (
            rng.integers(0, 2**64, shape, np.uint64).astype(dtype)
            if dtype.kind != "b"
            else rng.random(shape) < 0.5
        )
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def operands(x_shape, w_shape, dtype="f4", seed=0, **options):
    """Random x, w and dy."""
    rng = np.random.default_rng(seed)
    x, w = random(rng, x_shape, dtype), random(rng, w_shape, dtype)
    return x, w, random(rng, cc.plan(cc.conv, x, w, **options).shape, dtype)


def arguments(direction, x, w, dy):
    """The function for this pass, then its positional arguments."""
    if direction == "forward":
        return cc.conv, x, w
    if direction == "grad_input":
        return cc.conv_grad_input, dy, w, x.shape
    return cc.conv_grad_weight, x, dy, w.shape


def call(direction, *arrays, **options):
    function, *args = arguments(direction, *arrays)
    return function(*args, **options)


def tolerance_of(dtype, algo):
    return 2e-5 if (algo, dtype.name) == ("cudnn", "float32") else TOLERANCE.get(dtype.name)


def widen(array):
    return (
        array
        if array.dtype.kind in "iu"
        else array.astype(np.result_type(array.dtype.char.replace("E", "f"), "f8"))
    )


def expected(direction, *arrays, **options):
    """SciPy's result, before it is rounded to a narrow type."""
    return call(direction, *map(widen, arrays), **options)


def skip_complex_on_cudnn(algo, *dtypes):
    if algo == "cudnn" and any(np.dtype(dtype).kind == "c" for dtype in dtypes):
        pytest.skip("cuDNN takes only real floats")


def assert_close(result, wanted, tolerance=None, per_sample=True):
    """Integers exactly; floats by the contract's relative L2 error. A stray NaN fails."""
    assert result.shape == wanted.shape
    result, wanted = np.atleast_1d(result, wanted)
    if result.dtype.kind in "iu":
        np.testing.assert_array_equal(result, wanted)
        return
    tolerance = tolerance or TOLERANCE[result.dtype.name]
    # A handful of numbers may cancel by chance, so their relative error means nothing.
    samples = len(wanted) if per_sample and wanted[:1].size >= 64 else 1
    for got, right in zip(np.split(widen(result), samples), np.split(wanted, samples), strict=True):
        scale = np.abs(right).max(initial=0) or 1
        error, size = np.linalg.norm((got - right) / scale), np.linalg.norm(right / scale)
        assert error <= tolerance * size, f"relative error {error / (size or 1):.2e}"


def compare(device, algos, x_shape, w_shape, dtype="f4", passes=PASSES, tolerance=None, **options):
    """Check these engines against SciPy in these passes."""
    arrays = operands(x_shape, w_shape, dtype, **options)
    on_device = [device.put(array) for array in arrays]
    for direction in passes:
        wanted = expected(direction, *arrays, **options)
        for algo in [algos] if isinstance(algos, str) else algos:
            result = device.get(call(direction, *on_device, algo=algo, **options))
            assert result.dtype == dtype
            bound = tolerance or tolerance_of(result.dtype, algo)
            assert_close(result, wanted, bound, per_sample=direction != "grad_weight")


def draw(rng):
    """The shapes of x and w, and options, at random."""
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, 3]))
    k = rng.integers(1, [12, 6, 4][rank - 1], rank)
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3, 4], (2, rank))
    padding = rng.integers(0, 4, (rank, 2))
    n = np.maximum((k - 1) * dilation + 1 - padding.sum(1), 1) + rng.integers(
        0, [300, 24, 9][rank - 1], rank
    )
    channels, filters = rng.choice([1, 3, 8, 13, 16, 24, 40, 67][: 8 - groups], 2)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    options["flip"] = rng.random() < 0.5
    options["boundary"] = rng.choice(["constant"] * 6 + ["reflect", "symmetric", "edge", "wrap"])
    return (rng.integers(1, 4), groups * channels, *n), (groups * filters, channels, *k), options


def draw_pooling(rng, most=(40, 14, 8)):
    """The shape of x, the window, and options."""
    rank = int(rng.integers(1, 4))
    window, stride = rng.integers(1, 6 if rank < 3 else 4, rank), rng.integers(1, 4, rank)
    padding, ceil_mode = rng.integers(0, window), rng.random() < 0.5
    least = 1 if ceil_mode else np.maximum(window - 2 * padding, 1)
    sizes = least + rng.integers(0, most[rank - 1], rank)
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    return (rng.integers(1, 3), rng.choice([1, 3, 8]), *sizes), window, options


def assert_close_where_finite(result, wanted):
    """NaN and infinity have to match exactly. NumPy knows a bfloat16 NaN only once widened."""
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(widen(result)[~finite], wanted[~finite])
    assert_close(np.where(finite, result, 0), np.where(finite, wanted, 0))


def assert_close_to_terms(results, direction, arrays, algo="auto", alpha=1, added=0, **options):
    """Each result is `alpha` times the sum, plus `added`, and finite exactly where that is.

    Tiny results may cancel by chance, so the error is also allowed to scale with the terms.
    """
    wanted = alpha * expected(direction, *arrays, **options) + added
    terms = expected(direction, *[np.abs(widen(a) * 1.0) ** 2 for a in arrays], **options)
    finite = np.isfinite(wanted)
    size = max(np.linalg.norm(wanted[finite]), alpha * np.sqrt(abs(terms[finite].sum())))
    for result in results:
        np.testing.assert_array_equal(np.isfinite(result), finite)
        error = np.linalg.norm(widen(result)[finite] - wanted[finite])
        assert error <= tolerance_of(result.dtype, algo) * size


def shapes_for(batch, channels, filters, outputs, taps, stride, dilation, groups=1):
    """Those of x, w and y, with no padding. The channels and filters are a group's."""
    axes = zip(outputs, stride, taps, dilation, strict=True)
    inputs = [(o - 1) * s + (k - 1) * d + 1 for o, s, k, d in axes]
    x, y = (batch, groups * channels, *inputs), (batch, groups * filters, *outputs)
    return [tuple(map(int, shape)) for shape in (x, (groups * filters, channels, *taps), y)]


def each_pass(x, w, y):
    """The first arguments of `planned`, for arrays of these shapes."""
    return ("conv", x, w), ("conv_grad_input", y, w, x), ("conv_grad_weight", x, y, w)


def planned(*args, **options):
    return offered(*args, count=1, **options)[0]


def offered(name, first, second, shape=None, card=host.CARDS[90], dtype="f4", count=2, **options):
    """Each engine's candidates, best first, for contiguous arrays that are never allocated."""
    dtype = np.dtype(dtype)
    arrays = [
        Array(
            s, tuple(int(np.prod(s[a + 1 :])) * dtype.itemsize for a in range(len(s))), dtype, 0, 0
        )
        if s
        else None
        for s in (first, second)
    ]
    describer = describe_pool if name in POOLS else describe
    return planner.candidates(describer(name, (*arrays, None, None), shape, options), card, count)


def channels_last_view(device, array):
    """The same values and shape on the device, with the channels fastest in memory."""
    rank = array.ndim - 2
    return device.put(np.moveaxis(array, 1, -1)).transpose(0, rank + 1, *range(1, rank + 1))


def assert_like_scipy(device, ours, theirs, arrays, *args, **options):
    """On the device and on NumPy arrays: SciPy's shape, type and values, or its kind of error."""
    placed = [arrays, [device.put(array).reshape(array.shape) for array in arrays]]
    try:
        wanted = np.asarray(theirs(*arrays, *args, **options))
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        for operands in placed:
            with pytest.raises(type(error)):
                ours(*operands, *args, **options)
        return
    results = [ours(*operands, *args, **options) for operands in placed]
    for result in (np.asarray(results[0]), device.get(results[1])):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(result, wanted)
        else:
            # SciPy's own result is only as exact as its narrowest operand.
            inexact = [a.dtype.name for a in (*arrays, wanted) if a.dtype.kind in "fc"]
            assert_close(result, widen(wanted), max(map(TOLERANCE.get, inexact)), per_sample=False)
