"""The code that a problem gives: functions, classes and constants that a reply may use as well."""

import ast
import builtins
import functools
import re
import textwrap
import warnings
from typing import Any

FENCED = r"(?s)```(?:py\w*)?[ \t]*\n(.*?)```"
BARE = r"(?m)^(?:@.*\n)*(?:def|class|import|from) .*(?:\n(?:[ \t].*)?$)*"  # and its indented lines
Definition = ast.FunctionDef | ast.ClassDef

# Parsing warns of each "\d" in a dataset's strings.
warnings.filterwarnings("ignore", category=SyntaxWarning, module="<unknown>")


@functools.lru_cache(1024)
def helpers(statement: str, function: str | None, setup: str = "") -> tuple[str, ...]:
    """Each statement that defines something, less the function that the reply is to write."""
    found = []
    for node in [*_parsed(setup), *given_code(statement)]:
        is_to_write = isinstance(node, Definition) and (
            node.name in (function, "Solution") or _is_placeholder(node)
        )
        if not is_to_write:
            found.append(ast.unparse(node))
    return tuple(found)


def given_code(statement: str) -> list[ast.stmt]:
    """The definitions in a statement that is all Python, as HumanEval's, or else among its text."""
    body = _parsed(statement)
    if any(isinstance(node, Definition) for node in body):
        return [node for node in body if _defines(node)]

    blocks = re.findall(FENCED, statement) + re.findall(BARE, re.sub(FENCED, "", statement))
    body = [node for block in blocks for node in _parsed(textwrap.dedent(block))]
    # `answer = fib(90)` or `list = [1, 2]` shows a use. Running it could only do harm.
    assignments = [node for node in body if isinstance(node, ast.Assign | ast.AnnAssign)]
    uses = [node for node in assignments if nodes(node, ast.Call) or bound(node) & {*dir(builtins)}]
    return [node for node in body if _defines(node) and node not in uses]


def _parsed(code: str) -> list[ast.stmt]:
    """Its statements, or none if it is not Python. The last function may have no body yet."""
    for ending in ("", "\n" + " " * 16 + "pass"):
        try:
            return ast.parse(code + ending).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return []


def _defines(node: ast.stmt) -> bool:
    if isinstance(node, Definition | ast.Import | ast.ImportFrom):
        return True
    is_assignment = isinstance(node, ast.Assign | ast.AnnAssign)
    return is_assignment and not re.search(r"\b(input|stdin|open)\b", ast.unparse(node))


def _is_placeholder(node: Definition) -> bool:
    """Whether it is a function that only has a signature, or a class of such methods."""
    if isinstance(node, ast.ClassDef):
        methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
        return bool(methods) and all(map(_is_placeholder, methods))
    said = [part.value if isinstance(part, ast.Expr) else part for part in node.body]
    return all(isinstance(part, ast.Constant | ast.Pass | ast.Raise) for part in said)


def bound(tree: ast.AST) -> set[str]:
    """The names that are given a value, in any scope."""
    names = {name.id for name in nodes(tree, ast.Name) if isinstance(name.ctx, ast.Store)}
    names |= {parameter.arg for parameter in nodes(tree, ast.arg)}
    names |= {alias.asname or alias.name.partition(".")[0] for alias in nodes(tree, ast.alias)}
    definitions = nodes(tree, Definition | ast.AsyncFunctionDef | ast.ExceptHandler)
    return names | {definition.name for definition in definitions}


def nodes(tree: ast.AST, kind: Any) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]
