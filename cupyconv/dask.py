"""Lazy convolution of Dask arrays, whose chunks are CuPy or NumPy arrays.

Each chunk gets a halo from its neighbours, and the result is that of the whole array.

>>> import dask.array as da
>>> from cupyconv.dask import convolve
>>> convolve(da.arange(1, 10, chunks=5), [1, -1, 0, 1, -1], mode="wrap").compute()
array([ 2, -7,  2,  2,  2,  2,  2, -7,  2])
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import dask
import dask.array as da
import numpy as np

from cupyconv import ndimage, ops, runtime
from cupyconv.arrays import Array
from cupyconv.options import Options
from cupyconv.problem import Problem, axis_order, describe
from cupyconv.raw_kernels.parameters import ceil_div
from cupyconv.reference import source_cells

__all__ = ["conv", "convolve"]

MOST_PADDED = 3  # times its length. Past that an axis is mostly padding, and stays whole


def conv(
    x: Any, w: Any, bias: Any = None, *, on_gpu: bool = False, **options: Unpack[Options]
) -> Any:
    """`cupyconv.conv` of a Dask array. `w` and `bias` may be arrays of any kind.

    >>> import dask.array as da, numpy as np
    >>> x = da.ones((1, 2, 100, 100), chunks=40)
    >>> conv(x, np.ones((8, 2, 3, 3)), stride=2, padding=1).chunks
    ((1,), (8,), (20, 20, 10), (20, 20, 10))

    It takes all options but `unshared`, `out`, `alpha` and `beta`. With `on_gpu`, each NumPy chunk
    is convolved on the worker's GPU, and comes back.
    """
    if given := sorted(options.keys() & {"out", "alpha", "beta"}):
        raise TypeError(f"a Dask array is lazy, so conv takes no {given[0]}. Scale the result.")
    x, w, bias = _chunked("x", x), _small(w), None if bias is None else _small(bias)
    arrays = _outline(x), _outline(w), None if bias is None else _outline(bias), None
    problem = describe("conv", arrays, None, options)
    if problem.settings.unshared:
        raise ValueError("unshared filters are as large as the data. Use cupyconv.conv.")
    result = problem.result
    meta = np.empty_like(x._meta, result.dtype)
    if 0 in result.shape:
        return da.zeros_like(x, result.dtype, shape=result.shape)

    _, channels, *spatial = axis_order("x", problem.settings)
    chunks, depths, padding = list(x.chunks), {}, list(problem.padding)
    chunks[channels] = (result.shape[channels],)
    x = x.rechunk({channels: -1})
    for index, axis in enumerate(spatial):
        cuts = _cuts(problem, index, x.chunks[axis])
        chunks[axis] = cuts.outputs
        if len(cuts.outputs) == 1:  # the call itself pads
            x = x.rechunk({axis: -1})
            continue
        x = _padded(x, axis, cuts.places, problem.settings.boundary).rechunk({axis: cuts.inputs})
        depths[axis], padding[index] = cuts.depth, (0, 0)
    keywords: dict[str, Any] = {**options, "padding": tuple(padding)}
    work = functools.partial(_on_chunk, ops.conv, on_gpu, **keywords)
    blocks = da.overlap.overlap(x, depths, "none", allow_rechunk=False)
    others = [_whole(array) for array in (w, bias) if array is not None]
    return da.map_blocks(work, blocks, *others, chunks=tuple(chunks), meta=meta, token="conv")


class _Cuts(NamedTuple):
    """Of one axis. With its halo, each chunk starts at the first cell of one of its outputs."""

    places: range  # of the cells that the filter passes over, padding included
    inputs: tuple[int, ...]  # the chunks of those
    depth: tuple[int, int]  # their halo
    outputs: tuple[int, ...]  # the chunks of the result


def _cuts(problem: Problem, index: int, chunks: tuple[int, ...]) -> _Cuts:
    """The chunks of x carry over as far as the stride allows, but none is thinner than a halo."""
    n, k, outputs = (array.shape[index + 2] for array in (problem.x, problem.w, problem.y))
    settings, (before, _) = problem.settings, problem.padding[index]
    stride, halo = settings.stride[index], (k - 1) * settings.dilation[index]
    length, lead = (outputs - 1) * stride + halo + 1, min(before, halo)
    firsts, starts, least = [0], [0], max(lead, halo - lead, 1)
    for edge in itertools.accumulate(chunks[:-1] if length <= MOST_PADDED * n else ()):
        first = ceil_div(edge + before - lead, stride)
        start = first * stride + lead
        if firsts[-1] < first < outputs and starts[-1] + least <= start <= length - least:
            firsts.append(first)
            starts.append(start)
    places = range(-before, length - before)
    return _Cuts(places, _sizes(starts, length), (lead, halo - lead), _sizes(firsts, outputs))


def _padded(x: Any, axis: int, places: range, boundary: str) -> Any:
    """Not by `dask.array.pad`, whose reflections end with the array."""
    n, others = x.shape[axis], (slice(None),) * axis

    def padding(places: range) -> Any:
        shape, chunks = ((*a[:axis], len(places), *a[axis + 1 :]) for a in (x.shape, x.chunks))
        if boundary == "constant":
            return da.zeros_like(x, shape=shape, chunks=chunks)
        cells = source_cells(np.array(places), n, boundary)
        slab = x[*others, cells.min() : cells.max() + 1].rechunk({axis: -1})
        copy = operator.itemgetter((*others, cells - cells.min()))
        return slab.map_blocks(copy, chunks=da.core.normalize_chunks(chunks, shape), meta=x._meta)

    ends = range(places.start, min(places.stop, 0)), range(n, places.stop)
    before, after = ([padding(end)] if end else [] for end in ends)
    return da.concatenate([*before, x[*others, : max(places.stop, 0)], *after], axis)


def _sizes(starts: list[int], stop: int) -> tuple[int, ...]:
    return tuple(np.diff([*starts, stop]).tolist())


def convolve(
    input: Any,
    weights: Any,
    *,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    on_gpu: bool = False,
) -> Any:
    """`cupyconv.ndimage.convolve` of a Dask array. `weights` and `on_gpu` are as for `conv`."""
    input, weights = _chunked("input", input), _small(weights)
    options: dict[str, Any] = {"mode": mode, "cval": cval, "origin": origin}
    # An empty array meets every check, and gives the result's type.
    stand_ins = np.empty((0,) * input.ndim, input.dtype), np.zeros(weights.shape, weights.dtype)
    dtype = ndimage.convolve(*stand_ins, **options).dtype

    shifts = np.broadcast_to(origin, input.ndim).tolist()
    halos = [k // 2 + abs(shift) for k, shift in zip(weights.shape, shifts, strict=True)]
    if short := {a: -1 for a, halo in enumerate(halos) if input.shape[a] <= 2 * halo}:
        input = input.rechunk(short)
    depth = tuple([halo * (n > 1) for halo, n in zip(halos, input.numblocks, strict=True)])
    # At the ends of the array a chunk's own mode is right, unless that wraps round.
    boundary = "periodic" if ndimage.BOUNDARIES[mode] == "wrap" else "none"
    work = functools.partial(_on_chunk, ndimage.convolve, on_gpu, **options)
    blocks = da.overlap.overlap(input, depth, boundary) if any(depth) else input
    meta = np.empty_like(input._meta, dtype)
    whole = da.map_blocks(work, blocks, _whole(weights), meta=meta, token="convolve")
    return da.overlap.trim_overlap(whole, depth, boundary) if any(depth) else whole


def _on_chunk(
    function: Callable[..., Any], on_gpu: bool, chunk: Any, *others: Any, **options: Any
) -> Any:
    """Each worker may have its own GPU, so the filters go to wherever the chunk is."""
    chunk = runtime.adopt(chunk)
    visits = on_gpu and not runtime.is_on_device(chunk)
    chunk = runtime.to_device(chunk) if visits else chunk
    others = tuple(map(runtime.to_host, others))
    if runtime.is_on_device(chunk):
        others = tuple([runtime.upload(array, chunk) for array in others])
    result = function(chunk, *others, **options)
    return runtime.to_host(result) if visits else result


def _chunked(name: str, array: Any) -> Any:
    if not isinstance(array, da.Array):
        raise TypeError(f"{name} must be a Dask array, not {type(array).__name__}.")
    if np.isnan(array.shape).any():
        raise ValueError(f"{name} has chunks of unknown size. Call its compute_chunk_sizes().")
    return array


def _small(array: Any) -> Any:
    """A filter as the graph holds it: lazy, or a copy on the host that no later change reaches."""
    if isinstance(array, da.Array):
        return _chunked("the filter", array)
    return np.array(runtime.to_host(runtime.adopt(array)))


def _whole(array: Any) -> Any:
    """As one task, which all chunks share."""
    return dask.delayed(array, pure=True)


def _outline(array: Any) -> Array:
    return Array(array.shape, (0,) * array.ndim, array.dtype, None, 0)
