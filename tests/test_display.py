"""What notebooks show: tables, charts and progress. And the tour, run as a newcomer would."""

import base64
import re
from pathlib import Path

import pytest

import cupyconv as cc
from cupyconv import display

from support import operands

X, W = (2, 16, 8, 12), (32, 16, 3, 3)


def test_a_plan_and_a_comparison_show_as_tables(device):
    pytest.importorskip("matplotlib")
    x, w, _ = map(device.put, operands(X, W, "i4"))
    plan, table = cc.plan(cc.conv, x, w), cc.compare(cc.conv, x, w)
    assert "-&gt; (2, 32, 6, 10) int32" in plan._repr_html_()
    assert f">direct: {plan.candidate.method}</td>" in plan._repr_html_()
    page = table._repr_html_()
    assert page.count("<tr>") == 1 + len(table.rows)
    assert f">{1e3 * table.rows[0].seconds:.3f}</td>" in page
    assert base64.b64decode(re.search(r'base64,(.*)"', page)[1]).startswith(b"\x89PNG")


def test_text_stays_text():
    page = display.table("<b>", [["<b>"]], ["<b>"], "<b>")
    assert page.count("&lt;b&gt;") == 4


def test_only_long_work_shows_progress(device, monkeypatch, capsys):
    x, w, _ = map(device.put, operands(X, W, "i4"))
    for quiet_seconds in (1000, 0):
        monkeypatch.setattr(display, "QUIET_SECONDS", quiet_seconds)
        cc.clear_caches()
        cc.compare(cc.conv, x, w)
        cc.plan(cc.conv, x, w, tune=True)
        shown = capsys.readouterr().err
        assert ("Comparing engines" in shown) == ("Tuning" in shown) == (quiet_seconds == 0)


def test_the_tour_runs():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    root = Path(__file__).parents[1]
    notebook = nbformat.read(root / "examples" / "tour.ipynb", 4)
    nbclient.execute(notebook, cwd=root)
    shown = [
        kind
        for cell in notebook.cells
        for out in cell.get("outputs", [])
        for kind in out.get("data", [])
    ]
    assert shown.count("image/png") == 4
    assert shown.count("text/html") == 2
    before, after = map(float, re.findall(r"\d\.\d+", notebook.cells[-2].outputs[0].text))
    assert after < 0.7 * before
