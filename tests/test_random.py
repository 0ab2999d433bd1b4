"""Seeded random geometry, on every engine and on cuts that the planner would not choose."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import cupyconv as cc
from cupyconv import planner, runtime
from cupyconv.program import DeviceProgram
from cupyconv.shapes import AxisRule

from support import (
    PASSES,
    SEEDS,
    arguments,
    assert_close_to_terms,
    channels_last_view,
    draw,
    operands,
)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_geometry(device, pretend_card, seed):
    rng = np.random.default_rng(seed)
    x_shape, w_shape, options = draw(rng)
    dtype, direction = rng.choice(["f4", "f4", "f4", "f8", "f2", "c8"]), PASSES[seed % 3]
    arrays = operands(x_shape, w_shape, dtype, seed, **options)
    x, w, dy = (
        channels_last_view(device, a) if rng.random() < 0.3 else device.put(a) for a in arrays
    )
    function, *args = arguments(direction, x, w, dy)
    # On a small card a small problem is cut up as a large one is on a large card.
    pretend_card(multiprocessors=int(rng.choice([1, 4, 132])))
    problem = cc.plan(function, *args, alpha=1 + seed % 2, **options).problem
    found = planner.candidates(problem, runtime.card(0), count=40)
    direct, gemm = ([c for c in found if c.algo == algo] for algo in ("direct", "gemm"))

    results = []
    for candidate in (direct[0], gemm[rng.integers(len(gemm))]):
        program = DeviceProgram(problem, candidate)
        result = program.run(*args[:2], None, None, 1, 0)
        if seed % 2:  # twice the result, less what is there already
            program.run(*args[:2], None, result, 2, -1)
        results.append(device.get(result))
    assert_close_to_terms(results, direction, arrays, **options)


PADDINGS = st.sampled_from(["valid", "same", "half", "full", "causal"]) | st.tuples(
    st.integers(0, 9), st.integers(0, 9)
)


@hypothesis.given(
    st.builds(AxisRule, st.integers(1, 5), st.integers(1, 5), PADDINGS),
    st.integers(1, 30),
    st.integers(1, 8),
)
def test_size_rules_invert_one_another(rule, n, k):
    o = rule.outputs(n, k)
    hypothesis.assume(o >= 1)
    assert [m for m in rule.input_sizes(o, k) if m >= 1] == [
        m for m in range(1, 50) if rule.outputs(m, k) == o
    ]
    if (sizes := rule.filter_sizes(n, o)) is not None:
        assert list(sizes) == [j for j in range(1, 70) if rule.outputs(n, j) == o]
