"""Held-out results against what they cost, for runs on several seeds. It draws the docs' figures.

python -m benchmarks.curves FIGURE.png RUN... --x steps episodes passes --y correct reward

Runs named NAME-0, NAME-1 and so on, or NAME-seed-0, make one line.
"""

import argparse
import re
from itertools import product
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from plumbing.messages import UserError, choices
from plumbing.reports.figures import STYLE
from plumbing.storage.stored import read_config, read_log
from plumbing.training import exits

COSTS = {"steps": "Training steps", "episodes": "Episodes", "passes": "Decoding passes"}


def evaluations(runs: list[Path], keys: list[str]) -> pd.DataFrame:
    """A row for each evaluation of each run, with what the steps before it cost."""
    tables = []
    for run in runs:
        config = read_config(run)
        rows = pd.DataFrame(read_log(run))
        logged = [key.removeprefix("eval/holdout/") for key in rows if "eval/holdout/" in key]
        for key in keys:
            if key not in logged:
                raise UserError(f"{run} logged no held-out {key}. {choices(key, logged)}")
        if "decode_passes" not in rows:
            raise UserError(f"{run} logged no decode_passes: it has no step, or is too old.")
        columns = {
            "arm": re.sub(r"(-seed)?-\d+$", "", run.name),
            "seed": config["seed"],
            "steps": rows["step"],
            "episodes": rows["sampled_groups"].fillna(0).cumsum() * config["group_size"],
            "passes": rows["decode_passes"].fillna(0).cumsum(),
        }
        tables.append(pd.DataFrame(columns | {key: rows[f"eval/holdout/{key}"] for key in keys}))
    return pd.concat(tables).dropna()


def draw(table: pd.DataFrame, costs: list[str], keys: list[str], image: Path) -> None:
    """A panel for each cost and key. A thin line is a seed, and a thick one their mean."""
    height = len(costs) if len(keys) > 1 else 1
    figure = Figure(figsize=(7, 0.7 + 2 * height), layout="constrained")
    grid = figure.subplots(height, len(costs) * len(keys) // height, sharey=True, squeeze=False)
    for axes, (cost, key) in zip(grid.flat, product(costs, keys)):
        for number, (arm, rows) in enumerate(table.groupby("arm", sort=False)):
            for _, seed in rows.groupby("seed"):
                axes.plot(seed[cost], seed[key], "-", c=f"C{number}", lw=0.6, marker="")
            mean = rows.groupby(rows["steps"].to_numpy())[[cost, key]].mean()
            axes.plot(mean[cost], mean[key], "o-", c=f"C{number}", label=arm)
        axes.set(xlabel=COSTS[cost], title=unquote(key))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.supylabel("On held-out problems", fontsize="medium")
    lines, labels = axes.get_legend_handles_labels()
    longest = max(map(len, labels), default=0)
    across = max(1, 100 // (longest + 8))  # as many labels as fit in a line
    figure.legend(lines, labels, loc="outside upper center", ncols=across)
    figure.savefig(image, dpi=150)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--x", nargs="+", choices=COSTS, default=["steps"])
    parser.add_argument("--y", nargs="+", default=["correct"], help="keys after eval/holdout/")
    args = parser.parse_args(argv)
    with exits.clean_exit():
        table = evaluations(args.runs, args.y)
    print(table.round(3).to_string(index=False))
    with rc_context(fname=STYLE):
        draw(table, args.x, args.y, args.image)


if __name__ == "__main__":
    main()
