"""Collects the engines' candidates for a problem, picks one, and remembers the choice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cupyconv import cudnn_engine, fft, runtime
from cupyconv.arrays import Array, Shape
from cupyconv.caches import cached
from cupyconv.candidate import Candidate, Card, UnsupportedError
from cupyconv.cudnn_engine.convolution import may_beat
from cupyconv.lowering import Correlation, lower
from cupyconv.options import Settings, freeze
from cupyconv.pool_problem import POOLS, PoolProblem, describe_pool
from cupyconv.problem import Problem, describe
from cupyconv.program import AnyProblem, DeviceProgram, HostProgram, Program
from cupyconv.raw_kernels import direct, finish, gemm, pool
from cupyconv.raw_kernels.typical import due_seconds, needs_many_kernels, typical_of

NEAR, CLEARLY, TIED = 1.3, 1.17, 1.25  # times the best estimate
TIED_SECONDS = 5e-6  # and no further behind it than this

# Each engine offers up to the given number of candidates, or raises UnsupportedError.
ENGINES: dict[str, Callable[[Correlation, Card, int], list[Candidate]]] = {
    "direct": direct.candidates,
    "gemm": gemm.candidates,
    "fft": fft.candidates,
    "cudnn": cudnn_engine.convolution.candidates,
}
POOL_ENGINES: dict[str, Callable[[PoolProblem, Card, int], list[Candidate]]] = {
    "direct": pool.candidates,
    "cudnn": cudnn_engine.pooling.candidates,
}


def candidates(problem: AnyProblem, card: Card, count: int = 1) -> list[Candidate]:
    """The ways to compute a problem, fastest first by estimate. This needs no GPU."""
    name, algo = problem.name, problem.settings.algo
    try:
        if isinstance(problem, PoolProblem):
            found = POOL_ENGINES["direct" if algo == "auto" else algo](problem, card, count)
        else:
            found = _convolutions(problem, card, count)
    except UnsupportedError as error:
        raise ValueError(
            f"{name}: algo={algo!r} {error}. algo='direct' takes everything."
        ) from None
    return sorted(found, key=lambda candidate: candidate.seconds)


def _convolutions(problem: Problem, card: Card, count: int) -> list[Candidate]:
    algo, limit = problem.settings.algo, problem.settings.workspace_limit
    limit = card.memory // 4 if limit is None else limit
    correlation = lower(problem, limit)
    if 0 in (*problem.x.shape, *problem.w.shape):
        return [finish.empty_sum(correlation.solved_for_y(), card, algo)]

    def too_much(scratch: int) -> ValueError:
        return ValueError(
            f"{problem.name}: algo={algo!r} needs {scratch} bytes of scratch, but "
            f"workspace_limit is {limit}. Raise the limit."
        )

    # Every engine holds the padded gradient, whose size may be absurd.
    if correlation.folds and finish.bytes_per_split(correlation) > limit:
        raise too_much(finish.bytes_per_split(correlation))
    engines = problem.settings.recipe.engines
    tries, overdue = [engines], None
    if count == 1 and (typical := typical_of(correlation)):
        defers = needs_many_kernels(correlation)
        like, near = _typical_choice(typical, card, problem.settings, defers)
        if like and (own := like.refit(correlation)) and own.planned_bytes <= limit:
            if not own.overdue:
                rivals = _overtaking(own, correlation, typical, near)
                if "cudnn" in engines and may_beat(correlation, card, own.seconds):
                    rivals += _offers(correlation, card, 1, ("cudnn",))
                return _beside(own, [rival for rival in rivals if rival.planned_bytes <= limit])
            overdue = own
        if near:
            likely = {"cudnn", *[each.algo for each in near]}
            tries.insert(0, tuple([e for e in engines if e in likely]))
    for some in dict.fromkeys(tries):
        found = _offers(correlation, card, count, some)
        if fitting := [candidate for candidate in found if candidate.planned_bytes <= limit]:
            return _beside(overdue, fitting) if overdue else fitting
    raise too_much(min(candidate.planned_bytes for candidate in found))


def _overtaking(
    own: Candidate, c: Correlation, typical: Correlation, near: tuple[Candidate, ...]
) -> list[Candidate]:
    """The refits of other engines, if `own` has fallen behind what they should take."""
    others = [
        like.refit(c)
        for like in near
        if like.algo != own.algo and due_seconds(c, typical, like.seconds) < own.seconds
    ]
    return [other for other in others if other]


def _beside(refit: Candidate, found: list[Candidate]) -> list[Candidate]:
    """An awkward size may be slow on any kernel, so new ones have to beat the refit clearly."""
    return [refit] + [c for c in found if c.algo == "cudnn" or CLEARLY * c.seconds < refit.seconds]


def _offers(c: Correlation, card: Card, count: int, engines: tuple[str, ...]) -> list[Candidate]:
    found = []
    for engine in engines:
        try:
            found += ENGINES[engine](c, card, count)
        except UnsupportedError:
            if c.problem.settings.algo != "auto":
                raise
    return found


@cached(512)
def _typical_choice(
    typical: Correlation, card: Card, settings: Settings, defers: bool
) -> tuple[Candidate | None, tuple[Candidate, ...]]:
    """The candidate to refit, and the `_leaders`, whose engines are searched if that fails.

    A stream spans several typical problems, whose winners often differ by a near tie. To spare
    kernels, a choice that `defers` takes the winner of a coarser one then.
    """
    if not (near := _leaders(typical, card, settings)):
        return None, near
    best = near[0]
    if defers and (coarse := typical_of(typical, coarse=True)):
        like = next(iter(_leaders(coarse, card, settings)), None)
        if like and (own := like.refit(typical)):
            # Refits are held to its speed, so that has to tie too.
            due = due_seconds(typical, coarse, like.seconds)
            if max(own.seconds, due) <= min(TIED * best.seconds, best.seconds + TIED_SECONDS):
                return like, near
    return best, near


@cached(512)
def _leaders(typical: Correlation, card: Card, settings: Settings) -> tuple[Candidate, ...]:
    """The best candidate, and then those that come near it.

    A typical problem's strides are unfit for cuDNN, which needs no search anyway.
    """
    engines = settings.recipe.engines
    try:
        found = _offers(typical, card, 1, tuple([e for e in engines if e != "cudnn"]))
    except UnsupportedError:
        found = []
    found = [each for each in found if each.planned_bytes <= typical.workspace_limit]
    found.sort(key=lambda each: each.seconds)
    return tuple([each for each in found if each.seconds <= NEAR * found[0].seconds])


def execute(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    shape: Any,
    options: Any,
    substitute: Callable[[Program], Program] | None = None,
) -> Any:
    """Run one public call. Every microsecond here shows in a small call. It consumes `options`.

    `shape` is the result's shape if the call takes one, or the window of a pooling.
    `substitute` may give another program for the chosen one.
    """
    given_out, alpha, beta, blends = None, 1, 0, False
    if options:
        given_out = options.pop("out", None)
        if "alpha" in options or "beta" in options:
            alpha, beta = options.pop("alpha", 1), options.pop("beta", 0)
            blends = is_blend(alpha, beta)
    if not type(first) is type(second) is runtime.device_array:
        first, second = adopt_operands(name, first, second)
    bias = None if bias is None else runtime.adopt(bias)
    out = None if given_out is None else runtime.adopt(given_out, writable=True)
    program = program_for(name, first, second, bias, out, shape, blends, options)
    if substitute is not None:
        program = substitute(program)
    if out is None:
        return program.run(first, second, bias, None, alpha, beta)

    inputs = first, second, bias
    if endangered := program.endangered(inputs, out):
        with runtime.as_scratch(out):
            first, second, bias = (
                a.copy("K") if i in endangered else a for i, a in enumerate(inputs)
            )
        program = program_for(name, first, second, bias, out, shape, blends, options)
    program.run(first, second, bias, out, alpha, beta)
    return given_out


def is_blend(alpha: Any, beta: Any) -> bool:
    plain = isinstance(alpha, (int, float)) and isinstance(beta, (int, float))
    return not (plain and alpha == 1 and beta == 0)


def adopt_operands(name: str, first: Any, second: Any) -> tuple[Any, Any]:
    return runtime.adopt(first), None if name == "pool" else runtime.adopt(second)


def program_for(
    name: str,
    first: Any,
    second: Any,
    bias: Any,
    out: Any,
    shape: Any,
    blends: bool,
    options: dict[str, Any],
) -> Program:
    signature = runtime.signature
    call = (
        name,
        shape,
        blends,
        signature(first),
        None if second is None else signature(second),
        None if bias is None else signature(bias),
        None if out is None else signature(out),
    )
    try:
        return choose(call, **options)
    except TypeError:
        pass  # lists cannot key the cache; any other TypeError comes again below
    return choose((name, freeze(shape), *call[2:]), **{k: freeze(v) for k, v in options.items()})


@cached(2048, typed=True)
def choose(call: tuple[Any, ...], /, **options: Any) -> Program:
    """`program_for`, given each array's `runtime.signature`."""
    name, shape, blends, *arrays = call
    first, second, bias, out = (fields and Array(*fields) for fields in arrays)
    describer = describe_pool if name in POOLS else describe
    problem = describer(name, (first, second, bias, out), shape, options, blends)
    if first.device is None:
        return HostProgram(problem)
    return DeviceProgram(problem, candidates(problem, runtime.card(first.device))[0])


@dataclass(frozen=True, eq=False)
class Recast:
    """A `conv` on arrays of other shapes, which differ only as `Array.split` allows.

    Kernels take mere addresses, so a warm call makes no views. Keep the object: it keys the cache.
    """

    x_shape: Shape
    w_shape: Shape
    shape: Shape  # of the result, as the caller sees it
    options: dict[str, Any]

    def __call__(self, x: Any, w: Any, out: Any = None) -> Any:
        """`out` needs a result of one sample and one channel."""
        if type(x) is type(w) is runtime.device_array:
            signature = runtime.signature
            given = None if out is None else signature(out)
            program = _choose_recast(self, signature(x), signature(w), given)
            if out is None or not program.endangered((x, w), out):
                return program.run(x, w, None, out, 1, 0)
        options = dict(self.options, out=None if out is None else out.reshape(self.y_shape))
        y = execute("conv", x.reshape(self.x_shape), w.reshape(self.w_shape), None, None, options)
        return y.reshape(self.shape)

    @property
    def y_shape(self) -> Shape:
        return (1, 1, *(self.shape or [1]))


@cached(512)
def _choose_recast(recast: Recast, *arrays: Any) -> DeviceProgram:
    shapes = recast.x_shape, recast.w_shape, recast.y_shape
    x, w, out = (a and Array(*a).split(shape) for a, shape in zip(arrays, shapes, strict=True))
    program = choose(("conv", None, False, x, w, None, out), **recast.options)
    return DeviceProgram(program.problem, program.candidate, recast.shape)
