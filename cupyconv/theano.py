"""Theano's GPU convolution and pooling operations, with its names, parameters and defaults.

These compute at once, on CuPy or NumPy arrays; Theano itself is not needed. `corr*_mm` and
`conv3D` correlate. `conv*_fft`, `dnn_*` and `deconv` convolve unless `conv_mode="cross"`.

>>> import numpy as np
>>> from cupyconv import theano
>>> img, kern = np.array([[[[1.0, 2, 3]]]]), np.array([[[[1.0, 10]]]])
>>> theano.corr_mm(img, kern), theano.dnn_conv(img, kern)
(array([[[[21., 32.]]]]), array([[[[12., 23.]]]]))
"""

from __future__ import annotations

import math
import warnings
from typing import Any, TypedDict, Unpack

import numpy as np

from cupyconv import options, runtime
from cupyconv.options import PerAxis, Recipe
from cupyconv.planner import execute, program_for
from cupyconv.shapes import axis_rules

OWN_KERNELS = Recipe(options.OWN_KERNELS)
PRECISIONS = ("as_input_f32", "as_input", "float16", "float32", "float64")
POOL_MODES = {"max_deterministic": "max", "average": "average_inc_pad"}


class CorrOptions(TypedDict, total=False):
    filter_dilation: PerAxis  # 1
    num_groups: int  # 1
    unshared: bool  # False


class DnnOptions(TypedDict, total=False):
    dilation: PerAxis  # 1
    conv_mode: str  # "conv"
    num_groups: int  # 1
    precision: str | None  # "as_input_f32"
    # Hints, which never changed a result.
    algo: str | None
    workmem: str | None
    direction_hint: str | None


def corr_mm(
    img: Any,
    kern: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1),
    **more: Unpack[CorrOptions],
) -> Any:
    """`GpuCorrMM`: correlate `img` (N, C, h, w) with `kern` (F, C/G, kh, kw)."""
    return _corr("conv", 2, img, kern, None, border_mode, subsample, **more)


def corr_mm_grad_inputs(
    kern: Any,
    topgrad: Any,
    shape: Any = None,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1),
    **more: Unpack[CorrOptions],
) -> Any:
    """`GpuCorrMM_gradInputs`. `shape` is the image's spatial size, and is needed with a stride."""
    return _corr("conv_grad_input", 2, topgrad, kern, shape, border_mode, subsample, **more)


def corr_mm_grad_weights(
    img: Any,
    topgrad: Any,
    shape: Any = None,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1),
    **more: Unpack[CorrOptions],
) -> Any:
    """`GpuCorrMM_gradWeights`. `shape` is the kernel's size; a stride or "half" needs it."""
    return _corr("conv_grad_weight", 2, img, topgrad, shape, border_mode, subsample, **more)


def corr3d_mm(
    img: Any,
    kern: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1, 1),
    **more: Unpack[CorrOptions],
) -> Any:
    """`GpuCorr3dMM`: `corr_mm` with three spatial axes."""
    return _corr("conv", 3, img, kern, None, border_mode, subsample, **more)


def corr3d_mm_grad_inputs(
    kern: Any,
    topgrad: Any,
    shape: Any = None,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1, 1),
    **more: Unpack[CorrOptions],
) -> Any:
    """`GpuCorr3dMM_gradInputs`: `corr_mm_grad_inputs` with three spatial axes."""
    return _corr("conv_grad_input", 3, topgrad, kern, shape, border_mode, subsample, **more)


def corr3d_mm_grad_weights(
    img: Any,
    topgrad: Any,
    shape: Any = None,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1, 1),
    **more: Unpack[CorrOptions],
) -> Any:
    """`GpuCorr3dMM_gradWeights`: `corr_mm_grad_weights` with three spatial axes."""
    return _corr("conv_grad_weight", 3, img, topgrad, shape, border_mode, subsample, **more)


def _corr(
    name: str,
    rank: int,
    first: Any,
    second: Any,
    shape: Any,
    border_mode: Any,
    subsample: PerAxis,
    *,
    filter_dilation: PerAxis = 1,
    num_groups: int = 1,
    unshared: bool = False,
) -> Any:
    first, second = _data(first, rank), runtime.adopt(second)
    keywords = _geometry(rank, border_mode, subsample, filter_dilation, num_groups)
    if name != "conv" and shape is None:
        half = name == "conv_grad_weight" and keywords["padding"] == "half"
        if half or max(keywords["stride"]) > 1:
            raise ValueError("subsample or border_mode hides the result's size. Pass shape.")
    elif name != "conv":
        sizes = options.per_axis("shape", options.freeze(shape), rank, least=0)
        groups = keywords["groups"]
        if name == "conv_grad_input":
            # A kernel of the wrong rank is refused below, with the shapes.
            shape = (len(first), math.prod(second.shape[-rank - 1 : -rank]) * groups, *sizes)
        else:
            _, filters, *positions = _data(second, rank).shape
            shape = (filters, *(positions if unshared else ()), first.shape[1] // groups, *sizes)
    return execute(
        name, first, second, None, shape, keywords | {"unshared": unshared, "algo": OWN_KERNELS}
    )


def conv2d_fft(
    input: Any,
    filters: Any,
    image_shape: Any = None,
    filter_shape: Any = None,
    border_mode: str = "valid",
    pad_last_dim: bool = False,
) -> Any:
    """True convolution by FFT, "valid" or "full". Any size works, so `pad_last_dim` is unused."""
    return _by_fft(2, input, filters, image_shape, filter_shape, border_mode)


def conv3d_fft(
    input: Any,
    filters: Any,
    image_shape: Any = None,
    filter_shape: Any = None,
    border_mode: str = "valid",
    pad_last_dim: bool = False,
) -> Any:
    """`conv2d_fft` with three spatial axes."""
    return _by_fft(3, input, filters, image_shape, filter_shape, border_mode)


def _by_fft(rank: int, x: Any, w: Any, x_shape: Any, w_shape: Any, border_mode: str) -> Any:
    x, w = _data(x, rank), runtime.adopt(w)
    for name, array, shape in (("image_shape", x, x_shape), ("filter_shape", w, w_shape)):
        sizes = array.shape if shape is None else options.freeze(shape)
        if len(sizes) != array.ndim or any(
            s not in (None, n) for s, n in zip(sizes, array.shape, strict=True)
        ):
            raise ValueError(f"{name} is {sizes}, but the array has shape {array.shape}.")
    padding = options.choice("border_mode", border_mode, ("valid", "full"))
    return execute("conv", x, w, None, None, {"padding": padding, "flip": True, "algo": "fft"})


def dnn_conv(
    img: Any,
    kerns: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1),
    **more: Unpack[DnnOptions],
) -> Any:
    """Convolve `img` (N, C, h, w) with `kerns` (F, C/G, kh, kw), on cuDNN."""
    return _dnn("conv", 2, img, kerns, None, border_mode, subsample, **more)


def dnn_gradinput(
    kerns: Any,
    topgrad: Any,
    img_shp: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1),
    **more: Unpack[DnnOptions],
) -> Any:
    """The gradient of `dnn_conv` for the image, whose whole shape is `img_shp`."""
    return _dnn("conv_grad_input", 2, topgrad, kerns, img_shp, border_mode, subsample, **more)


def dnn_gradweight(
    img: Any,
    topgrad: Any,
    kerns_shp: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1),
    **more: Unpack[DnnOptions],
) -> Any:
    """The gradient of `dnn_conv` for the kernels, whose whole shape is `kerns_shp`."""
    return _dnn("conv_grad_weight", 2, img, topgrad, kerns_shp, border_mode, subsample, **more)


def dnn_conv3d(
    img: Any,
    kerns: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1, 1),
    **more: Unpack[DnnOptions],
) -> Any:
    """`dnn_conv` with three spatial axes."""
    return _dnn("conv", 3, img, kerns, None, border_mode, subsample, **more)


def dnn_gradinput3d(
    kerns: Any,
    topgrad: Any,
    img_shp: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1, 1),
    **more: Unpack[DnnOptions],
) -> Any:
    """`dnn_gradinput` with three spatial axes."""
    return _dnn("conv_grad_input", 3, topgrad, kerns, img_shp, border_mode, subsample, **more)


def dnn_gradweight3d(
    img: Any,
    topgrad: Any,
    kerns_shp: Any,
    border_mode: Any = "valid",
    subsample: PerAxis = (1, 1, 1),
    **more: Unpack[DnnOptions],
) -> Any:
    """`dnn_gradweight` with three spatial axes."""
    return _dnn("conv_grad_weight", 3, img, topgrad, kerns_shp, border_mode, subsample, **more)


def _dnn(
    name: str,
    rank: int,
    first: Any,
    second: Any,
    shape: Any,
    border_mode: Any,
    subsample: PerAxis,
    *,
    dilation: PerAxis = 1,
    conv_mode: str = "conv",
    num_groups: int = 1,
    precision: str | None = None,
    algo: str | None = None,
    workmem: str | None = None,
    direction_hint: str | None = None,
) -> Any:
    first, second = _data(first, rank), runtime.adopt(second)
    if name != "conv" and shape is None:
        raise ValueError("a gradient on cuDNN needs the whole shape of its result.")
    if any(array.dtype.kind in "biuc" for array in (first, second)):
        raise TypeError(f"cuDNN takes real floats, not {first.dtype} and {second.dtype}.")
    dtype = np.result_type(first.dtype, second.dtype)
    precision = options.choice("precision", precision or PRECISIONS[0], PRECISIONS)
    arithmetic = dtype.name if precision == "as_input" else precision
    if name != "conv" and arithmetic == "float16":
        raise TypeError("a gradient cannot be summed in float16. Pass precision='as_input_f32'.")
    keywords = _geometry(rank, border_mode, subsample, dilation, num_groups)
    keywords |= {"flip": _flips(conv_mode), "algo": "cudnn"}
    # Narrower arithmetic than the default gains nothing, and is not used.
    if precision != "float64" or dtype == np.float64:
        return execute(name, first, second, None, shape, keywords)
    with runtime.as_scratch(first):
        wide = execute(name, first.astype(np.float64), second, None, shape, keywords)
    with runtime.beside(wide):
        return wide.astype(dtype)


def deconv(
    X: Any, w: Any, subsample: PerAxis = 1, border_mode: Any = 0, conv_mode: str = "conv"
) -> Any:
    """DCGAN's transposed convolution of `X` (N, Cin, *m) with `w` (Cin, Cout, *k).

    The result is (N, Cout, *(m * subsample)), which needs k - subsample <= 2 * padding < k.
    """
    X, w = runtime.adopt(X), runtime.adopt(w)
    if X.ndim < 3 or w.ndim != X.ndim:
        raise ValueError(
            f"deconv takes X (N, Cin, *m) and w (Cin, Cout, *k), not {X.shape} and {w.shape}."
        )
    keywords = _geometry(X.ndim - 2, border_mode, subsample, 1, 1) | {"flip": _flips(conv_mode)}
    settings = options.check(keywords, X.ndim - 2)
    rules = axis_rules(settings.stride, settings.dilation, settings.padding)
    sizes = [m * s for m, s in zip(X.shape[2:], settings.stride, strict=True)]
    for axis, (rule, k) in enumerate(zip(rules, w.shape[2:], strict=True)):
        both = sum(rule.pads(sizes[axis], k))
        if not k - rule.stride <= both < k:
            fitting = [p for p in range(k) if k - rule.stride <= 2 * p < k]
            remedy = f"Pass border_mode={fitting[0]} there" if fitting else "Use an odd filter"
            raise ValueError(
                f"deconv cannot give {rule.stride} times the input's size on spatial axis {axis}: "
                f"that needs k - subsample <= 2 * padding < k, but k is {k} and twice the padding "
                f"is {both}. {remedy}, or call cupyconv.conv_transpose for other sizes."
            )
    return execute("conv_transpose", X, w, None, (len(X), w.shape[1], *sizes), keywords)


def conv3D(V: Any, W: Any, b: Any, d: PerAxis) -> Any:
    """Correlate `V` (N, *n, C) with `W` (F, *k, C) at strides `d`, and add `b`: (N, *o, F)."""
    return execute("conv", _data(V, 3), W, b, None, {"stride": d, "channels_last": True})


def convTransp3D(W: Any, b: Any, d: PerAxis, H: Any, RShape: Any = None) -> Any:
    """The gradient of `conv3D` for `V`, plus `b` (C,). `RShape` may enlarge the spatial size."""
    arrays, sizes = (_data(H, 3), runtime.adopt(W), runtime.adopt(b)), options.freeze(RShape)
    keywords = {"stride": d, "channels_last": True}
    least = program_for("conv_transpose", *arrays, None, None, False, keywords).problem.result
    if sizes in (None, least.shape[1:4]) or (isinstance(sizes, tuple) and sizes[:1] == (-1,)):
        return execute("conv_transpose", *arrays, None, keywords)
    sizes = options.per_axis("RShape", sizes, 3, least=0)
    if any(size < needed for size, needed in zip(sizes, least.shape[1:4], strict=True)):
        raise ValueError(f"RShape must be at least {least.shape[1:4]}, not {sizes}.")
    with runtime.beside(arrays[0]):
        shape = (least.shape[0], *sizes, least.shape[4])
        result = np.empty_like(arrays[0], least.dtype, order="C", shape=shape)
        result[...] = arrays[2]
    keywords["out"] = result[tuple(map(slice, least.shape))]
    execute("conv_transpose", *arrays, None, keywords)
    return result


def dnn_pool(
    img: Any,
    ws: PerAxis,
    stride: PerAxis | None = None,
    mode: str = "max",
    pad: PerAxis | None = None,
) -> Any:
    """Pool `img` (N, C, *n) on cuDNN. The stride defaults to 1, and partial windows are dropped."""
    stride, pad = 1 if stride is None else stride, 0 if pad is None else pad
    return _pool(img, ws, stride, pad, mode, ceil_mode=False, algo="cudnn")


def pool_2d(
    input: Any,
    ws: PerAxis | None = None,
    ignore_border: bool | None = None,
    stride: PerAxis | None = None,
    pad: PerAxis = (0, 0),
    mode: str = "max",
    **former: PerAxis | None,
) -> Any:
    """Pool the last two axes of any array. `ds`, `st` and `padding` are the former names.

    The stride defaults to `ws`. Partial windows are kept unless `ignore_border` is True.
    """
    return _pool_last_axes(2, input, ws, ignore_border, stride, pad, mode, **former)


def pool_3d(
    input: Any,
    ws: PerAxis | None = None,
    ignore_border: bool | None = None,
    stride: PerAxis | None = None,
    pad: PerAxis = (0, 0, 0),
    mode: str = "max",
    **former: PerAxis | None,
) -> Any:
    """`pool_2d` on the last three axes."""
    return _pool_last_axes(3, input, ws, ignore_border, stride, pad, mode, **former)


def _pool_last_axes(
    rank: int,
    x: Any,
    ws: Any,
    ignore_border: bool | None,
    stride: Any,
    pad: Any,
    mode: str,
    *,
    ds: Any = None,
    st: Any = None,
    padding: Any = None,
) -> Any:
    pad = pad if np.any(options.freeze(pad)) else None
    ws, stride, pad = (
        _either(ws=ws, ds=ds),
        _either(stride=stride, st=st),
        _either(pad=pad, padding=padding) or 0,
    )
    x = runtime.adopt(x)
    if ws is None:
        raise TypeError("pooling needs ws, the size of its window.")
    if x.ndim < rank:
        raise ValueError(f"pool_{rank}d needs at least {rank} axes, not shape {x.shape}.")
    if ignore_border is None:
        warnings.warn("ignore_border is not given, and means False.", stacklevel=3)
    if not ignore_border and np.any(pad):
        raise NotImplementedError(
            "padding needs ignore_border=True; or see cupyconv.pool's ceil_mode."
        )
    leading = x.shape[:-rank]
    if len(leading) != 2:
        with runtime.as_scratch(x):  # a view may need a copy
            x = x.reshape(math.prod(leading), 1, *x.shape[-rank:])
    y = _pool(x, ws, stride, pad, mode, ceil_mode=not ignore_border, algo="auto")
    return y.reshape(*leading, *y.shape[2:])


def _pool(x: Any, ws: Any, stride: Any, pad: Any, mode: str, ceil_mode: bool, algo: str) -> Any:
    keywords = {"stride": stride, "padding": pad, "mode": POOL_MODES.get(mode, mode), "algo": algo}
    return execute(
        "pool", x, None, None, ws, keywords | {"ceil_mode": ceil_mode, "may_be_empty": True}
    )


def _either(**spellings: Any) -> Any:
    given = [options.freeze(value) for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise ValueError("give {} or its former name {}, not both.".format(*spellings))
    return given[0] if given else None


def _data(array: Any, rank: int) -> Any:
    array = runtime.adopt(array)
    if array.ndim != rank + 2:
        raise TypeError(f"a {rank}-D operation takes data with {rank + 2} axes, not {array.shape}.")
    return array


def _geometry(
    rank: int, border_mode: Any, subsample: Any, dilation: Any, groups: Any
) -> dict[str, Any]:
    if isinstance(border_mode, str):
        options.choice("border_mode", border_mode, ("valid", "full", "half"))
    return {
        "padding": options.freeze(border_mode),
        "stride": options.per_axis("subsample", options.freeze(subsample), rank, least=1),
        "dilation": dilation,
        "groups": options.integer("num_groups", groups, least=1),
    }


def _flips(conv_mode: str) -> bool:
    return options.choice("conv_mode", conv_mode, ("conv", "cross")) == "conv"
