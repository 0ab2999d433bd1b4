"""The FFT engine's own transforms: every kind of pass, the products, and the contract on them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime
from cupyconv.raw_kernels.spectral import passes, product, tiling

from support import (
    BFLOAT16,
    PASSES,
    SEEDS,
    arguments,
    assert_close,
    assert_close_to_terms,
    assert_close_where_finite,
    call,
    channels_last_view,
    compare,
    expected,
    operands,
    planned,
)

pytestmark = pytest.mark.one_in(2)

SINGLE = {  # one channel: x, w
    "signal": ((2, 1, 20_000), (1, 1, 2100)),
    "image": ((2, 1, 150, 170), (1, 1, 41, 50)),
    "volume": ((2, 1, 30, 33, 41), (1, 1, 9, 12, 11)),
}


@pytest.fixture(params=[1, 2], ids=["one pass", "two passes"])
def each_fused(request, fused_passes):
    fused_passes(request.param)
    return request.param


def kernels(plan):
    return [step.kernel.name for step in plan.candidate.launches]


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_random_geometry(device, fused_passes, seed):
    fused_passes(1 + seed % 2)
    rng = np.random.default_rng(seed)
    rank, groups = seed // 2 % 3 + 1, int(rng.choice([1, 1, 2]))
    taps = rng.integers(3, [900, 30, 10][rank - 1], rank)
    stride, dilation = rng.choice([1] * 7 + [2, 3], (2, rank))
    sizes = (taps - 1) * dilation + rng.integers(8, [9000, 120, 24][rank - 1], rank)
    channels, filters = rng.choice([1, 1, 2, 3], 2)
    options = {"stride": stride, "dilation": dilation, "groups": groups, "flip": seed % 4 < 2}
    options["padding"] = rng.integers(0, taps + 1, (2, rank)).T
    options["boundary"] = rng.choice(["constant"] * 4 + ["reflect", "symmetric", "edge", "wrap"])
    shapes = (rng.integers(1, 3), groups * channels, *sizes), (groups * filters, channels, *taps)
    arrays = operands(*shapes, rng.choice(["f4", "f4", "f8", "c8", "c16", "f2"]), seed, **options)
    direction = rng.choice(PASSES)
    result = call(direction, *map(device.put, arrays), algo="fft", **options)
    assert_close_to_terms([device.get(result)], direction, arrays, **options)


@pytest.mark.parametrize("name", SINGLE)
def test_one_term_takes_one_kernel_or_three(device, each_fused, name):
    x, w, _ = map(device.put, operands(*SINGLE[name]))
    plan = cc.plan(cc.conv, x, w, padding="same", algo="fft")
    assert kernels(plan).count("fft_transform") == {1: 1 + 1, 2: 2 + 3}[each_fused]
    compare(device, "fft", *SINGLE[name], passes=["forward"], padding="same")


@pytest.mark.parametrize("name", SINGLE)
def test_each_sample_keeps_its_accuracy_at_any_scale(device, each_fused, name):
    """Parts of the second sample lie at other scales, or are empty, so blocks disagree."""
    x, w, dy = operands(*SINGLE[name], padding="same")
    x[0] *= 1e-29
    x[1] *= np.resize(np.float32([1e36, 1, 0, 1e30, 1e-30]), x.shape[2]).reshape(
        -1, *[1] * (x.ndim - 3)
    )
    w *= np.float32(1e-3)
    y = cc.conv(device.put(x), device.put(w), padding="same", algo="fft")
    assert_close(device.get(y), expected("forward", x, w, dy, padding="same"))


@pytest.mark.parametrize("name", SINGLE)
def test_non_finite_values_stay_local_under_alpha_and_beta(device, each_fused, name):
    x, w, dy = operands(*SINGLE[name], padding="same")
    x.flat[[5, x.size // 4, x.size // 4 + 3, -1]] = np.nan, np.inf, -np.inf, np.inf
    out, bias = device.put(dy), np.float32([0.5])
    arrays = map(device.put, (x, w, bias))
    cc.conv(*arrays, padding="same", algo="fft", out=out, alpha=-2, beta=3)
    wanted = -2 * (expected("forward", x, w, dy, padding="same") + bias) + 3 * dy
    assert 0 < np.isinf(wanted).sum() < (~np.isfinite(wanted)).sum() < wanted.size / 2
    assert_close_where_finite(device.get(out), wanted)


@pytest.mark.parametrize("channels", [1, 3])
def test_rows_take_turns_under_a_limit(device, fused_passes, channels):
    fused_passes(2)
    x, w, dy = operands((5, channels, 150, 170), (2, channels, 41, 50))
    x[3] *= 1e30
    wanted = expected("forward", x, w, dy)
    x[4, 0, 70, 70] = wanted[4, :, 70 - 40 : 71, 70 - 49 : 71] = np.nan
    plan = cc.plan(cc.conv, device.put(x), device.put(w), algo="fft", workspace_limit=1_200_000)
    assert "fused" in repr(plan)
    assert "pieces" in repr(plan)
    assert plan.workspace <= 1_200_000
    result = device.get(plan(device.put(x), device.put(w)))
    assert_close_where_finite(result, wanted)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_a_periodic_axis_needs_no_overlap(device, monkeypatch, fft_route, dtype):
    """Except the one axis that real data is folded along."""
    every = tiling.cuts

    def periodic(c, axis, *args, **named):
        cuts = every(c, axis, *args, **named)
        wrapping = [cut for cut in cuts if cut.size < cut.span]
        return cuts if dtype == "f4" and axis is c.axes[0] else wrapping

    monkeypatch.setattr(tiling, "cuts", periodic)
    options = {"padding": "same", "boundary": "wrap"}
    arrays = operands((2, 1, 16, 16, 16), (1, 1, 7, 5, 8), dtype, **options)
    arrays[0][1, 0, 0, 1, 15] = arrays[2][1, 0, 15, 0, 0] = np.nan
    on_device = [device.put(array) for array in arrays]
    for direction in PASSES[:2]:
        plan = cc.plan(*arguments(direction, *on_device), algo="fft", **options)
        assert "x 16 x 16" in plan.candidate.method
        assert ("cuFFT" in plan.candidate.method) == (fft_route == "cufft")
        result = device.get(call(direction, *on_device, algo="fft", **options))
        wanted = expected(direction, *arrays, **options)
        np.testing.assert_array_equal(np.isnan(result), np.isnan(wanted))
        assert_close(np.nan_to_num(result), np.nan_to_num(wanted))


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [("f4", {}, None), ("f8", {}, None), (BFLOAT16, {}, None), ("f4", {"precision": "tf32"}, 1e-3)],
    ids=["float32", "float64", "bfloat16", "tf32"],
)
def test_product_on_tensor_cores(device, monkeypatch, fused_passes, dtype, options, tolerance):
    """Rows, columns and terms all end part of the way through a block."""
    fused_passes(1)
    monkeypatch.setattr(product, "PLAIN_RATE", 1.0)
    shapes = (35, 2 * 11, 500), (2 * 19, 11, 65)
    x, w, _ = map(device.put, operands(*shapes, dtype, groups=2))
    assert "fft_tensor_product" in kernels(cc.plan(cc.conv, x, w, groups=2, algo="fft", **options))
    compare(device, "fft", *shapes, np.dtype(dtype), ["forward"], tolerance, groups=2, **options)


@pytest.mark.parametrize("values", [(0.1, 0.7), (1.9, 1.0004883), (0.3, 0.3)], ids=str)
@pytest.mark.one_in(3)
def test_many_equal_terms_on_tensor_cores(device, monkeypatch, fused_passes, values):
    fused_passes(1)
    monkeypatch.setattr(product, "PLAIN_RATE", 1.0)
    x, w = np.full((2, 600, 16, 32), values[0], "f4"), np.full((2, 600, 9, 9), values[1], "f4")
    y = device.get(cc.conv(device.put(x), device.put(w), algo="fft"))
    assert_close(y, np.full(y.shape, 600 * 81 * float(x.max()) * float(w.max())))


@pytest.mark.parametrize("direction", PASSES)
def test_channels_last_passes_through_a_copy(device, monkeypatch, fused_passes, direction):
    fused_passes(1)
    monkeypatch.setattr("cupyconv.raw_kernels.spectral.cost.STRIDED_LOAD", 1.0)
    monkeypatch.setattr("cupyconv.raw_kernels.spectral.cost.STRIDED_STORE", 1.0)
    arrays = operands((2, 6, 25, 29), (10, 3, 9, 8), groups=2)
    x, dy = (channels_last_view(device, array) for array in arrays[::2])
    function, *args = arguments(direction, x, device.put(arrays[1]), dy)
    plan = cc.plan(function, *args, groups=2, algo="fft")
    assert kernels(plan).count("relayout") == 2
    wanted = expected(direction, *arrays, groups=2)
    assert_close(device.get(plan(*args[:2])), wanted, per_sample=direction != "grad_weight")


@pytest.mark.parametrize("radices", [(3, 5, 18), (7, 9, 6), (10, 12, 14), (2, 20, 8)], ids=str)
def test_each_radix(device, monkeypatch, fused_passes, radices):
    fused_passes(1)
    monkeypatch.setattr(passes, "SIZES", [1, *sorted(radices)])
    shapes = (1, 1, *radices), (1, 1, *radices[:2], radices[2] - 1)
    x, w, _ = map(device.put, operands(*shapes, "c8"))
    method = cc.plan(cc.conv, x, w, algo="fft").candidate.method
    assert method.endswith("fused transforms of " + " x ".join(map(str, radices)))
    compare(device, "fft", *shapes, "c8", ["forward", "grad_input"])


def test_a_large_volume_needs_little_scratch():
    shapes = (1, 1, 200, 1024, 1024), (1, 1, 63, 63, 63)
    for limit in (None, 512 << 20):
        candidate = planned("conv", *shapes, padding="same", workspace_limit=limit)
        assert "fused" in candidate.method
        assert candidate.planned_bytes <= (limit or 1.5 * 2**30)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 1, 3_000_001), (1, 1, 70_001)),
        ((1, 1, 1500, 1701), (1, 1, 201, 150)),
        ((1, 1, 90, 141, 130), (2, 1, 31, 40, 33)),
    ],
    ids=["signal", "image", "volume"],
)
def test_large_filters(device, shapes, dtype):
    compare(device, "auto", *shapes, dtype, PASSES[:2], padding="same")


@pytest.mark.gpu
def test_streams_and_graphs_give_the_serial_bits(device, each_fused):
    cp = runtime.cupy
    x, w, _ = map(device.put, operands((4, 1, 700, 800), (1, 1, 41, 50)))
    inputs = [x * 1e10**power for power in range(4)]
    inputs[1][0, 0, 5, 5] = np.nan
    serial = [cc.conv(data, w, algo="fft").get().tobytes() for data in inputs]

    def work(data):
        with cp.cuda.Stream(non_blocking=True):
            return {y.get().tobytes() for y in [cc.conv(data, w, algo="fft") for _ in range(8)]}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, inputs)) == [{bits} for bits in serial]

    with cp.cuda.Stream(non_blocking=True) as stream:
        out = cc.conv(x, w, algo="fft")
        stream.begin_capture()
        cc.conv(x, w, algo="fft", out=out)
        graph = stream.end_capture()
        for data, bits in zip(inputs, serial, strict=True):
            x[...] = data
            graph.launch()
            assert out.get().tobytes() == bits
