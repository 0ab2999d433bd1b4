"""The three passes agree with one another: adjoint identities, and numerical derivatives."""

import numpy as np
import pytest

from support import PASSES, call, operands, skip_complex_on_cudnn


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1, 3), "padding": "full", "flip": True},
        {"dilation": 2, "padding": 3, "boundary": "symmetric"},
    ],
    ids=str,
)
@pytest.mark.one_in(3)
def test_adjoint_identities(device, algo, options, dtype):
    """<dy, conv(x, w)> = <dx, x> = <dw, w>."""
    skip_complex_on_cudnn(algo, dtype)
    x, w, dy = arrays = operands((2, 6, 5, 6, 7), (4, 3, 2, 3, 2), dtype, groups=2, **options)
    on_device = [device.put(array) for array in arrays]
    y, dx, dw = (device.get(call(d, *on_device, groups=2, algo=algo, **options)) for d in PASSES)
    slack = 1e-13 * np.linalg.norm(y) * np.linalg.norm(dy)
    assert abs(np.vdot(dx, x) - np.vdot(dy, y)) < slack
    assert abs(np.vdot(dw, w) - np.vdot(dy, y)) < slack


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 0.75), (-1, 0), (0.75, -1)])
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.one_in(3)
def test_derivatives_with_alpha_and_beta(device, algo, direction, alpha, beta):
    """Each pass, as a function of its two operands and of `out`, against central differences."""
    results_of = dict(zip(("grad_input", "grad_weight", "forward"), range(3), strict=True))
    arrays = operands((1, 4, 2, 8), (3, 4, 2, 2), "f8")
    unknown = results_of[direction]  # this array plays `out`
    weights = operands((1, 4, 2, 8), (3, 4, 2, 2), "f8", seed=1)[unknown]

    def loss(values):
        out = device.put(values[unknown])
        call(direction, *map(device.put, values), out=out, alpha=alpha, beta=beta, algo=algo)
        return np.vdot(weights, device.get(out))

    # The loss is trilinear, so its gradient for one operand is the pass that gives that operand.
    cotangent = [device.put(weights if i == unknown else array) for i, array in enumerate(arrays)]
    for other, which in results_of.items():
        numerical = np.empty_like(arrays[which])
        for index in np.ndindex(numerical.shape):
            moved = [[array.copy() for array in arrays] for _ in range(2)]
            moved[0][which][index] += 0.5
            moved[1][which][index] -= 0.5
            numerical[index] = loss(moved[0]) - loss(moved[1])
        exact = (
            beta * weights
            if which == unknown
            else device.get(call(other, *cotangent, alpha=alpha, algo=algo))
        )
        np.testing.assert_allclose(numerical, exact, rtol=0, atol=1e-12)
