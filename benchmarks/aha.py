"""The table and the picture of finished runs of `make aha`.

python -m benchmarks.aha FIGURE.png RUN...

The curves are the runs' own evaluations. The table needs the replies too, so eval.py plays the
held-out puzzles again, once for each run. A run is a control if its warm start is one.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from plumbing.messages import UserError
from plumbing.reports.figures import STYLE
from plumbing.storage.stored import read_config, read_log
from plumbing.training import exits
from plumbing.training.format import checkpoints
from plumbing.training.modules import ROOT

CURVES = {"correct": "Held-out puzzles solved", "reply_tokens": "Tokens in a reply"}


def is_control(run: Path) -> bool:
    return Path(read_config(run)["model"]).parent.name.startswith("control")


def label(run: Path) -> str:
    return f"{'Control, seed' if is_control(run) else 'Seed'} {read_config(run)['seed']}"


def replies(run: Path, step: int) -> pd.DataFrame:
    """A row for each reply to a held-out puzzle, by the model of that step."""
    folder = run / "evals" / "aha"
    path = folder / f"step-{step:06d}" / "holdout.jsonl"
    if not (path.exists() and (folder / "summary.json").exists()):
        command = [sys.executable, str(ROOT / "eval.py"), "--run", str(run), "--out", str(folder)]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            raise UserError(f"eval.py could not score {run}.")
    rows = pd.read_json(path, lines=True).explode(["solved", "reply_tokens", "replies"])
    tries = rows["replies"].str[0].str.count(" vs ")  # each try ends with one check
    return rows.assign(tries=tries).astype({"solved": bool, "reply_tokens": int})


def measures(rows: pd.DataFrame) -> dict[str, str]:
    """Right and wrong replies apart: a model that rambled would be long and wrong."""
    found = {"Solved": f"{rows['solved'].mean():.1%}"}
    kinds = {"": rows, ", right": rows[rows["solved"]], ", wrong": rows[~rows["solved"]]}
    for name, column in {"Tokens": "reply_tokens", "Tries": "tries"}.items():
        for kind, these in kinds.items():
            found[name + kind] = f"{these[column].mean():.1f}" if len(these) else "none"
    return found


def table_row(run: Path) -> dict[str, str]:
    last = read_config(run)["steps"]
    if last not in checkpoints(run):
        raise UserError(f"{run} has not finished. Run `make aha` for it again.")
    before, after = measures(replies(run, 0)), measures(replies(run, last))
    return {"Run": label(run)} | {name: f"{before[name]} → {after[name]}" for name in before}


def draw(runs: list[Path], image: Path) -> None:
    figure = Figure(figsize=(7, 2.7))
    panels = figure.subplots(1, len(CURVES))
    for run in runs:
        log = pd.DataFrame(read_log(run)).dropna(subset="eval/holdout/correct")
        style: dict[str, Any] = {"color": "grey", "linestyle": "--"} if is_control(run) else {}
        for axes, key in zip(panels, CURVES):
            values = log[f"eval/holdout/{key}"]
            axes.plot(log["step"], values, marker="o", label=label(run), **style)
    for axes, title in zip(panels, CURVES.values()):
        axes.set(title=title, xlabel="Training steps", ylim=(0, None))
    panels[0].set_ylim(0, 1)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(image, dpi=150)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    args = parser.parse_args(argv)
    with exits.clean_exit():
        print(pd.DataFrame(map(table_row, args.runs)).to_markdown(index=False))
        with rc_context(fname=STYLE):
            draw(args.runs, args.image)


if __name__ == "__main__":
    main()
