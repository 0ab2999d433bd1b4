"""A good CuPy citizen: streams, threads, graphs, the allocator, and DLPack."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupyconv as cc
from cupyconv import runtime

from support import PASSES, assert_close, call, expected, operands, tolerance_of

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


def test_threads_on_their_own_streams_give_the_serial_bits(device, algo):
    def work(seed):
        with runtime.cupy.cuda.Stream(non_blocking=True):
            arrays = [device.put(array) for array in operands(X, W, seed=seed)]
            results = [call(direction, *arrays, algo=algo) for direction in PASSES * 5]
            return [result.get().tobytes() for result in results]

    cc.clear_caches()
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert together == [work(seed) for seed in range(8)]


def test_memory_comes_from_the_current_allocator_and_goes_back(device):
    cp = runtime.cupy
    x, w, _ = map(device.put, operands(X, W))
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        y = cc.conv(x, w, algo="gemm")
    assert pool.total_bytes() > pool.used_bytes() >= y.nbytes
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
