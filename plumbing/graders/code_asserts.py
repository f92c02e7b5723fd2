"""Read tests that are Python: which names the program must supply, and whether one could pass.

Nothing runs here. Only those names are taken from the program. Every other stays the tests' own, so
a program cannot redefine `sorted` or a helper that checks its answer.
"""

import ast
import builtins
import functools
import re
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple

from plumbing.graders.code_helpers import Definition, bound, given_code, helpers, nodes
from plumbing.graders.code_judge import TABLES
from plumbing.messages import UnusableRow
from plumbing.sandbox import runner
from plumbing.sandbox.isolation import PACKAGES

IMPORTS = TABLES["asserts"]["imports"]
WRAPPERS = TABLES["asserts"]["wrappers"].split()
UNSHARED = TABLES["asserts"]["unshared"].split()
KNOWN = {*vars(builtins), *IMPORTS, *TABLES["asserts"]["usual"].split()}
PROVIDED = {*runner.MODULES.split(), *runner.NAMES_FROM["typing"].split(), "Solution", "__file__"}


class Script(NamedTuple):
    function: str  # the one under test
    others: set[str]  # the other names that the program must define
    header: str  # gets them all from `_find(name)`, before the tests run
    footer: str  # calls the test functions


@functools.lru_cache(1024)
def read_script(source: str, function: str | None, statement: str, setup: str = "") -> Script:
    """Raises UnusableRow if no program could pass these tests, or if some would not be run."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UnusableRow("the tests are not valid Python") from None
    if not nodes(tree, ast.Assert):
        raise UnusableRow("the tests assert nothing")
    modules, imported = _program_imports(tree)
    test_calls = _test_calls(tree)
    set_up = bound(ast.parse("\n".join(helpers("", function, setup))))
    free = _used(tree) - bound(tree) - set_up | set(imported)
    function = function or _function_under_test(tree, free, modules, statement, test_calls)

    given = bound(ast.parse("\n".join(helpers(statement, function))))
    needed = free - given - KNOWN - PROVIDED - {function, "candidate"}
    if needed - set(_called(tree)) - set(imported):
        raise UnusableRow("the tests use a name that nothing defines")

    header = [TABLES["asserts"]["header"], *(IMPORTS[name] for name in IMPORTS if name in free)]
    header += [f"sys.modules[{name!r}] = _program" for name in modules]
    header += [f"{name} = _find({name!r})" for name in sorted({*needed, function, "Solution"})]
    header += [f"candidate = _candidate = {function}"]
    return Script(function, needed, "\n".join(header), "\n".join(test_calls))


def check_passable(tests: dict, statement: str) -> None:
    """Raises UnusableRow if a right program would fail these asserts, or an empty one pass."""
    source = "\n".join(tests["asserts"])
    script = read_script(source, tests["fn_name"], statement, tests.get("setup", ""))
    if script.footer.split().count("check(_candidate)") > 1:
        raise UnusableRow("one test script would replace another's `check`")
    tree = ast.parse(source)
    if all(ast.unparse(node.test).endswith(" == None") for node in nodes(tree, ast.Assert)):
        raise UnusableRow("the tests expect only None, so an empty function would pass")
    asked = {script.function, *script.others}
    classes = {name for name in asked if name[0].isupper()}
    owners = {"Solution()", "solution", *_made_by(tree, {*classes, "Solution"})}

    stays_here = set()  # what the tests call, or hand to a built-in or a library
    for call in nodes(tree, ast.Call):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        stays_here.add(call.func)
        if owner in owners:
            asked.add(name)
        elif owner or name in KNOWN - asked:
            stays_here.update(call.args, [keyword.value for keyword in call.keywords])
    if asked - {script.function, *re.findall(r"\w+", statement)}:
        raise UnusableRow("the tests call something that the problem does not name")

    functions = {node.name for node in nodes(tree, ast.FunctionDef)} - asked
    shared = set()  # the names that may hold what the program was given, or has returned
    for node in nodes(tree, ast.Call | ast.Assign):
        match node:
            case ast.Assign([ast.Name() as target], ast.Lambda() as function):  # as good as a def
                functions.add(target.id)
                stays_here.update([target, function])
            case _ if _used(node):
                shared |= _used(node) | bound(node)
    code = [name for name in nodes(tree, ast.Name) if name.id in functions]
    if {*code, *nodes(tree, ast.Lambda | ast.GeneratorExp)} - stays_here:
        raise UnusableRow("the tests pass a function")
    shared -= (KNOWN | functions) - asked
    unshared = [_needs_one_process(node, classes | owners, shared) for node in ast.walk(tree)]
    if any(unshared) or re.search(TABLES["asserts"]["one_process"], source):
        raise UnusableRow("the tests need more than copies of the program's values")


def _needs_one_process(node: ast.AST, objects: set[str], shared: set[str]) -> bool:
    match node:
        case ast.Compare(_, [ast.Is()], [other]):  # `f(a) is a`, but not `f(a) is (a > 0)`
            return re.split(r"[.(\[]", ast.unparse(other))[0] in shared
        case ast.Compare(_, _, [operand]) | ast.BinOp(operand):  # an operator of the program's
            return ast.unparse(operand).partition("(")[0] in objects
    # The tests' own objects would reach the program without their methods.
    return isinstance(node, ast.ClassDef) or bool(getattr(node, "decorator_list", None))


def _function_under_test(
    tree: ast.Module, free: set[str], modules: list[str], statement: str, test_calls: list[str]
) -> str:
    owners = {"Solution()", *modules, *_made_by(tree, {"Solution"})}
    for node in nodes(tree, ast.Attribute):
        if ast.unparse(node.value) in owners:
            return node.attr

    # Those called in an assert come first: the lines above it may only build the arguments.
    called = []
    for part in [*nodes(tree, ast.Assert), tree]:
        called += [name for name in _called(part) if name in free and name != "candidate"]
    shown = [node.name for node in given_code(statement) if isinstance(node, Definition)]
    shown += re.findall(r"(?s)class Solution\b.*?\bdef (?!_)(\w+)", statement)
    takes_candidate = "candidate" in free or any("_candidate" in call for call in test_calls)
    has_own_asserts = any(isinstance(node, ast.Assert) for node in tree.body)  # they may name it
    if takes_candidate and (shown or "candidate" in free or not has_own_asserts):
        return shown[-1] if shown else "candidate"

    given = bound(ast.parse("\n".join(helpers(statement, None))))
    choices = [name for name in called if name not in KNOWN and name not in given]
    choices += sorted(free - KNOWN - PROVIDED - given)  # one that is passed on, as in `check(f)`
    choices += [name for name in reversed(shown) if name in called]  # one that is to be fixed
    choices += [name for name in called if name not in WRAPPERS]
    choices += called  # MBPP asks for a `sum` of its own
    if not choices:
        raise UnusableRow("the tests call no function of the program")
    return choices[0]


def _program_imports(tree: ast.Module) -> tuple[list[str], list[str]]:
    """`from solution import f` gives (["solution"], ["f"]). What is no library is the program."""
    modules, names = [], []
    used = _used(tree)
    for node in nodes(tree, ast.Import | ast.ImportFrom):
        for alias in node.names:
            module = getattr(node, "module", None) or alias.name
            package = module.partition(".")[0]
            local_name = alias.asname or alias.name.partition(".")[0]
            if package in UNSHARED and local_name in used:
                raise UnusableRow(f"the tests use {package}, and only plain data can be passed")
            if package in sys.stdlib_module_names or PathFinder.find_spec(package, PACKAGES):
                continue
            if isinstance(node, ast.Import) and module != "solution":
                raise UnusableRow(f"the tests import {package}, which is not installed")
            modules.append(module)
            if isinstance(node, ast.ImportFrom) and alias.name != "*":
                names.append(alias.name)
    return list(dict.fromkeys(modules)), names


def _test_calls(tree: ast.Module) -> list[str]:
    """A call of each test function that nothing else calls. To skip one would pass more bugs."""
    calls = []
    used = _used(tree)
    for node in tree.body:
        if not isinstance(node, Definition | ast.AsyncFunctionDef) or node.name in used:
            continue
        if not (node.name.lower().startswith(("test", "check")) or nodes(node, ast.Assert)):
            continue
        if not isinstance(node, ast.FunctionDef) or node.decorator_list or nodes(node, ast.Yield):
            raise UnusableRow("the tests need a test runner")
        parameters = [parameter.arg for parameter in node.args.args]
        if len(parameters) == len(node.args.defaults):
            calls.append(f"{node.name}()")
        elif parameters == ["candidate"] or (node.name == "check" and len(parameters) == 1):
            calls.append(f"{node.name}(_candidate)")
        elif node.name.startswith("test"):  # it takes a fixture
            raise UnusableRow("the tests need a test runner")
    return calls


def _made_by(tree: ast.Module, functions: set[str]) -> set[str]:
    """The variables that are assigned the result of one of these functions."""
    made = [node for node in nodes(tree, ast.Assign) if isinstance(node.value, ast.Call)]
    return {ast.unparse(n.targets[0]) for n in made if ast.unparse(n.value.func) in functions}


def _called(tree: ast.AST) -> list[str]:
    """The plain names that are called, outermost first."""
    return [call.func.id for call in nodes(tree, ast.Call) if isinstance(call.func, ast.Name)]


def _used(tree: ast.AST) -> set[str]:
    return {name.id for name in nodes(tree, ast.Name) if isinstance(name.ctx, ast.Load)}
