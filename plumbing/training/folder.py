"""Ending a step, and keeping it: a run that stops saves its last finished step, if it still can."""

import gc
import random
import shutil
import traceback
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plumbing.messages import UserError, say
from plumbing.training import checkpoint, exits, files, ranks, writer
from plumbing.training.clock import timed
from plumbing.training.format import EPISODES, METRICS, checkpoint_path, checkpoints
from plumbing.training.state import Snapshot, has_state, restore
from plumbing.training.unpickle import Trust
from plumbing.training.weights import Export, check_policy


class RunFolder(AbstractContextManager["RunFolder"]):
    def __init__(
        self,
        path: Path,
        step: int,
        trainer: Any,
        state: Any,
        trust: Trust,
        export: Export,
        save_every: int,
        seed: int,
    ) -> None:
        """`trainer` and `state` are as they were at the end of `step`, which is saved."""
        self.path, self._trainer, self._trust, self._export = path, trainer, trust, export
        self._save_every, self._seed = save_every, seed
        self._saved_step = step
        self._writing: tuple[int, BaseProcess] | None = None  # a step that is not yet saved
        self._modules = {name for name, value in vars(state).items() if has_state(value)}
        self._keep(step, state)
        restore(state, self._snapshot.fields)  # so a field that cannot be loaded shows now too

    @property
    def checkpoint(self) -> Path | None:
        """The newest, once it is whole."""
        self._wait_for_writer()
        return checkpoint_path(self.path, self._saved_step) if self._saved_step else None

    def end_step(self, step: int, state: Any) -> None:
        """From here until the next update, a checkpoint holds this step and this state."""
        self._keep(step, state)
        if self._writing and self._writing[1].exitcode:  # it failed, and a plain save will say why
            self.save()
        elif self._save_every and step % self._save_every == 0:
            self.save(wait=False)

    def _keep(self, step: int, state: Any) -> None:
        for name, value in vars(state).items():
            if has_state(value) != (name in self._modules):
                raise UserError(
                    f"TrainState's field `{name}` must have a `state_dict` from the start, or "
                    "never: a resume loads into the object that is there. Make it in `run`."
                )
        self._snapshot = Snapshot(state, self._trust)
        self.step, self._state, self._updates = step, state, self._count_updates()
        # So that a fork which uses the global generators draws the same after a resume.
        random.seed(f"{self._seed} after step {step}")
        np.random.seed(random.getrandbits(32))
        torch.manual_seed(random.getrandbits(32))

    def _count_updates(self) -> tuple[int, int]:
        """Those that the script has begun, and that DeepSpeed has made: a fork may add its own."""
        return self._trainer.updates, self._trainer.engine.global_steps

    def _wait_for_writer(self) -> bool:
        """Wait for any save that is going on. -> did it fail?"""
        if not self._writing:
            return False
        (step, process), self._writing = self._writing, None
        process.join()
        if process.exitcode:
            say(f"Warning: the save of step {step} failed.")
            shutil.rmtree(files.draft(checkpoint_path(self.path, step)), ignore_errors=True)
            return True
        self._saved_step = step
        return False

    @timed("save")
    def save(self, wait: bool = True) -> None:
        """Save the last finished step, unless it is saved. Every rank must call this.

        Without `wait`, a large save goes on beside the next steps.
        """
        if self._wait_for_writer():
            wait = True  # after a failure, save in this process
        if self.step == self._saved_step:
            return
        changed = [f"TrainState's field `{name}`" for name in self._snapshot.changed()]
        if self._count_updates() != self._updates:
            changed = ["the policy"]
        if any(ranks.gather(changed)):
            what = " and ".join(changed) or "another rank's state"
            raise UserError(f"Step {self.step} cannot be saved: since its end, {what} has changed.")

        with exits.uninterrupted():
            self._write(checkpoint_path(self.path, self.step), wait)

    def _write(self, path: Path, wait: bool) -> None:
        try:
            draft = files.draft(path)
            draft.mkdir(parents=True, exist_ok=True)
            rest = checkpoint.begin(self._trainer, self._snapshot.fields, self._export, draft)
            finish = partial(self._finish, path)
            process = None if wait else writer.start(finish, rest, draft, self.path)
            if process:
                self._writing = self.step, process
            else:
                finish(rest)
                self._saved_step = self.step
        except Exception as error:  # torch and safetensors each report a full disk in their own way
            full = shutil.disk_usage(self.path).free < 2**26 or "space left" in str(error)
            shutil.rmtree(files.draft(path), ignore_errors=True)
            if not full:
                raise
            message = f"The disk is full, so step {self.step} was not saved. Free some space."
            raise UserError(message) from error

    def _finish(self, path: Path, rest: dict[str, Any]) -> None:
        checkpoint.finish(rest, files.draft(path))
        ranks.gather(None)
        if ranks.is_first():
            for log in (METRICS, EPISODES):
                files.flush(self.path / log)
            files.publish(path)
            prune(self.path)

    def finish(self) -> None:
        """Save the last step."""
        if self._count_updates() != self._updates:  # a `break` came between an update and its end
            self.end_step(self.step + 1, self._state)
        self.save()
        if not self.checkpoint:
            raise UserError("The loop ended before its first update, so there is no model.")

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not error:
            return
        try:
            self._rescue(error)
        except Exception as failure:
            error.add_note(f"The last step was not saved. {failure}")
        if self.checkpoint and ranks.is_first():
            error.add_note(
                f"Saved step {self._saved_step}, in {self.checkpoint}. To continue from it, run "
                "the same command with --resume."
            )

    def _rescue(self, error: BaseException) -> None:
        if ranks.count() > 1 and exits.state.in_collective:
            raise UserError("That takes every rank, and the others may be waiting in DeepSpeed.")
        if not isinstance(error, ranks.AnotherStopped):
            ranks.leave(exits.status_of(error))
        if not isinstance(error, exits.DeadPolicy):
            traceback.clear_frames(error.__traceback__)  # they may hold a whole backward pass
            gc.collect()
            torch.cuda.empty_cache()
            if isinstance(error, exits.DeadSampler):
                check_policy(self._trainer.model)
                error.add_note("The policy's own are finite. Try --fp32-head, and check the sync.")
            self.save()


def prune(run: Path) -> None:
    """Only the newest checkpoint keeps the state that continues it."""
    for path in list(checkpoints(run).values())[:-1]:
        if (path / "resume").exists():
            files.discard(path / "resume")
