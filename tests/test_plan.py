"""cc.plan, the caches, and what the planner decides for large problems."""

import math

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime

import host
from support import assert_close, channels_last_view, each_pass, operands, planned, shapes_for

X, W = (2, 16, 8, 12), (32, 16, 3, 3)


def test_plan_explains_and_runs(device):
    x, w, _ = operands(X, W)
    plan = cc.plan(cc.conv, device.put(x), device.put(w), stride=2, algo="gemm", alpha=2)
    assert (plan.algo, plan.shape, plan.dtype) == ("gemm", (2, 32, 3, 5), "f4")
    for part in (
        "conv(x (2, 16, 8, 12) float32",
        "stride=(2, 2)",
        "_correlate",
        f"{plan.workspace:,} bytes",
    ):
        assert part in str(plan)
    wanted = cc.conv(x.astype("f8"), w, stride=2)
    assert_close(device.get(plan(device.put(x), device.put(w))), 2 * wanted)
    cc.clear_caches()
    assert_close(device.get(plan(channels_last_view(device, x), device.put(w), alpha=1)), wanted)


def test_every_call_can_be_planned():
    x, w, dy = operands(X, W, stride=2)
    bias = np.arange(16, dtype="f4")
    for function, args, extra, options in (
        (cc.conv_grad_input, (dy, w), (X,), {}),
        (cc.conv_grad_weight, (x, dy), (), {"w_shape": list(W)}),
        (cc.conv_transpose, (dy, w, bias), (), {"output_padding": 1}),
    ):
        plan = cc.plan(function, *args, *extra, stride=2, **options)
        np.testing.assert_array_equal(plan(*args), function(*args, *extra, stride=2, **options))


def test_plan_refuses_other_operands():
    x, w, y = operands(X, W)
    with pytest.raises(ValueError, match="Make a new plan"):
        cc.plan(cc.conv, x, w)(x[:1], w)
    with pytest.raises(ValueError, match="Make a new plan"):
        cc.plan(cc.conv, x, w, np.ones(32, "f4"))(x, w)
    with pytest.raises(ValueError, match="Pass out"):
        cc.plan(cc.conv, x, w, out=y)(x, w)
    with pytest.raises(TypeError, match="one of cupyconv's calls"):
        cc.plan(np.convolve, x, w)


def test_tuning_leaves_out_alone(device):
    x, w, y = operands(X, W)
    out = device.put(y)[::-1]
    plan = cc.plan(cc.conv, device.put(x), device.put(w), out=out, beta=1, tune=True)
    np.testing.assert_array_equal(device.get(out), y[::-1])
    plan(device.put(x), device.put(w), out=out)
    assert_close(device.get(out), cc.conv(x.astype("f8"), w) + y[::-1])


def test_tuning_is_remembered_for_tuned_plans_alone(device, monkeypatch):
    x, w, _ = map(device.put, operands(X, W))
    timed = []

    def ever_quicker(work):
        timed.append(work)
        return -len(timed)

    monkeypatch.setattr(runtime, "seconds", ever_quicker)
    cc.clear_caches()
    plain, tuned = cc.plan(cc.conv, x, w), cc.plan(cc.conv, x, w, tune=True)
    trials = len(timed)
    assert tuned.candidate != plain.candidate == cc.plan(cc.conv, x, w).candidate
    assert cc.plan(cc.conv, x, w, tune=True).candidate == tuned.candidate
    assert len(timed) == trials
    cc.clear_caches()
    cc.plan(cc.conv, x, w, tune=True)
    assert len(timed) == 2 * trials


def test_auto_takes_gemm_for_layers_and_one_launch_for_tiny_calls():
    assert planned("conv", (2, 48, 30, 40, 50), (96, 48, 3, 3, 3)).algo == "gemm"
    assert planned("conv_grad_weight", (2, 48, 30, 40, 50), (2, 96, 28, 38, 48)).algo == "gemm"
    assert len(planned("conv", (2, 3, 7, 7), (4, 3, 3, 3)).launches) == 1
    assert (
        len(planned("conv_grad_input", (2, 4, 3, 3), (4, 3, 3, 3), (2, 3, 7, 7), stride=2).launches)
        == 1
    )


@pytest.mark.parametrize("arch", host.CARDS)
def test_gemm_has_a_cut_for_every_shape(arch):
    rng = np.random.default_rng(arch)
    for _ in range(150):
        rank = rng.integers(1, 4)
        outputs = rng.choice([1, 2, 3, 5, 7, 9, 15, 17, 31, 33, 127, 1001], rank)
        taps = rng.choice([1, 2, 3, 5, 11, 129], rank)
        stride, dilation = rng.choice([1, 1, 1, 2, 3, 17], (2, rank))
        batch, channels, filters = rng.choice([1, 3, 17, 64, 200], 3).tolist()
        x, w, y = shapes_for(batch, channels, filters, outputs, taps, stride, dilation)
        if math.prod(x) > 2**33 or math.prod(y) > 2**33 or math.prod(w) > 2**24:
            continue
        dtype = rng.choice(["f2", "f4", "f8", "c16"])
        options = {"stride": stride, "dilation": dilation, "dtype": dtype, "algo": "gemm"}
        for args in each_pass(x, w, y):
            for launch in planned(*args, card=host.CARDS[arch], **options).launches:
                assert 0 < launch.blocks < 2**31
                assert launch.kernel.shared_bytes < host.CARDS[arch].shared_per_multiprocessor


@pytest.mark.parametrize("name", ["conv", "conv_grad_weight"])
def test_new_image_sizes_reuse_a_handful_of_kernels(name):
    kernels = set()
    for height, width in np.random.default_rng(0).integers(400, 601, (200, 2)).tolist():
        second = (64, 32, 3, 3) if name == "conv" else (1, 64, height, width)
        launches = planned(name, (1, 32, height, width), second, padding=1).launches
        kernels |= {launch.kernel for launch in launches}
    assert len(kernels) <= 6


def test_new_volume_sizes_reuse_a_handful_of_kernels():
    kernels = set()
    for size in np.random.default_rng(0).integers(64, 129, (100, 3)).tolist():
        launches = planned(
            "conv", (2, 32, *size), (32, 32, 3, 3, 3), dtype="f2", padding=1
        ).launches
        kernels |= {launch.kernel for launch in launches}
    assert len(kernels) <= 10


def test_a_long_depthwise_weight_gradient_avoids_the_plain_loops():
    shape = (32, 80, 2005)
    chosen = planned("conv_grad_weight", shape, shape, (80, 1, 3), padding=1, groups=80)
    assert "plain loops" not in chosen.method
