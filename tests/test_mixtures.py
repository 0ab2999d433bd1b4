"""Seeded random mixtures of what other files vary singly: types, views, options and adapters."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import cupyconv as cc
from cupyconv.options import POOL_MODES

import host
from support import (
    BFLOAT16,
    PASSES,
    SEEDS,
    assert_close,
    assert_close_to_terms,
    assert_close_where_finite,
    assert_like_scipy,
    call,
    draw,
    draw_pooling,
    expected,
    operands,
    random,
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
    """An `algo`, on any card, and steered to methods that so small a problem would not get."""
    algo, fixture = (
        pick(rng, ["auto", "gemm", "direct", "fft"] * 2 + ["cudnn"]),
        request.getfixturevalue,
    )
    if algo == "auto":
        fixture("tuned_device")
    elif algo == "gemm":
        fixture("prefer_method")(pick(rng, ["on mma.sync", "on wgmma", "2 float16 on wgmma"]))
    elif algo == "fft":
        fixture("fused_passes")(pick(rng, [1, 2]))
    elif algo == "cudnn":
        fixture("any_cudnn")
    arch = pick(rng, [None] * 6 + list(host.CARDS))
    fixture("pretend_card")(arch, multiprocessors=pick(rng, [1, 4, 132]))
    return algo


def any_operands(rng, algo, direction, shapes):
    """Of any types that `algo` takes, at any magnitude, and with NaN or infinity in the data."""
    alike = FLOATS + ["c8"] * (algo != "cudnn") + INTEGERS * (algo in ("auto", "direct"))
    mixed = MIXED[:4] if algo == "cudnn" else MIXED
    data, other = pick(rng, mixed) if rng.random() < 0.2 else [pick(rng, alike)] * 2
    types = data, other, other if direction == "grad_weight" else data
    x, w, dy = [random(rng, shape, dtype) for shape, dtype in zip(shapes, types, strict=True)]
    if data == other != "f2" and x.dtype.kind not in "iu":
        scale = x.dtype.type(pick(rng, [1, 1, 1e-30, 1e30]))
        x, dy = x * scale, dy if direction == "grad_weight" else dy * scale
    if x.dtype.kind not in "iuc" and direction != "grad_weight" and algo != "cudnn":
        for array in (x, dy) * (rng.random() < 0.3):
            array.flat[rng.integers(array.size)] = pick(rng, [np.nan, np.inf, -np.inf])
    return x, w, dy


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_convolutions(request, device, seed):
    rng = np.random.default_rng([1, seed])
    x_shape, w_shape, options = draw(rng)
    direction, algo = PASSES[seed % 3], any_route(rng, request)
    shapes = [array.shape for array in operands(x_shape, w_shape, **options)]
    x, w, _ = arrays = any_operands(rng, algo, direction, shapes)
    dtype, shape = np.result_type(x, w), shapes[2 if direction == "forward" else seed % 3 - 1]
    old, alpha, beta = random(rng, shape, dtype), *pick(rng, [(1, 0), (1, 0), (2, 3)])
    given = {"algo": algo, "alpha": alpha, "beta": beta}
    given["out"] = scattered(rng, device, old) if beta or rng.random() < 0.5 else None
    added = beta * widen(old)
    if direction == "forward" and rng.random() < 0.3:
        bias = random(rng, len(w), dtype)
        given["bias"] = scattered(rng, device, bias)
        added += alpha * widen(bias).reshape(-1, *[1] * (x.ndim - 2))

    placed = [scattered(rng, device, array) for array in arrays]
    if direction != "grad_weight" and "bias" not in given and rng.random() < 0.3:
        operator = cc.Operator(placed[1], x.shape, algo=given.pop("algo"), **options)
        result = (
            operator(placed[0], **given)
            if direction == "forward"
            else operator.adjoint(placed[2], **given)
        )
    else:
        result = call(direction, *placed, **given, **options)

    result = device.get(result)
    assert result.dtype == dtype
    if dtype.kind in "iu":
        assert_close(result, alpha * expected(direction, *arrays, **options) + added)
    else:
        assert_close_to_terms([result], direction, arrays, algo, alpha, added, **options)


@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_pooling(device, pretend_card, seed):
    rng = np.random.default_rng([3, seed])
    shape, window, options = draw_pooling(rng)
    options["mode"] = pick(rng, ["max", *POOL_MODES])
    dtype = pick(rng, FLOATS + INTEGERS * (options["mode"] == "max"))
    x = rng.integers(1, 12, shape).astype(dtype)  # no sum cancels, and maxima tie
    if dtype in FLOATS and rng.random() < 0.3:
        x.flat[rng.integers(x.size)] = pick(rng, [np.nan, np.inf])
    y = cc.pool(widen(x), window, **options)
    dy = rng.integers(1, 12, y.shape).astype(dtype)
    pretend_card(pick(rng, [None, *host.CARDS]))
    for function, arrays in ((cc.pool, [x]), (cc.pool_grad, [x, dy])):
        wanted = function(*map(widen, arrays), window, **options)
        out = scattered(rng, device, np.ones_like(wanted, dtype)) if rng.random() < 0.5 else None
        placed = [scattered(rng, device, array) for array in arrays]
        result = device.get(function(*placed, window, out=out, **options))
        assert_close_where_finite(result, wanted)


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
