"""Call a task file's two functions: from threads, within a time limit, and with checked results."""

import faulthandler
import inspect
import json
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from importlib import util
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType, SimpleNamespace
from typing import Any

from tqdm import tqdm

from plumbing import process, ranks
from plumbing.messages import UserError, choices, shorten
from plumbing.protocols import Message, Problem, Settings, extras

BUILT_IN = ("countdown", "math", "wordle", "code")
ROOT = Path(__file__).resolve().parent.parent
THREADS = 256  # they mostly wait, for a grader in another process or for a server
GRACE_SECONDS = 5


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
    """It decides the default recipe and how rows are read. `countdown_task.py` is `countdown`."""
    return next((name for name in BUILT_IN if task_path(name) == Path(task).resolve()), task)


def _load(path: Path) -> ModuleType:
    spec = util.spec_from_file_location(f"nano_grpo_task_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # a task may import the files beside it
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        where = f"{error.filename}, line {error.lineno}"
        raise UserError(f"The task is not valid Python. Fix {where}: {error.msg}.") from error
    except Exception as error:
        error.add_note(f"This happened while loading the task file {path}.")
        raise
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


def _wanted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Those that the function names, after its problem and replies."""
    names = list(inspect.signature(function).parameters)[2:]
    return {name: value for name, value in offered.items() if name in names}


def ask(function: Callable[..., Any], episode: Any, group: Any = None) -> Any:
    """Call build_prompt or reward, with `episode` and `group` only if it names them."""
    more = _wanted(function, episode=episode, group=group)
    return function(episode.problem, episode.replies, **more)


def needs_group(task: Any) -> bool:
    """Whether a reward must wait for the episode's whole group."""
    return bool(_wanted(getattr(task, "_module", task).reward, group=None))


def _made_up_episode(problem: Problem) -> Any:
    return SimpleNamespace(
        problem=problem, state={}, replies=[], lengths=[], truncated=False, evaluating=False
    )


class Task:
    """A task file's functions. Their failures name the problem that they were given."""

    def __init__(self, cfg: Settings) -> None:
        self.path = task_path(cfg.task)
        self.name = task_name(cfg.task)
        self._options = {**_options(extras(cfg).task_args), "max_turns": extras(cfg).max_turns}
        self._module = _load(self.path)
        self.layout: str | None = getattr(self._module, "LAYOUT", None)
        self._watchdog = Watchdog(extras(cfg).reward_timeout)

    def _call(self, name: str, problem: Problem, replies: Sequence[str], **more: Any) -> Any:
        def where() -> str:
            return f"{self.path.name}'s {name}, on the problem {_brief(problem)}"

        function = getattr(self._module, name)
        more = _wanted(function, **more)
        if missing := [key for key in more if more[key] is None]:
            raise UserError(
                f"{self.path.name}'s {name} asks for `{missing[0]}`, which it is not given here. "
                "Only a reward gets `group`, and a copy of an earlier nano_grpo.py gives neither."
            )
        try:
            with self._watchdog.watching(where):
                return function(problem | self._options, list(replies), **more)
        except UserError:
            raise
        except SystemExit as error:
            raise RuntimeError(f"exit() was called in {where()}.") from error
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
        episode = episode if episode or replies else _made_up_episode(problem)
        messages = self._call("build_prompt", problem, replies, episode=episode, group=None)
        valid = isinstance(messages, list | tuple) and all(map(_is_message, messages))
        asks = valid and any(message["role"] != "assistant" for message in messages)
        ends = valid and replies and not messages
        if not (ends or (asks and "tool_calls" not in messages[-1])):
            raise UserError(
                f"{self.path.name}'s build_prompt returned {_brief(messages)} for the problem "
                f'{_brief(problem)}. It must return [{{"role": "user", "content": "some text"}}] '
                "or more such messages, or [] after a reply to end the episode."
            )
        return list(messages)

    def reward(
        self, problem: Problem, replies: Sequence[str], episode: Any = None, group: Any = None
    ) -> dict[str, float]:
        """The reward's parts, less any that it gave as None, for "does not apply"."""
        parts = self._call("reward", problem, replies, episode=episode, group=group)
        valid = isinstance(parts, Mapping) and all(
            isinstance(name, str) and name and (value is None or _is_finite(value))
            for name, value in parts.items()
        )
        if not valid or not parts:
            raise UserError(
                f"{self.path.name}'s reward returned {_brief(parts)} for the problem "
                f"{_brief(problem)} and the reply {_brief(replies[-1])}. It must return named, "
                'finite numbers, such as {"correct": 1.0}.'
            )
        return {name: float(value) for name, value in parts.items() if value is not None}

    def rehearse(self, problem: Problem, reply: str) -> None:
        """Grade a made-up reply, so that a broken reward shows before any weights load."""
        group = [_made_up_episode(problem), _made_up_episode(problem)]
        for episode in group:
            ask(self.build_prompt, episode)
            episode.replies, episode.lengths, episode.tokens = [reply], [1], [0]
        ask(self.reward, group[0], group)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and "tool_calls" in message)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


_this_thread = threading.local()


class Workers(AbstractContextManager["Workers"]):
    """Threads that finish turns while vLLM goes on decoding. Each job is for a named episode, and
    returns whether that goes on."""

    def __init__(self, episodes: int) -> None:
        self._done: SimpleQueue[tuple[str, Callable[[], bool]] | Exception] = SimpleQueue()
        self._pool = ThreadPoolExecutor(
            THREADS, initializer=setattr, initargs=(_this_thread, "give_up", self._done.put)
        )
        self._after: dict[str, tuple[set[str], list[Callable[[], Any]]]] = {}
        self.busy = 0
        hidden = None if ranks.is_first() else True  # None: unless there is a terminal
        self._bar = tqdm(desc="episodes", total=episodes, leave=False, delay=5, disable=hidden)

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._bar.close()

    def submit(self, name: str, job: Callable[..., bool], *args: Any) -> None:
        self.busy += 1
        future = self._pool.submit(job, *args)
        future.add_done_callback(lambda done: self._done.put((name, done.result)))

    def after(self, names: Sequence[str], jobs: list[Callable[[], Any]]) -> None:
        """Start these jobs, which return nothing, once all those episodes have ended."""
        self._after |= dict.fromkeys(names, (set(names), jobs))

    def continuing(self, wait: bool) -> Iterator[str]:
        """The names of finished jobs that returned True. A job's exception is raised here."""
        while self.busy and (wait or not self._done.empty()):
            if isinstance(done := self._done.get(), Exception):
                raise done
            (name, result), self.busy, wait = done, self.busy - 1, False
            if result():
                yield name
            elif name:
                self._bar.update()
                playing, jobs = self._after.get(name, (set(), []))
                playing.discard(name)
                for job in [] if playing else jobs:
                    self.submit("", job)


class Watchdog:
    """Stops the run when a task's function does not return. Python cannot kill just its thread."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: dict[int, tuple[Callable[[], str], Any]] = {}  # by thread, oldest first
        self._lock = threading.Lock()
        self._awake = False
        # Calls may queue for a grader, so the clock starts again whenever one begins or returns.
        self._last_news = 0.0

    @contextmanager
    def watching(self, where: Callable[[], str]) -> Iterator[None]:
        with self._lock:
            self._calls[threading.get_ident()] = where, getattr(_this_thread, "give_up", None)
            self._last_news = time.monotonic()
            if not self._awake:
                self._awake = True
                self._set_backstop()
                threading.Thread(target=self._patrol, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._calls.pop(threading.get_ident(), None)
                self._last_news = time.monotonic()

    def _set_backstop(self) -> None:
        """A runaway regex holds the GIL, so that no Python runs. This prints where, and exits."""
        faulthandler.dump_traceback_later(self._seconds + GRACE_SECONDS, exit=True, file=2)

    def _patrol(self) -> None:
        while True:
            with self._lock:
                if self._calls and time.monotonic() - self._last_news > self._seconds:
                    self._give_up()
                if not self._calls:
                    self._awake = False
                    return faulthandler.cancel_dump_traceback_later()
                self._set_backstop()
            time.sleep(0.25)

    def _give_up(self) -> None:
        thread, (where, tell_the_loop) = next(iter(self._calls.items()))
        stack = "".join(traceback.format_stack(sys._current_frames()[thread], limit=4))
        message = (
            f"no result after {self._seconds:g} s from {where()}. Fix it, or raise "
            f"--reward-timeout, and continue with --resume. It was at:\n{stack}"
        )
        if not tell_the_loop:  # the loop itself made the call
            process.stop(f"Error: {message}", status=2)
        tell_the_loop(UserError(message))
        self._calls.clear()
