"""Save and load one checkpoint: a model for anyone, and in resume/ the state that continues it."""

import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from plumbing.training import files, models, ranks, weights
from plumbing.training.format import CHECKSUMS
from plumbing.training.unpickle import PROTOCOL, Trust

Unwritten = dict[str, Any]  # by file, DeepSpeed's state: the optimizer's own tensors, not copies


def _state_file(folder: Path) -> Path:
    return folder / "resume" / f"train_state_rank_{ranks.index()}.pt"


def begin(trainer: Any, fields: dict[str, Any], export: weights.Export, folder: Path) -> Unwritten:
    """Write the model and `fields`, those of this rank's TrainState. Every rank must call this."""
    unwritten: Unwritten = {}
    engine = trainer.engine

    def put_off(state_dict: Any, path: str) -> None:
        unwritten[path] = state_dict

    with (
        # The optimizer's state has the weights in float32, so DeepSpeed need not save them again.
        patch.object(engine, "module_state_dict", return_value={}),
        patch.object(engine.checkpoint_engine, "save", put_off),
    ):
        engine.save_checkpoint(folder, "resume", save_latest=False, exclude_frozen_parameters=True)
    torch.save({"fields": fields}, _state_file(folder), pickle_protocol=PROTOCOL)
    if ranks.is_first():
        for script in folder.glob("zero_to_*.py"):  # DeepSpeed's converters, which need that copy
            script.unlink()
        weights.save_model(trainer.model, export, folder)
        if trainer.wrapped is not trainer.model:
            _save_adapter(trainer.wrapped, export.base, folder / "adapter")
            weights.follow_umask(folder)
    return unwritten


def finish(unwritten: Unwritten, folder: Path) -> None:
    """The slow part of a save, which needs nothing more of the trainer."""
    for path, content in unwritten.items():
        torch.save(content, path)
    if ranks.is_first():
        paths = [path for path in [*folder.iterdir(), *folder.glob("adapter/*")] if path.is_file()]
        sums = {str(path.relative_to(folder)): files.checksum(path) for path in paths}
        (folder / CHECKSUMS).write_text(json.dumps(sums))


def _save_adapter(wrapped: Any, base: str, folder: Path) -> None:
    """An adapter must find its base from anywhere: by its commit, or by its whole path."""
    for lora in wrapped.peft_config.values():
        lora.base_model_name_or_path, lora.revision = models.address(base)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's is a blank form, with the base's path


def load(engine: Any, folder: Path, trust: Trust) -> dict[str, Any]:
    """Load the weights and the optimizer into DeepSpeed's engine, and return all else."""

    def read(path: str | Path, map_location: Any = "cpu") -> Any:
        return trust.load(path, map_location)

    with patch.object(engine.checkpoint_engine, "load", read):
        _, rest = engine.load_checkpoint(folder, "resume", load_module_strict=False)
    engine.optimizer.update_lp_params()  # from the optimizer's float32 weights to the model's
    if _state_file(folder).exists():
        rest |= read(_state_file(folder), map_location=None)  # each tensor on its own device
    return rest
