"""Turn rows of code datasets into problems. docs/grading.md lists the layouts.

A problem's `tests` holds parallel lists, `inputs` and `outputs`, of stdin and stdout strings.
With a `fn_name`, each input is a list of arguments and each output the value to return, unless:

- `literals`: both are the text of a Python literal. JSON has no tuples, sets or integer keys.
- `conditions`: an input is the text "(1, k=2)", and an output a condition such as "not result".
- `maybe_wrapped`: every output is a list of one item, and the item alone is right too. APPS wraps
  the outputs of some problems this way and does not say which.
"""

import ast
import builtins
import contextlib
import copy
import json
import marshal
import math
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from plumbing.graders import TABLES
from plumbing.messages import UnusableRow

CODE = TABLES["code"]
STATEMENT_COLUMNS, TEST_COLUMNS = CODE["statement_columns"], CODE["test_columns"]
LONGEST_LABEL = 200
RESULT = ast.Name("result")
HELPERS = {name: getattr(builtins, name) for name in CODE["builtins"].split()}
HELPERS |= {name: getattr(math, name) for name in CODE["math"].split()}
HELPERS |= {"isinstance": lambda *pair: isinstance(*pair), "approx": None}
KNOWN = {"result", "math", "pytest", *HELPERS, *dir(str), *dir(list), *dir(dict), *dir(set)}


def is_code_row(row: dict) -> bool:
    """Whether the row has the columns of one of the layouts."""
    # INTELLECT-3-RL's maths rows have `question` and `info` too, beside an `answer`.
    tests = (row.keys() & TEST_COLUMNS) - ({"info"} if row.get("answer") else set())
    return bool(tests and row.keys() & STATEMENT_COLUMNS)


def code_problem(row: dict, released: bool = False) -> dict:
    """The row as `problem`, `tests` and its small labels. Raises UnusableRow if it has no use.

    `released` keeps the rows that the first release did, so that its runs resume.
    """
    statement = next(filter(None, map(row.get, STATEMENT_COLUMNS)), None)
    if not (isinstance(statement, str) and (statement := statement.strip())):
        raise UnusableRow("empty problem")
    column, labels = next(filter(row.__contains__, TEST_COLUMNS)), _labels(row)
    given = _json_or_same(row[column])
    if column == "info":
        info = _decoded(given, dict, "info")
        given, labels = info.get("tests"), _labels(info) | labels
    longer = column == "test_list" and not released and row.get("test")  # MBPP+
    tests = checked_tests(longer or given, row.get("entry_point"))
    if released and ("conditions" in tests or (column == "tests" and not isinstance(given, dict))):
        raise UnusableRow("an assert is not a call with literal values")
    if not released and "conditions" not in tests and re.search(CODE["any_answer"], statement):
        raise UnusableRow("any valid answer will do, and only one is stored")

    if column == "info" and "fn_name" in tests:
        tests["outputs"] = list(map(_json_or_same, tests["outputs"]))
    singles = all(isinstance(output, list) and len(output) == 1 for output in tests["outputs"])
    if singles and column in ("info", "input_output"):
        tests["maybe_wrapped"] = True
    starter = row.get("starter_code") if column == "input_output" else None
    match _json_or_same(row.get("test_info")):
        case [{"function_declaration": str(signature)}]:  # KodCode
            starter = signature
    if starter and starter.strip():
        statement += f"\n\nStart from this code:\n```python\n{starter.strip()}\n```"
    elif column == "test_list":  # MBPP names neither the function nor its arguments
        statement += f"\n\nFor example:\n```python\n{_decoded(given, list)[0].strip()}\n```"
    return labels | {"problem": statement, "tests": _storable(tests)}


def checked_tests(value: Any, name: str | None = None) -> dict:
    """Tests in the form described above, from a dict, its JSON text or asserts."""
    value = _json_or_same(value)
    if value and (isinstance(value, list) or (isinstance(value, str) and "assert" in value)):
        return _from_asserts(value, name)
    tests = _decoded(value, dict)
    inputs, outputs, name = tests.get("inputs"), tests.get("outputs"), tests.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise UnusableRow("no tests")
    if len(inputs) != len(outputs):
        raise UnusableRow("unequal numbers of inputs and outputs")
    if not name:
        return {"inputs": list(map(_stream, inputs)), "outputs": list(map(_stream, outputs))}

    if not (isinstance(name, str) and name.isidentifier()):
        raise UnusableRow("fn_name is not a Python name")
    flags = {flag: True for flag in ("literals", "conditions", "maybe_wrapped") if tests.get(flag)}
    if "literals" in flags:
        for text in inputs + outputs:
            _literal(text)
    elif "conditions" not in flags:
        inputs = [_arguments(given) for given in inputs]
    return {"fn_name": name, "inputs": inputs, "outputs": outputs, **flags}


def evaluate(text: str, result: Any = None) -> Any:
    """The value of a part of an assert. It is data, and is interpreted and never executed."""
    from pytest import approx
    from simpleeval import EvalWithCompoundTypes

    functions = HELPERS | {"approx": approx, "call": lambda *args, **keywords: (args, keywords)}
    modules = dict.fromkeys(["math", "pytest"], SimpleNamespace(**functions))
    names = functions | modules | {"result": result}
    return EvalWithCompoundTypes(functions=functions, names=names).eval(text)


def _from_asserts(source: str | list[str], name: str | None) -> dict:
    """Split each assert in two: the call, for the sandbox, and what must hold of its result."""
    try:
        source = source if isinstance(source, str) else "\n".join(map(str.strip, source))
        known = {"candidate": ast.Name(name)} if name else {}
        names, inputs, outputs = zip(*map(_split, _asserts(ast.parse(source).body, known)))
    except Exception:  # of the many ways in which a test can be more than we can read
        raise UnusableRow("a test is not an assert about one call with plain values") from None
    if len(set(names)) > 1:
        raise UnusableRow("asserts call different functions")

    tests = {"fn_name": names[0], "inputs": list(inputs), "outputs": list(outputs)}
    arguments = [f"[{text[1:-1]}]" for text in inputs]
    values = [text.removeprefix("result == ") for text in outputs]
    with contextlib.suppress(UnusableRow):
        return checked_tests(tests | {"inputs": arguments, "outputs": values, "literals": True})
    return tests | {"conditions": True}


def _asserts(body: list[ast.stmt], known: dict) -> Iterator[ast.AST]:
    """What is asserted, with variables written out. All or nothing: fewer tests pass more bugs."""
    inline: Any = ast.NodeTransformer()
    inline.visit_Name = lambda node: known.get(node.id, node)
    wrap = ""
    for node in body:
        match node:
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.FunctionDef(name) if name.startswith(("test", "check")):
                yield from _asserts(node.body, dict(known))
            case ast.Assign([ast.Name(name)], value):
                known[name] = inline.visit(value)
            case ast.Assert(test):
                yield from [] if ast.unparse(test) == "True" else [inline.visit(test)]
            case ast.FunctionDef("is_floats" | "assertion"):  # EvalPlus's helpers, then its loop
                wrap = "set" if "set(out)" in ast.unparse(node) else ""
            case ast.For(body=[ast.Expr(ast.Call(ast.Name("assertion"), [ast.Call(f), _, atol]))]):
                for given, expected in zip(known["inputs"].elts, known["results"].elts):
                    call, right = ast.unparse(ast.Call(f, given.elts, [])), ast.unparse(expected)
                    if error := ast.literal_eval(atol):
                        right = f"approx({right}, abs={error})"
                    yield inline.visit(ast.parse(f"{wrap}({call}) == {wrap}({right})"))
            case _:
                raise ValueError("a statement that might be a test")


def _split(test: ast.AST) -> tuple[str, str, str]:
    """`abs(f(1, k=2)) < 3` becomes "f", "(1, k=2)" and "abs(result) < 3"."""
    calls = {ast.unparse(n.func): ast.unparse(n) for n in ast.walk(test) if isinstance(n, ast.Call)}
    own = [f for f in calls if re.fullmatch(r"(Solution\(\)\.)?\w+", f) and f not in HELPERS]
    callee, *_ = own or calls  # MBPP asks for a `sum` of its own
    given = calls[callee].removeprefix(callee)
    marshal.dumps(evaluate(f"call{given}"))  # raises unless the arguments are plain values

    swap: Any = ast.NodeTransformer()  # on nodes, since a string may hold the call's text too
    swap.visit_Call = lambda n: RESULT if ast.unparse(n) == calls[callee] else swap.generic_visit(n)
    condition = ast.unparse(swap.visit(copy.deepcopy(test)))
    nodes: list[Any] = list(ast.walk(ast.parse(condition)))
    bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    used = {getattr(n, "id", getattr(n, "attr", "result")) for n in nodes}
    if used - bound - KNOWN or any(isinstance(n, ast.SetComp | ast.Starred) for n in nodes):
        raise ValueError("no program could meet a condition that we cannot evaluate")
    return callee.rpartition(".")[2], given, condition


def _storable(tests: dict) -> dict:
    """The same tests, as literals if JSON would change them."""
    with contextlib.suppress(TypeError):
        if "fn_name" not in tests or json.loads(json.dumps(tests)) == tests:
            return tests
    literals = {side: list(map(repr, tests[side])) for side in ("inputs", "outputs")}
    return checked_tests(tests | literals | {"literals": True})


def _arguments(given: Any) -> list:
    """A ready list of arguments, or a string with one a line, each JSON or a Python literal."""
    if isinstance(given, list | tuple):
        return list(given)
    if not isinstance(given, str):
        raise UnusableRow("a call's input is not a list of arguments")
    return [_literal(line, json.loads) for line in map(str.strip, given.split("\n")) if line]


def _literal(text: str, *readers: Callable[[str], Any]) -> Any:
    for read in (*readers, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return read(text)
    raise UnusableRow("a test's value is neither JSON nor a Python literal")


def _stream(value: Any) -> str:
    """The text of stdin or stdout, which some rows give as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnusableRow("a test's stdin or stdout is not text")
    return "\n".join(map(str, lines))


def _labels(row: dict) -> dict:
    """The short scalar columns that results can be grouped by, less any text or code."""
    labels = {}
    for name, value in row.items():
        if name in STATEMENT_COLUMNS + TEST_COLUMNS + CODE["code_columns"] or "solution" in name:
            continue
        short_text = isinstance(value, str) and len(value) <= LONGEST_LABEL
        finite = isinstance(value, float) and math.isfinite(value)
        if short_text or finite or isinstance(value, int):
            labels["id" if name in CODE["id_columns"] and "id" not in row else name] = value
    return labels


def _decoded(value: Any, kind: type, what: str = "tests") -> Any:
    if not (value and isinstance(value, kind)):
        raise UnusableRow(f"unreadable {what}" if value else "no tests")
    return value


def _json_or_same(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
