"""Chooses where kernels run: on the GPU if there is one, and otherwise on the host."""

import collections
import math

import hypothesis
import numpy as np
import pytest

import cupyconv as cc
from cupyconv import fft, planner, runtime
from cupyconv.libraries import cudnn
from cupyconv.raw_kernels import gemm, general
from cupyconv.raw_kernels.spectral import library, passes, search

import host
from support import NO_GPU, SAMPLES

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

NO_CUDNN = f"cuDNN needs a GPU: {NO_GPU}" if NO_GPU else cudnn.missing()
GEMM_METHODS = {"mma": "on mma.sync", "wgmma": "bfloat16 on wgmma", "halves": " float16 on wgmma"}


def pytest_report_header():
    return (
        f"kernels run on the host: {NO_GPU}" if NO_GPU else f"kernels run on {runtime.card(0).name}"
    )


def pytest_collection_modifyitems(items):
    tables = collections.defaultdict(list)
    for item in items:
        if NO_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {NO_GPU}"))
        elif NO_CUDNN and item.get_closest_marker("cudnn"):
            item.add_marker(pytest.mark.skip(reason=NO_CUDNN))
        elif SAMPLES and hasattr(item, "callspec") and (mark := item.get_closest_marker("one_in")):
            tables[item.function, *mark.args].append(item)
    for (_, step), cases in tables.items():
        for item in left_out_of_sample(cases, math.ceil(len(cases) / step)):
            item.add_marker(pytest.mark.skip(reason="slow on the host; set CUPYCONV_TEST_ALL=1"))


def left_out_of_sample(cases, count):
    """The sample takes each parameter's values about equally often."""
    left = {case: list(map(repr, case.callspec.params.items())) for case in cases}
    taken = collections.Counter()
    for _ in range(count):
        taken.update(left.pop(min(left, key=lambda case: sum(taken[v] for v in left[case]))))
    return left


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
            patch.setattr(cudnn, "missing", lambda: NO_CUDNN)
        yield Device()


@pytest.fixture
def pretend_card(device, monkeypatch):
    """Call it to plan for another architecture, or for this card with some facts changed."""

    def pretend(arch=None, **facts):
        real = runtime.card(0)
        card = (host.CARDS[arch] if arch else real)._replace(**facts)
        # No kernel has instructions that are newer than sm_90's.
        lacks = min(card.arch, 90) > real.arch or card.has_wgmma > real.has_wgmma
        if lacks or card.shared_per_multiprocessor > real.shared_per_multiprocessor:
            pytest.skip(f"{real.name} cannot run the plans of {card.name}")
        monkeypatch.setattr(runtime, "card", lambda device: card)
        cc.clear_caches()

    yield pretend
    cc.clear_caches()


@pytest.fixture
def only_engine(device, monkeypatch):
    """Call it to leave "auto" one engine, whatever the size of the problem."""

    def keep(kept):
        for algo in planner.ENGINES.keys() - {kept}:
            monkeypatch.setitem(planner.ENGINES, algo, lambda *args: [])
        monkeypatch.setattr(fft, "LEAST_TAPS_FOR_AUTO", 0)
        cc.clear_caches()

    yield keep
    cc.clear_caches()


@pytest.fixture
def tuned_device(device, only_engine, pretend_card, monkeypatch):
    """The device, where "auto" takes the direct engine's stencils and bands wherever they can."""
    only_engine("direct")
    plain = general.candidate
    monkeypatch.setattr(general, "candidate", lambda *args: plain(*args)._replace(seconds=1e9))
    pretend_card(multiprocessors=2)
    return device


@pytest.fixture
def on_cufft(monkeypatch):
    """Leaves the FFT engine only its general route."""
    monkeypatch.setattr(search, "reaches_every_output", lambda c: False)
    cc.clear_caches()
    yield
    cc.clear_caches()


@pytest.fixture
def fused_passes(monkeypatch):
    """Call it to keep the FFT engine on our own transforms, of one pass or of two."""

    def keep(count):
        every = search.ranked_shapes
        monkeypatch.setattr(library, "HOST_SECONDS", 1e9)
        monkeypatch.setattr(passes, "MOST_BYTES", 1 << 14 if count == 2 else passes.MOST_BYTES)
        monkeypatch.setattr(search, "LOOKED_AT", 10_000)
        monkeypatch.setattr(
            search,
            "ranked_shapes",
            lambda *args: [s for s in every(*args) if 1 + bool(s.inner.digits) == count],
        )
        cc.clear_caches()

    yield keep
    cc.clear_caches()


@pytest.fixture(params=["cufft", "one pass", "two passes"])
def fft_route(request, fused_passes):
    if request.param == "cufft":
        request.getfixturevalue("on_cufft")
    else:
        fused_passes(1 if request.param == "one pass" else 2)
    return request.param


@pytest.fixture
def any_cudnn(device, monkeypatch):
    """The real cuDNN on a GPU. On the host its stand-in, which still tests our work around it."""
    if device.real and NO_CUDNN:
        pytest.skip(NO_CUDNN)
    monkeypatch.setattr(cudnn, "missing", lambda: None)
    yield
    cc.clear_caches()


@pytest.fixture
def prefer_method(device, monkeypatch):
    """Call it to keep gemm to the methods with these words in their description, if it has any."""

    def prefer(words):
        def candidates(c, card, count):
            found = gemm.candidates(c, card, count + 1)
            fitting = [each for each in found if each.planned_bytes <= c.workspace_limit]
            return [each for each in fitting if words in each.method] or found

        monkeypatch.setitem(planner.ENGINES, "gemm", candidates)
        cc.clear_caches()

    yield prefer
    cc.clear_caches()


@pytest.fixture
def algo(request):
    name, _, method = request.param.partition(":")
    if method:
        request.getfixturevalue("prefer_method")(GEMM_METHODS[method])
    return name


def pytest_generate_tests(metafunc):
    """A test that takes `algo` runs on every engine, less those that `without` marks it with."""
    if "algo" in metafunc.fixturenames:
        left_out = [a for mark in metafunc.definition.iter_markers("without") for a in mark.args]
        algos = [algo for algo in planner.ENGINES if algo not in left_out]
        if metafunc.definition.get_closest_marker("each_gemm_method"):
            algos = [a for a in algos if a != "gemm"] + [f"gemm:{name}" for name in GEMM_METHODS]
        params = [pytest.param(a, marks=[pytest.mark.cudnn] * (a == "cudnn")) for a in algos]
        metafunc.parametrize("algo", params, indirect=True)
