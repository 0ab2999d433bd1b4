"""Theano's operations by name: their defaults and argument order, against scipy.signal."""

import numpy as np
import pytest
import scipy.signal

import cupyconv as cc
from cupyconv import planner, theano

from support import assert_close, expected, operands, random

CORR = {
    2: (theano.corr_mm, theano.corr_mm_grad_inputs, theano.corr_mm_grad_weights),
    3: (theano.corr3d_mm, theano.corr3d_mm_grad_inputs, theano.corr3d_mm_grad_weights),
}
DNN = {
    2: (theano.dnn_conv, theano.dnn_gradinput, theano.dnn_gradweight),
    3: (theano.dnn_conv3d, theano.dnn_gradinput3d, theano.dnn_gradweight3d),
}


@pytest.mark.parametrize(
    ("function", "rank", "flips"),
    [
        (theano.corr_mm, 2, False),
        (theano.corr3d_mm, 3, False),
        (theano.conv2d_fft, 2, True),
        (theano.conv3d_fft, 3, True),
        (theano.dnn_conv, 2, True),
        (theano.dnn_conv3d, 3, True),
    ],
)
def test_which_operations_flip(device, request, function, rank, flips):
    if function.__name__.startswith("dnn"):
        request.getfixturevalue("any_cudnn")
    x, w, _ = operands((1, 1, *(5, 6, 7)[:rank]), (1, 1, *(2, 3, 4)[:rank]))
    by_scipy = scipy.signal.convolve if flips else scipy.signal.correlate
    for mode, options in (("valid", {}), ("full", {"border_mode": "full"})):
        y = function(device.put(x), device.put(w), **options)
        assert_close(device.get(y), by_scipy(x.astype("f8"), w, mode))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("family", ["corr", "dnn", "dnn cross"])
def test_all_three_passes(rank, family):
    options = {"padding": "half", "stride": 2, "dilation": 2, "groups": 2, "flip": family == "dnn"}
    x, w, dy = arrays = operands(
        (2, 4, *(7, 8, 6)[:rank]), (6, 2, *(2, 3, 2)[:rank]), "f8", **options
    )
    if family == "corr":
        functions, start, more = CORR[rank], 2, {"filter_dilation": [2] * rank}
    else:
        functions, start, more = (
            DNN[rank],
            0,
            {"dilation": 2, "algo": "time_once", "workmem": "small"},
        )
        more |= {"conv_mode": "cross"} if family == "dnn cross" else {}
    inputs = [(x, w), (w, dy, x.shape[start:]), (x, dy, list(w.shape[start:]))]
    for function, args, direction in zip(
        functions, inputs, ("forward", "grad_input", "grad_weight"), strict=True
    ):
        result = function(*args, "half", (2,) * rank, num_groups=2, **more)
        assert_close(result, expected(direction, *arrays, **options))


def test_unshared_gradients():
    options = {"stride": (2, 1), "unshared": True}
    x, w, dy = arrays = operands((2, 3, 7, 5), (4, 3, 4, 3, 3, 2), "f8", **options)
    more = {"subsample": (2, 1), "unshared": True}
    assert_close(theano.corr_mm(x, w, **more), expected("forward", *arrays, **options))
    assert_close(
        theano.corr_mm_grad_inputs(w, dy, (7, 5), **more),
        expected("grad_input", *arrays, **options),
    )
    assert_close(
        theano.corr_mm_grad_weights(x, dy, (3, 2), **more),
        expected("grad_weight", *arrays, **options),
    )


def test_when_a_gradient_needs_its_shape():
    x, w, dy = operands((1, 2, 6, 6), (3, 2, 2, 3), padding="half")
    assert theano.corr_mm_grad_inputs(w, dy, border_mode="half").shape == x.shape
    assert theano.corr_mm_grad_weights(x, dy, border_mode=1).shape == w.shape
    for function, args, options in (
        (theano.corr_mm_grad_weights, (x, dy), {"border_mode": "half"}),
        (theano.corr_mm_grad_inputs, (w, dy), {"subsample": (1, 2)}),
        (theano.dnn_gradinput, (w, dy, None), {}),
    ):
        with pytest.raises(ValueError, match="shape"):
            function(*args, **options)


def test_corr_stays_on_our_own_kernels(device, monkeypatch):
    for engine in ("fft", "cudnn"):
        monkeypatch.delitem(planner.ENGINES, engine)
    x, w, _ = operands((1, 1, 30, 30), (1, 1, 11, 11))
    assert_close(
        device.get(theano.corr_mm(device.put(x), device.put(w))), cc.conv(x.astype("f8"), w)
    )


def test_precision_sets_the_arithmetic_and_not_the_type(device, any_cudnn):
    x, w = np.array([[[[1e8, 1, -1e8]]]], "f4"), np.ones((1, 1, 1, 3), "f4")
    y = device.get(theano.dnn_conv(device.put(x), device.put(w), precision="float64"))
    assert (y.dtype, y.item()) == ("f4", 1)


@pytest.mark.parametrize(("k", "s", "p"), [(5, 2, 2), (4, 2, 1), (3, 3, "half"), (1, 1, 0)])
@pytest.mark.parametrize("conv_mode", ["conv", "cross"])
def test_deconv_gives_size_times_stride(k, s, p, conv_mode):
    options = {"stride": s, "padding": p, "flip": conv_mode == "conv"}
    _, w, small = arrays = operands((2, 3, 4 * s, 5 * s), (6, 3, k, k), "f8", **options)
    result = theano.deconv(small, w, (s, s), p, conv_mode=conv_mode)
    assert result.shape == (2, 3, 4 * s, 5 * s)
    assert_close(result, expected("grad_input", *arrays, **options))


def test_channels_last_pair(device):
    rng = np.random.default_rng(0)
    v, w = random(rng, (2, 6, 7, 8, 3), "f4"), random(rng, (4, 2, 3, 2, 3), "f4")
    b, c, d = random(rng, 4, "f4"), random(rng, 3, "f4"), (2, 1, 3)
    first = np.moveaxis(v, -1, 1).astype("f8"), np.moveaxis(w, -1, 1)
    h = device.get(theano.conv3D(*map(device.put, (v, w, b)), d))
    assert_close(h, np.moveaxis(cc.conv(*first, b, stride=d), 1, -1))

    least = np.moveaxis(
        cc.conv_transpose(np.moveaxis(h, -1, 1).astype("f8"), first[1], stride=d), 1, -1
    )
    args = device.put(w), device.put(c), d, device.put(h)
    for shape, more in ((None, 0), ([-1, -1, -1], 0), (np.array([11, 7, 8]), 5)):
        wanted = np.pad(least, [(0, 0), (0, more), (0, 0), (0, 0), (0, 0)]) + c
        assert_close(device.get(theano.convTransp3D(*args, shape)), wanted)
    with pytest.raises(ValueError, match=r"at least \(6, 7, 8\)"):
        theano.convTransp3D(*args, (5, 7, 8))
    with pytest.raises(ValueError, match="has 0 entries"):
        theano.convTransp3D(*args, [])


def test_dnn_pool_has_a_stride_of_one(device, any_cudnn):
    x = random(np.random.default_rng(0), (2, 3, 5, 6), "f4")
    np.testing.assert_array_equal(
        device.get(theano.dnn_pool(device.put(x), (2, 3))), cc.pool(x, (2, 3), stride=1)
    )
    y = theano.dnn_pool(device.put(x), (3, 3), (2, 2), "average", (1, 1))
    assert_close(device.get(y), cc.pool(x, 3, stride=2, padding=1, mode="average_inc_pad"))


def test_pool_2d_keeps_partial_windows_by_default():
    x = np.arange(15.0).reshape(3, 5)
    with pytest.warns(UserWarning, match="means False"):
        assert theano.pool_2d(x, (2, 2)).tolist() == [[6, 8, 9], [11, 13, 14]]
    assert theano.pool_2d(x, (2, 2), True).tolist() == [[6, 8]]
    assert theano.pool_2d(x, (2, 4), False, mode="average_inc_pad").tolist() == [
        [4, 6.5],
        [11.5, 14],
    ]
    assert theano.pool_2d(x, (9, 9), False).tolist() == [[14]]
    assert theano.pool_2d(x, (9, 2), True).shape == (0, 2)


def test_pool_3d_takes_any_leading_axes_and_the_former_names(device):
    x = random(np.random.default_rng(0), (2, 1, 3, 4, 5, 6), "f4")
    y = theano.pool_3d(
        device.put(x), ds=[3, 3, 3], st=(1, 2, 2), padding=(1, 2, 0), ignore_border=True
    )
    wanted = cc.pool(x.reshape(2, 3, 4, 5, 6), 3, stride=(1, 2, 2), padding=(1, 2, 0))
    np.testing.assert_array_equal(device.get(y), wanted[:, None])


X, W = np.ones((1, 2, 6, 6), "f2"), np.ones((2, 2, 3, 3), "f2")


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda: theano.corr3d_mm(X, W), TypeError, "5 axes"),
        (lambda: theano.corr_mm(X, W, "same"), ValueError, "border_mode"),
        (lambda: theano.corr_mm(X, W, -1), ValueError, "at least 0"),
        (lambda: theano.corr_mm(X, W, dilation=2), TypeError, "dilation"),
        (lambda: theano.dnn_conv(X, W, "valid", (1, 1), "cross"), TypeError, "positional"),
        (lambda: theano.dnn_conv(X, W, conv_mode="flip"), ValueError, "conv_mode"),
        (lambda: theano.dnn_conv(X.astype(int), W), TypeError, "real floats"),
        (
            lambda: theano.dnn_gradweight(X, X, W.shape, 1, precision="as_input"),
            TypeError,
            "float16",
        ),
        (lambda: theano.conv2d_fft(X, W, border_mode="half"), ValueError, "border_mode"),
        (lambda: theano.conv2d_fft(X, W, (None, 2, 6, 7)), ValueError, "image_shape"),
        (
            lambda: theano.deconv(X, W, (2, 2)),
            ValueError,
            "k - subsample <= 2 . padding < k.*border_mode=1",
        ),
        (
            lambda: theano.pool_2d(X, (2, 2), False, pad=(1, 1)),
            NotImplementedError,
            "ignore_border",
        ),
        (lambda: theano.pool_2d(X, (2, 2), True, ds=(2, 2)), ValueError, "not both"),
    ],
)
def test_bad_input(work, error, message):
    with pytest.raises(error, match=message):
        work()
