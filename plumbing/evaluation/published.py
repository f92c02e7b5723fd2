"""The published tables of published.toml, and the problems that each is scored on."""

import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from plumbing.data.layouts import countdown
from plumbing.data.sources import find_source
from plumbing.messages import UserError
from plumbing.training.protocols import Problem

Load = Callable[[str], list[Problem]]  # reads a source


class Published(NamedTuple):
    recipe: str
    max_tokens: int
    models: list[str]  # that its authors scored
    credit: str
    exams: dict[str, dict[str, Any]]  # how each is sampled, as fields of an Exam
    cells: dict[str, list[Any]]  # a measure, its exams, a --where, and each model's figure


_FILE = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))
TABLES = {name: Published(**values) for name, values in _FILE.items()}


def _math_sources(given: Sequence[str]) -> dict[str, str]:
    """A set comes from the hub, unless one of the given sources is named after it."""
    sources = {name: name for name in TABLES["math"].exams if "greedy" not in name}
    for spec in given:
        source = find_source(spec, "math")
        name = re.sub(r"[\W_]|test", "", source.name.lower()).replace("aime20", "aime")
        if sources.get(name) != name:
            raise UserError(
                f"Cannot tell which set of the math table {spec} is. Write NAME=FILE, with each "
                f"of these at most once: {', '.join(sources)}."
            )
        sources[name] = f"{name}={source.path}" if source.path else spec
    return sources


def sets(table: str, given: Sequence[str], trained_on: str, load: Load) -> dict[str, list[Problem]]:
    """`given` is eval.py's --data, and `trained_on` is the recipe's or the run's."""
    if table == "math":
        found = {name: load(source) for name, source in _math_sources(given).items()}
        if not any("level" in problem for problem in found["math500"]):
            raise UserError("The math table needs MATH-500's `level` column. This copy has none.")
        return found
    problems = countdown.table(load(given[0] if given else trained_on))
    if len(given) > 1 or not problems:
        raise UserError(
            f"The Countdown table needs one source of {countdown.TABLE_MIN_PUZZLES:,} puzzles of "
            "three or four numbers. Use --data countdown, or --data countdown-builtin."
        )
    return {"countdown": problems}
