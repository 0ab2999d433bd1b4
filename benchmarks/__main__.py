"""Times a selection of the workloads, worst first. docs/performance.md has the method."""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
from typing import NamedTuple

import cupy as cp

import cupyconv as cc
from benchmarks import chart, measure, signals, workloads
from benchmarks.workloads import AnyRow, SignalRow


class Result(NamedTuple):
    row: AnyRow
    algo: str
    seconds: float
    error: float
    scratch: int
    peer: str
    peer_seconds: float

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def accurate(self) -> bool:
        return self.error <= measure.TOLERANCE[self.row.precision]


def run(row: AnyRow, algo: str, peers: str) -> Result:
    arrays = row.arrays()
    calls = row.calls(*arrays)
    single = isinstance(row, SignalRow)
    options = row.options if algo == "auto" or single else {**row.options, "algo": algo}
    function, *args = calls[-1]
    wanted = (signals if single else measure).expected(row, *arrays)
    error = measure.error(row, function(*args, **options), wanted)
    if len(calls) == 1:  # a tiny call would show the cost of a loop
        seconds = measure.seconds(row, lambda: function(*args, **options))
    else:
        seconds = measure.seconds(row, lambda: [f(*rest, **options) for f, *rest in calls])
    peer = workloads.stored_peer(row)
    if peers != "stored" or peer is None:
        live = signals if single else importlib.import_module("benchmarks.peers")  # needs PyTorch
        names = live.NAMES if peers == "race" or peer is None else peer[:1]
        peer = live.fastest(row, names, arrays, wanted)
    if single:  # SciPy's functions have no plans
        return Result(row, "", seconds, error, 0, *peer)
    plan = cc.plan(function, *args, **options)
    return Result(row, plan.algo, seconds, error, plan.workspace, *peer)


def report(results: list[Result]) -> None:
    print(
        f"{'case':14}{'type':5}{'order':6}{'pass':12}{'engine':7}{'ms':>9}  {'peer':15}{'ms':>8}"
        f"{'speed-up':>9}{'error':>9}{'scratch MB':>11}{'ceiling':>8}"
    )
    for r in sorted(results, key=lambda r: (r.accurate, r.speedup)):
        row = r.row
        print(
            f"{row.case:14}{row.precision:5}{row.layout:6}{row.direction:12}{r.algo:7}"
            f"{r.seconds * 1e3:9.4f}  {r.peer:15}{r.peer_seconds * 1e3:8.4f}{r.speedup:8.2f}x"
            f"{r.error:9.1e}{r.scratch / 1e6:11.1f}{measure.floor_seconds(row) / r.seconds:8.0%}"
            + ("" if r.accurate else "  WRONG")
        )
    print("\nGeometric mean, and the worst row:")
    for key, speedups in by_column(results).items():
        print(
            f"  {' '.join(key):28}{statistics.geometric_mean(speedups):6.2f}x{min(speedups):7.2f}x"
        )


def by_column(results: list[Result]) -> dict[tuple[str, str, str], list[float]]:
    """The speed-ups of each family, precision and layout."""
    speedups: dict[tuple[str, str, str], list[float]] = {}
    for r in results:
        speedups.setdefault((r.row.family, r.row.precision, r.row.layout), []).append(r.speedup)
    return speedups


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="families or cases in workloads.toml (default: all)"
    )
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=workloads.DTYPES | workloads.SIGNAL_DTYPES,
        default=["fp32"],
    )
    parser.add_argument("--layout", nargs="+", choices=workloads.LAYOUTS, default=["first"])
    parser.add_argument("--passes", nargs="+", choices=workloads.PASSES, default=workloads.PASSES)
    parser.add_argument("--algo", default="auto")
    parser.add_argument(
        "--peers",
        choices=("stored", "live", "race"),
        default="stored",
        help="use the stored time, time the stored winner again, or time every peer; "
        "a row with no stored time is always raced",
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the speed-ups, as PNG, SVG or PDF")
    args = parser.parse_args()
    rows = list(workloads.rows(args.names, args.precision, args.layout, args.passes))
    name = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
    print(f"{name}, CuPy {cp.__version__}; stored times and ceilings are an H100 80GB HBM3's")
    results = []
    for done, row in enumerate(rows, 1):
        results.append(run(row, args.algo, args.peers))
        print(f"{done}/{len(rows)}", *row[1:5], f"{results[-1].speedup:.2f}x", file=sys.stderr)
    report(results)
    if args.chart:
        chart.draw(by_column(results), name, args.chart)
    return 0 if all(result.accurate for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
