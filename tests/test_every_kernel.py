"""A few small calls that reach every kernel, for compute-sanitizer; see docs/architecture.md."""

import itertools

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import planner, runtime
from cupyconv.candidate import Launch
from cupyconv.program import DeviceProgram

import host
from support import (
    BFLOAT16,
    PASSES,
    arguments,
    assert_close,
    assert_close_to_terms,
    channels_last_view,
    operands,
)

MULTIPROCESSORS = 2  # so few that each block goes round its buffers

# The engine, the shapes of x and w, options, and whether channels come last.
CONVOLUTIONS = {
    "dense": ("gemm", (3, 40, 13, 22), (48, 40, 3, 3), {"padding": 1}, False),
    "strided": ("gemm", (2, 32, 5, 12, 15), (24, 32, 3, 3, 3), {"stride": 2}, True),
    "thin": ("direct", (2, 3, 37, 70), (8, 3, 5, 5), {"padding": 2, "boundary": "edge"}, False),
    "few filters": ("direct", (2, 48, 30, 64), (2, 48, 3, 3), {"padding": 1}, False),
    "depthwise": ("direct", (2, 16, 40, 48), (16, 1, 9, 9), {"groups": 16}, True),
    "signal": ("fft", (2, 1, 9000), (1, 1, 200), {}, False),
    "bank": ("fft", (64, 32, 150), (32, 32, 65), {}, True),
}
DTYPES = ["f4", BFLOAT16]
POOLINGS = {"tiles": (3, 3), "lines": (1, 70)}


def files_of(candidate):
    return {step.kernel.file for step in candidate.launches if isinstance(step, Launch)}


def distinct(problem, card):
    """The first candidate of each kind."""
    kinds = {}
    for each in planner.candidates(problem, card._replace(multiprocessors=MULTIPROCESSORS), 30):
        kinds.setdefault((*sorted(files_of(each)), len(each.launches)), each)
    return kinds.values()


def convolution(device, name, direction, dtype):
    """The problem, its two operands on the device, and x, w and dy on the host."""
    algo, x_shape, w_shape, options, last = CONVOLUTIONS[name]
    arrays = operands(x_shape, w_shape, dtype, **options)
    # So that the kernels that repair it have work. It would make the bank's reference slow.
    if direction != "grad_weight" and name != "bank":
        arrays[0].flat[0] = arrays[2].flat[0] = np.nan
    placed = [channels_last_view(device, a) if last else device.put(a) for a in arrays]
    function, *args = arguments(direction, *placed)
    return cc.plan(function, *args, algo=algo, **options).problem, args[:2], arrays


def poolings(name):
    """The function, its arrays and its keywords, for each pass."""
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 3, 9, 130)).astype("f4")
    options = {"window": POOLINGS[name], "stride": 1, "padding": "same"}
    return [(cc.pool, [x], options), (cc.pool_grad, [x, dy], options)]


@pytest.fixture
def _without_pool(device):
    """A pool would hide overruns, and reads of what nothing has written."""
    with runtime.cupy.cuda.using_allocator(None):
        yield


def test_these_calls_reach_every_kernel(device):
    cases = itertools.product(CONVOLUTIONS, ["forward", "grad_weight"], DTYPES)
    problems = [convolution(device, *case)[0] for case in cases]
    for function, arrays, options in [each for name in POOLINGS for each in poolings(name)]:
        problems.append(cc.plan(function, *map(device.put, arrays), **options).problem)
    reached = [files_of(c) for problem in problems for c in distinct(problem, host.CARDS[90])]
    assert {runtime.SOURCES / file for files in reached for file in files} == set(
        runtime.SOURCES.rglob("*.cu")
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("_without_pool")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(device, name, direction, dtype):
    problem, given, arrays = convolution(device, name, direction, dtype)
    results = [
        device.get(DeviceProgram(problem, candidate).run(*given, None, None, 1, 0))
        for candidate in distinct(problem, runtime.card(0))
    ]
    assert_close_to_terms(results, direction, arrays, **CONVOLUTIONS[name][3])


@pytest.mark.gpu
@pytest.mark.usefixtures("_without_pool")
@pytest.mark.parametrize("name", POOLINGS)
def test_pooling(device, name):
    for function, arrays, options in poolings(name):
        result = device.get(function(*map(device.put, arrays), **options))
        assert_close(result, function(*arrays, **options))
