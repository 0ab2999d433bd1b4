"""The NumPy path is the yardstick, so it is checked against the defining sums and known values."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import cupyconv as cc

from support import PASSES, call, operands


def by_definition(
    x, w, dy, stride, dilation, padding, groups=1, flip=False, boundary="constant", unshared=False
):
    """All three results, one product at a time."""
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    rank = x.ndim - 2
    k, channels, filters = w.shape[-rank:], w.shape[-rank - 1], len(w) // groups
    sources = [
        np.pad(np.arange(n) + 1, p, mode=boundary) - 1
        for n, p in zip(x.shape[2:], padding, strict=True)
    ]
    for b, f, *j in np.ndindex(y.shape):
        for c, *t in np.ndindex(channels, *k):
            i = [sources[a][j[a] * stride[a] + t[a] * dilation[a]] for a in range(rank)]
            if min(i) < 0:
                continue
            tap = [k[a] - 1 - t[a] for a in range(rank)] if flip else t
            at_x, at_w = (
                (b, f // filters * channels + c, *i),
                (f, *(j if unshared else ()), c, *tap),
            )
            y[b, f, *j] += w[at_w] * x[at_x]
            dx[at_x] += dy[b, f, *j] * np.conj(w[at_w])
            dw[at_w] += dy[b, f, *j] * np.conj(x[at_x])
    return y, dx, dw


@pytest.mark.parametrize("boundary", ["constant", "reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("dtype", ["f8", "c16", "i8"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        (
            (2, 4, 7, 5),
            (6, 2, 3, 2),
            {"stride": (2, 3), "dilation": (2, 1), "padding": ((1, 2), (0, 3)), "groups": 2},
        ),
        (
            (1, 2, 3),
            (2, 2, 4),
            {"stride": (4,), "dilation": (6,), "padding": ((11, 13),), "flip": True},
        ),
        (
            (2, 2, 4, 5),
            (2, 2, 3, 2, 3, 2),
            {
                "stride": (2, 2),
                "dilation": (1, 2),
                "padding": ((1, 0), (1, 1)),
                "unshared": True,
                "flip": True,
            },
        ),
    ],
)
def test_matches_the_definition(x_shape, w_shape, options, dtype, boundary):
    arrays = operands(x_shape, w_shape, dtype, **options)
    with np.errstate(over="ignore"):
        wanted = by_definition(*arrays, boundary=boundary, **options)
    for direction, right in zip(PASSES, wanted, strict=True):
        result = call(direction, *arrays, boundary=boundary, **options)
        if dtype == "i8":
            np.testing.assert_array_equal(result, right)
        else:
            np.testing.assert_allclose(result, right, rtol=0, atol=1e-12)


@pytest.mark.parametrize("boundary", ["constant", "reflect", "symmetric", "edge", "wrap"])
def test_padding_that_is_never_read_takes_no_memory(boundary):
    def options(far):  # a multiple of every boundary's period
        return {"stride": far + 1, "dilation": far, "padding": far, "boundary": boundary}

    arrays = operands((1, 2, 1, 3, 3), (2, 2, 2, 2, 2), "i8", **options(12))
    with np.errstate(over="ignore"):
        wanted = by_definition(*arrays, [13] * 3, [12] * 3, [(12, 12)] * 3, boundary=boundary)
    for direction, right in zip(PASSES, wanted, strict=True):
        np.testing.assert_array_equal(call(direction, *arrays, **options(12 * 10**8)), right)


@pytest.mark.parametrize("mode", ["valid", "full"])
def test_is_scipy_for_one_channel(mode):
    x, w, _ = operands((1, 1, 9, 8, 7), (1, 1, 3, 4, 2), "f8")
    for flip, function in ((True, scipy.signal.convolve), (False, scipy.signal.correlate)):
        result = cc.conv(x, w, padding=mode, flip=flip)[0, 0]
        np.testing.assert_allclose(result, function(x[0, 0], w[0, 0], mode), atol=1e-12)


@pytest.mark.parametrize(
    ("boundary", "mode"),
    [("reflect", "mirror"), ("symmetric", "reflect"), ("edge", "nearest"), ("wrap", "wrap")],
)
def test_boundaries_are_ndimage_modes(boundary, mode):
    x, w, _ = operands((1, 1, 6, 7), (1, 1, 3, 5), "f8")
    result = cc.conv(x, w, padding="same", boundary=boundary)[0, 0]
    np.testing.assert_allclose(
        result, scipy.ndimage.correlate(x[0, 0], w[0, 0], mode=mode), atol=1e-12
    )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"padding": "valid"}, [21, 32, 43]),
        ({"padding": "same"}, [21, 32, 43, 4]),
        ({"padding": "half"}, [10, 21, 32, 43, 4]),
        ({"padding": "full"}, [10, 21, 32, 43, 4]),
        ({"padding": "causal"}, [10, 21, 32, 43]),
        ({"padding": "same", "flip": True}, [12, 23, 34, 40]),
        ({"padding": "causal", "flip": True}, [1, 12, 23, 34]),
        ({"padding": "same", "stride": 3}, [21, 4]),
        ({"padding": "same", "stride": 2}, [21, 43]),
        ({"padding": "same", "dilation": 3}, [30, 41, 2, 3]),
        ({"padding": [(2, 0)]}, [0, 10, 21, 32, 43]),
    ],
)
def test_even_filters_line_up(options, wanted):
    assert cc.conv([[[1, 2, 3, 4]]], [[[1, 10]]], **options).tolist() == [[wanted]]


def test_dilation_and_stride_keep_nan_local():
    x = np.ones((1, 1, 2000))
    x[0, 0, 1000] = np.nan
    y = cc.conv(x, np.ones((1, 1, 100)), dilation=3)
    assert np.flatnonzero(np.isnan(y)).tolist() == list(range(703, 1001, 3))
    dx = cc.conv_transpose(x, np.ones((1, 1, 3)), stride=5, dilation=2)
    assert np.flatnonzero(np.isnan(dx)).tolist() == [5000, 5002, 5004]


def test_foreign_byte_order_and_out_overlap():
    x = np.arange(6, dtype=">f4").reshape(1, 1, 6)
    assert cc.conv(x, np.full((1, 1, 1), 2, "f4")).tolist() == [[[0, 2, 4, 6, 8, 10]]]
    x = np.ones((1, 1, 4))
    assert cc.conv(x, np.ones((1, 1, 3)), padding=1, out=x, beta=1) is x
    assert x.tolist() == [[[3, 4, 4, 3]]]
