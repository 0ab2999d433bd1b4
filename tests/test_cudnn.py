"""The descriptor API, the copies around cuDNN, and when auto takes it."""

import subprocess
import sys

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import dnn
from cupyconv.cudnn_engine.staging import MOST_TERMS
from cupyconv.libraries import cudnn

from support import (
    BFLOAT16,
    PASSES,
    SEEDS,
    assert_close,
    assert_close_to_terms,
    call,
    channels_last_view,
    compare,
    draw,
    each_pass,
    expected,
    offered,
    operands,
    planned,
)

LAYER = (8, 128, 16, 28, 28), (128, 128, 3, 3, 3)


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_random_geometry(device, any_cudnn, seed):
    rng = np.random.default_rng(seed)
    x_shape, w_shape, options = draw(rng)
    if not device.real:  # the stand-in sums directly
        x_shape, w_shape = (1, *x_shape[1:]), (options["groups"] * 2, *w_shape[1:])
    direction, dtype = PASSES[seed % 3], [BFLOAT16, "f2", "f4", "f4", "f8"][rng.integers(5)]
    arrays = operands(x_shape, w_shape, dtype, seed, **options)
    on_device = [
        channels_last_view(device, a) if rng.random() < 0.4 else device.put(a) for a in arrays
    ]
    result = call(direction, *on_device, algo="cudnn", **options)
    assert_close_to_terms([device.get(result)], direction, arrays, algo="cudnn", **options)


def test_unequal_padding(device, any_cudnn):
    """cuDNN 9.19 gets this weight gradient wrong if it is given the padding as it stands."""
    compare(device, "cudnn", (2, 8, 12, 8), (16, 8, 1, 5), stride=5, padding=((1, 0), (0, 2)))
    compare(device, "cudnn", (2, 8, 2), (16, 8, 1), stride=100, padding=[(9, 0)])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (0.5, 0.75), (-1, 0)])
def test_convolution_by_descriptor(device, any_cudnn, rank, alpha, beta):
    options = {"stride": 2, "padding": [1] * rank, "groups": 2, "flip": True}
    descriptor = dnn.ConvDescriptor(**options)
    arrays = operands((2, 4, *[6] * rank), (6, 2, *[3] * rank), **options)
    assert descriptor.output_shape(list(arrays[0].shape), arrays[1].shape) == arrays[2].shape
    x, w, dy = map(device.put, arrays)
    calls = [(dnn.conv, x, w), (dnn.conv_grad_input, dy, w), (dnn.conv_grad_weight, x, dy)]
    for direction, (function, first, second) in zip(PASSES, calls, strict=True):
        wanted = expected(direction, *arrays, **options)
        out = device.put(np.full(wanted.shape, 1 if beta else np.nan, "f4"))
        assert function(first, second, descriptor, out=out, alpha=alpha, beta=beta) is out
        assert_close(device.get(out), alpha * wanted + beta, per_sample=False)
    assert dnn.conv_grad_input(dy, w, descriptor, x_shape=x.shape).shape == x.shape
    assert dnn.conv_grad_weight(x, dy, descriptor, w_shape=w.shape).shape == w.shape


@pytest.mark.parametrize("mode", ["max", "average_exc_pad"])
def test_pooling_by_descriptor(device, any_cudnn, mode):
    descriptor, options = (
        dnn.PoolDescriptor([3, 2], 2, 1, mode),
        {"stride": 2, "padding": 1, "mode": mode},
    )
    x = np.random.default_rng(0).random((2, 3, 7, 8), "f4")
    y = cc.pool(x, (3, 2), **options)
    assert descriptor.output_shape(x.shape) == y.shape
    for put, get in ((np.copy, np.copy), (device.put, device.get)):
        assert_close(get(dnn.pool(put(x), descriptor, put(y), 2, 3)), 5 * y)
        dx = dnn.pool_grad(put(x), put(y), descriptor, out=put(x), alpha=2, beta=3)
        assert_close(get(dx), 2 * cc.pool_grad(x, y, (3, 2), **options) + 3 * x)


def test_descriptors_are_checked_values():
    assert {dnn.ConvDescriptor([2, np.int8(1)])} == {dnn.ConvDescriptor((2, 1))}
    with pytest.raises(ValueError, match="stride must be at least 1"):
        dnn.ConvDescriptor(stride=0)
    with pytest.raises(ValueError, match="mode must be one of"):
        dnn.PoolDescriptor(2, mode="median")
    with pytest.raises(ValueError, match="the filter spans 5 cells"):
        dnn.ConvDescriptor().output_shape((1, 1, 4), (1, 1, 5))
    with pytest.raises(TypeError, match="must be a ConvDescriptor"):
        dnn.conv(np.ones((1, 1, 4)), np.ones((1, 1, 2)), dnn.PoolDescriptor(2))


def test_alpha_brings_a_float16_sum_back_into_range(device, any_cudnn):
    x = device.put(np.full((1, 32, 64, 64), 8, "f2"))
    for algo in ("cudnn", "auto"):
        assert (device.get(cc.conv_grad_weight(x, x, alpha=2**-12, algo=algo)) == 64).all()


@pytest.mark.cudnn
def test_version():
    assert dnn.available()
    assert 90000 <= dnn.version() < 100000


def test_without_cudnn_the_error_gives_the_install_command():
    code = "import sys; sys.modules['cudnn'] = None; from cupyconv import dnn\n"
    code += "print(dnn.available()); dnn.version()"
    done = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=False)
    assert done.stdout == "False\n"
    assert 'pip install "cupyconv[cudnn13]"' in done.stderr


def test_without_cudnn_everything_else_works(monkeypatch):
    monkeypatch.setattr(cudnn, "missing", lambda: f"needs cuDNN: {cudnn.INSTALL}")
    assert planned("conv", *LAYER, dtype=BFLOAT16).algo == "gemm"
    for args in (("conv", *LAYER), ("pool", LAYER[0], None, 2)):
        with pytest.raises(ValueError, match="pip install"):
            planned(*args, algo="cudnn")


def test_auto_takes_cudnn_only_where_it_keeps_the_contract(any_cudnn):
    x, w = LAYER
    assert planned("conv", x, (*w[:2], 1, 1, 1), dtype=BFLOAT16).algo == "cudnn"
    for options in ({"dtype": BFLOAT16}, {"precision": "tf32"}):
        assert "cudnn" in [each.algo for each in offered("conv", x, w, **options)]
    for candidates in (
        offered("conv", x, w),
        offered("conv", x, w, dtype="f8"),
        offered("conv", x, (256, 64, 3, 3, 3), dtype=BFLOAT16, groups=2),
        offered("conv", x, w, dtype=BFLOAT16, workspace_limit=2**24),
        offered("conv", (700, *x[1:]), w, dtype=BFLOAT16),
        offered("conv_grad_input", x, w, x, dtype="f2", padding=2, dilation=2),
        offered("conv_grad_weight", (64, 512, 112, 112), (64, 512, 110, 110), dtype=BFLOAT16),
    ):
        assert "cudnn" not in [each.algo for each in candidates]


def test_auto_keeps_many_taps_from_cudnns_older_kernels(any_cudnn):
    x, w, y = (1, 16, 24, 28, 256), (384, 4, 4, 4, 256), (1, 7, 11, 13, 384)
    options = {"dtype": BFLOAT16, "stride": 2, "channels_last": True}
    engines = [{c.algo for c in offered(*call, **options)} for call in each_pass(x, w, y)]
    # The input gradient has an eighth of the taps for each output.
    assert ["cudnn" in each for each in engines] == [False, True, False]
    # It still runs slower than the others, and so loses a near tie.
    near_tie = (1, 20, 28, 20, 64), (64, 4, 4, 4, 128), (1, 40, 56, 40, 128)
    assert planned("conv_grad_input", *near_tie, padding=1, **options).algo == "gemm"


def test_auto_gives_cudnn_plain_matrix_products(any_cudnn):
    def considers(x, w, **options):
        return "cudnn" in [c.algo for c in offered("conv", x, w, dtype=BFLOAT16, **options)]

    assert considers((16, 35, 35, 24), (144, 1, 1, 24), channels_last=True)
    assert considers((16, 24, 56, 56), (144, 24, 1, 1))
    assert not considers((16, 24, 56, 56), (144, 24, 3, 3))
    ragged, whole = ((16, 240, 148, width) for width in (149, 150))
    assert planned("conv", ragged, (192, 240, 1, 1), dtype=BFLOAT16).algo == "gemm"
    assert planned("conv", whole, (192, 240, 1, 1), dtype=BFLOAT16).algo == "cudnn"


def test_long_grouped_sums_run_in_float64(any_cudnn):
    """cuDNN splits this one too little to keep float16's bound on positive data."""
    x, w = (4, 96, 57, 60, 57), (96, 1, 7, 7, 7)
    options = {"dtype": "f2", "padding": 3, "groups": 96, "algo": "cudnn"}
    assert "float64" in planned("conv_grad_weight", x, x, w, **options).method


def test_what_cudnn_cannot_do_names_another_engine(any_cudnn):
    for args, options in (
        (((700, *LAYER[0][1:]), LAYER[1]), {}),
        (LAYER, {"dtype": "c8"}),
        (((1, 1, 5), (1, 1, 2)), {"stride": 2**31 - 1, "padding": 2**31 - 1}),
    ):
        with pytest.raises(ValueError, match="algo='direct' takes everything"):
            planned("conv", *args, algo="cudnn", **options)


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("dtype", "precision"), [("f2", "full"), (BFLOAT16, "full"), ("f4", "tf32"), ("f4", "full")]
)
@pytest.mark.parametrize(
    ("channels", "filters", "share"),
    [(512, 1056, 0.99), (128, 128, 8), (32, 32, 7.9), (32, 32, 19.8)],
)
def test_long_positive_sums(device, channels, filters, share, dtype, precision):
    """Sums just short of running in float64, unsplit and split, and one past that.

    All channels are alike, so that every weight has the same, easily checked, sum.
    """
    limit = MOST_TERMS["tf32" if precision == "tf32" else np.dtype(dtype).name]
    x_shape = (int(share * limit) // 400, channels, 20, 20)
    rng = np.random.default_rng(0)
    x, dy = (0.1 * rng.random((2, x_shape[0], 1, *x_shape[2:]))).astype(dtype)
    wide = [
        device.put(np.moveaxis(array, 1, -1)).repeat(count, axis=-1)
        for array, count in ((x, channels), (dy, filters))
    ]
    dw = cc.conv_grad_weight(*wide, channels_last=True, precision=precision, algo="cudnn")
    wanted = np.full(dw.shape, np.vdot(x.astype("f8"), dy.astype("f8")))
    tolerance = 1e-3 if precision == "tf32" else 2e-5 if dtype == "f4" else None
    assert_close(device.get(dw), wanted, tolerance)


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("direction", "x_shape", "w_shape", "dtype", "last"),
    [
        ("grad_weight", (16, 128, 24, 24), (128, 128, 5, 5), "f4", False),
        ("grad_weight", (2, 64, 24, 24), (128, 64, 7, 7), BFLOAT16, False),
        ("grad_weight", (32, 64, 36, 34), (64, 1, 3, 3), "f2", False),
        ("grad_weight", (16, 64, 144, 192), (96, 64, 1, 1), BFLOAT16, True),
        ("grad_input", (1, 32, 7, 7), (16384, 32, 1, 1), BFLOAT16, False),
        ("forward", (1, 2048, 14, 14), (24, 2048, 1, 1), "f2", False),
    ],
)
def test_inexact_engines_without_a_note_are_barred(
    device, direction, x_shape, w_shape, dtype, last
):
    """The heuristic puts one first for each of these. A 16-bit result may be rounded just once."""
    options = {"padding": "same", "groups": x_shape[1] // w_shape[1]}
    arrays = operands(x_shape, w_shape, dtype, **options)
    put = (lambda array: channels_last_view(device, array)) if last else device.put
    result = device.get(call(direction, *map(put, arrays), algo="cudnn", **options))
    # SciPy would take minutes, and gemm is checked against it elsewhere.
    wide = [put(array.astype("f8")) for array in arrays]
    wanted = device.get(call(direction, *wide, algo="gemm", **options))
    bound = {"float32": 2e-5, "float16": 2.5e-4, "bfloat16": 2e-3}[result.dtype.name]
    assert_close(result, wanted, bound, per_sample=False)


@pytest.mark.cudnn
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("direction", PASSES[:2])
def test_nan_stays_local_on_what_auto_gives_cudnn(device, direction, stride):
    options = {"stride": stride, "padding": 2}
    arrays = operands((3, 32, 21, 20), (96, 32, 5, 4), BFLOAT16, **options)
    for data in arrays[::2]:
        data[0, 0, 0, 0] = data[1, 31, 5, 5] = data[2, 7, -1, -1] = np.nan
    result = call(
        direction, *[channels_last_view(device, a) for a in arrays], algo="cudnn", **options
    )
    wanted = expected(direction, *arrays, **options)
    np.testing.assert_array_equal(np.isnan(device.get(result)), np.isnan(wanted))
