"""What people see in a notebook or a terminal: tables, charts and progress."""

from __future__ import annotations

import base64
import importlib.util
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 2  # work that ends sooner shows no progress


def progress(items: Iterable[T], count: int, label: str) -> Iterator[T]:
    """The items, with a bar on stderr once they have taken a while."""
    from tqdm import tqdm  # here, to keep it out of the time to import cupyconv

    yield from tqdm(items, label, count, leave=False, delay=QUIET_SECONDS)


def table(
    title: str, rows: Iterable[Sequence[str]], headings: Sequence[str] = (), note: str = ""
) -> str:
    """As HTML, in which all of these stay text."""

    def line(cells: Sequence[str], tag: str) -> str:
        inner = "".join(f'<{tag} style="text-align: left">{escape(c)}</{tag}>' for c in cells)
        return f"<tr>{inner}</tr>"

    head = f"<thead>{line(headings, 'th')}</thead>" if headings else ""
    body = "".join(line(row, "td") for row in rows)
    end = f"<p>{escape(note)}</p>" if note else ""
    return f"<p><code>{escape(title)}</code></p><table>{head}<tbody>{body}</tbody></table>{end}"


def bar_chart(values: Mapping[str, float], unit: str) -> str:
    """As HTML; empty without matplotlib."""
    if not importlib.util.find_spec("matplotlib"):
        return ""
    from matplotlib.figure import Figure  # not pyplot, which would show it a second time

    figure = Figure(figsize=(6, 0.7 + 0.3 * len(values)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(values), list(values.values())), fmt="%.3g", padding=3)
    axes.set_xlabel(unit)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.savefig(picture := io.BytesIO(), format="png")
    data = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="A bar chart of the table" src="data:image/png;base64,{data}">'
