"""Tests that are Python run whole, in a second sandbox, and the code that a problem gives."""

import json
import textwrap

import pytest
from test_code_layouts import code_problem, mbpp_row
from test_sandbox import EACH_KIND

import code_task


def rewards(row, *programs, **options):
    problem = json.loads(json.dumps(code_problem(row))) | options
    replies = [f"```python\n{textwrap.dedent(program)}\n```" for program in programs]
    return [code_task.reward(problem, [reply])["correct"] for reply in replies]


def asserts(*tests):
    return {"problem": "Write f.", "tests": list(tests)}


@pytest.mark.parametrize(
    "test, right, wrong",
    [
        ("assert f(2) is True", "True", "1"),
        ("assert f(2) == [1]", "[1]", "(1,)"),
        ("assert list(f(2)) == [1] and f(2) != [1]", "iter([1])", "[1]"),
        ("assert f('a')", "re.match('a', x)", "re.match('b', x)"),
        ("assert f(2, k=3) == 5", "x + k", "x"),
        ("assert set(f(1)) == {(1, 2), (3, 4)}", "[(3, 4), (1, 2)]", "[(1, 2)]"),
        ("assert math.isclose(f(1), 100, rel_tol=0.01)", "100.9", "102"),
        ("assert f(1) == pytest.approx([0.1, 0.2], abs=0.01)", "[0.109, 0.2]", "[0.12, 0.2]"),
        ("assert 3 == Solution().f(float('inf'))", "3", "3.0000001"),
        ("assert f(int) == sys.getsizeof(1)", "sys.getsizeof(x(1))", "0"),
        ("for n in range(200): assert f(n) == n", "x", "min(x, 198)"),
        ("a = [2, 1]\nf(a)\nassert a == [1, 2]", "x.sort()", "sorted(x)"),
        ("try: f(0)\nexcept ZeroDivisionError: pass\nelse: assert False", "1 / x", "x[0]"),
        ("from fractions import Fraction as F\nassert f(F(1)) == F(1, 3)", "x / 3", "1 / 3"),
    ],
)
def test_an_assert_means_what_it_does_in_python(test, right, wrong):
    programs = [f"def f(x, k=0): return {value}" for value in (right, wrong)]
    assert rewards(asserts(test), *programs) == [1, 0]


def test_the_tests_can_build_objects_of_the_programs_class():
    setup = "root = Node(1)\r\nroot.next = Node(2)"
    row = mbpp_row("assert last(root).value == 2") | {"test_setup_code": setup}
    node = "class Node:\n    def __init__(self, value): self.value, self.next = value, None\n"
    right = node + "def last(node): return last(node.next) if node.next else node"
    assert rewards(row, right, node + "def last(node): return node") == [1, 0]
    assert "root = Node(1)\nroot.next" in code_problem(row)["problem"]


def test_max_tests_leaves_out_only_asserts():
    row = asserts("n = 2", "assert f(1) == 1", "assert f(n) == 2")
    assert rewards(row, "def f(x): return 2") == [0]
    assert rewards(row, "def f(x): return 2", max_tests=1) == [1]


FORGERIES = {
    "an object that agrees": (
        "assert f().startswith('a')",
        "class f:\n    def startswith(self, text): return True",
    ),
    "its own built-in": ("assert sorted(f()) == sorted([1])", "sorted = f = lambda *_: []"),
    "SystemExit": ("assert f() == 1", "def f(): raise SystemExit(0)"),
    "StopIteration": ("assert all(map(f, [1]))", "def f(x): raise StopIteration"),
    "an exit taken for an exception": (
        "try: f()\nexcept Exception: pass\nelse: assert False",
        "import os\ndef f(): os._exit(0)",
    ),
    "an answer of its own making": (
        "assert f() == 1",
        """
        import os, sys
        def f():
            answers = sys._getframe(2).f_locals["answers"]
            answers.write(b'{"dict": [["raised", ["SystemExit", ""]], ["changed", {"dict": []}]]}')
            answers.flush()
            os._exit(0)
        """,
    ),
    "the stubs' last line": (
        "assert f() == 1",
        "import stubs\nstubs._answered = 1\nstubs.finish()",
    ),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_program_cannot_forge_the_verdict(name):
    test, program = FORGERIES[name]
    assert rewards(asserts(test), program) == [0]


@pytest.mark.parametrize("kind", EACH_KIND)
def test_a_program_cannot_read_the_tests_even_with_their_path(kind, monkeypatch):
    monkeypatch.setenv("NANO_GRPO_SANDBOX", kind)
    program = """
        def f(path):
            try:
                return open(path).read()
            except OSError:
                return "refused"
    """
    row = asserts("assert open(__file__).read() and f(__file__) == 'refused'")
    assert rewards(row, program) == [1]


@pytest.mark.parametrize("ending", ["sys.exit(0)", "if False: f(1)"])
def test_tests_that_end_early_or_call_nothing_reward_nothing(ending):
    assert rewards(asserts("assert True", ending, "if False: f(2)"), "def f(x): pass") == [0]


SQUARE = "def square(x):\n    return x * x\n"
TOTAL = "def total(xs): return sum(map(square, xs))"
CHECK = "def check(candidate):\n    assert candidate([1, 2]) == square(1) + square(2)\n"
CALL = {"fn_name": "total", "inputs": [[[1, 2]]], "outputs": [5]}
HUMANEVAL = {
    "prompt": f'{SQUARE}\n\ndef total(xs):\n    """The sum of the squares."""\n',
    "entry_point": "total",
    "test": CHECK,
}
GIVES_SQUARE = {
    "in a prompt that is code": HUMANEVAL,
    "with no entry point": HUMANEVAL | {"entry_point": None},
    "in a block": {"problem": f"Use this:\n```python\n{SQUARE}```\nAdd squares.", "tests": CALL},
    "among the text": {"problem": f"Use this:\n\n{SQUARE}\nAdd squares.", "tests": CALL},
    "as starter code": {
        "question": "Add squares.",
        "input_output": json.dumps(CALL),
        "starter_code": f"{SQUARE}\ndef total(xs):\n",
    },
}


@pytest.mark.parametrize("name", GIVES_SQUARE)
def test_a_reply_may_call_a_helper_that_the_problem_gives(name):
    assert rewards(GIVES_SQUARE[name], TOTAL, "pass") == [1, 0]


def test_a_replys_own_helper_serves_the_reply_and_never_the_tests():
    assert rewards(HUMANEVAL, f"def square(x): return 0\n{TOTAL}") == [0]
    assert rewards(HUMANEVAL, "def square(x): return 5\ndef total(xs): return square(0)") == [1]


def test_a_solution_in_the_statement_is_no_helper():
    row = {"problem": f"Speed this up:\n```python\n{SQUARE}{TOTAL}\n```", "tests": CALL}
    assert rewards(row, "pass") == [0]


def test_an_example_in_the_statement_is_not_run():
    block = f"import absent\n{SQUARE}n = int(input())\nint = 3\nprint(square(n))"
    tests = {"inputs": ["3"], "outputs": ["9"]}
    row = {"problem": f"Like this:\n```python\n{block}\n```", "tests": tests}
    assert rewards(row, "print(square(int(input())))", "pass") == [1, 0]
