"""Bad input gets a clear error before anything is compiled or written."""

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime

X, W, Y = (2, 4, 8, 8), (6, 4, 3, 3), (2, 6, 6, 6)

# The function, its arguments (a tuple stands for an array of that shape), and the error.
BAD_CALLS = [
    (cc.conv, [X, (6, 2, 3, 3)], {}, ValueError, "4 channels.*need 2. Pass groups=2"),
    (cc.conv, [X, (5, 2, 3, 3)], {"groups": 2}, ValueError, "must divide the 5 filters"),
    (
        cc.conv,
        [X, (6, 4, 3, 11)],
        {"padding": 1},
        ValueError,
        "axis 1 the filter spans 11 cells.*only 10",
    ),
    (cc.conv, [X, W], {"dilation": 4}, ValueError, "spans 9 cells"),
    (cc.conv, [X, (6, 4, 0, 3)], {}, ValueError, "no taps"),
    (cc.conv, [X, (6, 4, 3)], {}, ValueError, "w has 3 axes, but needs 4"),
    (cc.conv, [(8, 8), (3, 3)], {}, ValueError, r"a\[None, None\]"),
    (cc.conv, [(1,) * 11, (1,) * 11], {}, ValueError, "1 to 8 spatial axes"),
    (cc.conv, [X, W, (4,)], {}, ValueError, r"bias needs .* \(6,\)"),
    (cc.conv, [X, W], {"padding": -1}, ValueError, "padding must be at least 0"),
    (cc.conv, [X, W], {"padding": ((1, 2, 3), 0)}, ValueError, r"\(before, after\)"),
    (cc.conv, [X, W], {"padding": "circular"}, ValueError, "padding must be one of"),
    (cc.conv, [X, W], {"padding": 10**9}, ValueError, "past the limit"),
    (cc.conv, [X, W], {"stride": 0}, ValueError, "stride must be at least 1"),
    (cc.conv, [X, W], {"stride": 2**40}, ValueError, "stride must be at most"),
    (cc.conv, [X, W], {"stride": 1.0}, TypeError, "stride takes integers"),
    (cc.conv, [X, W], {"stride": {1, 2}}, TypeError, "stride takes integers"),
    (cc.conv, [X, W], {"stride": (1, 1, 1)}, ValueError, "3 entries, but there are 2 spatial axes"),
    (cc.conv, [X, W], {"strides": 1}, TypeError, "Did you mean 'stride'"),
    (cc.conv, [X, W], {"boundary": "mirror"}, ValueError, "boundary must be one of"),
    (
        cc.conv,
        [(2, 4, 0, 8), W],
        {"boundary": "wrap", "padding": 2},
        ValueError,
        "cannot extend empty",
    ),
    (cc.conv, [X, W], {"algo": "winograd"}, ValueError, "algo must be one of"),
    (cc.conv, [X, W], {"flip": "no"}, TypeError, "flip must be True or False"),
    (cc.conv, [X, W], {"workspace_limit": -1}, ValueError, "workspace_limit must be at least 0"),
    (
        cc.conv,
        [X, (6, 5, 5, 4, 3, 3)],
        {"unshared": True},
        ValueError,
        r"\(6, 6\) output positions",
    ),
    (cc.conv, [X, W], {"alpha": 1j}, ValueError, "alpha=1j is complex"),
    (cc.conv, [X, W], {"alpha": "2"}, TypeError, "alpha must be"),
    (
        cc.conv,
        [X, (5, 4, 3, 3)],
        {},
        ValueError,
        r"out must have the result's shape, \(2, 5, 6, 6\)",
    ),
    (
        cc.conv_grad_input,
        [Y, W],
        {"x_shape": (2, 4, 9, 8)},
        ValueError,
        r"\(2, 4, 9, 8\) is impossible",
    ),
    (cc.conv_grad_input, [Y, W], {"x_shape": (3, 4, 8, 8)}, ValueError, "impossible"),
    (cc.conv_grad_input, [Y, W], {"x_shape": (8, 8)}, ValueError, "must be whole, with 4 sizes"),
    (cc.conv_grad_input, [Y, (5, 4, 3, 3)], {"x_shape": X}, ValueError, "dy has 6 channels"),
    (cc.conv_grad_weight, [X, Y], {"w_shape": (6, 4, 2, 3)}, ValueError, "impossible"),
    (cc.conv_transpose, [Y, W], {"output_shape": X, "output_padding": 1}, ValueError, "not both"),
    (cc.conv_transpose, [(2, 6, 2, 2), (6, 6, 3, 3)], {"stride": 2}, ValueError, "out must have"),
    (cc.conv_transpose, [Y, W], {"stride": 2, "output_padding": 2}, ValueError, "less than stride"),
]


@pytest.fixture(params=["numpy", "device"])
def ones(request, device, monkeypatch):
    """Makes arrays of ones, in a world where compiling a kernel fails the test."""

    def forbidden(kernel, device):
        pytest.fail(f"{kernel.name} was compiled")

    cc.clear_caches()
    monkeypatch.setattr(runtime, "load", forbidden)
    put = np.asarray if request.param == "numpy" else device.put
    return lambda shape, dtype="f4": put(np.ones(shape, dtype))


@pytest.mark.parametrize(("function", "shapes", "options", "error", "message"), BAD_CALLS)
def test_bad_call_leaves_out_alone(ones, function, shapes, options, error, message):
    out = ones(Y)
    with pytest.raises(error, match=message):
        function(*map(ones, shapes), out=out, **options)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("function", "shapes", "options", "message"),
    [
        (cc.conv_grad_input, [Y, W], {"stride": 2}, "Pass x_shape"),
        (cc.conv_grad_weight, [X, (2, 6, 3, 3)], {"stride": 2}, "Pass w_shape"),
        (cc.conv_grad_weight, [X, (2, 6, 8, 8)], {"padding": "half"}, "Pass w_shape"),
        (cc.conv_grad_weight, [X, (2, 6, 9, 9)], {}, "no w_shape gives"),
        (cc.conv_transpose, [Y, W], {"padding": 5}, "padding leaves an output"),
        (cc.conv, [X, W], {"beta": 1}, "Pass out"),
    ],
)
def test_missing_argument(ones, function, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        function(*map(ones, shapes), **options)


def test_absurd_padding_is_refused_quickly(device):
    dy, w = device.put(np.ones((1, 1, 4, 4, 4), "f4")), device.put(np.ones((1, 1, 3, 3, 3), "f4"))
    with pytest.raises(ValueError, match="workspace_limit"):
        cc.conv_grad_input(dy, w, padding="same", dilation=10**9, boundary="reflect")


def test_error_names_the_call_and_the_shapes(ones):
    with pytest.raises(ValueError, match="channels") as caught:
        cc.conv(ones(X), ones((6, 3, 3, 3)))
    for part in ("conv: ", "x: (2, 4, 8, 8) float32", "w: (6, 3, 3, 3) float32", "(N, C, *n)"):
        assert part in str(caught.value)


def test_bad_types(ones):
    with pytest.raises(TypeError, match="out must have the result's type, float32"):
        cc.conv(ones(X), ones(W), out=ones(Y, "f8"))
    with pytest.raises(TypeError, match="sums of bool"):
        cc.conv(ones(X, "?"), ones(W, "?"))
    with pytest.raises(ValueError, match="no integer"):
        cc.conv(ones(X, "i4"), ones(W, "i4"), alpha=0.5)


def test_numpy_and_cupy_do_not_mix(device):
    x, w, out = np.ones(X, "f4"), np.ones(W, "f4"), np.ones(Y, "f4")
    for args, options in (
        ((device.put(x), w), {}),
        ((x, device.put(w)), {}),
        ((device.put(x), device.put(w), np.ones(6, "f4")), {}),
        ((device.put(x), device.put(w)), {"out": out}),
    ):
        with pytest.raises(TypeError, match="NumPy and CuPy arrays are mixed"):
            cc.conv(*args, **options)
    assert (out == 1).all()


def test_bad_host_arrays():
    x, w = np.ones(X), np.ones(W)
    with pytest.raises(TypeError, match="object is not supported"):
        cc.conv(x.astype(object), w)
    with pytest.raises(TypeError, match="mask"):
        cc.conv(np.ma.masked_array(x), w)
    with pytest.raises(TypeError, match="out must be a NumPy or GPU array"):
        cc.conv(x, w, out=np.ones(Y).tolist())
    with pytest.raises(ValueError, match="overlap one another"):
        cc.conv(x, w, out=np.broadcast_to(1.0, Y))
    with pytest.raises(ValueError, match="read-only"):
        cc.conv(x, w, out=np.broadcast_to(np.ones(Y), Y))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype", "options"),
    [
        (X, W, "i4", {}),
        (X, (6, 6, 6, 4, 3, 3), "f4", {"unshared": True}),
        ((1, 1, 2, 2, 2, 2),) * 2 + ("f4", {}),
    ],
)
def test_a_named_engine_never_hands_over(device, x_shape, w_shape, dtype, options):
    x, w = np.ones(x_shape, dtype), np.ones(w_shape, dtype)
    with pytest.raises(ValueError, match=r"algo='gemm' .*algo='direct' takes everything"):
        cc.conv(device.put(x), device.put(w), algo="gemm", **options)
    assert cc.plan(cc.conv, x, w, algo="gemm", **options).algo == "reference"
