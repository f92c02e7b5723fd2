"""Read a run's problems with dca1c2f's plumbing, and write them out with today's.

rebuild.py runs this as a process of its own, since both packages have the same name. Its argument
is a folder with a request.json, and the results go there too.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

Problem = dict[str, Any]


def old(name: str) -> Any:
    return import_module(f"plumbing.{name}")


def guard_python_rows(request: dict[str, Any]) -> None:
    """config.json may name any file as data. In the run's folder, only the chosen task may run."""
    sources = old("data.sources")
    read_rows, resolve = sources._python_rows, sources._resolve
    task, run = request["settings"]["task"], Path(request["run"]).resolve()

    def python_rows(path: Path) -> list[Problem]:
        is_the_task = path.resolve() == Path(request["task_file"]).resolve()
        if path.resolve().is_relative_to(run) and not is_the_task:
            sys.exit(f"{path} is code in the run's folder, which runs only when you name it.")
        return read_rows(path)

    sources._python_rows = python_rows
    if task.endswith(".py"):  # a file that was both task and data is where the task is now
        sources._resolve = lambda spec: resolve(request["task_file"] if spec == task else spec)


def read_data(request: dict[str, Any]) -> Any:
    unneeded = {"curriculum": "", "eval_by": (), "resume": False}
    cfg = SimpleNamespace(**request["settings"] | unneeded | {"task": request["task_file"]})
    task = old("tasks").Task(cfg)
    task.name = request["task_name"]
    task.rehearse = lambda *_: None  # a reward may need a server or a sandbox
    chat = old("chat").Chat(old("models").tokenizer(request["tokenizer"]), cfg.thinking)
    data = old("data").Data(cfg, task, chat.encode, request["fingerprint"])
    if data.fingerprint != request["fingerprint"]:
        sys.exit(f"{cfg.data} no longer gives the problems that the run trained on.")
    return data


def read_pass_rates(request: dict[str, Any], train: list[Problem]) -> list[float | None]:
    """For each training problem. 69026fc made its keys without the task's name."""
    rows = old("run_folder").read_metrics(Path(request["run"]), "pass_rates.jsonl")
    rates = {row["key"]: row["pass_rate"] for row in rows}
    key, name = old("data.identity").problem_key, request["task_name"]
    return [rates.get(key(p, name), rates.get(key(p))) for p in train] if rates else []


def current_problem(problem: Problem) -> Problem:
    """The code task had a form of test with a call's arguments and a condition on its `result`."""
    tests = problem.get("tests")
    its_keys = {"fn_name", "inputs", "outputs", "conditions"}
    if not isinstance(tests, dict) or tests.keys() != its_keys:
        return problem
    asserts = []
    for given, condition in zip(tests["inputs"], tests["outputs"]):
        asserts.append(f"result = {tests['fn_name']}{given}\nassert {condition}")
    return problem | {"tests": {"fn_name": tests["fn_name"], "asserts": asserts}}


def write(folder: Path, data: Any, rates: list[float | None], layout: str | None) -> None:
    from plumbing.data import problem_key
    from plumbing.data.packing import pack
    from plumbing.migration.records import MIGRATED
    from plumbing.training import logs
    from plumbing.training.format import PASS_RATES, PROBLEMS

    train = list(map(current_problem, data.train))
    eval_sets = {name: list(map(current_problem, some)) for name, some in data.eval_sets.items()}
    dropped = {name: +reasons for name, reasons in data.dropped.items()}
    (folder / PROBLEMS).write_bytes(pack(train, eval_sets, dropped))
    if rates:
        keys = [problem_key(problem, layout) for problem in train]
        rows = [{"key": k, "pass_rate": rate} for k, rate in zip(keys, rates) if rate is not None]
        logs.append(folder / MIGRATED / PASS_RATES, rows)


def forget_plumbing() -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == "plumbing":
            del sys.modules[name]


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    sys.path[:0] = [request["release"], str(ROOT)]  # a task may import a user's file from ours
    try:
        guard_python_rows(request)
        data = read_data(request)
        rates = read_pass_rates(request, data.train)
    except old("messages").UserError as error:
        sys.exit(str(error))

    sys.path.remove(request["release"])
    forget_plumbing()
    write(folder, data, rates, request["layout"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
