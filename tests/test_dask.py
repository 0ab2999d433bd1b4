"""Dask arrays give the whole array's result, however they are cut."""

import numpy as np
import pytest
import scipy.ndimage

import cupyconv as cc
from cupyconv import runtime
from cupyconv.options import BOUNDARIES, PADDINGS

from support import SEEDS, assert_close, operands, random

da = pytest.importorskip("dask.array")
from cupyconv.dask import conv, convolve  # noqa: E402


def any_chunks(rng, array):
    """Uneven ones, of which many are thinner than a halo."""
    cuts = [np.unique([0, n, *rng.integers(0, n + 1, rng.integers(5))]) for n in array.shape]
    return da.from_array(array, tuple(tuple(np.diff(edges).tolist()) for edges in cuts))


def computed(lazy):
    """Also checks that each chunk has the shape that was promised."""
    chunks = np.empty(lazy.numblocks, object)
    values = da.compute(*lazy.to_delayed().flat, scheduler="sync")
    for index, chunk in zip(np.ndindex(lazy.numblocks), values, strict=True):
        assert chunk.shape == tuple(c[i] for c, i in zip(lazy.chunks, index, strict=True))
        assert (type(chunk), chunk.dtype) == (np.ndarray, lazy.dtype)
        chunks[index] = chunk
    return np.block(chunks.tolist())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_conv_for_any_padding_boundary_and_stride(seed):
    rng = np.random.default_rng(seed)
    rank, last = 1 + seed % 3 // 2, seed % 4 == 0
    k, (stride, dilation) = rng.integers(1, 6, rank), rng.choice([1, 1, 2, 3, 7], (2, rank))
    pads = rng.choice([0, 1, 2, 5, 40], (rank, 2))
    padding = pads if seed % 2 else rng.choice(PADDINGS[1:])
    n = np.maximum((k - 1) * dilation + 1 - pads.sum(1), 1) + rng.integers(0, 40 // rank, rank)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "channels_last": last}
    options |= {"boundary": BOUNDARIES[seed % 5], "groups": 2, "flip": rng.random() < 0.5}
    x, w = (random(rng, shape, "i8") for shape in ((2, 4, *n), (6, 2, *k)))
    x, w = (np.moveaxis(a, 1, -1) if last else a for a in (x, w))
    bias = random(rng, 6, "i8")
    lazy = conv(any_chunks(rng, x), w, bias, **options)
    assert_close(computed(lazy), cc.conv(x, w, bias, **options))


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_convolve_for_any_mode_and_origin(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 2
    shape, taps = rng.integers(1, 40 // rank, rank), rng.integers(1, 12, rank)
    x, w = random(rng, shape, "u1"), rng.random(taps) / taps.prod()
    mode = ["reflect", "mirror", "wrap", "nearest", "constant"][seed % 5]
    origin = rng.integers(-(taps // 2), (taps + 1) // 2).tolist()
    options = {"mode": mode, "cval": 7.5, "origin": origin}
    lazy = convolve(any_chunks(rng, x), w, **options)
    assert_close(computed(lazy), cc.ndimage.convolve(x, w, **options))


def test_wrap_goes_round_the_whole_array_and_not_each_chunk():
    result = convolve(da.arange(1, 10, chunks=5), np.array([1, -1, 0, 1, -1]), mode="wrap")
    assert result.compute().tolist() == [2, -7, 2, 2, 2, 2, 2, -7, 2]


def test_nothing_runs_until_it_is_asked_for_and_chunks_carry_over():
    x = da.ones((1, 2, 90, 80), chunks=(1, 2, 40, 30)).map_blocks(pytest.fail, meta=np.empty(0))
    w = np.ones((2, 2, 5, 4))
    assert conv(x, w, padding="same", boundary="wrap").chunks == x.chunks
    assert convolve(x, w[:1, :1]).chunks == x.chunks


def test_the_filter_may_be_lazy_and_is_otherwise_copied():
    x, w, _ = operands((1, 2, 20), (3, 2, 4), "f8")
    wanted, chunked = cc.conv(x, w), da.from_array(x, 6)
    results = [conv(chunked, given) for given in (w, w.tolist(), da.from_array(w.copy(), 2))]
    w[...] = 0
    for result in results:
        assert_close(computed(result), wanted)


def test_numpy_chunks_may_visit_the_gpu(device):
    x, w, _ = operands((1, 2, 30), (3, 2, 4))
    chunked, options = da.from_array(x, 10), {"padding": "same", "boundary": "wrap"}
    y = computed(conv(chunked, device.put(w), on_gpu=True, **options))
    assert_close(y, cc.conv(x.astype("f8"), w, **options))
    assert (y != cc.conv(x, w, **options)).any()  # which sums in 64 bits
    filtered = computed(convolve(chunked, w[:1, :1], on_gpu=True))
    assert_close(filtered, scipy.ndimage.convolve(x.astype("f8"), w[:1, :1]))


def test_an_axis_that_is_mostly_padding_is_never_padded():
    x, w, _ = operands((1, 2, 12), (1, 2, 3), "i8")
    options = {"padding": "same", "dilation": 10**9, "boundary": "wrap"}
    assert_close(computed(conv(da.from_array(x, 5), w, **options)), cc.conv(x, w, **options))


def test_empty_arrays_and_scalars():
    assert convolve(da.ones(()), 2.0).compute() == 2
    assert computed(conv(da.ones((0, 2, 9), chunks=4), np.ones((3, 2, 2)))).shape == (0, 3, 8)
    assert computed(convolve(da.ones((0, 9), chunks=4), np.ones((3, 2)))).shape == (0, 9)


def test_bad_input_is_refused_before_anything_runs():
    x, w = da.ones((1, 2, 9), chunks=4), np.ones((3, 2, 2))
    for error, words, work in [
        (ValueError, "channels", lambda: conv(x, w[:, :1])),
        (TypeError, "no out", lambda: conv(x, w, out=x)),
        (TypeError, "must be a Dask array", lambda: conv(w, w)),
        (ValueError, "unshared", lambda: conv(x, np.ones((3, 8, 2, 2)), unshared=True)),
        (ValueError, "unknown size", lambda: conv(x[..., x[0, 0] > 0], w)),
        (RuntimeError, "mode must be", lambda: convolve(x, w, mode="periodic")),
        (RuntimeError, "weights must have 3 axes", lambda: convolve(x, w[0])),
    ]:
        with pytest.raises(error, match=words):
            work()


def test_on_a_cluster(device):
    distributed = pytest.importorskip("distributed")
    x, w, _ = operands((1, 2, 20, 18, 16), (3, 2, 3, 9, 3))
    chunked = da.from_array(x, (1, 2, 10, 3, 16))
    if device.real:
        chunked = chunked.map_blocks(runtime.cupy.asarray)
    options = {"stride": (2, 1, 1), "padding": "same", "boundary": "reflect"}
    lazy = conv(chunked, w, **options), convolve(chunked[0, 0], w[0, 0], mode="wrap")
    settings = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(**settings, dashboard_address=None) as cluster,
        distributed.Client(cluster) as client,
    ):
        y, filtered = map(runtime.to_host, client.compute(list(lazy), sync=True))
    assert_close(y, cc.conv(x.astype("f8"), w, **options))
    assert_close(filtered, scipy.ndimage.convolve(x[0, 0].astype("f8"), w[0, 0], mode="wrap"))


@pytest.mark.gpu
def test_a_volume_larger_than_the_memory_pool(device):
    cp, pool = runtime.cupy, runtime.cupy.cuda.MemoryPool()
    x, w, _ = operands((1, 1, 256, 256, 256), (1, 1, 5, 5, 5))
    options = {"padding": "same", "boundary": "reflect"}
    wanted = cc.conv(device.put(x), device.put(w), **options).get()
    pool.set_limit(x.nbytes // 4)
    lazy = conv(da.from_array(x, 64), w, on_gpu=True, **options)
    with cp.cuda.using_allocator(pool.malloc):
        assert_close(lazy.compute(scheduler="sync"), wanted)
    assert pool.total_bytes() > 0
