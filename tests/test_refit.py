"""Sizes that borrow the choice made for a typical problem; see raw_kernels/typical.py."""

import math

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import fft, planner
from cupyconv.raw_kernels import typical

from support import (
    BFLOAT16,
    PASSES,
    assert_close_to_terms,
    call,
    channels_last_view,
    offered,
    operands,
    planned,
)


@pytest.fixture
def refits(monkeypatch):
    """Has the planner keep every refit, however slow, and lists them."""
    found, choose = [], planner._typical_choice

    def spying(*key):
        like, near = choose(*key)

        def refit(c):
            found.append(like.refit(c))
            return found[-1]

        return like._replace(refit=refit), near

    monkeypatch.setattr(planner, "_typical_choice", spying)
    monkeypatch.setattr(typical, "scaled", lambda *args: math.inf)
    return found


# Each row is an engine, the shapes of x and w, a type, whether channels come last, and options.
CASES = [
    ("gemm", (1, 16, 37, 44), (24, 16, 3, 3), BFLOAT16, False, {"padding": 1}),
    ("gemm", (11, 16, 9, 76), (16, 16, 3, 3), "f4", False, {"padding": 1, "stride": 2}),
    ("gemm", (1, 16, 43, 35), (16, 16, 3, 1), "f8", True, {"dilation": 3}),
    ("direct", (1, 2, 41, 52), (4, 2, 3, 5), "f4", False, {"padding": 2}),
    ("direct", (9, 8, 39, 37), (8, 1, 3, 3), "f2", True, {"groups": 8}),
    ("direct", (1, 24, 35, 46), (2, 24, 3, 3), BFLOAT16, False, {"padding": 1}),
    ("fft", (1, 1, 83, 117), (1, 1, 7, 9), "f4", False, {"padding": 3}),
    ("fft", (10, 2, 270, 275), (3, 2, 5, 5), "f4", True, {"stride": 2}),
]


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("engine", "x_shape", "w_shape", "dtype", "last", "options"), CASES)
@pytest.mark.one_in(3)
def test_a_refit_is_right(
    request, device, refits, engine, x_shape, w_shape, dtype, last, options, direction
):
    if engine == "direct":
        request.getfixturevalue("tuned_device")
    else:
        request.getfixturevalue("only_engine")(engine)
    arrays = operands(x_shape, w_shape, dtype, **options)
    placed = [channels_last_view(device, a) if last else device.put(a) for a in arrays]
    result = device.get(call(direction, *placed, **options))
    assert any(refits)
    assert_close_to_terms([result], direction, arrays, **options)


def test_an_overdue_refit_yields_to_any_method():
    """The typical problem's band suits this badly, and so does every other band."""
    call = "conv_grad_input", (2, 16, 60, 36, 44), (16, 1, 3, 5, 5), (2, 1, 62, 40, 48)
    best = offered(*call, precision="tf32")[0]
    assert planned(*call, precision="tf32").seconds < 1.2 * best.seconds


def test_a_refit_yields_to_an_engine_that_overtakes_it():
    """gemm wins the typical problem, whose rows of 63 outputs fill its tiles. These have 75."""
    call = "conv", (16, 16, 86, 85), (16, 16, 11, 11)
    assert planned("conv", (16, 16, 74, 73), call[2], precision="tf32").algo == "gemm"
    assert planned(*call, precision="tf32").algo == "fft"


@pytest.mark.parametrize(
    ("least", "most", "w_shape"),
    [(300, 500, (1, 1, 15, 15, 15)), (45, 120, (24, 8, 11, 11, 11))],
    ids=["long calls", "several channels"],
)
def test_stock_transforms_are_never_far_from_the_best(least, most, w_shape):
    for size in np.random.default_rng(0).integers(least, most, (12, 3)).tolist():
        call = "conv", (1, w_shape[1], *size), w_shape
        assert planned(*call).seconds < 1.4 * offered(*call)[0].seconds


@pytest.mark.parametrize(("channels", "filters", "side"), [(32, 48, 3), (2, 8, 5), (1, 1, 61)])
def test_a_choice_does_not_depend_on_earlier_ones(channels, filters, side):
    def launches(size):
        return planned("conv", (2, channels, *size), (filters, channels, side, side)).launches

    sizes = np.random.default_rng(0).integers(900, 1300, (12, 2)).tolist()
    in_a_row = list(map(launches, sizes))
    for size, earlier in zip(sizes[-3:], in_a_row[-3:], strict=True):
        cc.clear_caches()
        assert launches(size) == earlier


@pytest.mark.parametrize(
    ("least", "most", "taps", "dtype", "kernels"),
    [
        (1500, 2900, (63, 63), "f4", 10),
        (150, 300, (15, 15, 15), "f4", 30),
        (1000, 3000, (5, 5), BFLOAT16, 16),
    ],
    ids=["images on FFT", "volumes on FFT", "rows of each alignment"],
)
def test_a_stream_shares_its_kernels(least, most, taps, dtype, kernels):
    found = set()
    for size in np.random.default_rng(0).integers(least, most, (60, len(taps))).tolist():
        launches = planned(
            "conv", (1, 1, *size), (1, 1, *taps), dtype=dtype, padding="same"
        ).launches
        found |= {launch.kernel for launch in launches}
    assert len(found) <= kernels


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("sides", [(35, 41, 37), (9, 70, 45), (77, 135)], ids=str)
def test_stock_transforms_are_right(monkeypatch, device, fused_passes, refits, sides, direction):
    fused_passes(2)
    monkeypatch.setattr(fft, "SLACK", 0)  # so that no tile suits all sizes
    arrays = operands((1, 1, *sides), (1, 1, *(7, 12, 11)[-len(sides) :]), "f4", padding=3)
    result = device.get(call(direction, *map(device.put, arrays), algo="fft", padding=3))
    assert any(refits)
    assert_close_to_terms([result], direction, arrays, padding=3)
