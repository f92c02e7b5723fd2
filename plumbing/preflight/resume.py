"""What a resume changes, and whether it may."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from plumbing.data import Data, local_files, packing
from plumbing.data.identity import spelled
from plumbing.messages import UserError, flag, say
from plumbing.preflight.effects import Effect, effect_of
from plumbing.storage import damage, record
from plumbing.storage.stored import NOT_SETTINGS, StoredRun, read_log
from plumbing.training import files, models, ranks
from plumbing.training.chat import Chat
from plumbing.training.format import checkpoint_path, checkpoints
from plumbing.training.protocols import Problem
from plumbing.training.tasks import BUILT_IN, Task

READING = ("max_prompt_tokens", "max_model_len", "eval_data", "eval_limit")  # they choose rows


def has_trained(run: Path) -> bool:
    return bool(checkpoints(run)) or any(row["step"] for row in read_log(run))


class Resume:
    """Making one raises if `cfg` cannot continue the run in its --out."""

    def __init__(self, cfg: Any, trainer: Path) -> None:
        self.stored = StoredRun(Path(cfg.out))
        self._cfg, self._saved, path = cfg, self.stored.config, self.stored.path
        self.step = max(checkpoints(path), default=0)
        self.changed: dict[str, str] = {}  # the settings that this resume changes, in words
        self.history = self._find_changes()  # and those of earlier ones, for config.json

        if self._saved["trainer"] != trainer.name:
            raise UserError(
                f"{path} was trained by {self._saved['trainer']}, and this is {trainer.name}. "
                f"Resume it with that script, of which {path / 'source'} has a copy, or choose "
                "another --out."
            )
        if not self.step and not (path / "model").exists():
            self._start_afresh()
            return
        reason = self._obstacle()
        if reason:
            self._refuse(reason)
        damage.check(checkpoint_path(path, self.step), with_resume_state=True)
        self.stored.pin_models()
        models.pin(cfg.model, self._saved["models"].get(self._saved["model"], {}))
        say(f"Resuming {path} after step {self.step}.")
        for change in self.changed.values():
            say(f"  {change}. config.json keeps both.")

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"Cannot resume {self.stored.path}: {reason}. Put that right, or start a new run in "
            "another --out, perhaps with a checkpoint as its --model."
        )

    @property
    def rules_changed(self) -> list[str]:
        """The changes under which an episode might be sampled or judged differently."""
        return self._changes_to(Effect.EPISODES)

    def _changes_to(self, effect: Effect) -> list[str]:
        return [change for name, change in self.changed.items() if effect_of(name) >= effect]

    @property
    def reads_eval_sets(self) -> bool:
        """Are the stored sets no longer those of --eval-data and --eval-limit?"""
        stored = self._saved["eval_data"], self._saved["eval_limit"]
        return stored != (list(self._cfg.eval_data), self._cfg.eval_limit)

    def _find_changes(self) -> list[dict[str, Any]]:
        # A change at this very step trained nothing that was kept, so it is taken back.
        earlier = self._saved["changes"]
        undone = {c["name"]: c["old"] for c in earlier if c["step"] == self.step}
        history = [change for change in earlier if change["step"] < self.step]
        then = record.defaults(self._cfg) | self._saved | undone
        for name, new in json.loads(json.dumps(asdict(self._cfg), default=str)).items():
            old = then.get(name, new)
            if old != new and not self._is_only_renamed(name):
                history.append({"step": self.step, "name": name, "old": old, "new": new})
                self.changed[name] = f"{flag(name)} was {old} and is now {new}"
        return history

    def _is_only_renamed(self, setting: str) -> bool:
        """A file is the same one from another working folder, or after a move."""
        cfg, saved = self._cfg, self._saved
        if setting == "task":
            names = [f"{t}_task.py" if t in BUILT_IN else t for t in (cfg.task, saved["task"])]
            return Path(names[0]).name == Path(names[1]).name
        if setting == "model" and Path(cfg.model).is_dir():
            recorded = saved["models"].get(saved["model"], {}).get("digest")
            return models.folder_digest(Path(cfg.model)) == recorded
        if setting == "data" and Path(cfg.data).is_file():
            name, digest = Path(saved["data"]).name, files.digest(Path(cfg.data))
            recorded = saved["data_files"].items()
            return any((Path(path).name, known) == (name, digest) for path, known in recorded)
        return setting in ("out", "resume", "recipe")

    def _start_afresh(self) -> None:
        path = self.stored.path
        if has_trained(path) and self.rules_changed:
            raise UserError(
                f"{path} holds the logs of another experiment, with no checkpoint to resume: "
                f"{'; '.join(self.rules_changed)}. Choose another --out."
            )
        self.history = []
        say(f"{path} has no checkpoint yet: starting afresh.")

    def _obstacle(self) -> str:
        cfg, saved = self._cfg, self._saved
        if not (checkpoint_path(self.stored.path, self.step) / "resume").is_dir():
            return "its newest checkpoint, or the resume folder in it, was removed"
        for name, value in saved.items():
            if name not in NOT_SETTINGS and not hasattr(cfg, name):
                return f"it had {flag(name)} {value}, and this trainer has no such setting"
        fixed = self._changes_to(Effect.CHECKPOINT)
        if fixed:
            return "; ".join(fixed)
        if saved["ranks"] != ranks.count():
            return f"it was saved by {saved['ranks']} rank(s), and this job has {ranks.count()}"
        if cfg.steps < self.step:
            return f"it is already at step {self.step}, which is more than --steps"
        return ""

    def check_rows(self, stored: Data, task: Task, chat: Chat) -> None:
        """An edited file, such as a task with `problems()` in it, must give the same problems."""
        edited = self._edited_file()
        if not edited:
            return
        say(f"{edited} is not as it was when the run began. Checking that its problems are.")
        as_then = {name: self._saved[name] for name in READING}
        if Path(self._cfg.data).name == edited.name and not Path(self._cfg.data).exists():
            as_then["data"] = str(edited)
        try:
            now = Data.read(replace(self._cfg, **as_then), task, chat)
        except UserError as error:
            self._refuse(f"{edited} has been edited, and now fails ({error})")
        pairs = [(stored.train, now.train)]
        for name, problems in now.eval_sets.items():
            if name == "holdout" or not self.reads_eval_sets:
                pairs.append((stored.eval_sets.get(name, []), problems))
        for old, new in pairs:
            if list(map(_looks, old)) != list(map(_looks, new)):
                self._refuse(f"{edited} has been edited, and gives other problems than the run has")

    def _edited_file(self) -> Path | None:
        """A data file that is gone is not needed. But an edit must not be ignored in silence."""
        recorded = self._saved["data_files"]
        found = [Path(path) for path in recorded if Path(path).is_file()]
        # If the run and its data were moved together, their relative paths still hold.
        out = Path(self._saved["out"])
        moved_together = not out.is_absolute() and out.resolve() == self.stored.path.resolve()
        if recorded and moved_together and "eval_data" not in self.changed:
            found = local_files(self._cfg) or found
        for path in found:
            if files.digest(path) not in recorded.values():
                return path
        return None


def _looks(problem: Problem) -> str:
    """Equal for equal rows, even those that hold NaN, sets or objects."""
    return packing.stored(problem).get("digest") or spelled(problem)
