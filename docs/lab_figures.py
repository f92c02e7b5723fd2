"""The lab's figures. They are images, since GitHub strips the colours from a notebook's HTML."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle
from torch import Tensor

from nano_grpo import Group

CHARACTER = 0.085  # inches
ROW = 0.32  # inches


def spell(tokenizer: Any, token: int) -> str:
    """A token's text, with a newline or a character that the font may lack as its escape."""
    return tokenizer.decode([token]).encode("unicode_escape").decode()


def draw_token(axes: Any, text: str, x: float, row: int, colour: Any) -> float:
    """Draw a box that starts `x` characters from the left, and return where it ends."""
    width = len(text.strip()) + 1.5
    axes.add_patch(Rectangle((x, row - 0.4), width - 0.3, 0.8, facecolor=colour, edgecolor="0.7"))
    ink = "white" if np.mean(colour[:3]) < 0.45 else "black"
    style = {"family": "monospace", "size": 10, "ha": "center", "va": "center", "color": ink}
    axes.text(x + width / 2 - 0.15, row, text.strip(), parse_math=False, **style)
    return x + width


def fit(axes: Any, width: float, rows: int) -> None:
    """Size the figure so that a unit of x is one character wide."""
    axes.set(xlim=(-0.5, width), ylim=(rows - 0.5, -0.5), xticks=[], position=(0, 0, 1, 1))
    axes.figure.set_size_inches(width * CHARACTER, rows * ROW)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def tokens(
    group: Group, values: Tensor, tokenizer: Any, label: str, low: float, high: float
) -> None:
    """Each reply on a row, with each token coloured by its entry in `values`, which is (E, T)."""
    scale = ScalarMappable(Normalize(low, high), "RdBu" if high > 0 else "Purples_r")
    figure, axes = plt.subplots()
    widest = 0.0
    for row, episode in enumerate(group):
        x = 0.0
        for position in np.flatnonzero(episode.mask):
            colour = scale.to_rgba(values[row, position].item())
            x = draw_token(axes, spell(tokenizer, episode.tokens[position]), x, row, colour)
        widest = max(widest, x)
    axes.set_yticks(range(len(group)), [f"A = {episode.advantage:+.2f}" for episode in group])
    fit(axes, widest, len(group))
    bar = axes.inset_axes((0.25, -0.1, 0.5, 0.05))
    figure.colorbar(scale, bar, orientation="horizontal", label=label)
    plt.show()


def prefix_tree(nodes: Tensor, paths: Sequence[np.ndarray], prompt: int, tokenizer: Any) -> None:
    """Each node once, on the row of the first episode to reach it. Shared ones are blue."""
    blue, white = (0.7, 0.85, 1.0), (1.0, 1.0, 1.0)
    users = np.bincount(np.concatenate(paths))
    _, axes = plt.subplots()
    ends = {prompt - 1: (draw_token(axes, f"prompt, {prompt} tokens", 0, 0, blue), 0)}
    for row, path in enumerate(paths):
        for position in range(prompt, len(path)):
            node = path[position]
            if node in ends:
                continue
            x, parent_row = ends[path[position - 1]]
            axes.plot([x - 0.3, x + 0.3, x + 0.3, x + 1], [parent_row] * 2 + [row] * 2, "0.4", lw=1)
            colour = blue if users[node] > 1 else white
            text = spell(tokenizer, int(nodes[0, node]))
            ends[node] = draw_token(axes, text, x + 1, row, colour), row
    axes.set_yticks([])
    fit(axes, max(x for x, _ in ends.values()), len(paths))
    plt.show()


def pushes(ratio: Tensor, lines: Mapping[float, Mapping[str, Tensor]]) -> None:
    """A panel for each advantage, with a line for each loss."""
    _, panels = plt.subplots(1, len(lines), figsize=(9, 3.2), layout="constrained")
    styles = [{"color": "0.5", "ls": ":", "zorder": 3}, {"lw": 5, "alpha": 0.6}, {"lw": 1.8}]
    for axes, (advantage, losses) in zip(panels, lines.items()):
        for (name, push), style in zip(losses.items(), styles):
            axes.plot(ratio, push, label=name, **style)
        axes.set(title=f"A = {advantage:+.0f}", xlabel="importance ratio", xscale="log")
        axes.set_xticks([0.2, 0.5, 0.8, 1.2, 2, 5], ["0.2", "0.5", "0.8", "1.2", "2", "5"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("push on the token's logp")
    panels[0].legend()
    plt.show()


def curves(lines: Mapping[str, Sequence[float]]) -> None:
    """Scores from 0 to 1, one for each step."""
    _, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for name, scores in lines.items():
        axes.plot(range(1, len(scores) + 1), scores, marker="o", label=name)
    axes.set(xlabel="step", ylabel="mean over the step's episodes", ylim=(-0.05, 1.05))
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    plt.show()
