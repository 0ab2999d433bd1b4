"""Chooses where kernels run: on the GPU if there is one, and otherwise on the host."""

import os

import hypothesis
import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime

import host

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

NO_GPU = (
    "CUPYCONV_TEST_ON_HOST is set" if os.getenv("CUPYCONV_TEST_ON_HOST") else runtime.missing_gpu()
)


def pytest_report_header():
    return (
        f"kernels run on the host: {NO_GPU}" if NO_GPU else f"kernels run on {runtime.card(0).name}"
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if NO_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {NO_GPU}"))


class Device:
    """Moves arrays to where the kernels run, and back."""

    real = not NO_GPU

    def put(self, array):
        return (
            runtime.cupy.asarray(np.ascontiguousarray(array)) if self.real else host.asarray(array)
        )

    def get(self, array):
        return array.get() if self.real else np.array(array)


@pytest.fixture(scope="session")
def device():
    with pytest.MonkeyPatch.context() as patch:
        if NO_GPU:
            for name, replacement in host.replacements(host.CARDS[90]).items():
                patch.setattr(runtime, name, replacement)
        yield Device()


@pytest.fixture
def pretend_card(device, monkeypatch):
    """Call it to plan for another architecture, or for this card with some facts changed."""

    def pretend(arch=None, **facts):
        real = runtime.card(0)
        card = (host.CARDS[arch] if arch else real)._replace(**facts)
        if card.arch > real.arch or card.shared_per_multiprocessor > real.shared_per_multiprocessor:
            pytest.skip(f"{real.name} cannot run the plans of {card.name}")
        monkeypatch.setattr(runtime, "card", lambda device: card)
        cc.clear_caches()

    yield pretend
    cc.clear_caches()


@pytest.fixture(params=["gemm", "direct"])
def algo(request):
    """Each engine that runs on a GPU."""
    return request.param
