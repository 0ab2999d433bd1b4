"""A convolution with a fixed filter, as a linear map with an adjoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, Unpack

import numpy as np

from cupyconv import runtime
from cupyconv.arrays import Array, Shape, dense_steps
from cupyconv.options import Options, freeze, integer
from cupyconv.planner import execute
from cupyconv.preparation import Preparations
from cupyconv.problem import describe


class Operator:
    """`conv(x, w, **options)` for inputs of one shape, with the work on `w` done only once.

    >>> import numpy as np, cupyconv as cc
    >>> A = cc.Operator(np.array([[[1.0, 10]]]), (1, 1, 3), padding="full", flip=True)
    >>> A([[[1, 2, 3]]])
    array([[[ 1., 12., 23., 30.]]])
    >>> A.adjoint([[[1, 0, 0, 1]]])
    array([[[ 1.,  0., 10.]]])

    It keeps its own copy of `w`. SciPy's and CuPy's solvers take it as a `LinearOperator`.
    """

    def __init__(
        self, w: Any, x_shape: Sequence[SupportsIndex], **options: Unpack[Options]
    ) -> None:
        if given := sorted(options.keys() & {"out", "alpha", "beta"}):
            raise TypeError(f"Operator takes no {given[0]}. Pass it to each call instead.")
        if not isinstance(shape := freeze(x_shape), tuple):
            raise TypeError(f"x_shape must be the whole shape of x, not {x_shape!r}.")
        w = runtime.adopt(w)
        self.x_shape: Shape = tuple([integer("x_shape", size, least=0) for size in shape])
        self._options = {name: freeze(value) for name, value in options.items()}
        filters = Array(*runtime.signature(w))
        strides = tuple([step * w.dtype.itemsize for step in dense_steps(self.x_shape)])
        x = filters._replace(shape=self.x_shape, strides=strides)
        result = describe("conv", (x, filters, None, None), None, self._options).result
        self.y_shape: Shape = result.shape
        self.dtype: np.dtype[Any] = result.dtype
        with runtime.beside(w):
            self._w = w.copy("K")
        self._preparations = Preparations(self._w)

    def __call__(self, x: Any, *, out: Any = None, alpha: complex = 1, beta: complex = 0) -> Any:
        """`conv(x, w, **options)`."""
        return self._apply("conv", x, self.x_shape, None, out, alpha, beta)

    def adjoint(self, y: Any, *, out: Any = None, alpha: complex = 1, beta: complex = 0) -> Any:
        """`conv_grad_input(y, w, x_shape, **options)`: `vdot(A(x), y) == vdot(x, A.adjoint(y))`."""
        return self._apply("conv_grad_input", y, self.y_shape, self.x_shape, out, alpha, beta)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix that this stands for."""
        return math.prod(self.y_shape), math.prod(self.x_shape)

    def matvec(self, vector: Any) -> Any:
        """The call on a flat vector. One on the host is copied to the filter's GPU and back."""
        return self._on_vector(self, vector, self.x_shape)

    def rmatvec(self, vector: Any) -> Any:
        """The adjoint, as `matvec` is the call."""
        return self._on_vector(self.adjoint, vector, self.y_shape)

    def as_linear_operator(self) -> Any:
        """CuPy's `LinearOperator` if the filter is on a GPU, and otherwise SciPy's."""
        if runtime.is_on_device(self._w):
            from cupyx.scipy.sparse.linalg import aslinearoperator
        else:
            from scipy.sparse.linalg import aslinearoperator
        return aslinearoperator(self)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return (
            f"Operator(w {self._w.shape} {self.dtype}{options}): {self.x_shape} -> {self.y_shape}"
        )

    def _apply(
        self,
        name: str,
        array: Any,
        shape: Shape,
        x_shape: Shape | None,
        out: Any,
        alpha: complex,
        beta: complex,
    ) -> Any:
        array = runtime.adopt(array)
        if array.shape != shape:
            caller = "This Operator" if name == "conv" else "Its adjoint"
            raise ValueError(
                f"{caller} takes shape {shape}, not {array.shape}. Make a new Operator."
            )
        options = dict(self._options, out=out, alpha=alpha, beta=beta)
        return execute(name, array, self._w, None, x_shape, options, self._preparations.of)

    def _on_vector(self, call: Callable[[Any], Any], vector: Any, shape: Shape) -> Any:
        array = runtime.adopt(vector).reshape(shape)
        if runtime.is_on_device(self._w) and not runtime.is_on_device(array):
            return runtime.to_host(call(runtime.upload(array, self._w))).reshape(-1)
        return call(array).reshape(-1)
