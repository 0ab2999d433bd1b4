"""The programs that users run: the self-check, the examples, and the README's code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*args):
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, text=True, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
def test_self_check():
    output = python("-m", "cupyconv")
    assert "All results agree with SciPy" in output
    assert "gemm" in output


def test_works_without_cupy():
    hide_cupy = "import sys, runpy; sys.modules['cupy'] = None"
    output = python("-c", f"{hide_cupy}; runpy.run_module('cupyconv', run_name='__main__')")
    assert "No GPU: CuPy is not installed" in output
    assert "reference" in output
    assert "All results agree with SciPy" in output


def test_example_recovers_the_filter_bank(device, tmp_path):
    for module in ("nibabel", "matplotlib"):
        pytest.importorskip(module)
    picture = tmp_path / "bank.png"
    output = python("-m", "examples.mri_filter_bank", "--picture", str(picture), "--steps", "24")
    assert float(re.search(r"filter error (\S+)", output.splitlines()[-2])[1]) < 1e-3
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert not device.real or "gemm" in output


def test_example_restores_the_volume(tmp_path):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "restored.png"
    output = python("-m", "examples.deconvolution", "--picture", str(picture), "--size", "48")
    before, after = map(float, re.search(r"error (\S+) -> (\S+)", output).groups())
    assert after < 0.6 * before
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_readme_code_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "engine   gemm" in python("-c", code)
