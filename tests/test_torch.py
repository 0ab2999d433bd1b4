"""PyTorch's own results and gradients: on the GPU if there is one, or else on the reference."""

import copy
import pickle

import numpy as np
import pytest

from support import SEEDS, draw

torch = pytest.importorskip("torch")
import cupyconv.torch as ours  # noqa: E402
from cupyconv.torch import layers, operators  # noqa: E402

nn, theirs = torch.nn, torch.nn.functional


@pytest.fixture
def place(device, monkeypatch):
    monkeypatch.setattr(layers, "DEVICES", ("cuda", "cpu"))
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda" if device.real and torch.cuda.is_available() else "cpu"


def tensors(place, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=place, requires_grad=True) for shape in shapes]


def with_gradients(y, inputs):
    dy = torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, dy)


def small_model():
    return nn.Sequential(
        nn.Conv3d(2, 4, 3, stride=2, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.Conv3d(4, 4, (1, 2, 3), padding="same", groups=4, padding_mode="circular", bias=False),
        nn.ConvTranspose3d(4, 2, 3, stride=2, output_padding=1),
    )


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_values_and_gradients_are_pytorchs(place, seed):
    rng = np.random.default_rng(seed)
    (batch, _, *sizes), (_, _, *taps), drawn = draw(rng)
    groups, rank, transposed = drawn["groups"], len(sizes), seed % 2
    options = {name: drawn[name].tolist() for name in ("stride", "dilation")}
    options |= {"padding": drawn["padding"].max(1).tolist(), "groups": groups}
    w_shape = (3 * groups, 2, *taps)
    if transposed:
        options["output_padding"] = rng.integers(
            np.maximum(drawn["stride"], drawn["dilation"])
        ).tolist()
        sizes, w_shape = [n + 6 for n in sizes], (2 * groups, 3, *taps)
    x_shape = (batch, 2 * groups, *sizes)[seed % 5 == 0 :]  # some have no batch axis
    dtype = torch.complex128 if seed % 3 == 0 else torch.float64
    inputs = tensors(place, x_shape, w_shape, 3 * groups, dtype=dtype)
    name = f"conv{'_transpose' * transposed}{rank}d"
    results = [with_gradients(getattr(f, name)(*inputs, **options), inputs) for f in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("function", "options"),
    [(ours.conv2d, {"boundary": "reflect"}), (ours.conv_transpose2d, {"output_padding": [1]})],
)
def test_first_and_second_derivatives(place, function, options, dtype):
    def work(*inputs):
        return function(*inputs, stride=2, padding=1, **options)

    inputs = tensors(place, (1, 2, 3, 4), (2, 2, 3, 2), 2, dtype=dtype)
    assert torch.autograd.gradcheck(work, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(work, inputs, fast_mode=True)


def test_the_operators_keep_pytorchs_rules(place):
    x, w, dy = tensors(place, (2, 2, 5, 4), (3, 2, 3, 3), (2, 3, 3, 2))
    settings = operators.packed([(1, 1, 0, 0)] * 2, 1, "constant", "full")
    for operator, first, second, result in [
        (operators.conv, x, w, dy),
        (operators.grad_input, dy, w, x),
        (operators.grad_weight, x, dy, w),
    ]:
        arguments = first, second, None, result.shape, settings
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {
            "SUCCESS"
        }


def test_memory_order_views_and_empty_batches(place):
    x, w = tensors(place, (2, 3, 6, 8), (4, 3, 3, 3))
    last = x.contiguous(memory_format=torch.channels_last)
    for given in (x, last, x[1:, :, ::2, 1:], x[:1].expand(3, -1, -1, -1), x[:0]):
        y, wanted = (f.conv2d(given, w, padding="same") for f in (ours, theirs))
        torch.testing.assert_close(with_gradients(y, [x, w]), with_gradients(wanted, [x, w]))
        assert y.is_contiguous() == (given is not last)


def test_a_swapped_model_trains_as_before(place):
    model = small_model().to(place, torch.float64)
    swapped = copy.deepcopy(model)
    parameters = list(swapped.parameters())
    assert ours.swap(swapped) is swapped
    assert repr(swapped).count("cupyconv") == 3
    swapped.load_state_dict(model.state_dict())
    (x,) = tensors(place, (2, 2, 7, 6, 8))
    wanted = with_gradients(model(x), [x, *model.parameters()])
    torch.testing.assert_close(with_gradients(swapped(x), [x, *parameters]), wanted)
    torch.testing.assert_close(pickle.loads(pickle.dumps(swapped))(x), wanted[0])
    y, size = x.repeat(1, 2, 1, 1, 1), [15, 14, 17]
    torch.testing.assert_close(swapped[3](y, size), model[3](y, size))


def test_swap_leaves_subclasses_and_other_devices_to_pytorch():
    class Own(nn.Conv1d): ...

    model = ours.swap(nn.Sequential(Own(1, 1, 1), nn.Conv1d(1, 1, 1)))
    assert [type(layer) for layer in model] == [Own, layers.Conv1d]
    assert "Convolution" in model(torch.ones(1, 1, 1)).grad_fn.name()


def test_autocast_and_compile(place):
    model = small_model().to(place)
    swapped = ours.swap(copy.deepcopy(model))
    backend = "inductor" if place == "cuda" else "aot_eager"
    compiled = torch.compile(swapped, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((2, 2, 7, 6, 8), (3, 2, 9, 10, 5)):
        (x,) = tensors(place, shape, dtype=torch.float32)
        wanted = with_gradients(model(x), [x, *model.parameters()])
        result = with_gradients(compiled(x), [x, *swapped.parameters()])
        torch.testing.assert_close(result, wanted, rtol=1e-4, atol=1e-4)
    with torch.autocast(place, torch.bfloat16):
        y, dx = with_gradients(swapped(x), [x])
    assert (y.dtype, dx.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close((y.float(), dx), wanted[:2], rtol=0.02, atol=0.02)


def test_bad_input(place):
    x, w = tensors(place, (1, 2, 5), (2, 2, 3))
    for error, words, work in [
        (ValueError, "weight of 4 axes", lambda: ours.conv2d(x, w)),
        (ValueError, "channels", lambda: ours.conv1d(x, w[:, :1])),
        (ValueError, "spans 9 cells", lambda: ours.conv1d(x, w, dilation=4)),
        (ValueError, "stride must be at least 1", lambda: ours.conv1d(x, w, stride=0)),
        (ValueError, "output_padding", lambda: ours.conv_transpose1d(x, w, output_padding=1)),
        (ValueError, "and meta", lambda: ours.conv1d(x, w.to("meta"))),
        (TypeError, "one numeric type", lambda: ours.conv1d(x, w.float())),
        (NotImplementedError, "forward-mode", lambda: torch.func.jvp(ours.conv1d, (x, w), (x, w))),
    ]:
        with pytest.raises(error, match=words):
            work()


def test_a_tangent_is_refused_in_the_backward_pass_too(place):
    x, w = tensors(place, (1, 2, 5), (2, 2, 3))
    y, forward_ad = ours.conv1d(x, w, stride=np.array([2])), torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        y.backward(forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y)))


@pytest.mark.gpu
def test_work_goes_to_pytorchs_stream_memory_and_graphs(place):
    if place != "cuda":
        pytest.skip("this PyTorch has no CUDA")
    shapes = (8, 64, 40, 48), (64, 64, 3, 3)  # large enough for gemm, which takes scratch
    x, w = (t.detach() for t in tensors(place, *shapes, dtype=torch.float32))
    wanted = ours.conv2d(2 * x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # work on another stream would overtake the product
        torch.cuda.reset_peak_memory_stats()
        y = ours.conv2d(x.mul_(2), w)
        assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()  # its scratch
        assert torch.equal(y, wanted)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours.conv2d(x, w)
    graph.replay()
    assert torch.equal(y, wanted)


@pytest.mark.cudnn
def test_a_library_takes_the_tensors_addresses(place, only_engine):
    if place != "cuda":
        pytest.skip("this PyTorch has no CUDA")
    only_engine("cudnn")
    x, w = tensors(place, (2, 32, 9, 12), (64, 32, 3, 3), dtype=torch.bfloat16)
    for given in (x.contiguous(memory_format=torch.channels_last), x[..., 1:]):
        y, wanted = ours.conv2d(given, w), theirs.conv2d(given.float(), w.float())
        torch.testing.assert_close(y.float(), wanted, rtol=0.01, atol=0.01)
