"""Plans convolution and its gradients on cuDNN, and says when "auto" may use it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import Array, Shape
from cupyconv.candidate import FIRST, SECOND, Call, Candidate, Card, UnsupportedError
from cupyconv.cudnn_engine.staging import MOST_BYTES, MOST_TERMS, Staging, planar, require
from cupyconv.libraries import cudnn
from cupyconv.lowering import Correlation
from cupyconv.options import Pairs
from cupyconv.problem import Problem
from cupyconv.raw_kernels.parameters import ceil_div

OPERATIONS = {"y": "fprop", "x": "dgrad", "w": "wgrad"}

# H100, 16-bit channels-last data; TF32 runs at half the rate.
FLOPS_PER_MULTIPROCESSOR = 5.4e12  # from 128 filters on
BYTES_PER_SECOND = 2.6e12
LAUNCH_SECONDS = 1.2e-5
TERM_SECONDS = 7e-10  # that a last wave of blocks leaves idle, on average
MOST_TAPS = 32  # for an output, in its best kernels
MANY_TAPS = 1.2  # times as long, for a strided input gradient with more than that in all
RAGGED = 2.5  # times as long, for a 16-bit matrix whose rows are not whole vectors
SURPRISES = 1.05  # its heuristic is far more often much slower than expected than much quicker


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    problem, settings = c.problem, c.problem.settings
    if settings.algo == "auto" and not _suits_auto(c, card):
        return []
    dtype, tf32 = _arithmetic(c, card)
    c.require_tuned_kind()
    require(c.dtype, problem.rank)
    padding, extra = _split_padding(problem)

    staging = Staging(card, c.dtype, dtype, (problem.x, problem.y))
    forms: dict[str, tuple[Array, dict[str, Any]]] = {
        "x": (problem.x, {"pads": extra, "boundary": settings.boundary}),
        "w": (problem.w, {"flip": settings.flip}),
        "y": (problem.y, {}),
    }
    (first, first_form), (second, second_form), (result, form) = map(
        forms.__getitem__, problem.operation.roles
    )
    staged = [
        staging.operand(first, FIRST, **first_form),
        staging.operand(second, SECOND, **second_form),
        staging.result(result, problem.blends, bias=problem.bias, **form),
    ]
    # A lone output has no use for its stride, nor a lone tap for its dilation.
    padded = [
        n + 2 * max(pads) for n, pads in zip(problem.x.shape[2:], problem.padding, strict=True)
    ]
    stride, dilation = (
        tuple(map(min, steps, padded)) for steps in (settings.stride, settings.dilation)
    )
    job = cudnn.Convolution(
        OPERATIONS[problem.unknown],
        tuple([planar(shape, problem.rank) for _, shape in staged]),
        dtype,
        staging.channels_last,
        planar(padding, problem.rank, 0),
        planar(stride, problem.rank),
        planar(dilation, problem.rank),
        tf32,
        c.workspace_limit - sum(staging.scratch),
    )
    method = f"cuDNN's own choice, in {'TF32' if tf32 else dtype}"
    call = Call(job, tuple([slot for slot, _ in staged]))
    return [staging.candidate(call, method, SURPRISES * _seconds(c, card, staging))]


def may_beat(c: Correlation, card: Card, seconds: float) -> bool:
    """Whether its candidate for "auto" is worth laying out, beside one that takes so long."""
    if not _suits_auto(c, card):
        return False
    staging = Staging(card, c.dtype, c.dtype, (c.problem.x, c.problem.y))
    return SURPRISES * _seconds(c, card, staging) < seconds


def _arithmetic(c: Correlation, card: Card) -> tuple[np.dtype[Any], bool]:
    """The type that cuDNN is given, and whether it may round float32 to TF32."""
    tf32 = c.tf32 and c.dtype == np.float32
    # alpha may bring a sum that overflows float16 back into range. TF32 holds float16 exactly.
    widened = c.dtype == np.float16 and c.blends
    widened |= c.dtype.name == "bfloat16" and card.arch < 80
    dtype, tf32 = (np.dtype(np.float32), True) if widened else (c.dtype, tf32)
    terms: float = c.solved_for_y().terms
    if c.weight_gradient and (tf32 or dtype.itemsize == 2):
        # These kernels split a sum at least so often to fill the card; its older ones less often.
        most = 8 if c.groups == 1 and c.channels % 32 == c.filters % 32 == 0 else 4
        terms /= min(max(4096 * card.multiprocessors / math.prod(c.problem.w.shape), 1), most)
    if terms > MOST_TERMS.get("tf32" if tf32 else dtype.name, math.inf):
        return np.dtype(np.float64), False
    return dtype, tf32


def _suits_auto(c: Correlation, card: Card) -> bool:
    """Whether cuDNN has a fast kernel for this, and keeps the whole contract on it."""
    settings = c.problem.settings
    narrow = c.dtype.itemsize == 2 or (c.tf32 and c.dtype == np.float32)
    if not narrow or card.arch < 80:
        return False
    # Outside these bounds it ran 4 to 100 times slower on an H100.
    sides, dilated = c.problem.w.shape[2:], max(settings.dilation) > 1
    unit = 8 if _is_matrix_product(c) else 32
    usual = c.channels % unit == c.filters % unit == 0 and max(sides) <= 5
    usual &= max(settings.stride) <= 2
    usual &= math.prod([axis.taps_per_output for axis in c.axes]) <= MOST_TAPS
    usual &= not dilated or (max(sides) <= 3 and max(settings.dilation) <= 6)
    # It may fill out groups, and an input gradient's dilated filter, with zeros that carry NaN on.
    nan_stays_local = c.groups == 1 and not (dilated and c.problem.unknown == "x")
    # With less room, the heuristic falls back on kernels that are a thousand times slower.
    has_room = c.workspace_limit >= 4 * _operand_bytes(c.problem) + 2**26
    return usual and nan_stays_local and has_room and _arithmetic(c, card)[0] == c.dtype


def _is_matrix_product(c: Correlation) -> bool:
    return not c.weight_gradient and all(axis.is_pointwise for axis in c.axes)


def _operand_bytes(problem: Problem) -> int:
    elements = sum(math.prod(array.shape) for array in (problem.x, problem.w, problem.y))
    return elements * problem.result.dtype.itemsize


def _split_padding(problem: Problem) -> tuple[Shape, Pairs]:
    """The padding that cuDNN adds at both ends, and the rest, which a copy of x must hold."""
    settings, equal, extra = problem.settings, [], []
    for axis, (before, after) in enumerate(problem.padding):
        n, k, o = (array.shape[axis + 2] for array in (problem.x, problem.w, problem.y))
        if n + 2 * max(before, after) > MOST_BYTES // 2:
            raise UnsupportedError("takes padded axes under 2**30 cells")
        spare = n + 2 * before - (k - 1) * settings.dilation[axis] - 1
        if settings.boundary != "constant":
            both = 0
        elif spare // settings.stride[axis] + 1 == o:  # the difference is never read
            both = after = before
        else:
            both = min(before, after)
        equal.append(both)
        extra.append((before - both, after - both))
    return tuple(equal), tuple(extra)


def _seconds(c: Correlation, card: Card, staging: Staging) -> float:
    problem = c.problem
    # Its tiles have 64 channels, and 64 or 128 filters.
    channels, filters = (
        count if count == 32 else ceil_div(count, 64) * 64 for count in (c.channels, c.filters)
    )
    flops = 2 * math.prod(problem.y.shape) / problem.y.shape[1] * c.taps * channels * filters
    dilated = max(problem.settings.dilation) > 1
    across = min(channels, filters) if c.weight_gradient else filters
    if c.weight_gradient and dilated:  # more channels do not raise its rate
        across = min(across, 64)
    share = min(across / (92 if c.weight_gradient else 112), 1) * (0.9 if c.upsamples else 1)
    if c.weight_gradient and (c.filters % 64 or staging.dtype.itemsize == 4):
        share /= 2
    if dilated and (c.channels % 64 or c.filters % 64):
        share /= 1.4  # its kernels for dilation have wider tiles
    rate = FLOPS_PER_MULTIPROCESSOR * card.multiprocessors * share * 2 / staging.dtype.itemsize
    streaming = _operand_bytes(problem) / BYTES_PER_SECOND
    # A strided input gradient writes a phase at a time, which is slow for few channels.
    seconds = math.hypot(flops / rate, streaming * (1 + c.upsamples * 48 / filters))
    if not c.weight_gradient:  # which splits its sums to fill the card
        seconds += c.terms * TERM_SECONDS
    # Unless its engine for those is barred, it takes either memory order as it stands.
    if _is_matrix_product(c) and not cudnn.rounds_parts(staging.dtype, c.terms):
        row = c.channels if staging.channels_last else math.prod(problem.x.shape[2:])
        ragged = staging.dtype.itemsize == 2 and row % 8
        return LAUNCH_SECONDS / 2 + seconds * (RAGGED if ragged else 1)
    seconds = (seconds + LAUNCH_SECONDS) * (MANY_TAPS if c.taps > MOST_TAPS else 1)
    # For channels-first data cuDNN transposes all three arrays.
    return seconds if staging.channels_last else seconds + LAUNCH_SECONDS + 2.7 * streaming
