"""The model card. It is for strangers, so it has no path, no secret and none of the user's data."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from plumbing.messages import printable
from plumbing.reports.progress import scores_by_set
from plumbing.reports.public import is_public, public_settings
from plumbing.storage import export
from plumbing.storage.stored import read_config, read_log
from plumbing.training import models, ranks
from plumbing.training.chat import Chat
from plumbing.training.format import checkpoint_path
from plumbing.training.tasks import Task

USAGE = """from transformers import pipeline
model = pipeline("text-generation", ".")  # this folder, or its id on the hub
prompt = {prompt!r}
print(model(prompt, add_special_tokens=False, max_new_tokens={tokens})[0]["generated_text"])"""


def publish(cfg: Any, task: Task, chat: Chat, eval_sets: Mapping[str, Sized], step: int) -> None:
    """Make that step's checkpoint the run's model/, with a card. Every rank must call this."""
    if ranks.is_first():
        run = Path(cfg.out)
        export.publish(run, checkpoint_path(run, step), _text(cfg, task, chat, eval_sets, step))
    ranks.gather(None)


def _text(cfg: Any, task: Task, chat: Chat, eval_sets: Mapping[str, Sized], step: int) -> str:
    card = "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [grpo]\n"
    if models.is_local(cfg.model):
        base = f"a local `{models.model_config(cfg.model).model_type}` model"
    else:
        card += f"base_model: {json.dumps(cfg.model)}\n"
        base = f"`{cfg.model}`, at commit `{models.describe(cfg.model)['commit']}`"
    card += f"---\n# Trained with nano-grpo\n\nThis is {base}, after step {step} of GRPO.\n"

    prompt, results = _prompt(cfg, task, chat), "\n".join(_results(Path(cfg.out), eval_sets))
    sections = {
        "Results on problems that training never saw": results,
        "How to prompt it: keep the wording that it was trained on, in its chat template": prompt,
        "How to load it and run that prompt": USAGE.format(prompt=prompt, tokens=cfg.max_tokens),
        "Settings, less any that may be private": "\n".join(_settings(cfg)),
    }
    for title, body in sections.items():
        indented = textwrap.indent(printable(body) or "None was logged.", "    ")  # never Markdown
        card += f"\n## {title}\n\n{indented}\n"
    return card


def _prompt(cfg: Any, task: Task, chat: Chat) -> str:
    """For the made-up problem that a task may give as EXAMPLE, unless --task-args could show."""
    messages = [{"role": "user", "content": "YOUR PROMPT (the trained wording is left out here)"}]
    if task.example is not None and is_public("task_args", cfg.task_args):
        messages = task.build_prompt(task.example, [])
    return chat.tokenizer.decode(chat.encode(messages))


def _results(run: Path, eval_sets: Mapping[str, Sized]) -> Iterator[str]:
    """Each set's first and last evaluation, without --eval-by's, which name values in the data."""
    rows = read_log(run)
    edits = [c["step"] for c in read_config(run)["changes"] if c["name"] in ("code", "task_args")]
    if edits:
        yield f"The reward may have changed after step {edits[-1]}, so earlier scores are left out."
        rows = [row for row in rows if row["step"] > edits[-1]]
    for number, (name, problems) in enumerate(eval_sets.items(), 1):
        title = name if name == "holdout" or is_public("eval_data", name) else f"set {number}"
        scored = [row for row in rows if name in scores_by_set(row)]
        for row in scored[:1] + scored[1:][-1:]:
            scores = scores_by_set(row)[name]
            yield f"{title}, {len(problems):,} problems, at step {row['step']}: {scores}"


def _settings(cfg: Any) -> Iterator[str]:
    shown = public_settings(cfg)
    for name, value in shown.items():
        yield f"{name} = {value!r}"
    for change in read_config(Path(cfg.out))["changes"]:
        name, old = change["name"], change["old"]
        if name == "code":
            yield f"# After step {change['step']}, the code was edited."
        elif name in shown:
            before = repr(old) if is_public(name, old) else "different"
            yield f"# Until step {change['step']}, {name} was {before}."
