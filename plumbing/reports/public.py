"""The settings that strangers may see, on a model card or in Weights & Biases."""

from dataclasses import asdict
from typing import Any, Literal, get_origin, get_type_hints

from plumbing.data.sources import SOURCES
from plumbing.preflight import settings
from plumbing.preflight.effects import Effect, effect_of
from plumbing.training import models


def is_public(name: str, value: Any) -> bool:
    """A number is. Text may be a path, a key or the user's data, unless it is one of ours."""
    if isinstance(value, list | tuple):
        return all(is_public(name, item) for item in value)
    if value is None or isinstance(value, int | float):
        return True
    if name in ("data", "eval_data", "decontaminate") and value in SOURCES:
        return True
    in_recipes = [recipe.get(name, []) for recipe in settings.recipes().values()]
    return any(value in ours if isinstance(ours, list) else value == ours for ours in in_recipes)


def public_settings(cfg: Any) -> dict[str, Any]:
    types, shown = get_type_hints(type(cfg)), {}
    for name, value in asdict(cfg).items():
        is_a_choice = get_origin(types[name]) is Literal
        is_on_the_hub = name == "model" and not models.is_local(cfg.model)
        is_safe = is_a_choice or is_on_the_hub or is_public(name, value)
        if is_safe and effect_of(name) > Effect.NONE:
            shown[name] = value
    return shown
