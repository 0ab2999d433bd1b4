"""The FFT engine on both routes: pieces, scaling, non-finite values, and when auto takes it."""

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime
from cupyconv.candidate import Call

from support import (
    PASSES,
    SEEDS,
    arguments,
    assert_close,
    assert_close_to_terms,
    call,
    channels_last_view,
    compare,
    draw,
    expected,
    operands,
    planned,
)

pytestmark = pytest.mark.one_in(2)


def plan_of(direction, *arrays, **options):
    return cc.plan(*arguments(direction, *arrays), algo="fft", **options)


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_random_geometry(device, on_cufft, seed):
    """Every other case has too little scratch for one piece."""
    rng = np.random.default_rng(seed)
    x_shape, w_shape, options = draw(rng)
    direction = PASSES[seed % 3]
    arrays = operands(x_shape, w_shape, rng.choice(["f4", "f4", "f4", "f8", "c8"]), seed, **options)
    on_device = [channels_last_view(device, a) if seed % 5 == 0 else device.put(a) for a in arrays]
    roomy = plan_of(direction, *on_device, **options)
    sizes = roomy.candidate.scratch
    limit = sum(sizes[:5]) // 4 + 4096 + 8 * sum(sizes[5:]) if seed % 2 else None
    result = call(direction, *on_device, algo="fft", workspace_limit=limit, **options)
    assert_close_to_terms([device.get(result)], direction, arrays, **options)


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("options", [{"padding": 4}, {"stride": 2, "dilation": (3, 1)}], ids=str)
def test_pieces_keep_the_limit_and_apply_alpha_and_beta(device, on_cufft, direction, options):
    arrays = operands((2, 2, 70, 61), (3, 2, 7, 9), **options)
    on_device = [device.put(array) for array in arrays]
    wanted = expected(direction, *arrays, **options)
    plan = plan_of(direction, *on_device, workspace_limit=40_000, **options)
    assert "pieces" in repr(plan)
    assert plan.workspace <= 40_000
    out = device.put(np.ones(wanted.shape, "f4"))
    call(
        direction,
        *on_device,
        algo="fft",
        workspace_limit=40_000,
        out=out,
        alpha=2,
        beta=3,
        **options,
    )
    assert_close(device.get(out), 2 * wanted + 3, per_sample=direction != "grad_weight")


def test_depthwise_channels_last(device, fft_route):
    compare(device, "fft", (2, 20, 17, 5), (5, 9, 8, 1), groups=5, channels_last=True, padding=3)


def test_too_little_scratch_is_refused(device):
    x, w, _ = map(device.put, operands((2, 2, 70, 61), (3, 2, 7, 9)))
    with pytest.raises(
        ValueError, match=r"needs \d+ bytes of scratch, but workspace_limit is 10\."
    ):
        cc.conv(x, w, algo="fft", workspace_limit=10)


def test_a_large_filter_stays_under_the_limit():
    shapes = (1, 1, 19, 1024, 1024), (1, 1, 16, 32, 32)
    for limit in (2**34, 2**27):
        candidate = planned("conv", *shapes, padding="same", workspace_limit=limit)
        assert (candidate.algo, candidate.planned_bytes <= limit) == ("fft", True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_transforms_get_a_work_area_from_the_call(device, on_cufft, dtype):
    shapes = (2, 1, 700_000), (1, 1, 300_000)
    x, w, _ = map(device.put, operands(*shapes, dtype))
    plan = cc.plan(cc.conv, x, w, algo="fft")
    pool = runtime.cupy.cuda.MemoryPool()
    with runtime.cupy.cuda.using_allocator(pool.malloc):
        assert sum(plan.candidate.scratch) < plan.workspace <= plan.candidate.planned_bytes
        assert pool.total_bytes() == 0
    compare(device, "fft", *shapes, dtype)

    inputs = [x * 2**power for power in range(4)]
    runtime.cupy.cuda.Device().synchronize()
    streams, results = [runtime.cupy.cuda.Stream(non_blocking=True) for _ in inputs], []
    for stream, data in zip(streams * 5, inputs * 5, strict=True):
        with stream:
            results.append(plan(data, w))
    runtime.cupy.cuda.Device().synchronize()
    assert all((y == plan(data, w)).all() for y, data in zip(results, inputs * 5, strict=True))


@pytest.mark.parametrize("shape", [(6,), (15,), (38,), (5, 9), (3, 7, 11)], ids=str)
@pytest.mark.parametrize("huge", [1e7, 1e32])
def test_a_huge_sample_spares_its_batch_mates(device, on_cufft, shape, huge):
    x, w, dy = operands((5, 1, *shape), (1, 1, *[2] * len(shape)))
    x *= np.array([huge, 1 / huge, 1, huge, 1], "f4").reshape(-1, *[1] * (x.ndim - 1))
    y = device.get(cc.conv(device.put(x), device.put(w), algo="fft"))
    for got, wanted in zip(y, expected("forward", x, w, dy, algo="direct"), strict=True):
        assert_close(got, wanted, per_sample=False)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_sample_reaches_as_many_outputs_as_there_are_taps(device, fft_route, bad):
    x, w = np.ones((1, 1, 1000), "f4"), np.ones((1, 1, 200), "f4")
    x[..., 100] = bad
    y = device.get(cc.conv(device.put(x), device.put(w), padding="same", algo="fft"))
    assert (~np.isfinite(y)).sum() == 200
    np.testing.assert_allclose(y, cc.conv(x, w, padding="same"), rtol=2e-6)


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.one_in(3)
def test_non_finite_values_in_either_operand(device, fft_route, direction, dtype):
    options = {"padding": (0, 3), "boundary": "wrap"}
    arrays = operands((3, 2, 9, 150), (4, 2, 2, 37), dtype, **options)
    x, w, dy = arrays
    x[0, 0, 0, 0], x[1, 1, 8, 149], dy[2, 3, 7, 60] = np.nan, -np.inf, np.inf
    w[0, 1, 1, 35] = np.inf if direction == "forward" else 1
    result = device.get(call(direction, *map(device.put, arrays), algo="fft", **options))
    wanted = expected(direction, *arrays, **options)
    finite = np.isfinite(wanted)
    assert 0 < finite.mean() < 1
    np.testing.assert_array_equal(np.isfinite(result), finite)
    if dtype == "f4":
        np.testing.assert_array_equal(result[~finite], wanted[~finite])
    assert_close(np.where(finite, result, 0), np.where(finite, wanted, 0), per_sample=False)


def test_auto_takes_fft_only_for_large_filters():
    assert planned("conv", (1, 1, 3000, 2000), (1, 1, 45, 51)).algo == "fft"
    assert planned("conv_grad_weight", (4, 24, 9000), (4, 24, 8500)).algo == "fft"
    assert planned("conv", (32, 32, 200, 200), (32, 32, 7, 7)).algo == "fft"
    assert planned("conv", (32, 32, 200, 200), (32, 32, 5, 9)).algo == "gemm"
    assert planned("conv", (16, 256, 30, 30, 30), (256, 256, 3, 3, 3)).algo == "gemm"
    assert planned("conv", (1, 1, 3000, 2000), (1, 1, 45, 51), dtype="i4").algo == "direct"


def test_new_image_sizes_reuse_a_handful_of_kernels():
    kernels, transforms = set(), set()
    for height, width in np.random.default_rng(0).integers(400, 601, (100, 2)).tolist():
        for step in planned("conv", (1, 1, height, width), (1, 1, 41, 41), algo="fft").launches:
            if isinstance(step, Call):
                transforms |= set(step.job.shape)
            else:
                kernels.add(step.kernel)
    assert len(kernels) <= 12
    assert len(transforms) <= 16
