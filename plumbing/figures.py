"""Every figure and table that we show. A figure is as wide as a paper's page."""

import io
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from tabulate import tabulate

from plumbing.messages import printable

STYLE = str(Path(__file__).with_suffix(".mplstyle"))
DASHES = ("-", "--", "-.", (0, (2, 1)), (0, (6, 1, 1, 1, 1, 1)))  # so that it also reads in grey
MOST_PANELS = 48


class Curve(NamedTuple):
    line: pd.Series  # by step
    spread: pd.DataFrame  # the band covers its columns, which go on dotted where the line has ended


class Panel(NamedTuple):
    title: str
    axis: str
    curves: dict[str, Curve]  # by label, which has one style in every panel
    marked: bool = False  # for values that were measured only now and then
    scale: str = ""  # panels that name the same one share their vertical axis


def _plot(axes: Any, panel: Panel, styles: Mapping[str, Mapping[str, Any]]) -> None:
    for n, (label, (line, spread)) in enumerate(panel.curves.items()):
        style = {**styles[label], **({} if panel.marked or len(line) == 1 else {"marker": ""})}
        band, colour = spread.loc[line.index], style["color"]
        ends, last = (band.min(axis=1), band.max(axis=1)), max(line.index, default=0)
        if panel.marked and panel.scale:  # bars, side by side: a small cell's bands would merge
            axes.vlines(line.index + n * last / 80, *ends, color=colour, linewidth=0.9, alpha=0.6)
        else:
            axes.fill_between(line.index, *ends, fc=colour, alpha=0.16)
        axes.plot(line, markevery=len(line) // 20 + 1, **style)
        for _, tail in spread[spread.index >= last].items():
            axes.plot(tail.dropna(), ":", color=colour, linewidth=0.9)
    axes.set(xlabel="Training step", ylabel=printable(panel.axis))
    axes.locator_params("x", nbins=5, integer=True, steps=[1, 2, 5, 10])


def draw(panels: Sequence[Panel], caption: str, kind: str = "png", dpi: int = 220) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    if len(panels) > MOST_PANELS:
        panels, caption = panels[:MOST_PANELS], f"{caption} The first {MOST_PANELS} panels."
    labels = list(dict.fromkeys(label for panel in panels for label in panel.curves if label))
    styles: dict[str, Any] = {"": {"color": "#666666", "marker": "o"}}  # a panel's only line
    for n, label in enumerate(labels):
        styles[label] = {"color": f"C{n}", "ls": DASHES[n % 5], "marker": "os^Dv"[n % 5]}
    shown = [textwrap.fill(printable(label), 100) for label in labels]
    across = max(1, min(4, 100 // (max(map(len, shown), default=0) + 8)))
    legend = math.ceil(sum(text.count("\n") + 1 for text in shown) / across)
    columns = min(len(panels), 2 if len(panels) in (2, 4) else 3)
    rows, width = math.ceil(len(panels) / columns), 7 if columns > 1 or len(labels) > 1 else 3.5

    with rc_context(fname=STYLE):
        figure = Figure((width, 2.2 * rows + 0.17 * legend + 0.3))
        grid, scales = figure.add_gridspec(rows, columns), dict[object, Any]()
        for n, panel in enumerate(panels):
            sharex, sharey = next(iter(figure.axes), None), scales.get(panel.scale)
            axes = figure.add_subplot(grid[n], sharex=sharex, sharey=sharey)
            scales[panel.scale or n] = axes
            letter = f"({chr(ord('a') + n)}) " if 1 < len(panels) <= 26 else ""
            axes.set_title(textwrap.fill(letter + printable(panel.title), 96 // columns))
            _plot(axes, panel, styles)
        handles = [Line2D([], [], **styles[label]) for label in labels]
        figure.legend(handles, shown, loc="outside upper center", ncols=across)
        figure.supxlabel(textwrap.fill(caption, int(19 * width)), color="#555555")
        figure.savefig(image := io.BytesIO(), format=kind, dpi=dpi)
    return image.getvalue()


def save(panels: Sequence[Panel], stem: Path, caption: str) -> None:
    for kind in ("png", "pdf"):
        stem.with_suffix(f".{kind}").write_bytes(draw(panels, caption, kind))


def set_title(name: str) -> str:
    """The middle of an `eval/` key, as a title: `holdout/level=5` is `Held-out, level=5`."""
    return re.sub("^holdout(?=/|$)", "Held-out", name).replace("/", ", ")


def curves(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A run's curves.png, from the rows of its metrics.jsonl."""
    blank = [{"step": 0, "reward": math.nan}]  # for a run that stopped before its first row
    log = pd.DataFrame(rows or blank).set_index("step").select_dtypes("number")
    places = {"reward": ("Training", "reward")}  # by key: its panel and its label
    for key in sorted(log, key=lambda key: key.startswith("eval/")):
        where, _, part = key.removeprefix("eval/").rpartition("/")
        only_logged = part.startswith("_") or part in ("reply_tokens", "truncated_frac")
        if key.startswith(("reward/", "eval/")) and not only_logged:
            places[key] = ("Training" if key == f"reward/{part}" else set_title(where), part)
    rewards = set(places)
    places |= {"reply_tokens": ("Reply tokens", ""), "entropy": ("Entropy", "")}
    has_kl = any(row.get("kl") for row in rows)  # with no reference, it is not measured
    places |= {"kl": ("KL from the start", "")} if has_kl else {"grad_norm": ("Gradient norm", "")}
    places |= {f"{name}_frac": ("Tied and truncated", name) for name in ("tied", "truncated")}
    places |= {key: (key, "") for key in log if key.startswith("reward/_")}  # each has its own unit

    panels: dict[str, Panel] = {}
    for key in [key for key in places if key in log]:
        (title, label), axis = places[key], "Reward" if key in rewards else ""
        panel = panels.setdefault(title, Panel(title, axis, {}, key.startswith("eval/"), axis))
        panel.curves[label] = Curve(log[key].dropna(), log[[key]].dropna())
    return draw(list(panels.values()), "", dpi=150)


def markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    """Cells come from datasets and settings: they may not break the table, or become HTML."""

    def inert(cell: object) -> str:
        return " ".join(printable(str(cell)).split()).replace("|", r"\|").replace("<", r"\<")

    table = [{inert(name): inert(cell) for name, cell in row.items()} for row in rows]
    return tabulate(table, "keys", "github", disable_numparse=True)
