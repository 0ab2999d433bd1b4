"""Seeded random mixtures of what other files vary singly: types, views, options and adapters."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import cupyconv as cc

from support import (
    BFLOAT16,
    PASSES,
    SEEDS,
    assert_like_scipy,
    call,
    draw,
    expected,
    operands,
    random,
    tolerance_of,
    widen,
)

FLOATS = ["f4", "f4", "f4", "f8", "f2", BFLOAT16]
INTEGERS = ["u1", "i2", "i4", "u8"]
# Pairs that promote.
MIXED = [("f2", "f4"), ("u1", "f4"), ("f4", "f8"), ("f8", "i4"), ("c8", "f4"), ("f4", "c16")]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def scattered(rng, device, array):
    """The same values on the device, with any order, direction, gaps and start on each axis."""
    rank = array.ndim
    order = pick(rng, [range(rank), [0, *range(2, rank), 1][:rank], rng.permutation(rank)])
    ordered = array.transpose(order)
    steps = rng.choice([1] * 8 + [-1, 2], rank).tolist()
    margins = rng.choice([0] * 6 + [1, 3], rank).tolist()
    shape = [n * abs(s) + m for n, s, m in zip(ordered.shape, steps, margins, strict=True)]
    memory = np.full(shape, 77 if array.dtype.kind in "iub" else np.nan, array.dtype)

    def view(whole):
        inside = whole[tuple(slice(margin, None) for margin in margins)]
        return inside[tuple(slice(None, None, step) for step in steps)]

    view(memory)[...] = ordered
    return view(device.put(memory)).transpose(np.argsort(order).tolist())


def any_route(rng, request):
    """An `algo`, with the planner steered to methods that so small a problem would not get."""
    algo, fixture = pick(rng, ["auto", "gemm", "direct", "fft"]), request.getfixturevalue
    if algo == "auto":
        fixture("tuned_device")
    elif algo == "gemm":
        fixture("prefer_method")(pick(rng, ["on mma.sync", "on wgmma", "2 float16 on wgmma"]))
    elif algo == "fft":
        fixture("fused_passes")(pick(rng, [1, 2]))
    return algo


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_convolutions(request, device, pretend_card, seed):
    rng = np.random.default_rng([1, seed])
    x_shape, w_shape, options = draw(rng)
    direction, algo = PASSES[seed % 3], any_route(rng, request)
    alike = FLOATS + ["c8"] + INTEGERS * (algo in ("auto", "direct"))
    data, other = pick(rng, MIXED) if rng.random() < 0.2 else [pick(rng, alike)] * 2
    types = data, other, other if direction == "grad_weight" else data
    shapes = [array.shape for array in operands(x_shape, w_shape, **options)]
    arrays = [random(rng, shape, dtype) for shape, dtype in zip(shapes, types, strict=True)]
    dtype = np.result_type(data, other)
    exact = dtype.kind in "iu"
    if not exact and arrays[0].dtype.kind == "f" and direction != "grad_weight":
        for array in arrays[::2] * (rng.random() < 0.3):
            array.flat[rng.integers(array.size)] = pick(rng, [np.nan, np.inf, -np.inf])

    wanted = expected(direction, *arrays, **options)
    old, alpha, beta = random(rng, wanted.shape, dtype), *pick(rng, [(1, 0), (1, 0), (2, 3)])
    out = scattered(rng, device, old) if beta or rng.random() < 0.5 else None
    pretend_card(multiprocessors=pick(rng, [1, 4, 132]))
    placed = [scattered(rng, device, array) for array in arrays]
    result = call(direction, *placed, algo=algo, out=out, alpha=alpha, beta=beta, **options)
    result = device.get(result)

    assert result.dtype == dtype
    if exact:
        np.testing.assert_array_equal(result, alpha * wanted + beta * old)
        return
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    terms = expected(direction, *[np.abs(widen(a) * 1.0) ** 2 for a in arrays], **options)[finite]
    wanted = alpha * wanted[finite] + beta * widen(old)[finite]
    size = max(np.linalg.norm(wanted), alpha * np.sqrt(abs(terms.sum())))
    assert np.linalg.norm(widen(result)[finite] - wanted) <= tolerance_of(dtype, algo) * size


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_scipy_adapters(device, seed):
    rng = np.random.default_rng([2, seed])
    module, name = pick(
        rng,
        [
            ("signal", "convolve"),
            ("signal", "correlate"),
            ("signal", "fftconvolve"),
            ("signal", "convolve2d"),
            ("signal", "correlate2d"),
            ("ndimage", "convolve"),
            ("ndimage", "correlate"),
            ("ndimage", "convolve1d"),
            ("ndimage", "correlate1d"),
        ],
    )
    rank = 2 if name.endswith("2d") else int(rng.integers(1, 4))
    shape, taps = (rng.integers(1, most[rank - 1], rank) for most in ((900, 70, 20), (40, 9, 5)))
    types = pick(rng, [("f4", "f4"), ("f8", "f8"), ("f4", "f8"), ("c8", "c8"), ("u1", "f8")])
    if module == "signal":
        options = {"mode": pick(rng, ["full", "same", "valid"])}
        if name.endswith("2d"):
            options |= {"boundary": pick(rng, ["fill", "wrap", "symm"]), "fillvalue": seed % 3}
    else:
        if name.endswith("1d"):
            taps = taps[:1]
        origins = rng.integers(-(taps // 2), (taps + 1) // 2).tolist()
        mode = pick(rng, ["reflect", "mirror", "wrap", "nearest", "constant"])
        options = {"mode": mode, "cval": seed % 3, "origin": origins}
        if name.endswith("1d"):
            options |= {"origin": origins[0], "axis": int(rng.integers(rank))}
    arrays = [random(rng, tuple(s), dtype) for s, dtype in zip((shape, taps), types, strict=True)]
    if types[0] == "u1":  # or the sums would leave the type's range
        arrays[1] = abs(arrays[1]) / abs(arrays[1]).sum()
    ours, theirs = (getattr(getattr(library, module), name) for library in (cc, scipy))
    assert_like_scipy(device, ours, theirs, arrays, **options)
