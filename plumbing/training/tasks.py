"""Load a task file, and call its two functions within a time limit and with checked results."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from plumbing.messages import UserError, choices, shorten
from plumbing.training.modules import ROOT, load_file
from plumbing.training.protocols import Message, Problem
from plumbing.training.watchdog import Watchdog, progress

BUILT_IN = ("countdown", "math", "wordle", "code")
MUST_RETURN = {
    "build_prompt": '[{"role": "user", "content": "some text"}] or more such messages, the last of '
    "them all text, or [] to end the episode",
    "reward": 'named, finite numbers, such as {"correct": 1.0}',
}


def task_path(task: str) -> Path:
    if task in BUILT_IN:
        return ROOT / f"{task}_task.py"
    if not task.endswith(".py"):
        known = choices(task, [*BUILT_IN, "a .py file"])
        raise UserError(f"There is no task named {task}. {known}")
    if not Path(task).is_file():
        raise UserError(f"The task file {task} does not exist. Check --task.")
    return Path(task).resolve()


def task_name(task: str) -> str:
    """It decides the default recipe. Our `countdown_task.py` is `countdown`."""
    return next((name for name in BUILT_IN if task_path(name) == Path(task).resolve()), task)


def _load(path: Path) -> ModuleType:
    module = load_file(path, f"nano_grpo_task_{path.stem}")
    for name in ("build_prompt", "reward"):
        if not callable(getattr(module, name, None)):
            raise UserError(f"{path} must define {name}(problem, replies). See docs/tasks.md.")
    return module


def _options(pairs: Sequence[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UserError(f"--task-args takes key=value pairs, and {pair!r} is not one.")
        if key == "max_turns":
            raise UserError("Set max_turns with --max-turns, not in --task-args.")
        try:
            options[key] = json.loads(value)
        except ValueError:
            options[key] = value
    return options


def _brief(value: object) -> str:
    return shorten(repr(value), 300)


def _more_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those after its problem and replies."""
    return dict(list(inspect.signature(function).parameters.items())[2:])


def _made_up_episode(problem: Problem) -> Any:
    return SimpleNamespace(
        problem=problem, state={}, replies=[], lengths=[], truncated=False, evaluating=False
    )


class Task:
    """A task file's functions. Their failures name the problem that they were given."""

    def __init__(
        self, task: str, args: Sequence[str] = (), max_turns: int = 1, timeout: float = 120.0
    ) -> None:
        """The values of --task, --task-args, --max-turns and --reward-timeout."""
        self.path = task_path(task)
        self.is_ours = task_name(task) in BUILT_IN
        self._options = {**_options(args), "max_turns": max_turns}
        self._module = _load(self.path)
        self.layout: str | None = getattr(self._module, "LAYOUT", None)
        self.example: Problem | None = getattr(self._module, "EXAMPLE", None)  # for the model card
        self._watchdog = Watchdog(timeout)

    @property
    def needs_group(self) -> bool:
        """Whether a reward must wait for the episode's whole group."""
        return "group" in _more_parameters(self._module.reward)

    def _call(
        self, name: str, problems: list[Problem], replies: Sequence[str], use: Callable, **more: Any
    ) -> list:
        """`use` of each problem's result. All share the set-up, which costs more than a prompt."""

        def where() -> str:
            return f"{self.path.name}'s {name}, on the problem {_brief(problem)}"

        function, results = getattr(self._module, name), []
        is_valid = _is_reward if name == "reward" else _is_prompt
        parameters = _more_parameters(function)
        wanted = {key: value for key, value in more.items() if key in parameters}
        for key, value in wanted.items():
            if value is None and parameters[key].default is inspect.Parameter.empty:
                raise UserError(
                    f"{self.path.name}'s {name} asks for `{key}`, which it is not given here. "
                    "Only a reward gets `group`."
                )
        try:
            with self._watchdog.watching(where):
                for problem in problems:
                    if "episode" in parameters and "episode" not in more:
                        wanted["episode"] = _made_up_episode(problem)
                    result = function(problem | self._options, list(replies), **wanted)
                    if not is_valid(result, replies):
                        reply = f" and the reply {_brief(replies[-1])}" if replies else ""
                        raise UserError(
                            f"{self.path.name}'s {name} returned {_brief(result)} for the problem "
                            f"{_brief(problem)}{reply}. It must return {MUST_RETURN[name]}."
                        )
                    results.append(use(result))
                    progress()
            return results
        except UserError:
            raise
        except (SystemExit, StopIteration) as error:  # neither can pass from a thread to the loop
            raise RuntimeError(f"{error!r} was raised in {where()}.") from error
        except Exception as error:
            error.add_note(f"This happened in {where()}.")
            if isinstance(error, KeyError):
                error.add_note(f"The problem's columns are: {', '.join(problem)}.")
            if replies:
                error.add_note(f"The last reply was {_brief(replies[-1])}.")
            raise

    def build_prompt(
        self, problem: Problem, replies: Sequence[str], episode: Any = None
    ) -> list[Message]:
        if episode is None and not replies:
            episode = _made_up_episode(problem)
        return self._call("build_prompt", [problem], replies, list, episode=episode, group=None)[0]

    def map_prompts(self, use: Callable[[list[Message]], Any], problems: list[Problem]) -> list:
        """`use` of each problem's first prompt."""
        return self._call("build_prompt", problems, [], use, group=None)

    def reward(
        self, problem: Problem, replies: Sequence[str], episode: Any = None, group: Any = None
    ) -> dict[str, float]:
        """The reward's parts, less any that it gave as None, for "does not apply"."""
        [parts] = self._call("reward", [problem], replies, dict, episode=episode, group=group)
        given = {name: float(value) for name, value in parts.items() if value is not None}
        if "correct" in parts and any(name[0] != "_" for name in given):
            given.setdefault("correct", 0.0)  # so that a step with no win has an accuracy
        return given

    def rehearse(self, problem: Problem, reply: str) -> list[Message]:
        """Grade and answer a made-up reply, so that a broken task shows before weights load."""
        group = [_made_up_episode(problem), _made_up_episode(problem)]
        for episode in group:
            self.build_prompt(problem, [], episode)
            episode.replies, episode.lengths, episode.tokens = [reply], [1], [0]
        self.reward(problem, [reply], group[0], group)
        goes_on = self._options["max_turns"] > 1
        return self.build_prompt(problem, [reply], group[1]) if goes_on else []

    def eval_samples(self, chosen: int | None, group_size: int) -> int:
        """An evaluation's episodes of each problem. A reward that compares them needs a group."""
        return chosen or (group_size if self.needs_group else 1)


def _is_prompt(messages: Any, replies: Sequence[str]) -> bool:
    if not isinstance(messages, (list, tuple)):
        return False
    if not messages:
        return bool(replies)
    asks = False
    for message in messages:
        if not isinstance(message, (dict, Mapping)) or not isinstance(message.get("role"), str):
            return False
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            return False
        asks = asks or message["role"] != "assistant"
    return asks and not any(map(messages[-1].get, ("tool_calls", "reasoning_content", "thinking")))


def _is_reward(parts: Any, _replies: Sequence[str]) -> bool:
    if not isinstance(parts, Mapping) or not parts:
        return False
    try:
        is_finite = all(value is None or math.isfinite(value) for value in parts.values())
    except (TypeError, ValueError, OverflowError):
        return False
    return is_finite and all(isinstance(name, str) and name for name in parts)
