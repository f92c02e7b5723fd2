"""From a command line to a checked Config: the defaults, then the recipe, then the flags."""

import argparse
import inspect
import json
import math
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import tyro
from pydantic import TypeAdapter, ValidationError

from plumbing import install_cpu
from plumbing.messages import UserError, choices, flag, say
from plumbing.preflight import idle_flags
from plumbing.training import process
from plumbing.training.protocols import AnyConfig, Settings
from plumbing.training.tasks import BUILT_IN, ROOT, task_name, task_path

RECIPES = ROOT / "recipes.toml"
POSITIVE = (
    "steps prompts_per_step max_turns max_tokens max_prompt_tokens max_model_len temperature "
    "updates_per_step cispo_cap sampler_cap adam_eps lora_alpha micro_batch_tokens gpu_gib "
    "reward_timeout steps_per_sample eval_samples"
).split()
NOT_NEGATIVE = (
    "seed overlong_tokens clip_low clip_high kl_coef lr warmup_steps decay_steps weight_decay "
    "max_grad_norm lora_rank holdout eval_limit eval_every eval_temperature save_every log_groups"
).split()
RULES = {
    "group_size": (lambda n: n >= 2, "2 or more, since an episode is scored against others"),
    "temperature": (lambda t: t >= 0.01, "0.01 or more, or a group's episodes are all the same"),
    "betas": (lambda betas: all(0 <= beta < 1 for beta in betas), "from 0 to below 1"),
    "clip_low": (lambda clip: clip <= 1, "1 or less, since a ratio is never negative"),
    "cispo_cap": (lambda cap: cap >= 1, "1 or more, since the ratio starts at 1"),
    "sampler_cap": (lambda cap: cap >= 1, "1 or more, since the correction is near 1"),
}
# A recipe may set one of these that a fork has deleted. Any other unknown name is a typing error.
OURS = {*POSITIVE, *NOT_NEGATIVE, *RULES, *Settings.__annotations__}
OURS |= {"loss", "average", "tied", "mask_truncated", "scale_advantages"}
TYPED_ESCAPE = re.compile(r"(?<!\\)\\([nrt])(?![a-z])")  # \n, but not \nabla


def check_ranges(
    values: Mapping[str, Any], positive: Sequence[str], not_negative: Sequence[str]
) -> None:
    for name, value in values.items():
        if name in positive and value is not None and not 0 < value < math.inf:
            raise UserError(f"{flag(name)} must be more than 0, and is {value}.")
        if name in not_negative and value is not None and not 0 <= value < math.inf:
            raise UserError(f"{flag(name)} must be 0 or more, and is {value}.")


def check_settings(cfg: Settings) -> None:
    values = asdict(cfg)
    check_ranges(values, POSITIVE, NOT_NEGATIVE)
    for name, (holds, wanted) in RULES.items():
        if name in values and not holds(values[name]):
            raise UserError(f"{flag(name)} must be {wanted}. It is {values[name]}.")
    if not cfg.data:
        raise UserError("Say where the problems are with --data: a file, a short name or a hub id.")
    if cfg.max_tokens > cfg.max_model_len:
        raise UserError(
            f"--max-tokens {cfg.max_tokens} does not fit in --max-model-len {cfg.max_model_len}, "
            "which counts the prompt too. Raise --max-model-len, or lower --max-tokens."
        )
    if values.get("overlong_tokens", 0) > cfg.max_tokens:
        raise UserError(
            f"--overlong-tokens is more than --max-tokens {cfg.max_tokens}. "
            "Lower it, or turn the penalty off with --overlong-tokens 0."
        )


def _tables(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as TOML: {error}.") from error


def _own_table(path: Path) -> dict[str, Any]:
    """The one table of a user's recipe file, which may have a heading or none."""
    top = _tables(path)
    headed = [table for table in top.values() if isinstance(table, dict)]
    if headed and len(top) > 1:
        raise UserError(f"{path} must hold one table, and has {', '.join(top)}.")
    return headed[0] if headed else top


def recipes(own: str = "") -> dict[str, dict[str, Any]]:
    """Each recipe's settings, with those of the one that it is `like`. `own` is a user's file."""
    tables = _tables(RECIPES)
    if own:
        tables[own] = _own_table(Path(own))
    found: dict[str, dict[str, Any]] = {}
    for name, table in tables.items():
        like = str(table.pop("like", ""))
        if like and like not in found:
            raise UserError(f"{name} is like {like}, no earlier recipe. {choices(like, found)}")
        found[name] = {**found.get(like, {}), **table, "recipe": name}
    return found


def recipe(config_class: type, name: str) -> dict[str, Any]:
    """The settings of one of our recipes or of a .toml file, each of its field's type."""
    known, types = recipes(name if name.endswith(".toml") else ""), get_type_hints(config_class)
    if name not in known:
        raise UserError(f"There is no recipe named {name}. {choices(name, [*known, 'FILE.toml'])}")
    values = {}
    for key, value in known[name].items():
        text = json.dumps(value, default=str)
        sets = f"The recipe {name} sets {key} to {text}"
        if key in types:
            try:
                values[key] = TypeAdapter(types[key]).validate_json(text, strict=True)
            except ValidationError as error:
                raise UserError(f"{sets}. {error.errors()[0]['msg']}.") from error
        elif key in OURS:
            say(f"{sets}, which is left out: this Config has no such field.")
        else:
            raise UserError(f"{sets}, but there is no such setting. {choices(key, types)}")
    return values


def from_values(config_class: type[AnyConfig], values: Mapping[str, Any]) -> AnyConfig:
    """A Config from a recipe's or a run's settings. Those that it does not have are left out."""
    known = {f.name: values[f.name] for f in fields(config_class) if f.name in values}
    known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
    return config_class(**known)


def _show_help(default: Settings) -> None:
    """Exit with a box of flags for each `# -- Heading --` in the Config, if it has any."""
    first, *rest = re.split(r"(?m)^ +# -- (.+?) -+$", inspect.getsource(type(default)))
    types, boxes = get_type_hints(type(default)), {}
    for heading, text in zip(["Other", *rest[::2]], [first, *rest[1::2]]):
        found = re.findall(r"(?m)^    (\w+): .*?(?:  # (.*))?$", text)
        rows = [(n, Annotated[types[n], tyro.conf.arg(help=t)]) for n, t in found if n in types]
        box = make_dataclass("Box", rows, namespace={"__doc__": " "})
        boxes[heading] = box(*(getattr(default, name) for name, _ in rows))
    if rest:
        style = [tyro.conf.OmitArgPrefixes]
        tyro.cli(dict, args=["-h"], default=boxes, config=style, description=default.__doc__)


def typed_stop(text: str) -> str:
    """A shell passes '\\n' as two characters, and the user means a line break."""
    if re.search(r"\\n[a-z]", text):
        say(f"--stop '{text}' is taken as typed. For a line break there, write $'{text}'.")
    return TYPED_ESCAPE.sub(lambda match: {"n": "\n", "r": "\r", "t": "\t"}[match[1]], text)


def check_gpu(model: str) -> None:
    """Refuse a GPU recipe's model on a machine that has none."""
    large = [each.get("model") for name, each in recipes().items() if not name.endswith("-cpu")]
    if model in large and not process.has_gpu():
        raise UserError(
            f"{install_cpu.old_driver() or 'There is no GPU.'} {model} needs a GPU. Run "
            "`--recipe countdown-cpu`, which takes about 5 minutes on two cores, or choose a "
            "small --model."
        )


def _starting_values(config_class: type, argv: list[str], typed: set[str]) -> dict[str, Any]:
    """What the flags override: a recipe's settings, or those of the run that is to continue."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--task", "--recipe", "--out"):
        early.add_argument(name, nargs="?")
    given, _ = early.parse_known_args(argv)
    task = task_name(given.task or "")
    if given.recipe or task in BUILT_IN:
        return recipe(config_class, given.recipe or task)
    if "resume" not in typed or not given.out:
        return {}
    run, own_task = Path(given.out), Path(given.task) if given.task else None
    if own_task and not own_task.resolve().is_relative_to(run.resolve()):
        return {}
    from plumbing.storage.stored import StoredRun

    return StoredRun(run).settings(typed)


def parse(config_class: type[AnyConfig], argv: Sequence[str] | None = None) -> AnyConfig:
    argv = list(sys.argv[1:] if argv is None else argv)
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--"}
    values = _starting_values(config_class, argv, typed)
    default = from_values(config_class, values)
    if "help" in typed or "-h" in argv:
        _show_help(default)
    cfg = tyro.cli(config_class, args=argv, default=default)

    for name in Settings.__annotations__:
        if not hasattr(cfg, name):
            raise UserError(f"plumbing/ reads Config's field {name}. Put it back.")
    if not cfg.task:
        raise UserError(f"Give a --task or a --recipe. The recipes are: {', '.join(recipes())}.")
    if "stop" in typed:
        cfg = replace(cfg, stop=tuple(map(typed_stop, cfg.stop)))
    if not cfg.out:
        name = Path(cfg.recipe).name.removesuffix(".toml") or task_path(cfg.task).stem
        cfg = replace(cfg, out=f"runs/{name}")
    check_settings(cfg)
    chosen = set(typed)
    if "recipe" in typed and cfg.recipe.endswith(".toml"):
        chosen.update(_own_table(Path(cfg.recipe)))
    idle_flags.mention(asdict(cfg), chosen)

    if not cfg.dry_run:
        process.check_installation()
        if "model" not in typed and "format_version" not in values:
            check_gpu(cfg.model)
        if cfg.wandb:
            from plumbing.reports import tracking

            tracking.check(cfg.wandb)
    return cfg
