"""Is there room on the disk for a run?"""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from plumbing.messages import UserError
from plumbing.preflight import memory
from plumbing.preflight.memory import GIB
from plumbing.training import models, process


def checkpoints_left(cfg: Any, step: int) -> int:
    if step >= cfg.steps:
        return 0
    every = cfg.save_every or cfg.steps
    return math.ceil(cfg.steps / every) - step // every


def checkpoint_bytes(cfg: Any, step: int, on_gpu: bool) -> float:
    """The most that the checkpoints after `step` add to the disk."""
    needs, count = memory.estimate(cfg, on_gpu), checkpoints_left(cfg, step)
    # The old resume state is deleted only when the new one is whole. A resume has one already.
    states = min(count, 1 if step else 2)
    return (count + 1) * needs.weights + states * needs.resume_state  # and a copy in model/


def check(cfg: Any, step: int, problem_bytes: int) -> None:
    """Is there room for the model's download, the problems, and the checkpoints after `step`?"""
    from huggingface_hub.constants import HF_HUB_CACHE

    out, hub = _existing(Path(cfg.out)), _existing(Path(HF_HUB_CACHE))
    if not out.is_dir() or not os.access(out, os.W_OK):
        raise UserError(f"Cannot write to {out}. Choose another --out.")

    room = shutil.disk_usage(out).free - problem_bytes
    room += _size(Path(cfg.out), "checkpoints/.*.partial/**/*")  # which a kill left behind
    if not models.is_local(cfg.model) and out.stat().st_dev == hub.stat().st_dev:
        cached = _size(Path(HF_HUB_CACHE), f"models--{cfg.model.replace('/', '--')}/snapshots/*/*")
        room -= max(0, 2 * memory.shape_of(cfg.model).parameters - cached)  # the download
    saves = checkpoint_bytes(cfg, step, process.has_gpu())
    if saves > room:
        fewest = checkpoint_bytes(replace(cfg, save_every=0), step, process.has_gpu())
        raise UserError(
            f"This run needs {saves / GIB:.1f} GiB for checkpoints, and {out} has room for "
            f"{max(room, 0) / GIB:.1f}. Free some space, or choose another --out. "
            f"With --save-every 0 it needs {fewest / GIB:.1f}, and a new run with --lora-rank 32 "
            "--lr 1e-5 needs little more than a copy of the model for each checkpoint."
        )


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def _existing(path: Path) -> Path:
    return next(each for each in [path, *path.resolve().parents] if each.exists())
