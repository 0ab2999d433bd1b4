"""cupyconv.ndimage against scipy.ndimage: values, types and exceptions. Integers must be equal."""

import numpy as np
import pytest
import scipy.ndimage

from cupyconv import ndimage

from support import assert_close, assert_like_scipy, random

MODES = ["reflect", "mirror", "wrap", "nearest", "constant"]
ALIASES = ["grid-mirror", "grid-wrap", "grid-constant"]
GAUSSIAN = np.exp(-0.3 * np.arange(-3, 4) ** 2) / np.exp(-0.3 * np.arange(-3, 4) ** 2).sum()
# On flat data each of these sums to about a whole number, so the last bit decides the result.
LINES = {
    "symmetric": GAUSSIAN,
    "antisymmetric": np.array([-0.1, -0.7, 1, 0.7, 0.1]),
    "nearly symmetric": np.array([0.1, 0.8, 0.1 + 1e-16]),
    "uneven": np.array([0.1, 0.2, 0.3, 0.4]),
    "long": np.full(21, 1 / 21),
}


def operands(shape, taps, dtypes=("f4", "f8")):
    rng = np.random.default_rng(0)
    return random(rng, shape, dtypes[0]), random(rng, taps, dtypes[1])


def check(device, name, arrays, *args, **options):
    assert_like_scipy(
        device, getattr(ndimage, name), getattr(scipy.ndimage, name), arrays, *args, **options
    )


def terraces(shape):
    """An image of flat steps."""
    return (
        sum(index // 9 * step for index, step in zip(np.indices(shape), (37, 11, 5), strict=False))
        % 256
    ).astype("u1")


@pytest.mark.parametrize("mode", MODES + ALIASES)
@pytest.mark.parametrize(
    ("shape", "taps"),
    [((40,), (4,)), ((9, 14), (3, 4)), ((4, 5), (7, 12)), ((5, 6, 7), (2, 3, 3))],
    ids=str,
)
def test_modes_ranks_and_origins(device, shape, taps, mode):
    for name in ("convolve", "correlate"):
        for origin in (0, -1, [(k - 1) // 2 for k in taps]):
            check(device, name, operands(shape, taps), mode=mode, cval=2.5, origin=origin)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_lines(device, axis, mode):
    for name in ("convolve1d", "correlate1d"):
        for taps, origin in ((3, 1), (4, -2), (31, 0)):
            check(device, name, operands((3, 6, 19), taps), axis, mode=mode, cval=-1, origin=origin)


@pytest.mark.parametrize(
    ("data", "weights", "output"),
    [
        ("f8", "f4", None),
        ("f4", "i8", "f8"),
        ("f8", "f8", np.float32),
        ("u1", "f8", np.float32),
        ("i4", "f4", np.dtype("f4")),
        ("c8", "f8", None),
        ("c8", "c16", None),
        ("f4", "c8", None),
        ("u1", "c8", "c16"),
        ("?", "f8", None),
        ("i2", "f4", None),
        ("u2", "?", np.int64),
        ("f4", "f8", np.int8),
    ],
)
def test_types(device, data, weights, output):
    x, w = operands((9, 14), (3, 2), (data, weights))
    w = w % 5 if weights == "i8" else w
    check(device, "correlate", (x, w), output)
    check(device, "convolve1d", (x, w[:, 0]), 0, output)


@pytest.mark.parametrize("mode", ["reflect", "constant"])
@pytest.mark.parametrize("shape", [(19, 20), (27, 44), (20, 30, 3), (5, 4, 5, 4)], ids=str)
def test_truncation_is_scipys(tuned_device, shape, mode):
    image = terraces(shape)
    box = np.full((3, 3, 1, 2)[: len(shape)] if len(shape) != 3 else (3, 3, 1), 1.0)
    for weights in (box / box.sum(), box * np.resize([0.3, -1e-17, -0.1], box.shape)):
        check(tuned_device, "convolve", (image, weights), mode=mode, cval=10.7)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", LINES)
def test_truncation_of_lines_is_scipys(tuned_device, kind, axis):
    check(tuned_device, "convolve1d", (terraces((60, 64)), LINES[kind]), axis)


@pytest.mark.parametrize("kind", LINES)
def test_truncation_is_scipys_on_the_general_kernel(device, kind):
    image, line = terraces((27, 30)), LINES[kind]
    check(device, "correlate1d", (image, line), 0, mode="constant", cval=3.3)
    check(device, "correlate", (image, np.outer(line, [0.3, 0.7])))


def test_the_order_of_taps_does_not_follow_memory(device):
    image, weights = terraces((40, 45)), np.outer(LINES["uneven"], GAUSSIAN)
    result = device.get(ndimage.convolve(device.put(image).T, device.put(weights)))
    np.testing.assert_array_equal(result, scipy.ndimage.convolve(image.T, weights))


@pytest.mark.parametrize(("axes", "taps"), [((0, 2), (3, 2)), (1, (4,)), ([-2, -1], (2, 3))])
def test_axes(device, axes, taps):
    check(device, "convolve", operands((5, 6, 7), taps), origin=-1, axes=axes)


def test_weights_follow_the_order_of_axes(device):
    x, w = operands((5, 6, 7), (3, 2))
    result = ndimage.correlate(device.put(x), device.put(w), origin=(1, -1), axes=(2, 0))
    assert_close(device.get(result), scipy.ndimage.correlate(x, w.T, origin=(-1, 1), axes=(0, 2)))


@pytest.mark.parametrize("shape", [(6, 7), (1, 6, 1, 7, 1), (1, 1)], ids=str)
def test_results_are_contiguous(device, shape):
    x, w = map(device.put, operands(shape, (2,) * len(shape)))
    assert ndimage.convolve(x.T, w).flags.c_contiguous


def test_output_arrays(device):
    a = device.put(np.ones(300, "f4"))
    assert ndimage.convolve(a, [2], output=a) is a
    assert (device.get(a) == 2).all()
    x, w = operands((9, 14), (3, 3))
    wide = device.put(np.zeros((14, 18), "i2"))
    ndimage.correlate(device.put(100 * x), device.put(w), wide[::-1, ::2].T)
    np.testing.assert_array_equal(
        device.get(wide)[::-1, ::2].T, scipy.ndimage.correlate(100 * x, w, "i2")
    )
    assert not device.get(wide)[:, 1::2].any()
    with pytest.raises(RuntimeError, match="shape"):
        ndimage.convolve(a, [2], output=a[1:])
    with pytest.raises(RuntimeError, match="complex"):
        ndimage.convolve(a, [2j], output=a)
    with pytest.warns(UserWarning, match="promoting"):
        assert ndimage.convolve(a, [2j], output=np.float64).dtype == "c16"


@pytest.mark.parametrize(
    ("name", "shape", "taps", "options"),
    [
        ("convolve", (), (), {}),
        ("convolve", (0, 3), (2, 2), {}),
        ("convolve1d", (3, 0), (2,), {}),
        ("convolve1d", (), (2,), {}),
        ("convolve1d", (5, 5), (2,), {"axis": 2}),
        ("convolve1d", (5, 5), (2, 2), {}),
        ("convolve1d", (5,), (0,), {}),
        ("convolve", (5, 5), (2,), {}),
        ("convolve", (5, 5), (0, 2), {}),
        ("convolve", (5, 5), (2, 2), {"origin": 1}),
        ("correlate", (5, 5), (3, 3), {"origin": (0, -2)}),
        ("correlate", (5, 5), (3, 3), {"origin": (0, 0, 0)}),
        ("correlate", (5, 5), (3, 3), {"mode": "edge"}),
        ("correlate", (5, 5), (3, 3), {"mode": ["wrap", "wrap"]}),
        ("correlate", (5, 5), (3, 3), {"axes": (0, 0)}),
        ("correlate", (5, 5), (3,), {"axes": 2}),
        ("correlate", (5, 5), (3, 3), {"mode": "constant", "cval": 1j}),
        ("correlate", (5, 5), (3, 3), {"output": np.float16}),
    ],
    ids=str,
)
def test_edge_cases(device, name, shape, taps, options):
    check(device, name, operands(shape, taps), **options)


@pytest.mark.parametrize("dtypes", [("c8", "c8"), ("f4", "c8"), ("f2", "f4")], ids=str)
def test_complex_fill_needs_complex_input(device, dtypes):
    check(
        device,
        "correlate",
        operands((9, 14), (3, 3), dtypes),
        mode="constant",
        cval=1 - 2j if dtypes[0] != "f2" else 0,
    )


def test_a_filter_far_larger_than_the_image_keeps_reflecting(device):
    x, w = operands((2, 3), (19, 27))
    wanted = scipy.ndimage.correlate(np.pad(x, ((9, 9), (13, 13)), "symmetric"), w, "f8")[
        9:-9, 13:-13
    ]
    assert_close(device.get(ndimage.correlate(device.put(x), device.put(w))), wanted, 1e-5)


def test_floats_keep_tiny_and_zero_taps(device):
    x = device.put(np.array([1, np.nan, 1, 1, 1]))
    result = device.get(ndimage.correlate(x, [0, 1e-20, 0]))
    np.testing.assert_array_equal(result, [np.nan, np.nan, np.nan, 1e-20, 1e-20])


@pytest.mark.parametrize(("data", "weights"), [("c8", "f8"), ("c16", "c16"), ("?", "f8")])
def test_types_and_fill_on_the_stencil(tuned_device, data, weights):
    arrays = operands((37, 40), (3, 4), (data, weights))
    check(tuned_device, "correlate", arrays, mode="constant", cval=1 if data == "?" else 2 - 1j)


@pytest.mark.parametrize(("data", "mode"), [("f4", "mirror"), ("?", "constant"), ("i2", "wrap")])
def test_four_axes_on_the_stencil(tuned_device, data, mode):
    arrays = operands((3, 4, 5, 27), (5, 2, 3, 3), (data, "f8"))
    check(tuned_device, "correlate", arrays, "f4" if data == "?" else None, mode, 0, (1, 0, 0, -1))


@pytest.mark.parametrize(
    ("data", "weights", "output"), [("f8", "f8", "f4"), ("u1", "f8", "f4"), ("c8", "c16", None)]
)
def test_types_on_gemm(device, only_engine, data, weights, output):
    only_engine("gemm")
    check(device, "correlate", operands((17, 20), (3, 4), (data, weights)), output)


def test_an_empty_region_stays_exactly_zero(tuned_device):
    image = np.zeros((64, 64), "f4")
    image[30, 30] = 1e6
    result = tuned_device.get(ndimage.convolve(tuned_device.put(image), np.ones((15, 15)).tolist()))
    np.testing.assert_array_equal(result, scipy.ndimage.convolve(image, np.ones((15, 15))))
