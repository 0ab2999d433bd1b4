"""Richardson-Lucy on an Operator against the same loop on cupy.fft, and a large call's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cupy as cp
import cupyx.scipy.signal

import cupyconv as cc
from benchmarks import measure
from examples.deconvolution import point_spread, richardson_lucy

VOLUME, MICROSCOPE, TAPS, ITERATIONS = (256, 512, 512), (200, 1024, 1024), 63, 20
# The lengths tried for the hand-written loop. Zeros need half the filter as padding.
LENGTHS = {"constant": [(288, 544, 544), (288, 560, 560), (288, 576, 576)], "wrap": [VOLUME]}
AXES = (2, 3, 4)


class ByHand:
    """Keeps both spectra, with the centring and the scale of the inverse folded in."""

    def __init__(self, psf: Any, lengths: tuple[int, ...]) -> None:
        padded = cp.pad(psf, [(0, 0), (0, 0), *[(0, n - TAPS) for n in lengths]])
        centred = cp.roll(padded, (-(TAPS // 2),) * 3, AXES)
        self.lengths, self.spectrum = lengths, cp.fft.rfftn(centred, axes=AXES, norm="forward")
        self.conjugate = self.spectrum.conj()

    def __call__(self, x: Any) -> Any:
        return self._apply(x, self.spectrum)

    def adjoint(self, y: Any) -> Any:
        return self._apply(y, self.conjugate)

    def _apply(self, x: Any, spectrum: Any) -> Any:
        product = cp.fft.rfftn(x, self.lengths, AXES)
        product *= spectrum
        return cp.fft.irfftn(product, self.lengths, AXES, "forward")[..., *map(slice, VOLUME)]


def deconvolve(boundary: str) -> None:
    psf = cp.asarray(point_spread(TAPS))
    image = cp.random.default_rng(0).random((1, 1, *VOLUME), "f4") + 0.1

    def timed(make: Callable[[], Any]) -> tuple[float, Any]:
        """The time includes preparing the filter."""
        result = richardson_lucy(make(), image, ITERATIONS)
        return measure.device_seconds(lambda: richardson_lucy(make(), image, ITERATIONS), 3), result

    options = {"padding": "same", "flip": True, "boundary": boundary}
    ours, result = timed(lambda: cc.Operator(psf, image.shape, **options))
    rivals = [timed(functools.partial(ByHand, psf, lengths)) for lengths in LENGTHS[boundary]]
    theirs, wanted = min(rivals, key=lambda rival: rival[0])
    difference = float(cp.linalg.norm(result - wanted) / cp.linalg.norm(wanted))
    print(
        f"{ITERATIONS} iterations, boundary={boundary!r}: {ours * 1e3:.1f} ms, by hand "
        f"{theirs * 1e3:.1f} ms, {theirs / ours:.2f}x; they differ by {difference:.0e}"
    )
    if not difference < 1e-4:
        raise SystemExit("WRONG")


class Peak(cp.cuda.MemoryHook):
    """The most bytes that have been in use at once, beyond those in use at the start."""

    name, used, most = "Peak", 0, 0

    def malloc_postprocess(self, *, mem_size: int, **_: int) -> None:
        self.used += mem_size
        self.most = max(self.most, self.used)

    def free_postprocess(self, *, mem_size: int, **_: int) -> None:
        self.used -= mem_size


def memory() -> None:
    random = cp.random.default_rng(0)
    x, w = (random.standard_normal(shape, "f4") for shape in (MICROSCOPE, (TAPS,) * 3))
    limited = {"padding": "same", "flip": True, "workspace_limit": 512 << 20}
    calls = {
        "cupyx fftconvolve": lambda: cupyx.scipy.signal.fftconvolve(x, w, "same"),
        "signal.fftconvolve": lambda: cc.signal.fftconvolve(x, w, "same"),
        "conv within 512 MiB": lambda: cc.conv(x[None, None], w[None, None], **limited)[0, 0],
    }
    wanted = None
    for name, call in calls.items():
        cp.fft.config.get_plan_cache().clear()  # a cached plan holds its work area
        with Peak() as peak:
            result = call()
        wanted = result if wanted is None else wanted
        difference = float(cp.linalg.norm(result - wanted) / cp.linalg.norm(wanted))
        print(
            f"{name:20} {peak.most / 2**20:6.0f} MiB with the result, "
            f"{measure.device_seconds(call, 5) * 1e3:5.2f} ms, differs by {difference:.0e}"
        )
        if not difference < 2 * measure.TOLERANCE["fp32"]:
            raise SystemExit("WRONG")


if __name__ == "__main__":
    for boundary in LENGTHS:
        deconvolve(boundary)
    memory()
