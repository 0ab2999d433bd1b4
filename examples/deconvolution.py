"""Blur a simulated microscope volume, then restore it by Richardson-Lucy deconvolution.

Run `python -m examples.deconvolution`. With no GPU it runs on NumPy.
"""

import argparse
import time

import numpy as np

import cupyconv as cc
from cupyconv.runtime import missing_gpu


def richardson_lucy(blur, image, iterations):
    """`blur` is an Operator whose filter is positive and sums to one."""
    estimate = image.copy()
    for _ in range(iterations):
        estimate *= blur.adjoint(image / blur(estimate))
    return estimate


def point_spread(size):
    """A focused Gaussian beam, which widens above and below its waist. (1, 1, z, y, x)."""
    z, y, x = np.ogrid[(slice(-(size // 2), size // 2 + 1),) * 3]
    width = (size / 16) ** 2 * (1 + (8 * z / size) ** 2)
    psf = np.exp(-(x * x + y * y) / (2 * width)) / width * np.exp(-((3 * z / size) ** 2))
    return np.float32(psf / psf.sum())[None, None]


def specimen(shape, rng):
    """Curved fibres and hollow vesicles on a dim background, in photons."""
    volume, along = np.full(shape, 20, np.float32), np.linspace(0, 1, 4 * max(shape))[:, None]
    for _ in range(14):
        start, bend, end = rng.random((3, 3)) * (np.array(shape) - 2)
        curve = ((1 - along) ** 2 * start + 2 * along * (1 - along) * bend + along**2 * end).T
        for corner in np.ndindex(2, 2, 2):
            volume[tuple(curve.astype(int) + np.array(corner)[:, None])] = 4000
    grid = np.ogrid[tuple(map(slice, shape))]
    for centre in (0.15 + 0.7 * rng.random((8, 3))) * shape:
        radius = np.sqrt(sum((axis - at) ** 2 for axis, at in zip(grid, centre, strict=True)))
        volume[abs(radius - shape[1] / 16) < 1] = 2500
    return volume[None, None]


def draw(path, volumes):
    from matplotlib.figure import Figure

    depth, height, _ = next(iter(volumes.values())).shape[2:]
    figure = Figure(figsize=(11, 5.8), layout="constrained")
    columns = figure.subplots(2, len(volumes), height_ratios=(height, depth)).T
    for axes, (name, volume) in zip(columns, volumes.items(), strict=True):
        axes[0].set_title(name)
        for axis, along in zip(axes, (0, 1), strict=True):
            view = volume[0, 0].sum(along)
            axis.imshow(view, cmap="magma", vmin=0, vmax=np.percentile(view, 99.7))
            axis.set(xticks=[], yticks=[], ylabel=("from above", "from the side")[along])
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="deconvolution.png")
    parser.add_argument("--size", type=int, default=128, help="cells across; half as many deep")
    parser.add_argument("--iterations", type=int, default=100)
    args = parser.parse_args()
    if reason := missing_gpu():
        print(f"No GPU: {reason}. Running on NumPy.")
        put = get = np.asarray
    else:
        from cupy import asarray as put
        from cupy import asnumpy as get

    rng = np.random.default_rng(0)
    truth = specimen((args.size // 2, args.size, args.size), rng)
    psf = put(point_spread(args.size // 4 - 1))
    blur = cc.Operator(psf, truth.shape, padding="same", boundary="symmetric", flip=True)
    print(blur)
    image = np.float32(rng.poisson(get(blur(put(truth)))))

    start = time.perf_counter()
    restored = get(richardson_lucy(blur, put(image), args.iterations))
    before, after = (np.linalg.norm(v - truth) / np.linalg.norm(truth) for v in (image, restored))
    seconds = time.perf_counter() - start
    print(f"{args.iterations} iterations in {seconds:.2f} s: error {before:.2f} -> {after:.2f}")
    draw(args.picture, {"specimen": truth, "blurred, with noise": image, "restored": restored})
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
