"""Is there room on the disk for a run?"""

import math
import os
import shutil
from pathlib import Path

from plumbing import models, process
from plumbing.memory import GIB, _parameters, estimate
from plumbing.messages import UserError
from plumbing.protocols import Settings


def checkpoints_left(cfg: Settings, step: int) -> int:
    every = cfg.save_every or cfg.steps
    return math.ceil(cfg.steps / every) - step // every if step < cfg.steps else 0


def check(cfg: Settings, step: int, problem_bytes: int) -> None:
    """Is there room for the model's download, the problems, and the checkpoints after `step`?"""
    from huggingface_hub.constants import HF_HUB_CACHE

    needs, count = estimate(cfg, process.has_gpu()), checkpoints_left(cfg, step)
    saves = needs.disk(count) - (needs.resume_state if step and count > 1 else 0)
    saves += problem_bytes
    saves -= _size(Path(cfg.out), "checkpoints/.*.partial/**/*")  # which a kill left behind
    cached = _size(Path(HF_HUB_CACHE, f"models--{cfg.model.replace('/', '--')}"), "snapshots/*/*")
    download = 0 if models.is_local(cfg.model) else max(0, 2 * _parameters(cfg.model)[0] - cached)
    out, hub = _existing(Path(cfg.out)), _existing(Path(HF_HUB_CACHE))
    if not out.is_dir() or not os.access(out, os.W_OK):
        raise UserError(f"Cannot write to {out}. Choose another --out.")
    shared = download if out.stat().st_dev == hub.stat().st_dev else 0
    for place, wanted in ((out, saves + shared), (hub, download)):
        if (free := shutil.disk_usage(place).free) < wanted:
            raise UserError(
                f"This run needs {saves / GIB:.1f} GiB for checkpoints and {download / GIB:.1f} to "
                f"download the model, and {place} has {free / GIB:.1f} free. Free some space, "
                "choose another --out or HF_HOME, or save only the last step with --save-every 0."
            )


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def _existing(path: Path) -> Path:
    return next(each for each in [path, *path.resolve().parents] if each.exists())
