"""`Plan`: a call that has its method, to be read or run."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from cupyconv import display, runtime, tuning
from cupyconv.candidate import Call, Candidate
from cupyconv.options import freeze
from cupyconv.planner import adopt_operands, candidates, execute, is_blend, program_for
from cupyconv.pool_problem import POOLS
from cupyconv.program import AnyProblem, DeviceProgram, Program, check_scalars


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
        first, second = adopt_operands(name, first, second)
        bias = None if bias is None else runtime.adopt(bias)
        out = options.pop("out", None)
        self._needs_out = out is not None
        out = None if out is None else runtime.adopt(out, writable=True)
        self._scalars = {"alpha": options.pop("alpha", 1), "beta": options.pop("beta", 0)}
        self._name, self._shape = name, freeze(shape)
        self._options = {key: freeze(value) for key, value in options.items()}
        self._program = program_for(
            name, first, second, bias, out, self._shape, is_blend(**self._scalars), self._options
        )
        check_scalars(self.problem, out=out, **self._scalars)
        if tune and isinstance(self._program, DeviceProgram):
            find = functools.partial(candidates, self.problem, runtime.card(self._program.device))
            self._program = tuning.fastest(self.problem, find, first, second, bias)

    @property
    def problem(self) -> AnyProblem:
        return self._program.problem

    @property
    def candidate(self) -> Candidate:
        return self._program.candidate

    @property
    def algo(self) -> str:
        """The engine: "gemm", "direct", "fft", "cudnn", or "reference" for NumPy arrays."""
        return self.candidate.algo

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.problem.result.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the result."""
        return self.problem.result.dtype

    @property
    def workspace(self) -> int:
        """The bytes of scratch memory that one call takes. cuFFT or cuDNN is asked its share."""
        return self._program.workspace

    @property
    def title(self) -> str:
        """The call, with the shapes and types of its operands and its result."""
        return f"{self._name}({_operands(self.problem)}) -> {self.shape} {self.dtype}"

    def __call__(
        self,
        first: Any,
        second: Any = None,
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
        if self._name in POOLS and not (bias is alpha is beta is None):
            raise TypeError(f"{self._name} takes no bias, alpha or beta.")
        if (second is None) != (self._name == "pool"):
            raise TypeError(f"{self._name} was planned for {_operands(self.problem)}.")
        options = {**self._options, **self._scalars, "out": out}
        if alpha is not None:
            options["alpha"] = alpha
        if beta is not None:
            options["beta"] = beta
        return execute(self._name, first, second, bias, self._shape, options, self._substitute)

    def _substitute(self, program: Program) -> Program:
        """The planned program, unless the arrays of this call lie otherwise in memory."""
        planned, problem = self.problem, program.problem
        if problem is planned or problem == planned:
            return self._program
        # A program that applies alpha and beta can also leave them at 1 and 0.
        if replace(problem, blends=True) == planned:
            return self._program
        if _operands(problem) != _operands(planned):
            raise ValueError(
                f"{self._name} was planned for {_operands(planned)}, but got {_operands(problem)}. "
                "Make a new plan."
            )
        return program

    def __repr__(self) -> str:
        return "\n".join([self.title, *[f"  {name:9}{value}" for name, value in self._facts()]])

    def _repr_html_(self) -> str:
        return display.table(self.title, self._facts())

    def _facts(self) -> list[tuple[str, str]]:
        steps = [
            ("call", str(step.job))
            if isinstance(step, Call)
            else ("launch", f"{step.kernel.name}: {step.blocks} blocks of {step.threads} threads")
            for step in self.candidate.launches
        ]
        if len(steps) > 12:
            steps[10:] = [("...", f"and {len(steps) - 10} more")]
        return [
            ("options", self.problem.summary),
            ("engine", f"{self.algo}: {self.candidate.method}"),
            *steps,
            ("scratch", f"{self.workspace:,} bytes"),
        ]


def _operands(problem: AnyProblem) -> str:
    return ", ".join(
        f"{name} {array.shape} {array.dtype}"
        for name, array in zip(problem.input_names, problem.inputs, strict=False)
    )
