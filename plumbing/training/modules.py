"""Import a user's file, such as a task or a fork, by its path."""

import sys
from importlib import util
from pathlib import Path
from types import ModuleType

from plumbing.messages import UserError

ROOT = Path(__file__).resolve().parents[2]  # the folder of nano_grpo.py


def load_file(path: Path, name: str) -> ModuleType:
    """As under `python FILE`, what it imports is looked for beside it first."""
    spec = util.spec_from_file_location(name, path)
    if not (path.is_file() and spec):
        raise UserError(f"There is no Python file {path}.")
    module = sys.modules[name] = util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))  # never a stale .pyc
    except SyntaxError as error:
        where = f"{error.filename}, line {error.lineno}"
        raise UserError(f"{path.name} is not valid Python. Fix {where}: {error.msg}.") from error
    except Exception as error:
        error.add_note(f"This happened while loading the file {path}.")
        raise
    return module
