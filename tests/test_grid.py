"""The 3-D grid on which Theano tested its cuDNN operations: every engine in every pass."""

import math

import pytest

from cupyconv import dnn

from support import compare

ROWS = [
    ((128, 3, 5, 5, 5), (64, 3, 1, 2, 4), 1),
    ((8, 4, 20, 12, 15), (5, 4, 6, 12, 4), 2),
    ((8, 1, 20, 12, 15), (5, 1, 6, 12, 4), 3),
    ((8, 1, 20, 12, 15), (5, 1, 6, 12, 4), (3, 2, 1)),
    ((8, 1, 10, 10, 10), (10, 1, 1, 1, 1), 1),
    ((1025, 1, 2, 3, 4), (5, 1, 1, 2, 3), 1),
    ((8, 1, 2, 3, 4), (1025, 1, 1, 2, 3), 1),
    ((8, 1025, 2, 3, 4), (5, 1025, 1, 1, 2), 1),
    ((8, 1, 1030, 3, 4), (5, 1, 1025, 1, 1), 1),
    ((8, 1, 2, 1030, 4), (5, 1, 2, 1025, 1), 1),
    ((8, 1, 2, 3, 1030), (5, 1, 1, 2, 1025), 1),
    ((1, 1, 1, 44800, 1), (6, 1, 1, 1, 1), 1),
]
BORDERS = ["valid", "full", (1, 2, 3), (3, 2, 1), 1, 2]
FULL_ONLY = [(4, 2, 3, 1, 1), (4, 2, 1, 3, 1), (4, 2, 1, 1, 3), (4, 2, 5, 5, 5)]


def cases():
    """The host is too slow for long axes with a border, and for long filters but on the last."""
    for x_shape, w_shape, stride in ROWS:
        heavy = max(x_shape + w_shape) > 1000
        for border in BORDERS:
            too_slow = (heavy and border != "valid") or max(w_shape[2:4]) > 1000
            marks = [pytest.mark.gpu] * too_slow
            for flip in (False, True):
                yield pytest.param(x_shape, w_shape, stride, border, flip, marks=marks)
    for w_shape in FULL_ONLY:
        for flip in (False, True):
            yield (6, 2, 2, 2, 2), w_shape, 1, "full", flip


@pytest.mark.parametrize(("x_shape", "w_shape", "stride", "border", "flip"), list(cases()), ids=str)
@pytest.mark.one_in(13)
def test_grid(device, x_shape, w_shape, stride, border, flip):
    engines = ["gemm", "direct", "fft", *["cudnn"] * (device.real and dnn.available())]
    if not device.real and math.prod(w_shape[2:]) > 100:
        x_shape = (1, *x_shape[1:])  # the host runs some 10,000 times slower
    if not device.real and max(w_shape[2:]) > 1000:
        x_shape = tuple(n if k > 2 else min(n, 2) for n, k in zip(x_shape, w_shape, strict=True))
    compare(device, engines, x_shape, w_shape, stride=stride, padding=border, flip=flip)
