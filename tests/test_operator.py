"""`Operator`: its results on every engine, what it prepares, and the solvers that take it."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse.linalg

import cupyconv as cc
from cupyconv import preparation, runtime

from support import assert_close, channels_last_view, expected, operands, tolerance_of

pytestmark = pytest.mark.one_in(2)

X, W = (3, 16, 9, 12), (32, 16, 3, 3)


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that run, in order."""
    names, load = [], runtime.load

    @functools.cache
    def noting(kernel, device):
        function = load(kernel, device)
        return lambda *args: (names.append(kernel.name), function(*args))

    monkeypatch.setattr(runtime, "load", noting)
    cc.clear_caches()
    yield names
    cc.clear_caches()


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "flip": True}], ids=str)
def test_both_directions_ignore_later_changes_to_the_filter(device, algo, options):
    arrays = operands(X, W, **options)
    x, w, y = map(device.put, arrays)
    operator = cc.Operator(w, X, algo=algo, **options)
    w[...] = np.nan
    for _ in range(2):
        for direction, result in (("forward", operator(x)), ("grad_input", operator.adjoint(y))):
            wanted = expected(direction, *arrays, **options)
            assert_close(device.get(result), wanted, tolerance_of(result.dtype, algo))
        cc.clear_caches()


@pytest.mark.parametrize("boundary", ["constant", "reflect", "wrap"])
@pytest.mark.one_in(3)
def test_the_adjoint_is_exact(device, fft_route, boundary):
    options = {"padding": "same", "boundary": boundary}
    x, w, y = operands((2, 1, 70, 64), (1, 1, 20, 9), "c16", **options)
    operator = cc.Operator(device.put(w), x.shape, algo="fft", **options)
    image, back = device.get(operator(device.put(x))), device.get(operator.adjoint(device.put(y)))
    assert_close(image, cc.conv(x, w, **options))
    np.testing.assert_allclose(np.vdot(image, y), np.vdot(x, back), rtol=1e-12)


@pytest.mark.parametrize(
    ("engine", "kernel", "shape"),
    [("gemm", "pack", X), ("fft", "fft_gather", X), ("fft", "fft_transform", (1, 16, 32, 32))],
)
def test_the_filter_is_prepared_once(device, launched, engine, kernel, shape):
    x, w, _ = map(device.put, operands(shape, W))
    plain = device.get(cc.conv(x, w, algo=engine))
    every = sum(kernel in name for name in launched)
    operator = cc.Operator(w, shape, algo=engine)
    operator(x)
    cc.clear_caches()
    launched.clear()
    assert device.get(operator(x)).tobytes() == plain.tobytes()
    assert sum(kernel in name for name in launched) == every - 1


def test_pieces_that_reuse_their_scratch_are_not_prepared(device, on_cufft):
    x, w, dy = operands((2, 2, 70, 61), (3, 2, 7, 9))
    operator = cc.Operator(device.put(w), x.shape, algo="fft", workspace_limit=40_000)
    for _ in range(2):
        assert_close(device.get(operator(device.put(x))), expected("forward", x, w, dy))


def test_other_types_layouts_and_out(device, monkeypatch):
    monkeypatch.setattr(preparation, "MOST_PREPARATIONS", 1)
    x, w, y = operands(X, W)
    operator, wanted = (
        cc.Operator(device.put(w), list(X), algo="gemm"),
        expected("forward", x, w, y),
    )
    assert_close(device.get(operator(channels_last_view(device, x))), wanted)
    assert_close(device.get(operator(device.put(x.astype("f8")))), wanted)
    out = device.put(y)
    assert operator(device.put(x), out=out, alpha=2, beta=-1) is out
    assert_close(device.get(out), 2 * wanted - y)


def test_options_are_copied_too():
    padding = [1, 0]
    operator = cc.Operator(np.ones((1, 1, 3, 3)), np.array([1, 1, 5, 5]), padding=padding)
    padding[1] = 4
    assert operator(np.ones((1, 1, 5, 5))).shape == operator.y_shape == (1, 1, 5, 3)
    assert (operator.shape, operator.dtype) == ((15, 25), np.float64)
    assert "(1, 1, 5, 5) -> (1, 1, 5, 3)" in repr(operator)


def test_bad_input(device):
    w = device.put(np.ones(W, "f4"))
    with pytest.raises(ValueError, match="the input has 5 channels"):
        cc.Operator(w, (3, 5, 9, 12))
    with pytest.raises(TypeError, match="whole shape"):
        cc.Operator(w, 7)
    with pytest.raises(TypeError, match="takes no alpha"):
        cc.Operator(w, X, alpha=2)
    operator = cc.Operator(w, X)
    with pytest.raises(ValueError, match=r"takes shape \(3, 16, 9, 12\), not \(1, 16, 9, 12\)"):
        operator(device.put(np.ones((1, *X[1:]), "f4")))
    with pytest.raises(ValueError, match=r"adjoint takes shape \(3, 32, 7, 10\)"):
        operator.adjoint(device.put(np.ones(X, "f4")))
    with pytest.raises(TypeError, match="mixed"):
        operator(np.ones(X, "f4"))


def deblurring():
    x = np.random.default_rng(0).standard_normal((1, 1, 12, 10))
    w = np.array([[[[0.1, 0.2], [2.0, 0.3]]]])
    return x, w, cc.conv(x, w, padding="full").ravel()


def test_scipy_solves_with_it(device):
    x, w, blurred = deblurring()
    on_host = cc.Operator(w, x.shape, padding="full").as_linear_operator()
    on_device = scipy.sparse.linalg.aslinearoperator(
        cc.Operator(device.put(w), x.shape, padding="full")
    )
    for matrix in (on_host, on_device):
        assert isinstance(matrix, scipy.sparse.linalg.LinearOperator)
        found = scipy.sparse.linalg.lsmr(matrix, blurred, atol=1e-12, btol=1e-12)[0]
        np.testing.assert_allclose(found, x.ravel(), atol=1e-8)
        np.testing.assert_allclose(matrix @ x.reshape(-1, 1), blurred[:, None], atol=1e-12)


@pytest.mark.gpu
def test_cupy_solves_with_it(device):
    from cupyx.scipy.sparse.linalg import LinearOperator, cg

    x, w, blurred = deblurring()
    matrix = cc.Operator(device.put(w), x.shape, padding="full").as_linear_operator()
    assert isinstance(matrix, LinearOperator)
    found, failure = cg(matrix.H @ matrix, matrix.H @ device.put(blurred))
    assert not failure
    np.testing.assert_allclose(found.get(), x.ravel(), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("prepared", [False, True])
def test_streams_share_it_and_a_graph_replays_it(device, algo, prepared):
    cp = runtime.cupy
    x, w, _ = map(device.put, operands(X, W))
    serial = cc.conv(x, w, algo=algo).get().tobytes()
    operator = cc.Operator(w, X, algo=algo)

    def work(_):
        with cp.cuda.Stream(non_blocking=True):
            return operator(x).get().tobytes()

    with cp.cuda.Stream(non_blocking=True) as stream:
        out = cc.conv(x, w, algo=algo)
        (operator if prepared else lambda x, out: cc.conv(x, w, algo=algo, out=out))(x, out=out)
        stream.begin_capture()
        operator(x, out=out)
        graph = stream.end_capture()
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(work, range(8))) == {serial}
        cc.clear_caches()
        out.fill(0)
        graph.launch()
        assert out.get().tobytes() == serial
