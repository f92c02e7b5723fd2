"""Say when a setting that the user chose cannot act, so that no ablation is run on it in vain."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from plumbing.messages import flag, say

LIMITS = "loss clip_low clip_high cispo_cap"
EVALUATION = "eval_by eval_samples eval_temperature"


def mention(settings: Mapping[str, Any], chosen: Collection[str]) -> None:
    said = set()
    # A fork may have deleted a field, which then reads as None.
    for names, reason in _idle(defaultdict(lambda: None, settings)):
        for name in names.split():
            if name in chosen and name not in said:
                say(f"Note: {flag(name)} has no effect here, since {reason}.")
                said.add(name)


def _idle(cfg: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Settings that cannot act beside the others, and why."""
    if cfg["updates_per_step"] == cfg["steps_per_sample"] == 1 and cfg["tied"] != "resample":
        remedy = "Raise --updates-per-step or --steps-per-sample"
        yield LIMITS, f"one update on fresh groups is on-policy, and every ratio is 1. {remedy}"
    if cfg["loss"] == "clip":
        yield "cispo_cap", "--loss is clip"
    if cfg["loss"] == "cispo":
        yield "clip_low clip_high", "--loss is cispo"
    if cfg["tied"] in ("skip", "train") and cfg["kl_coef"]:
        yield "tied", "with a KL term, skip and train both compute every group"
    if not cfg["lora_rank"]:
        yield "lora_alpha", "--lora-rank is 0"
    if cfg["dtype"] == "float32":
        yield "fp32_head", "--dtype is float32 already"
    if not cfg["eval_every"]:
        yield EVALUATION, "--eval-every is 0"
    if not cfg["eval_data"]:
        yield "eval_limit", "it limits --eval-data, and there is none"
    if cfg["eval_temperature"] == 0 and cfg["eval_samples"] != 1:
        yield "eval_samples", "at --eval-temperature 0 every try is the same"
