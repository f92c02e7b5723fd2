"""Draw panels of curves by training step. A figure is as wide as a paper's page."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from plumbing.messages import printable
from plumbing.training import files

STYLE = str(Path(__file__).with_suffix(".mplstyle"))
DASHES = ("-", "--", "-.", (0, (2, 1)), (0, (6, 1, 1, 1, 1, 1)))  # so that it also reads in grey
MARKERS = "os^Dv"
MOST_PANELS = 48
NOT_DRAWN = re.compile(  # in curves.png, which gives any other key of the log a panel
    "lr|staleness|decode_passes|sampled_groups|trained_tokens|skipped_updates|clip_frac|logprob_gap"
    "|seconds/.*|eval/.*/(_[^/]*|reply_tokens|truncated_frac)"
)


class Panel(NamedTuple):
    title: str
    axis: str
    curves: dict[str, pd.DataFrame]  # by label, which has one style in every panel
    marked: bool = False  # for values that were measured only now and then
    scale: str = ""  # panels that name the same one share their vertical axis


def _plot(axes: Any, panel: Panel, styles: Mapping[str, Mapping[str, Any]]) -> None:
    """A curve has a row for each step. Its `mean` is the line, and a band covers its columns."""
    for label, curve in panel.curves.items():
        style = dict(styles[label])
        if not panel.marked and len(curve) > 1:
            style["marker"] = ""
        low, high = curve.min(axis="columns"), curve.max(axis="columns")
        axes.fill_between(curve.index, low, high, facecolor=style["color"], alpha=0.16)
        axes.plot(curve["mean"], markevery=len(curve) // 20 + 1, **style)
    axes.set(xlabel="Training step", ylabel=printable(panel.axis))
    axes.locator_params("x", nbins=5, integer=True, steps=[1, 2, 5, 10])


def save(panels: Sequence[Panel], paths: Sequence[Path], caption: str, dpi: int = 220) -> None:
    if len(panels) > MOST_PANELS:
        panels, caption = panels[:MOST_PANELS], f"{caption} The first {MOST_PANELS} panels."
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)

    every_label = chain.from_iterable(panel.curves for panel in panels)
    labels = list(dict.fromkeys(filter(None, every_label)))  # a panel's only line may have none
    styles: dict[str, dict[str, Any]] = {"": {"color": "#666666", "marker": "o"}}
    for n, label in enumerate(labels):
        styles[label] = {"color": f"C{n}", "linestyle": DASHES[n % 5], "marker": MARKERS[n % 5]}
    legend = [textwrap.fill(printable(label), 100) for label in labels]
    widest = max(map(len, legend), default=0)
    legend_columns = max(1, min(4, 100 // (widest + 8)))
    legend_rows = math.ceil(sum(text.count("\n") + 1 for text in legend) / legend_columns)

    with rc_context(fname=STYLE):
        figure = Figure((7, 2.2 * rows + 0.17 * legend_rows + 0.3))  # inches
        axes = None
        by_scale: dict[str, Any] = {}
        for number, panel in enumerate(panels, 1):
            alike = by_scale.get(panel.scale) if panel.scale else None
            axes = figure.add_subplot(rows, columns, number, sharex=axes, sharey=alike)
            by_scale[panel.scale] = axes
            axes.set_title(textwrap.fill(printable(panel.title), 96 // columns))
            _plot(axes, panel, styles)
        handles = [Line2D([], [], **styles[label]) for label in labels]
        figure.legend(handles, legend, loc="outside upper center", ncols=legend_columns)
        figure.supxlabel(textwrap.fill(caption, 130), color="#555555")
        for path in paths:
            figure.savefig(files.draft(path), format=path.suffix.lstrip("."), dpi=dpi)
            files.publish(path)
            figure.set_layout_engine("none")  # the first has been laid out for all


def set_title(name: str) -> str:
    """The middle of an `eval/` key, as a title: `holdout/op=%2F` is `Held-out, op=/`."""
    name = re.sub("^holdout(?=/|$)", "Held-out", name)
    return unquote(name.replace("/", ", "))


def _place(key: str) -> tuple[int, str, str, str]:
    """Where curves.png draws this key: its panel's rank, title and axis, and its own label."""
    where, _, part = key.removeprefix("eval/").rpartition("/")
    if key.startswith("eval/"):  # --eval-by's come last: they may be more than a figure holds
        return 3 if "/" in where else 1, set_title(where), "Reward", part
    if key == "reward" or (where == "reward" and not part.startswith("_")):
        return 0, "Training", "Reward", part
    if key in ("tied_frac", "truncated_frac"):
        return 2, "Tied and truncated", "", key.removesuffix("_frac")
    return 2, key, "", ""  # with a fork's diagnostics, and parts such as `_turns`


def curves(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """A run's curves.png, from the rows of its metrics.jsonl."""
    blank = [{"step": 0, "reward": math.nan}]  # for a run that stopped before its first row
    log = pd.DataFrame(rows or blank).set_index("step").select_dtypes("number")
    panels: dict[str, Panel] = {}
    for key in sorted(log, key=lambda key: _place(key)[0]):
        if not NOT_DRAWN.fullmatch(key):
            _, title, axis, label = _place(key)
            empty = Panel(title, axis, {}, marked=key.startswith("eval/"), scale=axis)
            panels.setdefault(title, empty).curves[label] = log[key].dropna().to_frame("mean")
    save(list(panels.values()), [path], "", dpi=150)
