"""Collects the engines' candidates for a problem, picks one, and remembers the choice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cupyconv import runtime
from cupyconv.candidate import Candidate, Card, UnsupportedError
from cupyconv.lowering import Correlation, lower
from cupyconv.options import freeze
from cupyconv.problem import Array, Problem, describe
from cupyconv.program import DeviceProgram, HostProgram, Program, check_scalars
from cupyconv.raw_kernels import finish, gemm, general

# Each engine offers up to the given number of candidates, or raises UnsupportedError.
ENGINES: dict[str, Callable[[Correlation, Card, int], list[Candidate]]] = {
    "direct": general.candidates,
    "gemm": gemm.candidates,
}


def candidates(problem: Problem, card: Card, count: int = 1) -> list[Candidate]:
    """The ways to compute a problem, fastest first by estimate. This needs no GPU."""
    name, algo = problem.operation.name, problem.settings.algo
    limit = problem.settings.workspace_limit
    if algo != "auto" and algo not in ENGINES:
        raise ValueError(f"{name}: this version has no {algo!r} engine. Use algo='auto'.")
    limit = card.memory // 4 if limit is None else limit
    correlation = lower(problem, limit)
    if 0 in (*problem.x.shape, *problem.w.shape):
        return [finish.empty_sum(correlation.solved_for_y(), card, algo)]

    def check_scratch(least: int) -> None:
        if least > limit:
            raise ValueError(
                f"{name}: algo={algo!r} needs {least} bytes of scratch, but workspace_limit is "
                f"{limit}. Raise the limit."
            )

    if correlation.folds:  # every engine holds the padded gradient, whose size may be absurd
        check_scratch(finish.bytes_per_split(correlation))
    found = []
    for engine in ENGINES if algo == "auto" else [algo]:
        try:
            found += ENGINES[engine](correlation, card, count)
        except UnsupportedError as error:
            if algo != "auto":
                raise ValueError(
                    f"{name}: algo={algo!r} {error}. algo='direct' takes everything."
                ) from None
    check_scratch(min(sum(candidate.scratch) for candidate in found))
    fitting = [candidate for candidate in found if sum(candidate.scratch) <= limit]
    return sorted(fitting, key=lambda candidate: candidate.seconds)


def execute(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    shape: Any,
    options: Any,
    plan: Plan | None = None,
) -> Any:
    """Run one public call. Every microsecond here shows in a small call. It consumes `options`."""
    given_out, alpha, beta = None, 1, 0
    if options:
        given_out = options.pop("out", None)
        alpha, beta = options.pop("alpha", 1), options.pop("beta", 0)
    if not type(first) is type(second) is runtime.device_array:
        first, second = runtime.adopt(first), runtime.adopt(second)
    bias = None if bias is None else runtime.adopt(bias)
    out = None if given_out is None else runtime.adopt(given_out, writable=True)
    program = _program_for(name, first, second, bias, out, shape, options)
    if plan is not None:
        program = plan.substitute(program)
    if out is None:
        return program.run(first, second, bias, None, alpha, beta)

    inputs = first, second, bias
    if endangered := program.endangered(inputs, out):
        first, second, bias = (a.copy("K") if i in endangered else a for i, a in enumerate(inputs))
        program = _program_for(name, first, second, bias, out, shape, options)
    program.run(first, second, bias, out, alpha, beta)
    return given_out


def _program_for(
    name: str, first: Any, second: Any, bias: Any, out: Any, shape: Any, options: dict[str, Any]
) -> Program:
    signature = runtime.signature
    call = (
        name,
        shape,
        signature(first),
        signature(second),
        None if bias is None else signature(bias),
        None if out is None else signature(out),
    )
    try:
        return _choose(call, **options)
    except TypeError:
        pass  # lists cannot key the cache; any other TypeError comes again below
    return _choose((name, freeze(shape), *call[2:]), **{k: freeze(v) for k, v in options.items()})


@functools.lru_cache(maxsize=2048, typed=True)
def _choose(call: tuple[Any, ...], /, **options: Any) -> Program:
    name, shape, *arrays = call
    first, second, bias, out = (fields and Array(*fields) for fields in arrays)
    problem = describe(name, (first, second, bias, out), shape, options)
    if first.device is None:
        return HostProgram(problem)
    return DeviceProgram(problem, candidates(problem, runtime.card(first.device))[0])


def forget() -> None:
    _choose.cache_clear()


def _fastest(program: DeviceProgram, first: Any, second: Any, bias: Any) -> DeviceProgram:
    """Time the likeliest candidates on these operands."""
    problem = program.problem
    found = candidates(problem, runtime.card(program.device), count=6)
    # One that is an order of magnitude behind cannot win, and might take very long to lose.
    rivals = [DeviceProgram(problem, c) for c in found if c.seconds <= 10 * found[0].seconds]
    with runtime.on_device(program.device):
        # The caller's `out` must stay as it is, so the trials write to memory of the same span.
        low, high = problem.result.span
        out = runtime.scratch(high - low)[-low:]
        return min(
            rivals, key=lambda r: runtime.seconds(lambda: r.run(first, second, bias, out, 1, 0))
        )


class Plan:
    """A call that has been checked and given its method. Make one with `cupyconv.plan`.

    Call it with operands of the planned shapes and types. It holds no arrays, so `bias` and `out`
    are passed again; `alpha` and `beta` default to the planned ones.
    """

    def __init__(
        self,
        name: str,
        first: Any,
        second: Any,
        bias: Any,
        shape: Any,
        options: dict[str, Any],
        tune: bool,
    ) -> None:
        first, second = runtime.adopt(first), runtime.adopt(second)
        bias = None if bias is None else runtime.adopt(bias)
        out = options.pop("out", None)
        self._needs_out = out is not None
        out = None if out is None else runtime.adopt(out, writable=True)
        self._scalars = {"alpha": options.pop("alpha", 1), "beta": options.pop("beta", 0)}
        self._name, self._shape = name, freeze(shape)
        self._options = {key: freeze(value) for key, value in options.items()}
        self._program = _program_for(name, first, second, bias, out, self._shape, self._options)
        check_scalars(self._program.problem, out=out, **self._scalars)
        if tune and isinstance(self._program, DeviceProgram):
            self._program = _fastest(self._program, first, second, bias)

    @property
    def algo(self) -> str:
        """The engine: "gemm", "direct", or "reference" for NumPy arrays."""
        return self._program.candidate.algo

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self._program.problem.result.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the result."""
        return self._program.problem.result.dtype

    @property
    def workspace(self) -> int:
        """The bytes of scratch memory that one call takes."""
        return sum(self._program.candidate.scratch)

    def __call__(
        self,
        first: Any,
        second: Any,
        /,
        bias: Any = None,
        *,
        out: Any = None,
        alpha: complex | None = None,
        beta: complex | None = None,
    ) -> Any:
        if out is None and self._needs_out:
            raise ValueError(
                f"{self._name} was planned with out, and a plan holds no arrays. Pass out."
            )
        options = {**self._options, **self._scalars, "out": out}
        if alpha is not None:
            options["alpha"] = alpha
        if beta is not None:
            options["beta"] = beta
        return execute(self._name, first, second, bias, self._shape, options, self)

    def substitute(self, program: Program) -> Program:
        """The planned program, unless the arrays of this call lie otherwise in memory."""
        planned, problem = self._program.problem, program.problem
        if problem is planned or problem == planned:
            return self._program
        if _operands(problem) != _operands(planned):
            raise ValueError(
                f"{self._name} was planned for {_operands(planned)}, but got {_operands(problem)}. "
                "Make a new plan."
            )
        return program

    def __repr__(self) -> str:
        problem, candidate = self._program.problem, self._program.candidate
        settings = problem.settings
        lines = [
            f"{self._name}({_operands(problem)}) -> {self.shape} {self.dtype}",
            f"  options  stride={settings.stride} dilation={settings.dilation} "
            f"padding={problem.padding} boundary={settings.boundary!r} groups={settings.groups} "
            f"flip={settings.flip} precision={settings.precision!r}",
            f"  engine   {candidate.algo}: {candidate.method}",
        ]
        lines += [
            f"  launch   {launch.kernel.name}: {launch.blocks} blocks of {launch.threads} threads"
            for launch in candidate.launches
        ]
        return "\n".join([*lines, f"  scratch  {self.workspace:,} bytes"])


def _operands(problem: Problem) -> str:
    names = (*problem.operation.parameters, "bias")
    return ", ".join(
        f"{name} {array.shape} {array.dtype}"
        for name, array in zip(names, problem.inputs, strict=False)
    )
