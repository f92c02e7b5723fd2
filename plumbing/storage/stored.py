"""Open a run that exists: its settings, problems and model, and where its code is on this disk.

Its config.json may name any file. None inside the folder runs unless the user has named it.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from plumbing.data import Data, packing, python_rows
from plumbing.messages import UserError, flag
from plumbing.migration import rebuild, records
from plumbing.storage import source
from plumbing.training import logs, models
from plumbing.training.chat import Chat
from plumbing.training.format import METRICS, PROBLEMS
from plumbing.training.modules import ROOT
from plumbing.training.protocols import Problem
from plumbing.training.tasks import BUILT_IN, Task, task_path

FORMAT_VERSION = 3
NOT_SETTINGS = (
    "format_version versions ranks trainer commit defaults changes models code data_files began"
).split()


def read_config(run: Path) -> dict[str, Any]:
    """Every setting of the run, beside the keys in NOT_SETTINGS."""
    try:
        config = json.loads((run / "config.json").read_text(encoding="utf-8-sig"))
        version = int(config["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{run} is not a run's folder: no run wrote its config.json ({error}). Choose another."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{run} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade nano-grpo."
        )
    return records.current_config(config, run)


def read_log(run: Path, name: str = METRICS) -> list[dict[str, Any]]:
    rows = logs.read(run / name)
    return records.current_log(rows, name, run, read_config(run)) if rows else rows


class StoredRun:
    def __init__(self, path: Path, command: str = "") -> None:
        """`command` would run the saved code in place of the user's. By default it is a resume."""
        self.path, self.config = path, read_config(path)
        resume = f"python {path / 'source' / self.config['trainer']} --out {path} --resume"
        self.command = command or resume
        if records.is_format_1(self.config):
            self.command = records.WITH_SAVED_CODE

    def holds(self, file: Path) -> bool:
        return file.resolve().is_relative_to(self.path.resolve())

    def file(self, name: str) -> Path:
        """The user's own trainer, task or data file, by the name that config.json has for it."""
        if name in BUILT_IN:
            return task_path(name)
        record = self.config["code"].get(name, {"path": name, "copy": Path(name).name})
        if self.holds(ROOT):  # the user ran the saved copy of this very file
            return ROOT / record["copy"]
        places = [Path(record["path"]), Path(name)]
        if name == self.config["trainer"]:
            # A trainer in another checkout belongs with that one's plumbing, so ours comes first.
            in_a_checkout = (places[0].parent / "plumbing").is_dir()
            places.insert(0 if in_a_checkout else 1, ROOT / name)
        for place in places:
            if place.is_file() and not self.holds(place):
                return place.resolve()
        command = self.command
        if records.is_format_1(self.config):
            command = records.put_back(self.path, record["copy"], name)
        raise UserError(
            f"{self.path} was made with {record['path']}, which is not here. The run has a copy, "
            f"which runs only when you name it. If you trust it: {command}"
        )

    def settings(self, typed: Collection[str]) -> dict[str, Any]:
        """For a resume that is given only the folder. `typed` are the flags that override them."""
        values = dict(self.config)
        if "task" not in typed and values["task"] not in BUILT_IN:
            values["task"] = str(self.file(values["task"]))
        for setting in {"data", "eval_data", "decontaminate"}.difference(typed):
            named = values[setting] if isinstance(values[setting], list) else [values[setting]]
            for name in filter(lambda name: name.endswith(".py"), named):
                if self.holds(Path(name)) or self.holds(Path(name.partition("=")[2] or name)):
                    raise UserError(
                        f"{name} is code in the run's folder, which runs only when you name it. "
                        f"If you trust it, pass it as {flag(setting)}."
                    )
        return values

    def train_state(
        self, saved: dict[str, Any], state: Any, step: int, code: Mapping[str, bytes]
    ) -> tuple[dict[str, Any], list[str]]:
        """A checkpoint's fields of TrainState, and which of `code` have been edited since."""
        edited = source.edits(code, self.path, step)
        if "fields" in saved:
            return saved["fields"], edited
        fields = records.current_state(saved, state, step, self.path, self.config)
        return fields, records.own_edits(edited, self.config["trainer"])

    def pin_models(self) -> None:
        for name, version in self.config["models"].items():
            models.pin(name, version)

    def data(
        self, cfg: Any, task: Task, chat: Chat, refresh_eval: bool = False, recheck: bool = False
    ) -> Data:
        """The problems that the run trained on and held out."""

        def rows_of(eval_set: str | None) -> list[Problem]:
            if eval_set in (None, "holdout"):
                has_moved = cfg.data != self.config["data"]  # the user has given its new place
                return python_rows(cfg.data if has_moved else self.file(cfg.data))
            names = [name.rpartition("=")[2] for name in self.config["eval_data"]]
            paths = [self.file(name) for name in names if name.endswith(".py")]
            return [row for path in paths for row in python_rows(path)]

        folder = self.path
        if records.is_format_1(self.config):
            folder = rebuild.migrate(self.path, task.path, task.layout)
            self.config = read_config(self.path)
        train, eval_sets, dropped = packing.unpack(folder / PROBLEMS, rows_of, records.old_row_name)
        return Data.stored(cfg, task, chat, train, eval_sets, dropped, refresh_eval, recheck)
