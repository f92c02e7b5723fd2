"""What the flags ask to have scored, and with which code: a model, or a run as it was trained."""

import inspect
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from plumbing.data import Data
from plumbing.data.sources import find_source
from plumbing.evaluation import candidates
from plumbing.evaluation.candidates import Candidate
from plumbing.evaluation.options import SHARED, Options
from plumbing.evaluation.published import TABLES
from plumbing.messages import UserError, say
from plumbing.preflight import model_types, settings
from plumbing.storage import source
from plumbing.storage.stored import StoredRun
from plumbing.training import models
from plumbing.training.chat import Chat
from plumbing.training.modules import load_file
from plumbing.training.tasks import BUILT_IN, Task, task_path

TRAINER_NAMES = ("Config", "Chat", "Sampler", "vllm_settings", "load_model", "sync")


@dataclass
class Subject:
    trainer: ModuleType  # the script that samples: nano_grpo.py, or a run's fork of it
    cfg: Any  # its Config, with eval.py's flags
    task: Task
    chat: Chat
    candidates: list[Candidate]
    data: Data | None  # a run's problems, or a recipe's if no other source was named
    notes: list[str] = field(default_factory=list)  # for summary.md, so with nothing private


def _task(name: str, cfg: Any) -> Task:
    return Task(name, cfg.task_args, cfg.max_turns, cfg.reward_timeout)


def _recipe_settings(config_class: type, options: Options) -> Any:
    """The settings of the --recipe, or else of the table's or the task's, with any --model."""
    name = options.recipe or (TABLES[options.table].recipe if options.table else options.task)
    if not name:
        raise UserError("Give a --task, a --table, a --run, or runs to --compare. See --help.")
    values = {}
    if options.recipe or name in settings.recipes():
        values = settings.recipe(config_class, name)
    cfg = settings.from_values(config_class, values)
    cfg = replace(cfg, task=options.task or cfg.task, model=options.model or cfg.model)

    task_path(cfg.task)  # a mistyped task is named before the missing GPU
    if not options.model:
        settings.check_gpu(cfg.model)
    return cfg


def _within_context(cfg: Any) -> Any:
    """A recipe's context may be more than another model reads."""
    config = models.model_config(cfg.model).get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or cfg.max_model_len
    return replace(cfg, max_model_len=min(cfg.max_model_len, limit))


def _with_flags(base: Any, options: Options) -> Any:
    """The settings to sample with, from those of a recipe or a run."""
    flags = {name: value for name, value in options.given().items() if name in SHARED}
    if options.table:
        if base.task in BUILT_IN and base.task != options.table:
            raise UserError(f"The {options.table} table cannot score the task {base.task}.")
        flags.setdefault("max_tokens", TABLES[options.table].max_tokens)
    if options.stop:
        flags["stop"] = tuple(map(settings.typed_stop, options.stop))
    several_samples = (options.samples or 1) > 1
    if options.temperature is not None:
        flags["temperature"] = options.temperature
    elif base.eval_temperature > 0 or not several_samples:  # greedy ones would all be the same
        flags["temperature"] = base.eval_temperature
    cfg = replace(base, **flags)

    if options.max_model_len:
        model_types.check_context(cfg.model, cfg.max_model_len)
    elif options.table or cfg.max_tokens > base.max_tokens:  # replies need room in the context
        needed = cfg.max_prompt_tokens + cfg.max_tokens * cfg.max_turns
        cfg = replace(cfg, max_model_len=max(cfg.max_model_len, needed))
    return _within_context(cfg)


def of_model(options: Options, trainer: ModuleType) -> Subject:
    base = _recipe_settings(trainer.Config, options)
    found = candidates.of_model(base.model)
    base = _within_context(base)
    cfg = _with_flags(base, options)
    task = _task(cfg.task, cfg)
    tokenizer = models.tokenizer(cfg.model)
    data = None
    if base.data and not options.data and not options.table:
        # The recipe's own settings decide what it holds out, whatever the flags are.
        data = Data.read(base, _task(base.task, base), trainer.Chat(tokenizer, base.thinking))
    return Subject(trainer, cfg, task, trainer.Chat(tokenizer, cfg.thinking), found, data)


def _import_trainer(path: Path, command: str) -> ModuleType:
    try:
        trainer = load_file(path, "forked_trainer")
    except ImportError as error:
        raise UserError(
            f"The run's trainer, {path}, does not load with this version of nano-grpo ({error}). "
            f"CHANGELOG.md says how to update a fork. To use the run's saved code: {command}"
        ) from error
    for name in TRAINER_NAMES:
        if not hasattr(trainer, name):
            raise UserError(f"Scoring needs {name}, and the run's trainer, {path}, has none.")
    return trainer


def _pin_start_model(run: StoredRun, new_place: str) -> str:
    """Make the start model's name mean the very weights that the run began with."""
    run.pin_models()
    if not new_place:
        return run.config["model"]
    version = run.config["models"].get(run.config["model"], {})
    if "path" not in version:
        raise UserError("With --run, --model is only for a start model's folder that has moved.")
    models.pin(new_place, version)
    return new_place


def of_run(options: Options, stock: ModuleType, argv: Sequence[str]) -> Subject:
    """The trainer and the task are the user's own files, and not the copies in the run."""
    folder = Path(options.run)
    run = StoredRun(folder, shlex.join(["python", str(folder / "source" / "eval.py"), *argv]))
    # This table reads the run's source of problems anew, and that may be code in the run's folder.
    reads_source = options.table == "countdown" and not options.data
    if reads_source and find_source(run.config["data"], "countdown").is_python:
        raise UserError("This run's problems came from Python. Name the table's source as --data.")
    trainer_file, task_file = run.file(run.config["trainer"]), run.file(run.config["task"])
    is_stock = trainer_file == Path(inspect.getfile(stock)).resolve()
    trainer = stock if is_stock else _import_trainer(trainer_file, run.command)

    start_model = _pin_start_model(run, options.model)
    base = settings.from_values(trainer.Config, run.config | {"model": start_model})
    found = candidates.of_run(run.path, start_model)
    cfg = _with_flags(base, options)
    task = _task(str(task_file), cfg)
    tokenizer = models.tokenizer(start_model)
    # "The same problem" goes by the prompts that training saw, whatever the flags are.
    trained_task = _task(str(task_file), base)
    chat = partial(trainer.Chat, tokenizer, now=datetime.fromisoformat(run.config["began"]))
    data = run.data(base, trained_task, chat(base.thinking))

    notes = []
    code = source.read(source.of_training(trainer_file, task_file, run.path))
    edited = source.differences(code, run.path)
    if edited:
        say(f"Edited: {', '.join(edited)}. To use the saved code, if you trust it: {run.command}")
        notes.append("This uses your code, not as the run saved it.")
    return Subject(trainer, cfg, task, chat(cfg.thinking), found, data, notes)
