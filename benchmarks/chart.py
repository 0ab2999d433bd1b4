"""Draws speed-ups by family and precision: a bar for the geometric mean, and a dot for each row."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7")  # Okabe and Ito's
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)


def draw(speedups: Mapping[tuple[str, str, str], Sequence[float]], title: str, path: str) -> None:
    """The keys are (family, precision, layout)."""
    families = list(dict.fromkeys(key[0] for key in speedups))
    columns = list(dict.fromkeys(key[1:] for key in speedups))
    figure = Figure((11, 4.5), layout="constrained")
    axes = figure.subplots()
    place, centres, bars = 0.0, [], {}
    for family in families:
        first = place
        for number, column in enumerate(columns):
            if rows := speedups.get((family, *column)):
                mean, colour = statistics.geometric_mean(rows), COLOURS[number % len(COLOURS)]
                label = column[0] + ", channels last" * (column[1] == "last")
                bars[label] = axes.bar(place, mean - 1, bottom=1, color=colour)
                axes.plot([place] * len(rows), rows, "k.", markersize=2.5, alpha=0.5)
                place += 1
        centres.append((first + place - 1) / 2)
        place += 1.5
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(yscale="log", ylabel="Speed-up over the fastest peer", title=title)
    axes.set_xticks(centres, families)
    axes.set_yticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.minorticks_off()
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.savefig(path, dpi=100)
