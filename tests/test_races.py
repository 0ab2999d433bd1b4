"""The host's race detector, which CUPYCONV_TEST_RACES turns on for every test."""

import shutil

import pytest

from cupyconv import runtime

import host
from support import BFLOAT16, compare


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("", None),
        ("publish_stores();", "a missing fence"),
        ("if (column >= COLUMNS) continue;", "a race"),
    ],
)
def test_faults_that_spoil_no_result_here_are_found(
    device, prefer_method, monkeypatch, tmp_path, line, fault
):
    if device.real:
        pytest.skip("the kernels run on a GPU; use compute-sanitizer")
    sources = shutil.copytree(runtime.SOURCES, tmp_path / "sources")
    file = sources / "gemm/wgmma/weight_gradient.cu"
    file.write_text(file.read_text().replace(line, ""))
    monkeypatch.setattr(runtime, "SOURCES", sources)
    monkeypatch.setattr(runtime, "load", lambda kernel, device: host.compiled(kernel, True))
    prefer_method("on wgmma")

    def work():
        compare(device, "gemm", (1, 24, 6, 16), (16, 24, 3, 3), BFLOAT16, ["grad_weight"])

    if fault is None:
        work()
    else:
        with pytest.raises(AssertionError, match=fault):
            work()
