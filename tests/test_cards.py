"""Other cards: their plans give right results, and every kernel compiles for them within limits."""

import functools
import math
import re

import numpy as np
import pytest

from cupyconv import runtime
from cupyconv.candidate import Launch

import host
from support import BFLOAT16, SEEDS, compare, each_pass, planned, shapes_for

FORMATS = [("f4", "full"), (BFLOAT16, "full"), ("f8", "full"), ("f2", "full"), ("f4", "tf32")]


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "f8"])
@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.one_in(2)
def test_plans_of_older_cards_are_right(device, pretend_card, arch, dtype):
    pretend_card(arch, multiprocessors=1)
    compare(
        device,
        "gemm",
        (1, 16, 6, 9),
        (24, 16, 3, 3),
        np.dtype(dtype),
        passes=["forward", "grad_weight"],
    )


def extreme_call(rng):
    """A call whose few large sizes or steps may be anywhere: the arguments of `planned`."""

    def size(bits, chance):
        return int(2 ** rng.uniform(0, bits) if rng.random() < chance else rng.integers(1, 4))

    rank = rng.integers(1, 4)
    batch, groups, channels, filters = size(22, 0.4), size(18, 0.1), size(18, 0.5), size(18, 0.5)
    taps, outputs, stride, dilation = (
        [size(bits / rank, chance) for _ in range(rank)]
        for bits, chance in ((24, 0.3), (34, 1), (31, 0.05), (31, 0.05))
    )
    x, w, y = shapes_for(batch, channels, filters, outputs, taps, stride, dilation, groups)
    if sum(map(math.prod, (x, w, y))) > 2**33:
        return extreme_call(rng)
    args = each_pass(x, w, y)[rng.integers(3)]
    return args, {"stride": stride, "dilation": dilation, "groups": groups}


@pytest.mark.parametrize("arch", host.CARDS)
def test_plans_of_any_size_keep_to_the_limits_of_their_card(arch):
    rng, card = np.random.default_rng(arch), host.CARDS[arch]
    for _ in range(3 * SEEDS):
        args, options = extreme_call(rng)
        options |= {"algo": rng.choice(["auto", "gemm", "fft"]), "dtype": rng.choice(["f2", "f4"])}
        try:
            candidate = planned(*args, card=card, **options)
        except ValueError:
            assert options["algo"] != "auto"  # a named engine may decline
            continue
        assert candidate.planned_bytes <= card.memory // 4
        for launch in [step for step in candidate.launches if isinstance(step, Launch)]:
            resident = dict(launch.kernel.constants).get("BLOCKS_PER_SM", 1)
            assert 0 < launch.blocks < 2**31
            assert 0 < launch.threads <= min(1024, card.threads_per_multiprocessor / resident)
            assert resident * launch.shared_bytes <= card.shared_per_multiprocessor


@functools.cache
def compile_for(kernel, arch):
    """Compile with the options that CuPy adds, and return the static shared memory in bytes."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
    code, options = runtime.source(kernel)
    options += (
        f"-arch=sm_{arch}",
        "-ftz=true",
        "-default-device",
        "--ptxas-options=-v",
        "--no-cache",
    )
    if not kernel.needs_wgmma:  # far quicker; it still rejects an instruction that the card lacks
        options += ("--Ofast-compile=max",)
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(
        program, len(options), [option.encode() for option in options]
    )
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert b"registers" in log
    assert b"Performance Loss" not in log  # such as wgmma taken one at a time
    return sum(map(int, re.findall(rb"(\d+) bytes smem", log)))


# The host's sample starts with the first case, so that has to be the one with the wgmma kernels.
@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("arch", sorted(host.CARDS, key=lambda arch: arch != 90))
@pytest.mark.one_in(5)
def test_kernels_compile_and_fit(arch, form):
    card, (dtype, precision) = host.CARDS[arch], form
    x, w, y = (2, 32, 40, 40, 40), (64, 32, 3, 3, 3), (2, 64, 20, 20, 20)
    options = {
        "card": card,
        "dtype": dtype,
        "precision": precision,
        "stride": 2,
        "padding": 1,
        "boundary": "reflect",
    }
    candidates = [
        planned("conv_grad_input", y, w, x, algo="gemm", **options),
        planned("conv_grad_weight", x, y, w, algo="gemm", **options),
        planned("conv", (1, 2, 9, 9, 9), (2, 2, 3, 3, 3), algo="direct", **options),
        planned("conv", (2, 3, 40, 40, 40), (16, 3, 3, 5, 5), **options),
        planned("conv_grad_weight", x, (2, 32, 20, 20, 20), (32, 1, 3, 3, 3), groups=32, **options),
    ]
    if precision == "full" and dtype in ("f4", BFLOAT16):
        pooled = (2, 32, 20, 20, 1)
        candidates += [
            planned("conv_grad_input", y, w, x, algo="fft", **options),
            planned("conv", (8, 96, 64, 64), (3, 96, 5, 5), None, card, dtype, padding=2),
            planned("pool", x, None, 3, card, dtype, stride=2),
            planned("pool_grad", x, pooled, (2, 2, 40), card, dtype),
        ]
    if (dtype, precision) == ("f8", "full"):  # two passes, in the largest blocks
        candidates.append(
            planned("conv", (1, 1, 200, 600, 600), (1, 1, 63, 63, 63), None, card, dtype)
        )
    if card.has_wgmma and dtype != "f8":  # the longest of its main loops
        shapes = (128, 256, 16, 16), (256, 128, 5, 5), (128, 128, 32, 32)
        halving = options | {"padding": 2, "boundary": "constant"}
        candidates.append(planned("conv_grad_input", *shapes, algo="gemm", **halving))
    if dtype == "f2":  # one pass, and the product on tensor cores
        candidates.append(planned("conv", (64, 64, 9000), (64, 64, 200), None, card, algo="fft"))
    launches = [
        step for candidate in candidates for step in candidate.launches if isinstance(step, Launch)
    ]
    for kernel in {launch.kernel for launch in launches}:
        blocks = dict(kernel.constants).get("BLOCKS_PER_SM", 1)
        assert (
            blocks * (compile_for(kernel, arch) + kernel.shared_bytes + 1024)
            <= card.shared_per_multiprocessor
        )
