"""cupyconv.signal against scipy.signal: values, shapes, types and exceptions."""

import itertools

import numpy as np
import pytest
import scipy.signal

import cupyconv as cc
from cupyconv import runtime, signal

from support import assert_close, assert_like_scipy, random

MODES = ("full", "same", "valid")
# Odd and even sizes, either operand the larger, unit axes, and sizes that 'valid' refuses.
SHAPES = [
    ((40,), (5,)),
    ((41,), (4,)),
    ((4,), (37,)),
    ((5,), (36,)),
    ((12, 15), (3, 4)),
    ((2, 5), (9, 12)),
    ((11, 3), (4, 8)),
    ((1, 15), (6, 3)),
    ((7, 6, 9), (2, 3, 4)),
    ((4, 5, 4, 5), (2, 3, 1, 2)),
]
PAIRS = [
    ("f4", "f4"),
    ("f8", "f4"),
    ("c8", "c8"),
    ("f4", "c16"),
    ("c8", "f4"),
    ("i8", "i8"),
    ("u1", "u1"),
    ("i2", "u1"),
    ("i1", "f4"),
]


def operands(shapes, dtypes=("f4", "f4")):
    rng = np.random.default_rng(0)
    return [random(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def check(device, name, arrays, *args, **options):
    assert_like_scipy(
        device, getattr(signal, name), getattr(scipy.signal, name), arrays, *args, **options
    )


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["convolve", "correlate", "fftconvolve", "oaconvolve"])
def test_modes_and_sizes(device, name, shapes):
    for mode in MODES:
        check(device, name, operands(shapes), mode)


@pytest.mark.parametrize("shapes", [SHAPES[1], SHAPES[5], SHAPES[9]], ids=str)
@pytest.mark.parametrize("method", ["direct", "fft"])
def test_methods(device, method, shapes):
    for name, mode in itertools.product(("convolve", "correlate"), MODES):
        check(device, name, operands(shapes, ("c8", "c8")), mode, method)


@pytest.mark.parametrize("dtypes", PAIRS, ids="-".join)
def test_types(device, dtypes):
    for shapes in SHAPES[4:6]:
        arrays = operands(shapes, dtypes)
        check(device, "correlate", arrays, "same", "direct")
        check(device, "convolve2d", arrays, "full")
    check(device, "fftconvolve", operands(SHAPES[0], dtypes))


@pytest.mark.parametrize("dtype", ["?", "f2"])
def test_types_that_scipy_takes_in_one_axis_work_in_all(device, dtype):
    a, b = operands(((9, 20), (2, 2)), (dtype, dtype))
    check(device, "convolve", [a[0], b[0]], method="direct")
    result, wanted = (
        device.get(signal.convolve2d(device.put(a), device.put(b))),
        scipy.signal.convolve2d(a.astype("f8"), b),
    )
    assert result.dtype == dtype
    if dtype == "?":
        np.testing.assert_array_equal(result, wanted > 0)
    else:
        assert_close(result, wanted)


@pytest.mark.parametrize("shapes", SHAPES[4:8], ids=str)
@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_boundaries(device, boundary, shapes):
    for name, mode in itertools.product(("convolve2d", "correlate2d"), MODES):
        check(device, name, operands(shapes), mode, boundary, 1.5)


@pytest.mark.parametrize(
    ("dtype", "fillvalue"),
    [("i8", 2**62 + 1), ("i2", -1.7), ("c8", 1 - 2j), ("f4", [[3]]), ("f4", 1j), ("f4", [1, 2])],
)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")  # SciPy's own
def test_fill_values(device, dtype, fillvalue):
    check(device, "correlate2d", operands(SHAPES[4], (dtype, dtype)), "same", fillvalue=fillvalue)


@pytest.mark.parametrize(
    ("first", "second", "axes"),
    [
        ((3, 20), (3, 5), 1),
        ((20, 3), (5, 3), [0]),
        ((3, 5), (1, 20), -1),
        ((1, 20), (4, 5), 1),
        ((2, 9, 1, 8), (2, 3, 3, 4), (3, 1)),
        ((5, 12, 3), (1, 4, 1), 1),
        ((3, 1), (1, 4), None),
        ((3, 20), (2, 5), 1),
        ((3, 20), (3, 5), []),
        ((3, 20), (3, 5), (1, -1)),
        ((3, 20), (3, 5), 2),
        ((3, 20), (3, 5), 0.5),
    ],
)
def test_axes(device, first, second, axes):
    for mode in MODES:
        check(device, "fftconvolve", operands((first, second)), mode, axes=axes)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("convolve", ((), ()), {}),
        ("correlate", ((), ()), {}),
        ("fftconvolve", ((), ()), {}),
        ("fftconvolve", ((0, 3), (2, 2)), {}),
        ("convolve", ((0,), (2,)), {}),
        ("convolve2d", ((0, 3), (2, 2)), {}),
        ("convolve", ((5,), (2, 2)), {}),
        ("convolve2d", ((5,), (2,)), {}),
        ("convolve", ((5,), (2,)), {"mode": "half"}),
        ("correlate", ((5,), (2,)), {"method": "gemm"}),
        ("correlate2d", ((5, 5), (2, 2)), {"boundary": "edge"}),
    ],
    ids=str,
)
def test_edge_cases(device, name, shapes, options):
    check(device, name, operands(shapes, ("c8", "c8")), **options)


@pytest.mark.parametrize(
    ("shapes", "dtypes", "axes"),
    [(((30, 40, 3), (5, 4, 1)), ("u1", "f2"), None), (((3, 5), (3, 90)), ("c8", "f4"), 1)],
    ids=["colours", "pairs"],
)
def test_types_and_axes_on_fft(device, only_engine, shapes, dtypes, axes):
    only_engine("fft")
    check(device, "fftconvolve", operands(shapes, dtypes), "same", axes=axes)


def test_even_filters_line_up(device):
    a, b = device.put(np.array([1, 2, 3, 4])), [1, 10]
    assert device.get(signal.convolve(a, b, "same")).tolist() == [1, 12, 23, 34]
    assert device.get(signal.correlate2d(a[None], [b], "same")).tolist() == [[21, 32, 43, 4]]
    assert device.get(signal.convolve(b, a[2::-1])).tolist() == [3, 32, 21, 10]


@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
def test_integers_are_exact_by_every_method(device, method):
    a = device.put(np.array([314159265]))
    assert device.get(signal.convolve(a, a, method=method)).item() == 98696043785340225


@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
def test_a_nan_stays_local(device, method):
    a, b = operands(((1000,), (200,)))
    a[100] = np.nan
    for pair in ((a, b), (b, a)):
        assert (
            np.isnan(device.get(signal.convolve(*map(device.put, pair), method=method))).sum()
            == 200
        )


def test_correlate2d_conjugates_the_second_operand_even_if_it_is_larger(device):
    a, b = operands(SHAPES[5], ("c16", "c16"))
    result = device.get(signal.correlate2d(device.put(a), device.put(b), "valid"))
    assert_close(result, scipy.signal.correlate(a, b, "valid"))


def test_arrays_never_move_by_themselves(device):
    a, b = operands(SHAPES[0])
    with pytest.raises(TypeError, match="mixed"):
        signal.convolve(device.put(a), b)


def test_the_method_follows_the_cost_in_any_rank_and_order(device):
    def method(first, second, dtype="f4"):
        one = device.put(np.ones(1, dtype))
        xp, more = (runtime.cupy, {}) if device.real else (np, {"subok": True})
        return signal.choose_conv_method(
            *(xp.broadcast_to(one, s, **more) for s in (first, second)), "full"
        )

    assert method((2_000_000,), (10,)) == method((10,), (2_000_000,)) == "direct"
    assert method((2_000_000,), (50_000,)) == method((50_000,), (2_000_000,)) == "fft"
    assert method((2000, 2000), (5, 5)) == method((200, 200, 200), (3, 3, 3)) == "direct"
    assert method((2000, 2000), (200, 200)) == method((200, 200, 200), (31, 31, 31)) == "fft"
    assert method((2000, 2000), (200, 200), "i8") == "direct"


def test_measuring_times_both_methods(device):
    for arrays in (operands(SHAPES[0]), map(device.put, operands(SHAPES[0]))):
        method, times = signal.choose_conv_method(*arrays, measure=True)
        assert times.keys() == {"fft", "direct"}
        assert times[method] == min(times.values()) > 0


def test_the_modules_are_public():
    assert {"signal", "ndimage"} <= set(cc.__all__)
