"""Save and load one checkpoint: a model for anyone, and in resume/ the state that continues it."""

from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

from plumbing.training import models, ranks, weights
from plumbing.training.chat import Chat


def queue_state(queue: Any) -> dict[str, Any]:
    """A copy of the queue as it is now, in dicts and lists. asdict would flatten problems too."""

    def plain(episode: Any) -> dict[str, Any]:
        return {f.name: getattr(episode, f.name) for f in fields(episode)}

    state = {name: value for name, value in vars(queue).items() if name not in ("seen", "taken")}
    state["groups"] = [list(map(plain, group)) for group in queue.groups]
    return state


def queue_from(
    state: dict[str, Any], queue_class: Callable[..., Any], episode_class: Callable[..., Any]
) -> Any:
    groups = [[episode_class(**values) for values in group] for group in state["groups"]]
    return queue_class(**state | {"groups": groups})


def save(trainer: Any, chat: Chat, base: str, state: dict[str, Any], folder: Path) -> None:
    """Every rank must call this. `base` is the model that the run started from."""
    # The optimizer's state has the weights in float32, so DeepSpeed need not save them again.
    with patch.object(trainer.engine, "module_state_dict", return_value={}):
        trainer.engine.save_checkpoint(
            folder, "resume", state, save_latest=False, exclude_frozen_parameters=True
        )
    if not ranks.is_first():
        return
    for script in folder.glob("zero_to_*.py"):  # DeepSpeed's converters, which would need that copy
        script.unlink()
    weights.save_model(trainer.model, chat.tokenizer, chat.stop_tokens, folder)
    if trainer.wrapped is not trainer.model:
        _save_adapter(trainer.wrapped, base, folder / "adapter")
        weights.follow_umask(folder)


def _save_adapter(wrapped: Any, base: str, folder: Path) -> None:
    """An adapter must find its base from anywhere: by its commit, or by its whole path."""
    for lora in wrapped.peft_config.values():
        lora.base_model_name_or_path, lora.revision = models.address(base)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's is a blank form, with the base's path


def load(trainer: Any, folder: Path, own_names: Collection[tuple[str, str]]) -> dict[str, Any]:
    """Returns the `state` that was saved. `own_names` are the user's classes that it may hold."""
    from plumbing.training import unpickle

    def read(path: str, map_location: Any = None) -> Any:
        return unpickle.load_tensors(path, own_names)

    engine = trainer.engine
    with patch.object(engine.checkpoint_engine, "load", read):
        _, state = engine.load_checkpoint(folder, "resume", load_module_strict=False)
    engine.optimizer.update_lp_params()  # from the optimizer's float32 weights to the model's
    return state
