"""Apply a 3-D filter bank to an MRI scan, then recover the bank by gradient steps.

The scan is the functional MRI volume that ships with nibabel (MIT licence).
Run `python -m examples.mri_filter_bank`. With no GPU it runs on NumPy.
"""

import argparse
import time
from importlib.resources import files

import nibabel
import numpy as np
from matplotlib.figure import Figure

import cupyconv as cc
from cupyconv.runtime import missing_gpu

SMOOTH, SLOPE, CURVE = np.array([1, 2, 1]) / 4, np.array([-1, 0, 1]) / 2, np.array([1, -2, 1])
FACTORS = {  # along z, y and x
    "blur": (SMOOTH, SMOOTH, SMOOTH),
    "d/dx": (SMOOTH, SMOOTH, SLOPE),
    "d/dy": (SMOOTH, SLOPE, SMOOTH),
    "d/dz": (SLOPE, SMOOTH, SMOOTH),
    "d²/dx²": (SMOOTH, SMOOTH, CURVE),
    "d²/dxdy": (SMOOTH, SLOPE, SLOPE),
}


def load_scan():
    """The head in the first frame, standardised, as (1, 1, z, y, x)."""
    scan = nibabel.load(files("nibabel") / "tests/data/example4d.nii.gz").get_fdata()
    volume = scan[28:100, :, :, 0].T
    return np.ascontiguousarray((volume - volume.mean()) / volume.std(), np.float32)[None, None]


def recover(x, target, w, steps, **options):
    """Minimise |conv(x, w) - target|² by conjugate gradients, and yield w after each step."""

    def energy(array, filter_axis):
        return (
            (array * array)
            .sum(axis=(1 - filter_axis, 2, 3, 4), keepdims=True)
            .reshape(-1, 1, 1, 1, 1)
        )

    residual = target - cc.conv(x, w, **options)
    direction, previous = 0, 1
    for _ in range(steps):
        descent = cc.conv_grad_weight(x, residual, w.shape, **options)
        current = energy(descent, 0)
        direction, previous = descent + current / previous * direction, current
        change = cc.conv(x, direction, **options)
        length = current / energy(change, 1)
        w = w + length * direction
        residual -= length.swapaxes(0, 1) * change
        yield w


def draw(path, scan, responses, bank, found, errors):
    figure = Figure(figsize=(13, 6), layout="constrained")
    axes = figure.subplots(3, 1 + len(bank), height_ratios=(4, 1.3, 1.3))
    middle = scan.shape[2] // 2
    for axis, name, volume in zip(
        axes[0], ["scan", *FACTORS], [scan[0, 0], *responses[0]], strict=True
    ):
        axis.imshow(volume[middle], cmap="gray", origin="lower")
        axis.set_title(name)
    for row, label, filters in ((1, "true", bank), (2, "recovered", found)):
        for axis, taps, true in zip(axes[row, 1:], filters, bank, strict=True):
            axis.imshow(
                np.hstack(taps[0]), cmap="RdBu_r", vmin=-abs(true).max(), vmax=abs(true).max()
            )
            axis.set_title(f"{label}, z = 0, 1, 2", fontsize=9)
    for axis in axes.flat:
        axis.set_axis_off()
    curve = figure.add_subplot(axes[0, 0].get_gridspec()[1:, 0])
    curve.semilogy(errors)
    curve.set(xlabel="step", ylabel="filter error")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="mri_filter_bank.png")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    options = {"padding": "same", "boundary": "edge"}
    if reason := missing_gpu():
        print(f"No GPU: {reason}. Running on NumPy.")
        put = get = np.asarray
    else:
        from cupy import asarray as put
        from cupy import asnumpy as get

        options["algo"] = "gemm"

    scan = load_scan()
    bank = np.float32([[np.einsum("i,j,k", *factors)] for factors in FACTORS.values()])
    x, w = put(scan), put(bank)
    print(cc.plan(cc.conv, x, w, **options))
    responses = cc.conv(x, w, **options)
    print(cc.plan(cc.conv_grad_weight, x, responses, w.shape, **options))

    start = time.perf_counter()
    path = [get(guess) for guess in recover(x, responses, 0 * w, args.steps, **options)]
    errors = [np.linalg.norm(guess - bank) / np.linalg.norm(bank) for guess in path]
    print(
        f"{args.steps} steps in {time.perf_counter() - start:.2f} s: filter error {errors[-1]:.1e}"
    )
    draw(args.picture, scan, get(responses), bank, path[-1], errors)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
