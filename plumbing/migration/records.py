"""What an earlier release recorded, in today's form. This needs no problems, and writes nothing."""

import json
import os
import re
import shlex
import sys
import tomllib
from copy import copy
from datetime import datetime
from pathlib import Path
from types import FunctionType
from typing import Any

from plumbing.messages import UserError
from plumbing.training import files
from plumbing.training.format import EPISODES, METRICS, PASS_RATES, checkpoints
from plumbing.training.tasks import BUILT_IN

Row = dict[str, Any]

MIGRATED = "migrated"  # the folder that rebuild.py adds to a run

_ABSENT = tomllib.loads(Path(__file__).with_name("absent.toml").read_text(encoding="utf-8"))
WITHOUT: dict[str, Any] = dict.fromkeys(_ABSENT["unset"]) | _ABSENT["values"]


# ---- config.json ----


def is_format_1(config: dict[str, Any]) -> bool:
    return config["format_version"] == 1


def _began_in_format_1(run: Path, config: dict[str, Any]) -> bool:
    """Then its logs and its checkpoint may still be in that one."""
    return is_format_1(config) or (run / MIGRATED).exists()


def current_config(config: dict[str, Any], run: Path) -> dict[str, Any]:
    if "began" not in config:
        written = min(map(os.path.getmtime, [run / "config.json", *checkpoints(run).values()]))
        config = config | {"began": datetime.fromtimestamp(written).isoformat()}
    if not is_format_1(config):
        return config
    blank: dict[str, Any] = {"changes": [], "defaults": {}, "code": {}, "data_files": {}}
    current: dict[str, Any] = WITHOUT | blank | {"commit": None} | config
    current.pop("problems", None)  # their fingerprint
    current.setdefault("trainer", _trainer(run, current["task"]))
    current["models"] = _cached_version(current["model"], datetime.fromisoformat(config["began"]))
    return current | findings(run).get("config", {})


def findings(run: Path) -> dict[str, Any]:
    """What `migrate` found. It is void if the earlier release has since resumed the run."""
    path = run / MIGRATED / "findings.json"
    found = json.loads(path.read_bytes()) if path.exists() else {}
    return found if found.get("for_config") == files.digest(run / "config.json") else {}


def _trainer(run: Path, task: str) -> str:
    """69026fc did not name its script. It is the file that was saved beside the task."""
    task_names = (Path(task).name, f"{task}_task.py")
    others = [path for path in run.glob("source/*.py") if path.name not in task_names]
    return max(others, key=os.path.getmtime).name if others else "nano_grpo.py"


def _cached_version(model: str, began: datetime) -> dict[str, dict[str, str]]:
    """A hub model's commit was not recorded. The hub's cache may show which one the run found."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"))
    main = cache / "refs/main"
    if Path(model).is_dir() or not main.exists():
        return {}
    if main.stat().st_mtime <= began.timestamp():
        return {model: {"commit": main.read_text().strip()}}

    # The branch has moved since. So take the last commit that was downloaded before the run.
    earlier = {}
    for link in cache.glob("snapshots/*/config.json"):
        if link.lstat().st_mtime <= began.timestamp():
            earlier[link.lstat().st_mtime] = link.parent.name
    return {model: {"commit": earlier[max(earlier)]}} if earlier else {}


# ---- source/ ----
# It has no plumbing, so it does not run by itself.

WITH_SAVED_CODE = "give this command to eval.py in a checkout of the commit dca1c2f."


def put_back(run: Path, saved: str, name: str) -> str:
    """The command for a file that is gone."""
    return shlex.join(["cp", str(run / "source" / saved), name])


# ---- The logs ----
# A resume appends today's rows to the same files, and these functions leave those as they are.


def current_log(rows: list[Row], name: str, run: Path, config: dict[str, Any]) -> list[Row]:
    if not _began_in_format_1(run, config):
        return rows
    if name == EPISODES:
        return [row if "turns" in row else row | {"turns": _turns(row)} for row in rows]
    if name == METRICS:
        return [_metrics(row, _kl_coef(config, row.get("step", 0))) for row in rows]
    if name == PASS_RATES and (run / MIGRATED / name).exists():
        under_new_keys = (run / MIGRATED / name).read_bytes().splitlines()
        return [*map(json.loads, under_new_keys), *rows]
    return rows


def _turns(episode: Row) -> list[str]:
    """69026fc logged an episode's whole text, which we cut at its replies, from the last."""
    text, turns = episode["text"], list[str]()
    for reply in reversed(episode["replies"]):
        after = ""
        if reply and reply in text:
            text, after = text.rsplit(reply, 1)
        turns = [reply, after, *turns]
    return [text, *turns[:-1]]


def _kl_coef(config: dict[str, Any], step: int) -> float:
    for change in config["changes"]:
        if change["name"] == "kl_coef" and step <= change["step"]:
            return change["old"]
    return config["kl_coef"]


def _metrics(row: Row, kl_coef: float) -> Row:
    """Format 1 logged 0 for what it had not measured."""
    unmeasured = ["grad_norm"] if row.get("skipped_updates") else []
    if not kl_coef:
        unmeasured.append("kl")
    if row.get("trained_tokens") == 0:
        unmeasured += ["kl", "clip_frac", "logprob_gap", "grad_norm"]
    kept = [key for key in row if key not in unmeasured or row[key] != 0]
    return {_escaped(key): row[key] for key in kept}


def _escaped(key: str) -> str:
    """In eval/SET/COLUMN=VALUE/PART, a value had a lookalike for "/", and its "%" as it was."""
    parts = key.split("/")
    if len(parts) < 4 or parts[0] != "eval" or "=" not in parts[2]:
        return key
    parts[2] = re.sub("%(?!25|2F)", "%25", parts[2]).replace("∕", "%2F")
    return "/".join(parts)


# ---- A checkpoint ----


def current_state(
    saved: dict[str, Any], state: Any, step: int, run: Path, config: dict[str, Any]
) -> dict[str, Any]:
    """The fields of a TrainState like `state`, from a checkpoint that has only a queue."""
    if "queue" not in saved and not _began_in_format_1(run, config):
        raise UserError(f"{checkpoints(run)[step]} is damaged: its TrainState is gone.")
    values = saved.get("queue", {"groups": [], "draws": step})  # 69026fc drew once a step
    episode = sys.modules[type(state).__module__].Episode
    queue = copy(state.queue)
    vars(queue).update(values)
    queue.groups = [[episode(**fields) for fields in group] for group in values["groups"]]
    return {"queue": queue}


def own_edits(edited: list[str], trainer: str) -> list[str]:
    """Upgrading changed our files, and any fork. That is no reason to drop the queue."""
    upgraded = ["plumbing/", "nano_grpo.py", trainer, *(f"{name}_task.py" for name in BUILT_IN)]
    return [name for name in edited if name not in upgraded]


# ---- Problems ----


def old_row_name(problem: Row) -> str:
    """How format 2 named a row that holds a Python file's own objects."""
    return files.digest_of(repr(_contents(problem, depth=8)).encode())


def _contents(value: Any, depth: int) -> Any:
    """What a value holds, in a form that is the same in every process."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if not depth:  # an object may refer to itself
        return None
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_contents(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, depth - 1)) for item in value)
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _contents([value.__qualname__, value.__defaults__, cells], depth - 1)
    if getattr(value, "__dict__", None) and not isinstance(value, type):
        return [type(value).__qualname__, _contents(vars(value), depth - 1)]
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
