"""Each option and each type, on every engine, against SciPy."""

import numpy as np
import pytest

import cupyconv as cc

from support import (
    BFLOAT16,
    PASSES,
    assert_close,
    call,
    channels_last_view,
    compare,
    expected,
    operands,
    random,
    skip_complex_on_cudnn,
    widen,
)

pytestmark = pytest.mark.one_in(2)

X, W = (2, 12, 9, 10), (20, 12, 3, 4)


@pytest.mark.parametrize(
    "padding", ["valid", "same", "half", "full", "causal", 2, (1, 3), ((0, 4), 1)], ids=str
)
def test_padding(device, algo, padding):
    compare(device, algo, X, W, padding=padding, flip=True)


@pytest.mark.parametrize("boundary", ["reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize(
    ("x_shape", "padding"),
    [(X, (1, 2)), ((2, 12, 1, 3), ((4, 2), (8, 11)))],
    ids=["narrow", "past the far side"],
)
@pytest.mark.one_in(3)
def test_boundary(device, algo, boundary, x_shape, padding):
    compare(device, algo, x_shape, W, padding=padding, boundary=boundary)


@pytest.mark.parametrize(
    ("stride", "dilation"),
    [(2, 1), (1, 2), (2, 2), ((3, 4), (2, 6)), (5, 1), (40, 1), ((1, 1), (9, 7))],
    ids=str,
)
@pytest.mark.one_in(3)
def test_stride_and_dilation(device, algo, stride, dilation):
    compare(device, algo, (2, 12, 23, 25), W, stride=stride, dilation=dilation, padding=1)


@pytest.mark.parametrize(("dtype", "taps", "padding"), [("f4", 2, 0), ("f2", 4, 2), ("c8", 2, 0)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_transpose_whose_phases_share_their_inputs(
    device, pretend_card, dtype, taps, padding, channels_last
):
    pretend_card(multiprocessors=1)
    options = {"stride": 2, "padding": padding, "groups": 2}
    _, w, x = operands((2, 64, 6, 40), (16, 32, 2, taps), dtype, **options)
    bias = random(np.random.default_rng(1), 64, dtype)
    first = channels_last_view(device, x) if channels_last else device.put(x)
    result = cc.conv_transpose(first, device.put(w), device.put(bias), algo="gemm", **options)
    assert_close(device.get(result), cc.conv_transpose(widen(x), w, bias, **options))


@pytest.mark.parametrize(
    ("groups", "w_shape"), [(2, (20, 6, 3, 3)), (12, (12, 1, 3, 3)), (3, (3, 4, 1, 1))]
)
def test_groups(device, algo, groups, w_shape):
    compare(device, algo, X, w_shape, groups=groups, padding=1)


@pytest.mark.parametrize(("n", "k"), [((700,), (3,)), ((7, 5, 6), (3, 2, 3))])
def test_one_and_three_axes(device, algo, n, k):
    compare(device, algo, (3, 9, *n), (5, 9, *k))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.one_in(3)
def test_pointwise_with_48_filters(device, pretend_card, algo, dtype, channels_last):
    pretend_card(multiprocessors=1)
    x_shape, w_shape = (2, 128, 3, 7, 12), (48, 128, 1, 1, 1)
    if channels_last:
        x_shape, w_shape = (2, 3, 7, 12, 128), (48, 1, 1, 1, 128)
    compare(device, algo, x_shape, w_shape, dtype, padding=(1, 0, 0), channels_last=channels_last)


@pytest.mark.parametrize("rank", [4, 8])
def test_high_rank(device, rank):
    compare(
        device,
        "auto",
        (2, 2, *[3] * rank),
        (2, 2, *[2, 1] * (rank // 2)),
        padding=[1] + [0] * (rank - 1),
        stride=[2] + [1] * (rank - 1),
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_unshared(device, channels_last):
    x_shape, w_shape = (
        ((2, 7, 6, 4), (6, 4, 5, 3, 2, 2)) if channels_last else ((2, 4, 7, 6), (6, 4, 5, 2, 3, 2))
    )
    options = {"stride": (2, 1), "padding": (1, 0), "groups": 2, "flip": True, "boundary": "wrap"}
    compare(device, "auto", x_shape, w_shape, unshared=True, channels_last=channels_last, **options)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.one_in(3)
def test_float_types(device, algo, dtype, last):
    """Channels that come first are ragged, and the others are whole vectors."""
    skip_complex_on_cudnn(algo, dtype)
    x_shape, w_shape = ((2, 9, 10, 32), (48, 3, 3, 32)) if last else (X, W)
    compare(device, algo, x_shape, w_shape, np.dtype(dtype), padding=1, channels_last=last)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8"])
def test_integers_are_exact_and_wrap(device, dtype):
    compare(device, "auto", X, W, dtype, padding=1, stride=2, boundary="reflect")


@pytest.mark.parametrize(
    ("x_type", "w_type"),
    [("u1", "f4"), ("f2", "f4"), ("f4", "f8"), ("f4", "c8"), ("?", "f2"), ("i8", "u8")],
)
def test_mixed_types_promote(device, algo, x_type, w_type):
    skip_complex_on_cudnn(algo, w_type)
    rng = np.random.default_rng(0)
    x, w = random(rng, X, x_type), random(rng, W, w_type)
    y = device.get(cc.conv(device.put(x), device.put(w), algo=algo))
    assert y.dtype == np.result_type(x, w)
    assert_close(y, cc.conv(x.astype("c16"), w.astype("c16")))


def test_tf32_when_asked(device):
    compare(device, "gemm", X, W, precision="tf32", tolerance=1e-3)
    x, w, _ = map(device.put, operands(X, W))
    assert "TF32 on" in repr(cc.plan(cc.conv, x, w, algo="gemm", precision="tf32"))


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("function", [cc.conv, cc.conv_transpose])
def test_bias_alpha_beta(device, algo, function, dtype):
    skip_complex_on_cudnn(algo, dtype)
    x, w, y = operands(X, (20, 6, 3, 4), dtype, groups=2)
    first, old = (x, y) if function is cc.conv else (y, x)
    bias = random(np.random.default_rng(1), 2 * old.shape[1], dtype)
    alpha, beta = (0.5, -2) if dtype == "f4" else (0.5j, 1 - 2j)
    out = device.put(old)
    result = function(
        device.put(first),
        device.put(w),
        device.put(bias)[::-2],
        groups=2,
        out=out,
        alpha=alpha,
        beta=beta,
        algo=algo,
    )
    assert result is out
    plain = function(first.astype("c16"), w, groups=2)
    assert_close(device.get(out), alpha * (plain + bias[::-2, None, None]) + beta * old)


def test_integer_bias_alpha_beta(device):
    arrays = [np.array(a, "i8") for a in ([[[1, 2, 3]]], [[[1, 10]]], [5], [[[100, 2**62]]])]
    for put, get in ((np.copy, np.copy), (device.put, device.get)):
        x, w, bias, out = map(put, arrays)
        cc.conv(x, w, bias, out=out, alpha=-3, beta=np.int8(1))
        assert get(out).tolist() == [[[22, 2**62 - 111]]]


@pytest.mark.parametrize("direction", PASSES)
def test_beta_zero_ignores_nan_in_out(device, algo, direction):
    arrays = operands(X, W)
    wanted = expected(direction, *arrays)
    out = device.put(np.full(wanted.shape, np.nan, "f4"))
    call(direction, *map(device.put, arrays), out=out, alpha=2, algo=algo)
    assert_close(device.get(out), 2 * wanted)


@pytest.mark.parametrize("direction", PASSES)
def test_result_has_the_memory_order_of_the_first_operand(device, algo, direction):
    arrays = operands(X, W, padding=1)
    wanted = expected(direction, *arrays, padding=1)
    result = call(direction, *[channels_last_view(device, a) for a in arrays], padding=1, algo=algo)
    assert result.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_close(device.get(result), wanted)

    first_in_memory = [device.put(array).transpose(0, 2, 3, 1) for array in arrays]
    result = call(direction, *first_in_memory, padding=1, channels_last=True, algo=algo).transpose(
        0, 3, 1, 2
    )
    assert result.flags.c_contiguous
    assert_close(device.get(result), wanted)


@pytest.mark.parametrize("channels_last", [False, True])
def test_one_channel_gives_a_contiguous_result(channels_last):
    x, w = np.ones((2, 1, 5, 5)), np.ones((3, 1, 2, 2))
    if channels_last:
        x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
    assert cc.conv(x, w, channels_last=channels_last).flags.c_contiguous


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"stride": 2}, (9, 13)),
        ({"stride": 2, "padding": 1, "output_padding": (1, 0)}, (8, 11)),
        ({"stride": (2, 3), "padding": "same"}, (8, 18)),
        ({"stride": 3, "output_shape": (2, 5, 14, 19)}, (14, 19)),
    ],
)
def test_transpose_is_the_input_gradient(device, algo, options, size):
    rng = np.random.default_rng(0)
    x, w = random(rng, (2, 8, 4, 6), "f4"), random(rng, (8, 5, 3, 3), "f4")
    result = device.get(cc.conv_transpose(device.put(x), device.put(w), algo=algo, **options))
    forward = {name: value for name, value in options.items() if not name.startswith("output")}
    assert_close(result, cc.conv_grad_input(x.astype("f8"), w, (2, 5, *size), **forward))


@pytest.mark.parametrize(
    "options",
    [{}, {"padding": "full"}, {"padding": ((1, 0), 2), "dilation": 2}, {"groups": 2}],
    ids=str,
)
def test_shapes_are_inferred_where_only_one_is_possible(options):
    x, w, dy = operands((2, 12 * options.get("groups", 1), 9, 10), W, **options)
    assert cc.conv_grad_input(dy, w, **options).shape == x.shape
    assert cc.conv_grad_weight(x, dy, **options).shape == w.shape


def test_out_shows_the_shape():
    x, w, dy = operands(X, W, stride=2)
    assert_close(
        cc.conv_grad_input(dy, w, stride=2, out=np.empty_like(x)),
        expected("grad_input", x, w, dy, stride=2),
    )


def test_lists_and_numpy_integers_are_options_too(device):
    _, w, dy = map(device.put, operands(X, W, stride=2, padding=((1, 2), 0)))
    clean = cc.conv_grad_input(dy, w, X, stride=(2, 2), padding=((1, 2), 0))
    loose = cc.conv_grad_input(
        dy,
        w,
        list(np.array(X)),
        stride=np.array([2, 2]),
        padding=[[np.int8(1), 2], 0],
        groups=np.int64(1),
        flip=np.False_,
    )
    np.testing.assert_array_equal(device.get(loose), device.get(clean))
