"""cc.compare: every engine's row, checked on the whole result or on a part of a large one."""

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import comparison, planner

from support import operands

X, W = (2, 12, 9, 10), (20, 6, 3, 4)


@pytest.mark.parametrize("most_terms", [10**9, 0], ids=["whole", "part"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_call_on_every_engine(device, any_cudnn, monkeypatch, most_terms, channels_last):
    monkeypatch.setattr(comparison, "MOST_CHECKED_TERMS", most_terms)
    arrays = operands(X, W, groups=2)
    x, w, dy = (device.put(np.moveaxis(a, 1, -1) if channels_last else a) for a in arrays)
    options = {"groups": 2, "channels_last": channels_last}
    bias = device.put(np.ones(12, "f4"))
    tables = [
        cc.compare(cc.conv, x, w, **options),
        cc.compare(cc.conv_grad_weight, x, dy, w.shape, **options),
        cc.compare(cc.conv_transpose, dy, w, bias, output_padding=0, **options),
        cc.compare(cc.pool_grad, x, x, 3, stride=1, padding=1, channels_last=channels_last),
    ]
    for table, engines in zip(tables, [planner.ENGINES] * 3 + [planner.POOL_ENGINES], strict=True):
        assert sorted(row.algo for row in table) == sorted(engines)
        assert [row.seconds for row in table] == sorted(row.seconds for row in table)
        assert sum(row.chosen for row in table) == 1
        assert all(row.error < 2e-6 for row in table)
        assert ("whole result" in repr(table)) == bool(most_terms)
    assert all(row.error > 0 for row in tables[0])


def test_engines_that_cannot_say_why_and_out_is_left_alone(device):
    x, w, y = operands(X, W, "i4", groups=2)
    out = device.put(y)
    table = cc.compare(cc.conv, device.put(x), device.put(w), groups=2, out=out, beta=2)
    ran, *refused = table
    assert (ran.algo, ran.chosen, ran.error) == ("direct", True, 0)
    assert all(row.seconds is None and "no integer arithmetic" in row.method for row in refused)
    assert "* direct" in repr(table)
    np.testing.assert_array_equal(device.get(out), y)


def test_a_wrong_result_shows():
    wanted = np.array([3, 4, np.nan])
    assert comparison._error(np.array([3, 5, np.nan]), wanted) == pytest.approx(0.2)
    assert np.isnan(comparison._error(np.array([3, 4, 0]), wanted))
    assert np.isnan(comparison._error(np.array([np.nan, 4, np.nan]), wanted))
