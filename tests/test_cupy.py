"""A good CuPy citizen: streams, threads, graphs, the allocator, and DLPack."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime

from support import PASSES, assert_close, call, expected, operands, random, tolerance_of

pytestmark = pytest.mark.gpu
X, W = (4, 32, 20, 24), (32, 32, 3, 3)


@pytest.mark.parametrize("direction", PASSES)
def test_a_graph_replays_without_touching_later_arrays(device, algo, direction):
    cp = runtime.cupy
    arrays = operands(X, W, padding=1)
    with cp.cuda.Stream(non_blocking=True) as stream:
        on_device = [cp.zeros(array.shape, "f4") for array in arrays]
        out = call(direction, *on_device, padding=1, algo=algo)
        stream.begin_capture()
        call(direction, *on_device, padding=1, algo=algo, out=out)
        graph = stream.end_capture()
        cc.clear_caches()
        bystanders = [cp.ones(size, "u1") for size in [512] * 64 + [1 << 16] * 64]
        for target, array in zip(on_device, arrays, strict=True):
            target.set(array)
        for _ in range(2):
            graph.launch()
        assert_close(
            out.get(),
            expected(direction, *arrays, padding=1),
            tolerance_of(out.dtype, algo),
            per_sample=direction != "grad_weight",
        )
        assert all((array == 1).all() for array in bystanders)


def every_kind_of_call(device, seed):
    """Each takes `out`. Beside the engines' own tests, these reach the other kernels."""

    def put(*shapes, dtype="f4"):
        rng = np.random.default_rng(seed)
        return [device.put(random(rng, shape, dtype)) for shape in shapes]

    image, filters = put((2, 3, 90, 100), (8, 3, 5, 5), dtype="f2")
    x, w, dy = put(X, W, (4, 32, 10, 12))
    plane, taps = put((200, 300), (5, 4))
    calls = [
        partial(cc.conv, image, filters, padding=2, boundary="reflect"),
        partial(cc.conv_grad_input, dy, w, X, stride=2, padding=1, boundary="edge"),
        partial(cc.pool, x, (20, 24), mode="sum"),
        lambda out=None: cc.ndimage.convolve(plane, taps, out),
    ]
    for algo in ["direct"] + ["cudnn"] * cc.dnn.available():
        options = {"stride": 2, "padding": 1, "algo": algo}
        calls += [partial(cc.pool, x, 3, **options), partial(cc.pool_grad, x, dy, 3, **options)]
    return calls


def test_a_graph_outlives_the_caches(device, algo):
    cp = runtime.cupy
    with cp.cuda.Stream(non_blocking=True) as stream:
        x, w, _ = map(device.put, operands(X, W))
        calls = [partial(cc.conv, x, w, algo=algo), *every_kind_of_call(device, 0)]
        outs = [work() for work in calls]
        serial = [out.get().tobytes() for out in outs]
        stream.begin_capture()
        for work, out in zip(calls, outs, strict=True):
            work(out=out)
        graph = stream.end_capture()
        cc.clear_caches()
        for batch in range(1, 4):  # whatever was freed is used again
            cc.conv(x[:batch], w, algo=algo)
        for out in outs:
            out.fill(np.nan)
        graph.launch()
        assert [out.get().tobytes() for out in outs] == serial


def test_a_graph_owns_the_copies_that_its_calls_make(device):
    cp = runtime.cupy
    with cp.cuda.Stream(non_blocking=True) as stream:
        x, w, _ = map(device.put, operands(X, W))
        short, long = (cp.arange(size).astype("F") * 1j for size in (9, 5000))
        calls = [
            lambda: cc.signal.correlate(short, long),
            lambda: cc.signal.fftconvolve(x.T, x.T[:, :3], axes=1),
            lambda: cc.theano.pool_2d(x.reshape(4, 4, 8, 20, 24)[:, :3, :5], (2, 2), True),
            lambda: cc.conv(x, w, padding=1, out=x),
        ]
        original = x.copy()
        serial = [work().get().tobytes() for work in calls]
        x[...] = original
        with cp.cuda.using_allocator((pool := cp.cuda.MemoryPool()).malloc):
            stream.begin_capture()
            results = [work() for work in calls]
            graph = stream.end_capture()
        assert pool.free_bytes() == 0  # or the graph would write to memory that is on offer
        graph.launch()
        assert [result.get().tobytes() for result in results] == serial


def test_threads_on_their_own_streams_give_the_serial_bits(device, algo):
    def work(seed):
        with runtime.cupy.cuda.Stream(non_blocking=True):
            arrays = [device.put(array) for array in operands(X, W, seed=seed)]
            results = [call(direction, *arrays, algo=algo) for direction in PASSES * 5]
            results += [work() for work in every_kind_of_call(device, seed)]
            return [result.get().tobytes() for result in results]

    cc.clear_caches()
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert together == [work(seed) for seed in range(8)]


def test_memory_comes_from_the_current_allocator_and_goes_back(device, algo):
    cp = runtime.cupy
    x, w, _ = map(device.put, operands(X, W))
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        y = cc.conv(x, w, algo=algo)
    assert pool.used_bytes() >= y.nbytes
    assert pool.total_bytes() >= y.nbytes + cc.plan(cc.conv, x, w, algo=algo).workspace
    del y
    assert pool.used_bytes() == 0


class Foreign:
    """A GPU array of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_arrays_come_in_without_a_copy(device):
    x, w, _ = operands(X, W)
    memory = device.put(x)
    out = Foreign(memory[1:])
    assert cc.conv(Foreign(memory[:-1]), Foreign(device.put(w)), padding=1, out=out) is out
    assert_close(memory[1:].get(), cc.conv(x[:-1].astype(np.float64), w, padding=1))
