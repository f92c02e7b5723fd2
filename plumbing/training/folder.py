"""A run's folder while it trains. However the run ends, its last finished step is kept."""

import gc
import json
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plumbing.data import Data
from plumbing.messages import UserError, say
from plumbing.preflight import disk
from plumbing.reports import card
from plumbing.storage import export, problems, record, source
from plumbing.storage.format import (
    EPISODES,
    METRICS,
    PASS_RATES,
    PROBLEMS,
    began_in_older_format,
    checkpoint_path,
    checkpoints,
    place_to_set_aside,
    read_config,
    read_log,
)
from plumbing.training import checkpoint, exits, files, logs, ranks
from plumbing.training.chat import Chat
from plumbing.training.clock import timed
from plumbing.training.protocols import Settings
from plumbing.training.tasks import Task

if TYPE_CHECKING:
    from plumbing.preflight.resume import Resume

DRAFTS = (".*.partial", "checkpoints/**/.*.partial", "source/**/.*.partial")  # that a kill left


class RunFolder(AbstractContextManager["RunFolder"]):
    """Making one only checks it. Nothing is written until its `with`, once the models are in."""

    def __init__(self, cfg: Settings, script: Path) -> None:
        self.path, self._cfg, self._script = Path(cfg.out), cfg, script
        self._resume: Resume | None = None
        if not cfg.dry_run and self._is_in_use():
            self._check_resume()
        self.step = self._resume.step if self._resume else 0  # the run continues after this one
        self._saved_step = self.step
        self._unsaved: tuple[int, Any, dict[str, Any]] | None = None  # step, trainer and state
        self._in_step_with_others = True  # or may other ranks be waiting inside DeepSpeed?

    @property
    def checkpoint(self) -> Path | None:
        """The newest."""
        return checkpoint_path(self.path, self._saved_step) if self._saved_step else None

    # ---- Before the models load ----

    def _is_in_use(self) -> bool:
        try:
            return any(p.suffix != ".partial" and p.name != ".lock" for p in self.path.glob("*"))
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as --out: {error.strerror}.") from error

    def _check_resume(self) -> None:
        from plumbing.preflight.resume import Resume

        read_config(self.path)  # which says so if this is no run
        if not self._cfg.resume:
            raise UserError(
                f"{self.path} is not empty. Continue it with --resume, or choose another --out."
            )
        if ranks.is_first():
            files.lock(self.path, "run").release()
        self._resume = Resume(self._cfg, self._script, record.defaults(self._cfg))

    def read_data(self, task: Task, chat: Chat) -> Data:
        cfg, saved = self._cfg, {}
        if self._resume and self.step:
            refresh, recheck = self._resume.reads_eval_sets, bool(self._resume.rules_changed)
            data = self._resume.stored.data(cfg, task, chat, refresh, recheck)
            reads = list(cfg.eval_data) if refresh else []
            saved = self._resume.stored.config
        else:
            refresh, reads = True, [cfg.data, *cfg.eval_data, *cfg.decontaminate]
            data = Data.read(cfg, task, chat)
            if cfg.curriculum not in ("", "measure"):
                data.follow_curriculum(data.pass_rates(None))  # a bad file is refused now
        if ranks.count() > 1:
            problems.check_picklable([data.train, data.eval_sets])
        elif cfg.steps_per_sample > 1 or getattr(cfg, "tied", "") == "resample":
            problems.check_picklable(data.train)
        self._task, self._chat, self._data = task, chat, data
        self._record = record.Record(cfg, self._script, task.path, saved, reads)
        self._problems = problems.pack(data.train, data.eval_sets, data.dropped) if refresh else b""
        if not cfg.dry_run:
            disk.check(cfg, self.step, len(self._problems))
        return data

    def describe(self) -> None:
        from plumbing.preflight import dry_run

        prompt = self._chat.tokenizer.decode(self._data.example)
        dry_run.describe(self._cfg, prompt, self._data.train[0], len(self._problems))

    # ---- Starting ----

    def restore(self, trainer: Any, queue_class: type, episode_class: type) -> Any:
        """Load the newest checkpoint into the trainer, and return its queue."""
        from plumbing.training import unpickle

        assert self.checkpoint and self._resume
        own_names = unpickle.names_in([p for p in self._data.train if not problems.is_json(p)])
        script = sys.modules[episode_class.__module__]  # a fork's episode may hold its own classes
        for name, value in vars(script).items():
            if isinstance(value, type) and value.__module__ == script.__name__:
                own_names.add((script.__name__, name))
        state = checkpoint.load(trainer, self.checkpoint, own_names)
        if began_in_older_format(self.path):
            from plumbing import migration

            state = migration.current_state(state, self.step, self._record.code_digest)

        waiting, edited = state["queue"], state["code"] != self._record.code_digest
        if waiting["groups"] and (edited or self._resume.rules_changed):
            say(f"Dropping {len(waiting['groups'])} queued groups, which the old rules judged.")
            waiting["groups"] = []
        return checkpoint.queue_from(waiting, queue_class, episode_class)

    def __enter__(self) -> "RunFolder":
        if ranks.is_first():
            self.path.mkdir(parents=True, exist_ok=True)
            self._held = files.lock(self.path, "run")
            self._write_start()
        ranks.gather(None)
        if not all(ranks.gather(self.path.is_dir())):
            raise UserError(f"Some nodes cannot see {self.path}. Put --out on a shared disk.")
        return self

    def _write_start(self) -> None:
        for pattern in DRAFTS:
            for draft in list(self.path.glob(pattern)):
                files.remove(draft)
        self._prune()
        config = self._record.config(self._resume.history if self._resume else [])
        if self._resume:
            self._set_aside(config)
        files.write(self.path / "config.json", json.dumps(config, indent=2, default=str).encode())
        if self._problems:
            files.write(self.path / PROBLEMS, self._problems)
        source.write(self._record.contents, self.path, self.step)
        for name in (METRICS, EPISODES):
            (self.path / name).touch()

    def _set_aside(self, config: dict[str, Any]) -> None:
        """Move what was logged after the checkpoint to replaced/, with the settings it had."""
        aside = place_to_set_aside(self.path)
        for name in (METRICS, EPISODES):
            logs.cut_back(self.path / name, self.step or -1, keep_in=aside)
        if not self.step and (self.path / PASS_RATES).exists() and not self._starts_alike(config):
            aside.mkdir(parents=True, exist_ok=True)
            (self.path / PASS_RATES).rename(aside / PASS_RATES)
        if aside.exists():
            shutil.copy(self.path / "config.json", aside)
            say(f"What was logged after step {self.step} has moved to {aside}.")

    def _starts_alike(self, config: dict[str, Any]) -> bool:
        """Would measuring pass rates, which can take an hour, give those of the earlier attempt?"""
        assert self._resume
        return (
            self._cfg.curriculum == "measure"
            and not self._resume.rules_changed
            and config["models"] == self._resume.stored.config["models"]
            and not source.differences(self._record.contents, self.path)
            and (self.path / PROBLEMS).read_bytes() == self._problems
        )

    def pass_rates(self, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """A curriculum's pass rates, kept in the folder so that a resume draws by the same ones."""
        if self.step or ranks.gather((self.path / PASS_RATES).exists())[0]:
            return {row["key"]: row["pass_rate"] for row in read_log(self.path, PASS_RATES)}
        rates = measure()
        if ranks.is_first():
            rows = [json.dumps({"key": key, "pass_rate": rate}) for key, rate in rates.items()]
            files.write(self.path / PASS_RATES, "".join(row + "\n" for row in rows).encode())
        return rates

    # ---- Training ----

    @contextmanager
    def updating(self, step: int, trainer: Any, queue: Any) -> Iterator[None]:
        """Around a step's updates. Until a weight moves, the step before can still be saved."""
        exits.stop_if_requested()
        ranks.gather(None)  # and if another rank has stopped, so do we
        exits.state.has_work, self._in_step_with_others = True, False
        with register_optimizer_step_pre_hook(lambda *_: setattr(self, "_unsaved", None)):
            yield
        state = {"queue": checkpoint.queue_state(queue), "code": self._record.code_digest}
        self._unsaved, self._in_step_with_others = (step, trainer, state), True

    @timed("save")
    def save(self) -> None:
        """Save the last finished step, unless it is saved. Every rank must call this."""
        if not self._unsaved:
            return
        ranks.gather(None)
        (step, trainer, state), self._unsaved = self._unsaved, None
        path = checkpoint_path(self.path, step)
        self._in_step_with_others = False
        try:
            files.draft(path).mkdir(parents=True, exist_ok=True)
            checkpoint.save(trainer, self._chat, self._cfg.model, state, files.draft(path))
            ranks.gather(None)
            if ranks.is_first():
                for log in (METRICS, EPISODES):
                    files.flush(self.path / log)
                files.publish(path)
        except Exception as error:  # torch and safetensors each report a full disk in their own way
            full = shutil.disk_usage(self.path).free < 2**26 or "space left" in str(error)
            shutil.rmtree(files.draft(path), ignore_errors=True)
            if not full:
                raise
            message = f"The disk is full, so step {step} was not saved. Free some space."
            raise UserError(message) from error
        self._saved_step, self._in_step_with_others = step, True
        if ranks.is_first():
            self._prune()

    def _prune(self) -> None:
        for step, path in checkpoints(self.path).items():
            if step < self._saved_step and (path / "resume").exists():
                files.discard(path / "resume")

    # ---- Ending ----

    def finish(self) -> None:
        """Make the last finished step the run's model."""
        self.save()
        if not self.checkpoint:
            raise UserError("The loop ended before its first update, so there is no model.")
        if ranks.is_first():
            sizes = {name: len(found) for name, found in self._data.eval_sets.items()}
            text = card.text(self._cfg, self._task, self._chat, sizes, self._saved_step)
            export.publish(self.path, self.checkpoint, text)
        say(f"Done. The model is in {self.path / 'model'}, and its curves in curves.png beside it.")
        ranks.gather(None)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error:
                self._rescue(error)
        except Exception as failure:
            if error:
                error.add_note(f"The last step could not be saved: {failure}")
        finally:
            if ranks.is_first():
                self._held.release()
        if error and self.checkpoint and ranks.is_first():
            error.add_note(
                f"Saved step {self._saved_step}, in {self.checkpoint}. To continue from it, run "
                "the same command with --resume."
            )

    def _rescue(self, error: BaseException) -> None:
        if ranks.count() > 1 and not self._in_step_with_others:
            return  # a save takes every rank
        if not isinstance(error, ranks.AnotherStopped):
            ranks.leave(exits.status_of(error))
        if not isinstance(error, exits.DeadPolicy):
            traceback.clear_frames(error.__traceback__)  # they may hold a whole backward pass
            gc.collect()
            torch.cuda.empty_cache()
            self.save()
