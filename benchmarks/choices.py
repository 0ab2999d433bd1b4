"""Reports how far "auto" is from our best candidate, and from PyTorch, on random problems."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from typing import NamedTuple

import cupy as cp

import cupyconv as cc
from benchmarks import drawn, measure, peers
from benchmarks.workloads import Row
from cupyconv import planner, runtime, tuning


class Outcome(NamedTuple):
    row: Row
    algo: str
    seconds: float
    best_algo: str
    best_seconds: float
    torch_seconds: float
    error: float

    @property
    def gap(self) -> float:
        return self.seconds / self.best_seconds

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.seconds

    @property
    def accurate(self) -> bool:
        return self.error <= measure.TOLERANCE[self.row.precision]


def run(row: Row) -> Outcome:
    """The candidates are those that `tune=True` would time. All are checked."""
    arrays = row.arrays()
    ((function, *args),) = row.calls(*arrays)
    wanted = measure.expected(row, *arrays)
    plan = cc.plan(function, *args, **row.options)
    card = runtime.card(cp.cuda.Device().id)
    others = planner.candidates(plan.problem, card, tuning.CANDIDATES)
    found = [plan.candidate, *(c for c in others if c.launches != plan.candidate.launches)]
    times, errors = [], []
    for program in tuning.rivals(plan.problem, found):
        work = functools.partial(program.run, *args[:2], None, None, 1, 0)
        errors.append(measure.error(row, work(), wanted))
        times.append((measure.device_seconds(work), program.candidate.algo))
    _, torch_seconds = peers.fastest(row, ("torch",), arrays, wanted)
    (seconds, algo), (best_seconds, best_algo) = times[0], min(times)
    return Outcome(
        row, algo, seconds, best_algo, best_seconds, torch_seconds, float(cp.array(errors).max())
    )


def describe(o: Outcome) -> str:
    row = o.row
    return (
        f"{o.gap:5.2f}x{o.speedup:7.2f}x{o.seconds * 1e3:8.3f}  {o.algo:7}{o.best_algo:7}"
        f"{row.case:8}{row.precision:5}{row.layout:6}{row.direction:12}"
        f"{row.x_shape} {row.w_shape} {row.options}" + ("" if o.accurate else "  WRONG")
    )


def report(outcomes: list[Outcome]) -> None:
    print(f"{'gap':>6}{'torch':>8}{'ms':>8}  {'auto':7}{'best':7}problem")
    for outcome in sorted(outcomes, key=lambda o: (o.accurate, -o.gap)):
        print(describe(outcome))
    print(f"\n{'':10}{'count':>6}{'gap':>7}{'worst':>7}{'torch':>8}{'worst':>7}  (geometric means)")
    for kind in (*dict.fromkeys(drawn.KINDS), "all"):
        if chosen := [o for o in outcomes if kind in (o.row.family, "all")]:
            gaps, speedups = [o.gap for o in chosen], [o.speedup for o in chosen]
            print(
                f"{kind:10}{len(chosen):6}{statistics.geometric_mean(gaps):6.2f}x{max(gaps):6.2f}x"
                f"{statistics.geometric_mean(speedups):7.2f}x{min(speedups):6.2f}x"
            )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.choices", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    outcomes = []
    for row in drawn.rows(args.count, args.seed):
        outcomes.append(run(row))
        print(describe(outcomes[-1]), file=sys.stderr)
    report(outcomes)
    return 0 if all(outcome.accurate for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
