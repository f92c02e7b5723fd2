"""Draw panels of curves by training step. A figure is as wide as a paper's page."""

import io
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd

from plumbing.messages import printable

STYLE = str(Path(__file__).with_suffix(".mplstyle"))
DASHES = ("-", "--", "-.", (0, (2, 1)), (0, (6, 1, 1, 1, 1, 1)))  # so that it also reads in grey
MARKERS = "os^Dv"
MOST_PANELS = 48
NOT_DRAWN = (  # in curves.png, which gives any other key of the log a panel
    "lr staleness decode_passes sampled_groups trained_tokens skipped_updates "
    "clip_frac logprob_gap grad_norm"
).split()

Place = tuple[str, str, str]  # of a curve: its panel's title and axis, and its own label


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
    for number, (label, (line, spread)) in enumerate(panel.curves.items()):
        style = dict(styles[label])
        if not panel.marked and len(line) > 1:
            style["marker"] = ""
        colour, last_step = style["color"], max(line.index, default=0)
        band = spread.loc[line.index]
        low, high = band.min(axis="columns"), band.max(axis="columns")
        if panel.marked and panel.scale:  # bars, side by side: a small cell's bands would merge
            beside = line.index + number * last_step / 80
            axes.vlines(beside, low, high, color=colour, linewidth=0.9, alpha=0.6)
        else:
            axes.fill_between(line.index, low, high, facecolor=colour, alpha=0.16)
        axes.plot(line, markevery=len(line) // 20 + 1, **style)
        for _, tail in spread[spread.index >= last_step].items():
            axes.plot(tail.dropna(), ":", color=colour, linewidth=0.9)
    axes.set(xlabel="Training step", ylabel=printable(panel.axis))
    axes.locator_params("x", nbins=5, integer=True, steps=[1, 2, 5, 10])


def _styles(panels: Sequence[Panel]) -> dict[str, dict[str, Any]]:
    """By label. A panel's only line may have none, and is grey."""
    styles: dict[str, dict[str, Any]] = {"": {"color": "#666666", "marker": "o"}}
    for panel in panels:
        for label in panel.curves:
            n = len(styles) - 1
            style = {"color": f"C{n}", "linestyle": DASHES[n % 5], "marker": MARKERS[n % 5]}
            styles.setdefault(label, style)
    return styles


def draw(panels: Sequence[Panel], caption: str, kind: str = "png", dpi: int = 220) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    if len(panels) > MOST_PANELS:
        panels, caption = panels[:MOST_PANELS], f"{caption} The first {MOST_PANELS} panels."
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)

    styles = _styles(panels)
    labels = [label for label in styles if label]
    legend = [textwrap.fill(printable(label), 100) for label in labels]
    widest = max(map(len, legend), default=0)
    legend_columns = max(1, min(4, 100 // (widest + 8)))
    legend_rows = math.ceil(sum(text.count("\n") + 1 for text in legend) / legend_columns)
    width = 7 if columns > 1 or len(labels) > 1 else 3.5  # inches

    with rc_context(fname=STYLE):
        figure = Figure((width, 2.2 * rows + 0.17 * legend_rows + 0.3))
        grid = figure.add_gridspec(rows, columns)
        axes = None
        by_scale: dict[str, Any] = {}
        for number, panel in enumerate(panels):
            axes = figure.add_subplot(grid[number], sharex=axes, sharey=by_scale.get(panel.scale))
            if panel.scale:
                by_scale[panel.scale] = axes
            letter = f"({chr(ord('a') + number)}) " if 1 < len(panels) <= 26 else ""
            axes.set_title(textwrap.fill(letter + printable(panel.title), 96 // columns))
            _plot(axes, panel, styles)
        handles = [Line2D([], [], **styles[label]) for label in labels]
        figure.legend(handles, legend, loc="outside upper center", ncols=legend_columns)
        figure.supxlabel(textwrap.fill(caption, int(19 * width)), color="#555555")
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=dpi)
    return image.getvalue()


def save(panels: Sequence[Panel], stem: Path, caption: str) -> None:
    for kind in ("png", "pdf"):
        stem.with_suffix(f".{kind}").write_bytes(draw(panels, caption, kind))


def set_title(name: str) -> str:
    """The middle of an `eval/` key, as a title: `holdout/op=%2F` is `Held-out, op=/`."""
    name = re.sub("^holdout(?=/|$)", "Held-out", name)
    return unquote(name.replace("/", ", "))


def _places(keys: Sequence[str]) -> dict[str, Place]:
    """Where curves.png draws each key."""
    places = {"reward": ("Training", "Reward", "reward")}
    for key in keys:
        if key.startswith("reward/") and not key.startswith("reward/_"):
            places[key] = ("Training", "Reward", key.removeprefix("reward/"))

    by_value: dict[str, Place] = {}  # of --eval-by: last, as there may be more than a figure holds
    for key in keys:
        where, _, part = key.removeprefix("eval/").rpartition("/")
        only_logged = part.startswith("_") or part in ("reply_tokens", "truncated_frac")
        if key.startswith("eval/") and not only_logged:
            section = by_value if "/" in where else places
            section[key] = (set_title(where), "Reward", part)

    places["reply_tokens"] = ("Reply tokens", "", "")
    places["entropy"] = ("Entropy", "", "")
    if "kl" in keys:
        places["kl"] = ("KL from the start", "", "")
    else:
        places["grad_norm"] = ("Gradient norm", "", "")
    places["tied_frac"] = ("Tied and truncated", "", "tied")
    places["truncated_frac"] = ("Tied and truncated", "", "truncated")
    for key in keys:  # a fork's diagnostics, and parts such as `_turns`: each has its own unit
        if key not in NOT_DRAWN and not key.startswith(("eval/", "seconds/")):
            places.setdefault(key, (key, "", ""))
    return places | by_value


def curves(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A run's curves.png, from the rows of its metrics.jsonl."""
    blank = [{"step": 0, "reward": math.nan}]  # for a run that stopped before its first row
    log = pd.DataFrame(rows or blank).set_index("step").select_dtypes("number")
    panels: dict[str, Panel] = {}
    for key, (title, axis, label) in _places(list(log)).items():
        if key in log:
            empty = Panel(title, axis, {}, marked=key.startswith("eval/"), scale=axis)
            measured = log[key].dropna()
            panels.setdefault(title, empty).curves[label] = Curve(measured, measured.to_frame())
    return draw(list(panels.values()), "", dpi=150)
