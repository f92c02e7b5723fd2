"""From a Config to a folder that a run can train in: new, or taken back to its checkpoint."""

import json
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any

from plumbing.data import Data, packing
from plumbing.messages import UserError, say
from plumbing.preflight import disk
from plumbing.preflight.resume import Resume
from plumbing.storage import aside, damage, source
from plumbing.storage.record import Record
from plumbing.storage.stored import read_config, read_log
from plumbing.training import checkpoint, files, logs, ranks, writer
from plumbing.training.chat import Chat
from plumbing.training.folder import RunFolder, prune
from plumbing.training.format import EPISODES, METRICS, PASS_RATES, PROBLEMS, checkpoint_path
from plumbing.training.state import restore
from plumbing.training.tasks import Task
from plumbing.training.unpickle import Trust
from plumbing.training.weights import Export


class Start(AbstractContextManager["Start"]):
    """Making one only checks --out. Nothing is written until its `with`, once the models are in."""

    def __init__(self, cfg: Any, script: Path) -> None:
        self.path, self._cfg, self._script = Path(cfg.out), cfg, script
        self._resume: Resume | None = None
        self._last_start = self._stamp()
        if not cfg.dry_run and self._is_in_use():
            self._check_resume()
        damage.check(Path(cfg.model), with_resume_state=False)  # it may be a checkpoint
        self.step = self._resume.step if self._resume else 0  # the run continues after this one
        began = self._resume.stored.config["began"] if self._resume and self.step else None
        self.began = datetime.fromisoformat(began) if began else datetime.now()

    def _stamp(self) -> tuple[int, int] | None:
        """It changes whenever a run starts in this folder, since that writes config.json anew."""
        config = self.path / "config.json"
        return (config.stat().st_ino, config.stat().st_mtime_ns) if config.is_file() else None

    def _is_in_use(self) -> bool:
        try:
            return any(p.suffix != ".partial" and p.name != ".lock" for p in self.path.glob("*"))
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as --out: {error.strerror}.") from error

    def _check_resume(self) -> None:
        read_config(self.path)  # which says so if this is no run
        if not self._cfg.resume:
            raise UserError(
                f"{self.path} is not empty. Continue it with --resume, or choose another --out."
            )
        if ranks.is_first():
            files.lock(self.path, "run").release()
            writer.wait_for_last(self.path)
        self._resume = Resume(self._cfg, self._script)

    def read_data(self, task: Task, chat: Chat) -> Data:
        """A resume gets the problems that the run stored."""
        cfg, saved = self._cfg, {}
        if self._resume and self.step:
            refresh, recheck = self._resume.reads_eval_sets, bool(self._resume.rules_changed)
            data = self._resume.stored.data(cfg, task, chat, refresh, recheck)
            self._resume.check_rows(data, task, chat)
            reads = list(cfg.eval_data) if refresh else []
            saved = self._resume.stored.config
        else:
            refresh, reads = True, [cfg.data, *cfg.eval_data, *cfg.decontaminate]
            data = Data.read(cfg, task, chat)
            if cfg.curriculum not in ("", "measure"):
                data.follow_curriculum(data.pass_rates(None))  # a bad file is refused now
        if ranks.count() > 1:
            packing.check_picklable(sum(data.eval_sets.values(), data.train))
        elif cfg.steps_per_sample > 1 or getattr(cfg, "tied", "") == "resample":
            packing.check_picklable(data.train)
        self._chat, self._train = chat, data.train
        self._record = Record(cfg, self._script, task.path, saved, reads)
        if not cfg.dry_run:
            sets = data.train, data.eval_sets
            self.problems = packing.pack(*sets, data.dropped) if refresh else b""
            disk.check(cfg, self.step, len(self.problems))
        return data

    def restore(self, trainer: Any, state: Any) -> RunFolder:
        """Bring the script's Trainer and TrainState to where the run stands."""
        trust, export = Trust(state, self._train), Export(self._chat, self._cfg.model)
        if self.step:
            self._load(trainer.engine, state, trust)
        save_every, seed = self._cfg.save_every, self._cfg.seed
        return RunFolder(self.path, self.step, trainer, state, trust, export, save_every, seed)

    def _load(self, engine: Any, state: Any, trust: Trust) -> None:
        assert self._resume
        stored = self._resume.stored
        saved = checkpoint.load(engine, checkpoint_path(self.path, self.step), trust)
        fields, edited = stored.train_state(saved, state, self.step, self._record.contents)
        restore(state, fields)
        if state.queue.groups and (edited or self._resume.rules_changed):
            say(f"Dropping {len(state.queue.groups)} queued groups, which the old rules judged.")
            state.queue.groups = []

    def __enter__(self) -> "Start":
        if len(set(ranks.gather(files.digest_of(self.problems)))) > 1:
            raise UserError("The ranks read different problems. Seed the random numbers in --data.")
        if ranks.is_first():
            self.path.mkdir(parents=True, exist_ok=True)
            self._held = files.lock(self.path, "run")
            if self._stamp() != self._last_start:
                raise UserError(f"Another run has since used {self.path}. Choose another --out.")
            self._write()
        ranks.gather(None)
        if not all(ranks.gather(self.path.is_dir())):
            raise UserError(f"Some nodes cannot see {self.path}. Put --out on a shared disk.")
        return self

    def __exit__(self, *_: object) -> None:
        if ranks.is_first():
            try:
                self._record.add_late_imports(self.path)
            finally:
                self._held.release()

    def _write(self) -> None:
        for draft in list(self.path.rglob(".*.partial")):  # which a kill left
            if "evals" not in draft.relative_to(self.path).parts:  # eval.py may be writing there
                files.remove(draft)
        prune(self.path)
        changes = self._resume.history if self._resume else []
        if self.step and source.edits(self._record.contents, self.path, self.step):
            old = f"source/until-step-{self.step:06d}"
            changes = [*changes, {"step": self.step, "name": "code", "old": old, "new": "source"}]
        config = self._record.config(changes) | {"began": self.began.isoformat()}
        if self._resume:
            self._set_aside(config)
        files.write(self.path / "config.json", json.dumps(config, indent=2, default=str).encode())
        if self.problems:
            files.write(self.path / PROBLEMS, self.problems)
        source.write(self._record.contents, self.path, self.step)
        for name in (METRICS, EPISODES):
            (self.path / name).touch()

    def _set_aside(self, config: dict[str, Any]) -> None:
        """Move what was logged after the checkpoint to replaced/, with the settings it had."""
        place = aside.new_place(self.path)
        for name in (METRICS, EPISODES):
            aside.cut_back(self.path / name, self.step or -1, keep_in=place)
        if not self.step and (self.path / PASS_RATES).exists() and not self._starts_alike(config):
            place.mkdir(parents=True, exist_ok=True)
            (self.path / PASS_RATES).rename(place / PASS_RATES)
        if place.exists():
            shutil.copy(self.path / "config.json", place)
            say(f"What was logged after step {self.step} has moved to {place}.")

    def _starts_alike(self, config: dict[str, Any]) -> bool:
        """Would measuring pass rates, which can take an hour, give those of the earlier attempt?"""
        assert self._resume
        return (
            self._cfg.curriculum == "measure"
            and not self._resume.rules_changed
            and config["models"] == self._resume.stored.config["models"]
            and not source.differences(self._record.contents, self.path)
            and (self.path / PROBLEMS).read_bytes() == self.problems
        )

    def pass_rates(self, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """A curriculum's pass rates, kept in the folder so that a resume draws by the same ones."""
        if self.step or ranks.gather((self.path / PASS_RATES).exists())[0]:
            return {row["key"]: row["pass_rate"] for row in read_log(self.path, PASS_RATES)}
        rates = measure()
        if ranks.is_first():
            rows = [{"key": key, "pass_rate": rate} for key, rate in rates.items()]
            files.write(self.path / PASS_RATES, b"".join(map(logs.line, rows)))
        return rates
