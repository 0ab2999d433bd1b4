"""Hopper's main loop: each of its forms, and the range of float32 as two float16."""

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import planner, runtime
from cupyconv.program import DeviceProgram
from cupyconv.raw_kernels.gemm.wgmma import weight_gradient

from support import (
    BFLOAT16,
    PASSES,
    arguments,
    assert_close,
    assert_close_where_finite,
    call,
    channels_last_view,
    expected,
    operands,
)

pytestmark = pytest.mark.one_in(2)

PADDED = {"padding": 1}


@pytest.fixture
def hopper(device, pretend_card):
    """A card so small that each block takes several jobs, and goes round its ring."""
    if not runtime.card(0).has_wgmma:
        pytest.skip(f"{runtime.card(0).name} has no wgmma")
    pretend_card(multiprocessors=2)
    return device


def compiled_in(candidate):
    launch = next((k for k in candidate.launches if k.kernel.needs_wgmma), None)
    return dict(launch.kernel.constants) if launch else {}


# Each row is a pass, the shapes of x and w, options, and constants that show the form.
FORMS = [
    ("forward", (2, 32, 3, 16, 32), (32, 32, 3, 3, 3), PADDED, {"SLIDE": 3, "X_ACCESS": "PAIRS"}),
    ("forward", (2, 24, 19, 21), (40, 24, 5, 3), {}, {"SLIDE": 5, "WRITE_WIDTH": 1}),
    ("forward", (3, 16, 700), (16, 16, 5), {"padding": 2}, {"STACK_AXIS": 3, "TEAMS": 2}),
    (
        "forward",
        (2, 16, 24, 40),
        (80, 16, 3, 3),
        {"stride": 2, **PADDED},
        {"X_ACCESS": "PARTED_PAIRS"},
    ),
    ("forward", (1, 32, 24, 24), (128, 32, 3, 3), {"dilation": 2}, {"ROW_TILES": 8}),
    ("grad_input", (2, 16, 24, 32), (32, 16, 3, 3), {"stride": 2, **PADDED}, {"STEP_TAPS": 3}),
    (
        "grad_input",
        (2, 32, 16, 32),
        (16, 32, 4, 4),
        {"stride": 2, **PADDED},
        {"STEP_TAPS": 4, "SLIDE": 2},
    ),
    ("grad_input", (2, 16, 20, 20), (24, 16, 5, 5), {"stride": 2, "padding": 2}, {"STEP_TAPS": 5}),
    ("grad_input", (2, 16, 19, 23), (16, 16, 3, 3), {"stride": 3}, {"MERGED_PHASES": 1}),
    ("grad_weight", (2, 16, 3, 14, 32), (32, 16, 3, 3, 3), PADDED, {"SLIDE": 3}),
    ("grad_weight", (3, 40, 15, 14), (48, 40, 3, 3), {"stride": 2}, {"SLIDE": 1}),
]


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(("direction", "x_shape", "w_shape", "options", "form"), FORMS)
def test_forms(hopper, direction, x_shape, w_shape, options, form, last):
    arrays = operands(x_shape, w_shape, "f2" if last else BFLOAT16, **options)
    placed = [channels_last_view(hopper, a) if last else hopper.put(a) for a in arrays]
    function, *args = arguments(direction, *placed)
    problem = cc.plan(function, *args, algo="gemm", **options).problem
    if last:  # channels then take the place of neighbouring cells
        form = {k: v for k, v in form.items() if k not in ("X_ACCESS", "WRITE_WIDTH")}
    found = planner.candidates(problem, runtime.card(0), count=40)
    candidate = next(c for c in found if form.items() <= compiled_in(c).items())
    result = DeviceProgram(problem, candidate).run(*args[:2], None, None, 1, 0)
    wanted = expected(direction, *arrays, **options)
    assert_close(hopper.get(result), wanted, per_sample=direction != "grad_weight")


@pytest.mark.parametrize(("width", "start"), [(40, 0), (28, 0), (22, 0), (40, 4), (40, 2), (40, 1)])
def test_dy_is_copied_as_widely_as_its_rows_allow(hopper, prefer_method, width, start):
    prefer_method("wgmma")
    x, w, dy = operands((3, 24, 11, width), (20, 24, 3, 3), "f2", **PADDED)
    wider = np.pad(dy, [(0, 0)] * 3 + [(start, -start % 8)], constant_values=np.nan)
    view = hopper.put(wider)[..., start : start + width]
    plan = cc.plan(cc.conv_grad_weight, hopper.put(x), view, w.shape, algo="gemm", **PADDED)
    assert compiled_in(plan.candidate)["W_COPIES"] == (start % 2 == 0)
    wanted = expected("grad_weight", x, w, dy, **PADDED)
    assert_close(hopper.get(plan(hopper.put(x), view)), wanted, per_sample=False)


@pytest.mark.parametrize(
    ("sides", "dilation", "widest"),
    [((12, 28), 1, 8), ((10, 28), 1, 8), ((11, 28), 1, 4), ((6, 14), 1, 4), ((16, 28), 2, 4)],
)
def test_a_copy_of_dy_runs_on_across_whole_rows(hopper, monkeypatch, sides, dilation, widest):
    """Unless it could then cross a channel's end, or the tile skips rows."""
    widths, copy_width = {}, weight_gradient._copy_width
    monkeypatch.setattr(
        weight_gradient,
        "_copy_width",
        lambda c, dy: widths.setdefault(tuple(a.length for a in dy.axes), copy_width(c, dy)),
    )
    options = {"padding": dilation, "dilation": dilation}
    arrays = operands((4, 16, *sides), (16, 16, 3, 3), "f2", **options)
    function, *args = arguments("grad_weight", *map(hopper.put, arrays))
    problem = cc.plan(function, *args, algo="gemm", **options).problem
    found = [c for c in planner.candidates(problem, runtime.card(0), count=40) if compiled_in(c)]
    tile = max([tile for tile in widths if tile[3] == sides[1]], key=widths.get)
    assert widths[tile] == widest
    candidate = next(c for c in found if f" {'x'.join(map(str, tile))} positions" in c.method)
    result = DeviceProgram(problem, candidate).run(*args[:2], None, None, 1, 0)
    wanted = expected("grad_weight", *arrays, **options)
    assert_close(hopper.get(result), wanted, per_sample=False)


X, W = (4, 32, 16, 32), (32, 32, 3, 3)


@pytest.fixture
def halves(hopper, prefer_method):
    prefer_method("2 float16")

    def run(direction, x, w, dy, **options):
        function, *args = arguments(direction, *map(hopper.put, (x, w, dy)))
        plan = cc.plan(function, *args, algo="gemm", **PADDED, **options)
        assert "2 float16" in str(plan)
        return hopper.get(plan(*args[:2], out=options.get("out")))

    return run


def assert_within_each_bound(result, direction, *arrays):
    wanted = expected(direction, *arrays, algo="direct", **PADDED)
    bound = 1e-5 * expected(direction, *map(abs, arrays), algo="direct", **PADDED)
    assert (abs(result - wanted) <= bound).all()


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("small", [2.0**-28, 2.0**-33, 2.0**-40, 1e-30])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.one_in(3)
def test_small_values_keep_their_digits_beside_large_ones(halves, direction, small, operand):
    """Each channel has its own filter, so some outputs are made of the small values alone."""
    arrays = x, w, dy = operands((2, *X[1:]), W, **PADDED)
    w *= np.eye(32, dtype="f4")[..., None, None]
    for array in arrays:
        array[...] = np.sign(array) * (1 + abs(array) / 8)
    arrays[operand][:, 5] *= np.float32(small)
    assert_within_each_bound(halves(direction, x, w, dy), direction, x, w, dy)


@pytest.mark.parametrize("direction", PASSES)
def test_the_scale_follows_the_data(halves, direction):
    x, w, dy = operands(X, W, **PADDED)
    sizes = np.float32([1e-20, 1e15, 0, 3e-7])[:, None, None, None]
    x, dy = x * sizes, dy * sizes[::-1]
    wanted = expected(direction, x, w, dy, algo="direct", **PADDED)
    assert_close(halves(direction, x, w, dy), wanted, per_sample=direction != "grad_weight")


@pytest.mark.parametrize("direction", PASSES)
def test_what_is_redone_is_blended_once(hopper, halves, direction):
    x, w, dy = operands(X, W, **PADDED)
    x[1, 2, 3, 4] = dy[2, 0, 15, 31] = 1e-20
    wanted = expected(direction, x, w, dy, **PADDED)
    old = np.random.default_rng(1).standard_normal(wanted.shape).astype("f4")
    result = halves(direction, x, w, dy, out=hopper.put(old), alpha=2, beta=-3)
    assert_close(result, 2 * wanted - 3 * old, per_sample=False)


@pytest.mark.parametrize("channels", [3, 8])
def test_redoing_fewer_channels_than_a_chunk(halves, channels):
    x, w, dy = operands((4, channels, 32, 32), (16, channels, 5, 5), **PADDED)
    x[1, 2, 3, 4] = 1e-20
    wanted = expected("grad_weight", x, w, dy, **PADDED)
    assert_close(halves("grad_weight", x, w, dy), wanted, per_sample=False)


def test_infinity_in_the_weight_gradient_is_not_lost(halves):
    x, w, dy = operands(X, W, **PADDED)
    x[1, 3, 5, 5] = np.inf
    wanted = expected("grad_weight", x, w, dy, **PADDED)
    assert np.isinf(wanted).any()
    assert_close_where_finite(halves("grad_weight", x, w, dy), wanted)


@pytest.mark.parametrize("kind", ["positive", "equal"])
@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
def test_long_sums(hopper, halves, direction, kind):
    length = 6000 if hopper.real else 1600
    x_shape = (1, length, 4, 8) if direction == "forward" else (length // 40, 16, 32, 32)
    arrays = operands(x_shape, (16, x_shape[1], 3, 3), **PADDED)
    for array, value in zip(arrays, (0.1, 0.7, 0.7), strict=True):
        array[...] = abs(array) if kind == "positive" else value
    wanted = expected(direction, *arrays, **PADDED)
    assert_close(halves(direction, *arrays), wanted, per_sample=False)


def test_an_operator_keeps_both_packings(hopper, halves):
    x, w, dy = operands(X, W, **PADDED)
    operator = cc.Operator(hopper.put(w), X, algo="gemm", **PADDED)
    for value in (1, 1e-20, 1):
        x[0, 0, 0, 0] = value
        wanted = call("forward", x.astype("f8"), w, dy, **PADDED)
        assert_close(hopper.get(operator(hopper.put(x))), wanted)
