"""The direct engine's stencils and bands. Small problems go to the general kernel, so each test
here insists on one method."""

import math

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import planner
from cupyconv.raw_kernels import direct, parameters
from cupyconv.raw_kernels.direct import late_taps, relayout

import host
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
    each_pass,
    expected,
    operands,
    planned,
    shapes_for,
    widen,
)

pytestmark = pytest.mark.one_in(2)

METHODS = ("stencil", "band")
CASES = {
    "depthwise": ((2, 3, 9, 14, 16), (3, 1, 3, 3, 3), {"padding": 1, "groups": 3}),
    "large": ((2, 2, 28, 27), (2, 1, 13, 13), {"padding": 6, "groups": 2, "flip": True}),
    "stem": ((2, 3, 33, 40), (20, 3, 5, 5), {"padding": 2, "stride": 2}),
    "head": ((2, 40, 15, 32), (3, 40, 1, 1), {}),
    "dilated": ((2, 8, 24, 36), (8, 4, 3, 2), {"dilation": (2, 3), "padding": "same", "groups": 2}),
    "mirrored": ((3, 2, 700), (2, 2, 9), {"padding": (11,), "boundary": "reflect"}),
}


@pytest.fixture(params=METHODS)
def method(request, tuned_device, monkeypatch):
    for methods in ("CORRELATE", "WEIGHT_GRADIENT"):
        kept = tuple(m for m in getattr(direct, methods) if m.source[1].startswith(request.param))
        monkeypatch.setattr(direct, methods, kept)
    return request.param


def run(device, method, direction, arrays, **options):
    function, *args = arguments(direction, *arrays)
    plan = cc.plan(function, *args, **options)
    assert f"launch   {method}" in str(plan)
    return device.get(function(*args, **options))


def check(device, method, case, dtype="f4", place=None, passes=PASSES, **more):
    x_shape, w_shape, options = CASES[case] if isinstance(case, str) else case
    arrays = operands(x_shape, w_shape, dtype, **options)
    placed = [place(device, array) if place else device.put(array) for array in arrays]
    for direction in passes:
        result = run(device, method, direction, placed, **options, **more)
        wanted, tolerance = expected(direction, *arrays, **options), 1e-3 if more else None
        assert_close(result, wanted, tolerance, per_sample=direction != "grad_weight")


@pytest.mark.parametrize("case", CASES)
def test_geometries(device, method, case):
    check(device, method, case)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f8"])
def test_types(device, method, dtype):
    check(device, method, "depthwise" if dtype == "f2" else "stem", dtype)


@pytest.mark.parametrize("method", ["band"], indirect=True)
def test_tf32(device, method):
    check(device, method, "large", passes=PASSES[::2], precision="tf32")


@pytest.mark.parametrize("dtype", ["c8", "i2"])
@pytest.mark.parametrize("method", ["stencil"], indirect=True)
def test_complex_and_integers(device, method, dtype):
    check(device, method, "dilated", dtype)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (((2, 24, 14, 18), (24, 1, 3, 5), {"padding": 2, "groups": 24}), BFLOAT16),
        (((2, 8, 8, 9, 16), (12, 4, 3, 3, 3), {"padding": 1, "groups": 2}), "f2"),
        ("stem", "f4"),
        (((2, 8, 14, 24), (16, 8, 3, 3), {"padding": 1}), BFLOAT16),
    ],
    ids=["depthwise", "groups", "stem", "octets"],
)
def test_channels_last(device, method, case, dtype):
    check(device, method, case, dtype, channels_last_view)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (((2, 3, 20, 40), (5, 3, 3, 3), {"padding": 1, "boundary": "reflect"}), "f2"),
        (((2, 3, 21, 37), (3, 1, 5, 4), {"padding": 2, "groups": 3}), "f4"),
    ],
    ids=["channels", "groups"],
)
def test_colours_that_come_last(device, method, case, dtype):
    check(device, method, case, dtype, channels_last_view, PASSES[::2])


def test_large_depthwise_filters_copy_channels_last_data(tuned_device, monkeypatch):
    copies = relayout.channels_first
    monkeypatch.setattr(relayout, "channels_first", lambda *a: copies(*a)._replace(seconds=-1))
    case = (2, 36, 15, 21), (36, 1, 9, 9), {"padding": 3, "groups": 36}
    check(tuned_device, "relayout", case, BFLOAT16, channels_last_view, PASSES[2:])


@pytest.fixture
def taps_added_afterwards(monkeypatch):
    late = late_taps.added_afterwards
    monkeypatch.setattr(late_taps, "added_afterwards", lambda *a: late(*a)._replace(seconds=-1))


def test_late_taps_of_an_input_gradient(device, method, taps_added_afterwards):
    options = {"padding": 2, "stride": 2}
    x, w, dy = operands((2, 2, 22, 31), (30, 2, 4, 5), **options)
    dy.flat[[0, 333, -1]] = np.inf, np.nan, -np.inf
    result = run(device, method, "grad_input", map(device.put, (x, w, dy)), **options)
    assert_close_where_finite(result, expected("grad_input", x, w, dy, **options))


def test_late_taps_with_a_boundary_and_a_bias(device, method, taps_added_afterwards):
    options = {"padding": 5, "dilation": 2, "groups": 2, "boundary": "wrap"}
    x, w, y = operands((1, 36, 9, 21), (4, 18, 3, 3), "f2", **options)
    arrays, out = (x, w, np.arange(4, dtype="f2")), channels_last_view(device, y)
    plan = cc.plan(cc.conv, *map(device.put, arrays), out=out, beta=0.5, **options)
    assert "launch   late_taps" in str(plan)
    plan(*map(device.put, arrays), out=out)
    assert_close(device.get(out), y / 2 + cc.conv(*map(widen, arrays), **options))


def test_reversed_and_unaligned_views(device, method):
    def place(device, array):
        wider = np.pad(array[:, :, ::-1], [(0, 0)] * (array.ndim - 1) + [(1, 3)], "edge")
        return device.put(wider)[:, :, ::-1, ..., 1:-3]

    check(device, method, "depthwise", place=place, passes=PASSES[::2])


@pytest.mark.parametrize(
    ("width", "dtype", "boundary"),
    [(151, "f4", "constant"), (150, "f2", "wrap"), (77, "f2", "constant")],
)
def test_rows_that_are_not_whole_vectors(device, method, width, dtype, boundary):
    options = {"padding": 2, "groups": 2, "boundary": boundary}
    check(device, method, ((1, 4, 11, width), (2, 2, 3, 5), options), dtype, passes=PASSES[::2])


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1, 1, 1), "dilation": (3, 1, 1, 1)},
        {"padding": ((0, 4), (1, 1), (1, 1), (1, 1)), "boundary": "edge", "flip": True},
    ],
    ids=["plain", "padded"],
)
def test_a_fourth_axis_becomes_batch_and_channels(device, method, options):
    case = (1, 2, 9, 4, 6, 16), (4, 1, 3, 2, 3, 3), {"groups": 2, **options}
    check(device, method, case, passes=PASSES[:1])


def test_wide_indices(device, method, monkeypatch):
    monkeypatch.setattr(parameters, "NARROW_LIMIT", 0)
    check(device, method, "mirrored", passes=PASSES[::2])


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_bias_alpha_and_beta(device, method, dtype):
    x_shape, w_shape, options = CASES["stem"]
    x, w, y = operands(x_shape, w_shape, dtype, **options)
    bias = np.arange(20, dtype=dtype)
    wanted = cc.conv(x.astype("f8"), w, bias, **options)
    for beta, old in ((0.5, y), (0, np.full_like(y, np.nan))):
        out = device.put(old)
        cc.conv(*map(device.put, (x, w, bias)), out=out, alpha=-2, beta=beta, **options)
        assert_close(device.get(out), beta * y.astype("f8") - 2 * wanted)


@pytest.mark.parametrize(
    ("case", "dtype"), [("depthwise", "f2"), ("stem", "f4"), ("mirrored", "f4")]
)
@pytest.mark.parametrize("direction", PASSES[:2])
def test_nan_and_infinity_reach_exactly_their_outputs(device, method, direction, case, dtype):
    x_shape, w_shape, options = CASES[case]
    x, w, dy = operands(x_shape, w_shape, dtype, **options)
    for data in (x, dy):
        data.flat[[0, 333, data.size // 2 + 150, -1]] = np.inf, np.nan, -np.inf, np.inf
    result = run(device, method, direction, map(device.put, (x, w, dy)), **options)
    wanted = expected(direction, x, w, dy, **options)
    assert np.isinf(wanted).any()
    assert_close_where_finite(result, wanted)


def test_a_nan_that_no_tap_reads_spares_the_weight_gradient(device, method):
    x, w, dy = operands((2, 3, 30, 40), (5, 3, 3, 3), stride=2)
    x[:, :, -1], x[..., -1] = np.nan, np.nan
    result = run(device, method, "grad_weight", map(device.put, (x, w, dy)), stride=2)
    assert_close(result, expected("grad_weight", x, w, dy, stride=2), per_sample=False)


def test_hot_pixels_harm_only_their_neighbours(device, method):
    x_shape, w_shape, options = CASES["large"]
    x, w, dy = operands(x_shape, w_shape, **options)
    x[0, 0, 4, 4], x[0, 1, 9, 9], x[1] = np.finfo("f4").max, 1e30, x[1] * 1e-20
    x[1, :, :15], w, dy = 0, w / 16, dy / 16
    for direction in PASSES[::2]:
        result = run(device, method, direction, map(device.put, (x, w, dy)), **options)
        exact = {**options, "algo": "direct"}
        bound = 1e-5 * expected(direction, abs(x), abs(w), abs(dy), **exact)
        assert (abs(result - expected(direction, x, w, dy, **exact)) <= bound).all()


def test_naming_the_engine_keeps_the_smallest_floats(tuned_device):
    x_shape, w_shape, options = CASES["large"]
    x, w, _ = operands(x_shape, w_shape, **options)
    x, w = (abs(x) + 1) * 2e-38, w * 1e20
    result = cc.conv(tuned_device.put(x), tuned_device.put(w), algo="direct", **options)
    assert_close(tuned_device.get(result), cc.conv(x.astype("f8"), w, **options))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_equal_terms_keep_their_accuracy(device, method, dtype):
    """They round the same way every time, which is the worst case for a long chain."""
    x, w = np.full((1, 2, 96, 96), 0.1, dtype), np.full((1, 2, 33, 33), 0.7, dtype)
    arrays = x, w, np.full((1, 1, 64, 64), 0.7, dtype)
    for direction, terms in (("forward", w.size), ("grad_weight", 64 * 64)):
        result = run(device, method, direction, map(device.put, arrays))
        assert_close(result, np.full(result.shape, terms * float(x.flat[0]) * float(w.flat[0])))


@pytest.mark.parametrize("method", ["stencil"], indirect=True)
def test_a_card_without_asynchronous_copies(device, method, pretend_card):
    pretend_card(75, multiprocessors=1)
    check(device, method, "depthwise", passes=PASSES[::2])


def draw_thin(rng):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, 3, 8, 20]))
    k = rng.integers(1, [40, 9, 5][rank - 1], rank)
    stride, dilation = rng.choice([1, 1, 1, 1, 2, 2, 3], (2, rank))
    padding = rng.integers(0, 4, (rank, 2))
    n = np.maximum((k - 1) * dilation + 1 - padding.sum(1), 1)
    n += rng.integers(0, [900, 40, 14][rank - 1], rank)
    if rng.random() < 0.5:  # rows that are whole vectors, in x and in y
        n[-1] += -n[-1] % 8
        padding[-1] = ((k[-1] - 1) * dilation[-1] + np.arange(2)) // 2
    channels, filters = rng.choice([1, 1, 1, 2, 3, 4, 8, 20][: max(9 - groups, 3)], 2)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    options["boundary"] = rng.choice(["constant"] * 4 + ["reflect", "symmetric", "edge", "wrap"])
    return (rng.integers(1, 4), groups * channels, *n), (groups * filters, channels, *k), options


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_any_of_the_cuts_on_random_geometry(tuned_device, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    ranked = planner.candidates

    def any_candidate(problem, card):
        found = ranked(problem, card, 24)
        return [found[rng.integers(max(len(found) - 1, 1))]]  # the last is the general kernel

    monkeypatch.setattr(planner, "candidates", any_candidate)
    x_shape, w_shape, options = draw_thin(rng)
    arrays = operands(x_shape, w_shape, ["f4", BFLOAT16, "f8", "f4", "f2"][seed % 5], **options)
    place = channels_last_view if rng.random() < 0.4 else type(tuned_device).put
    direction = PASSES[seed % 3]
    result = call(direction, *(place(tuned_device, a) for a in arrays), **options)
    assert_close_to_terms([tuned_device.get(result)], direction, arrays, **options)


@pytest.mark.parametrize("arch", host.CARDS)
def test_every_plan_fits_its_card(arch):
    rng, card = np.random.default_rng(arch), host.CARDS[arch]
    for _ in range(40):
        rank = rng.integers(1, 4)
        outputs = rng.choice([1, 2, 7, 17, 56, 127, 1000], rank)
        taps = rng.choice([1, 2, 3, 5, 11, 241], rank)
        stride, dilation = rng.choice([1, 1, 1, 1, 2, 3, 300], (2, rank))
        batch, groups, channels, filters = rng.choice([1, 1, 3, 32], 4).tolist()
        x, w, y = shapes_for(batch, channels, filters, outputs, taps, stride, dilation, groups)
        if max(map(math.prod, (x, y))) > 2**33:
            continue
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        options["algo"], options["precision"] = "direct", rng.choice(["full", "tf32"])
        options["dtype"] = rng.choice(["f2", "f4", "f8", "c16", "u1"])
        for args in each_pass(x, w, y):
            for launch in planned(*args, card=card, **options).launches:
                assert 0 < launch.blocks < 2**31
                assert launch.shared_bytes <= card.shared_per_multiprocessor - 1024


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((8, 96, 56, 56), (96, 1, 5, 5), 96),
        ((4, 3, 200, 300), (32, 3, 3, 3), 1),
        ((1, 1, 10**7), (1, 1, 21), 1),
    ],
)
def test_auto_takes_these_kernels_for_their_work(x, w, groups):
    y = (x[0], w[0], *x[2:])
    for args in each_pass(x, w, y):
        launches = planned(*args, padding="same", groups=groups).launches
        assert any(launch.kernel.name.startswith(METHODS) for launch in launches)


@pytest.mark.parametrize(("w", "dtype"), [((1, 1, 5, 5), "f4"), ((32, 3, 3, 3), "f4")])
def test_new_image_sizes_reuse_a_handful_of_kernels(w, dtype):
    kernels = set()
    for size in np.random.default_rng(0).integers(400, 601, (200, 2)).tolist():
        launches = planned("conv", (1, w[1], *size), w, dtype=dtype, padding="same").launches
        kernels |= {launch.kernel for launch in launches}
    assert len(kernels) <= 8
