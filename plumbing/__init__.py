"""The services under nano_grpo.py and eval.py. The README has a map.

Users hold copies of those scripts, so a module that moves stays importable under its old name.
"""

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

MOVED = {
    "checks": "settings",
    "code_grading": "graders.code",
    "curves": "report",
    "dry_run": "memory",
    "errors": "messages",
    "files": "run_folder",
    "math_verifier": "graders.maths",
    "problems": "data",
    "puzzles": "data.puzzles",
    "resume": "run_folder",
    "run_format": "run_folder",
    "scores": "report",
    "text": "messages",
    "thinking": "graders",
    "words": "graders.words",
    "workers": "tasks",
    "evaluation.output": "evaluation.results",
    "evaluation.protocol": "evaluation",
    "evaluation.published": "evaluation",
    "evaluation.runs": "evaluation.candidates",
    "evaluation.scoring": "evaluation.results",
}


class _OldNames(Loader):
    """The import system asks this about a module only when no file has its name."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        return ModuleSpec(name, self) if package == __name__ and module in MOVED else None

    def exec_module(self, old: ModuleType) -> None:
        new = MOVED[old.__name__.partition(".")[2]]
        sys.modules[old.__name__] = importlib.import_module(f"{__name__}.{new}")


sys.meta_path.append(_OldNames())


def moved_name(name: str, script: dict[str, Any]) -> Any:
    """What nano_grpo.py once defined under this name, made from the names that it has now."""
    from plumbing import chat, tree

    def compare(groups: Any, cfg: Any) -> None:
        script["assign_advantages"](groups, cfg)
        script["assign_weights"](groups, cfg)

    def tree_logprobs(model: Any, episodes: Any, mask: Any, cfg: Any) -> Any:
        return tree.logprobs(model, episodes, cfg, script["read_logits"], True)

    def head(*args: Any) -> Any:
        return tree.ChunkedHead.apply(*args, script["read_logits"], True)

    same = tree.shared_length, tree.prefix_tree, tree.tree_attention, tree.micro_batches
    names = {f.__name__: f for f in (*same, chat.prefill, compare, tree_logprobs)}
    if name not in (known := names | {"ChunkedHead": SimpleNamespace(apply=head)}):
        raise AttributeError(f"module {script['__name__']!r} has no attribute {name!r}")
    return known[name]
