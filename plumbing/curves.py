"""Draw a run's curves.png from its metrics."""

import io
from pathlib import Path

from plumbing import files, run_format


def draw_curves(run: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = run_format.read_metrics(run)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    keys.sort(key=lambda key: not key.endswith("reward"))  # so that it has one colour throughout
    skipped = ("/reply_tokens", "/truncated_frac")
    panels = {
        "Training reward": [key for key in keys if key.partition("/")[0] == "reward"],
        "Evaluation": [
            key for key in keys if key.startswith("eval/") and not key.endswith(skipped)
        ],
        "Reply tokens": ["reply_tokens"],
        "Entropy": ["entropy"],
        "KL from the start model": ["kl"],
        "Tied groups and truncated episodes": ["tied_frac", "truncated_frac"],
    }
    if not any(row.get("kl") for row in rows):  # with no reference, it is not measured
        del panels["KL from the start model"]
        panels["Gradient norm"] = ["grad_norm"]
    figure = Figure(figsize=(12, 6))
    spacing = {"left": 0.06, "right": 0.98, "top": 0.94, "bottom": 0.08, "hspace": 0.36}
    for axes, (title, names) in zip(
        figure.subplots(2, 3, gridspec_kw=spacing).flat, panels.items()
    ):
        for name in names:
            points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
            label = name.removeprefix("eval/").replace("$", r"\$")
            axes.plot(*zip(*points), label=label, marker="o" if len(points) < 15 else "", ms=3)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if len(axes.lines) > 1:
            axes.legend(fontsize=8, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    files.write(run / "curves.png", image.getvalue())
