"""What is scored: one model, or a run's start model and its checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plumbing.messages import UserError
from plumbing.preflight import memory
from plumbing.storage import damage
from plumbing.training import models, process
from plumbing.training.format import METRICS, checkpoints


@dataclass(frozen=True)
class Candidate:
    name: str
    weights: str  # a hub id or a folder, which may be an adapter
    step: int | None = None  # in a run


def of_model(model: str) -> list[Candidate]:
    path = Path(model)
    if len(path.parts) > 2 and not path.is_dir():  # it cannot be a hub id
        beside = ", ".join(sorted(other.name for other in path.parent.glob("step-*"))) or "none"
        raise UserError(f"The model folder {model} does not exist. Checkpoints there: {beside}.")
    if (path / METRICS).exists() and (path / "source").is_dir():
        raise UserError(f"{model} is a run. Use --run {model}, or --model {path / 'model'}.")
    damage.check(path, with_resume_state=False)
    return [Candidate(model, model)]


def of_run(run: Path, start_model: str) -> list[Candidate]:
    found = [Candidate("start", start_model, step=0)]
    for step, folder in checkpoints(run).items():
        if not any(list(folder.glob(f"{name}*")) for name in models.WEIGHT_FILES):
            raise UserError(f"The checkpoint {folder} has no weights. Restore it, or remove it.")
        damage.check(folder, with_resume_state=False)
        found.append(Candidate(f"step {step}", str(folder), step))
    if len(found) == 1:
        raise UserError(f"{run} has no checkpoint to score. Wait for one, or use --model.")
    return found


def with_room_to_swap(cfg: Any) -> Any:
    """New weights are on the GPU while vLLM wakes, so its cache must leave room for a copy."""
    needs = memory.estimate(cfg, process.has_gpu(), training=False)
    left = needs.card - needs.weights / memory.FILLED
    return replace(cfg, gpu_gib=max(left / memory.GIB, 1.0))
