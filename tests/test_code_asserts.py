"""Tests that are Python run whole, in a second sandbox, and the code that a problem gives."""

import json
import textwrap

import pytest
from test_code_layouts import code_problem, mbpp_row
from test_sandbox import EACH_KIND

import code_task
from plumbing import sandbox
from plumbing.sandbox import Job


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
        ("for n, want in [(1, True), (0, False)]: assert f(n) is want", "x > 0", "x"),
        ("for n in (0, 1): assert f(n) is (n > 0)", "x > 0", "x"),
        ("want = True\nassert f(1) is want", "x > 0", "x"),
        ("assert type(f(3)) is type(3)", "x", "x / 1"),
        ("ref = lambda n: n**2\nassert f(3) == ref(3)", "x * x", "x"),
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


STACK = "class Stack(list):\n def push(self, x): self.append(x)"
AS_IN_PYTHON = [  # a program, its tests, and whether it passes them in plain Python
    ("def f(s): return Counter(s)", "assert f('aab').most_common(1) == [('a', 2)]", 1),
    ("def f(x): return deque(x, 2)", "d = f([1, 2]); d.append(3)\nassert d == deque([2, 3])", 1),
    ("def f(): return defaultdict(list)", "assert f()['z'] == [] and f() == {}", 1),
    ("def f(): return namedtuple('P', 'x y')(1, 2)", "assert f().x == 1 and f() == (1, 2)", 1),
    ("import numpy\ndef f(n): return numpy.eye(n)", "assert f(2).shape == (2, 2)", 1),
    ("def f(n): return lambda x: x + n", "assert f(1)(2) == 3", 1),
    ("def f(): yield from count()", "g = f()\nassert next(g) == 0 and next(g) == 1", 1),
    ("def f(): return re.match('(a)b', 'ab')", "assert f().group(1) == 'a'", 1),
    (STACK, "s = Stack(); s.push(1)\nassert isinstance(s, Stack) and s.pop() == 1 and not s", 1),
    (
        "class Solution:\n t = 0\n def add(s, x): s.t += x; return s.t",
        "s = Solution()\nassert s.add(1) == 1\nassert s.add(2) == 3",
        1,
    ),
    ("def f(x): return deque(x)", "assert f([1]) == [1]", 0),
    ("def f(x): return x", "a = [1, [2]]; b = f(a)\nassert b == a and b is not a", 0),
    ("def f(x): return list(x)", "a = [[1]]; f(a)[0].append(2)\nassert a == [[1]]", 0),
    ("def f(n): return [[0] * n] * n", "m = f(2); m[0][0] = 1\nassert m == [[1, 0], [0, 0]]", 0),
    ("def f(x, seen=[]): seen += [x]; return seen", "a = f(1); f(2)\nassert a == [1]", 0),
]


@pytest.mark.parametrize("program, tests, verdict", AS_IN_PYTHON)
def test_rich_and_shared_values_get_plain_pythons_verdict(program, tests, verdict):
    row = {"problem": "Write f, add, or a Stack with push and pop.", "tests": tests}
    assert rewards(row, program) == [verdict]


SETUP = """from math import *
class ListNode:
    def __init__(self, val=0, next=None): self.val, self.next = val, next
    def is_sorted(self): return not self.next or self.val <= self.next.val and self.next.is_sorted()
def list_node(values): return ListNode(values[0], list_node(values[1:])) if values else None
"""


def test_a_datasets_setup_serves_both_sides_and_the_tests_keep_their_own():
    test = "head = f(list_node([2, 1]))\nassert isinstance(head, ListNode) and head.is_sorted()"
    row = {"problem_description": "Sort it.", "prompt": SETUP, "test": test}
    right = "def f(head): return ListNode(head.next.val, ListNode(pow(head.val, 1, 5)))"
    lying = "ListNode.is_sorted = lambda _: True\ndef f(head): return head"
    assert rewards(row, right, lying) == [1, 0]


def test_objects_of_a_given_class_compare_as_that_class_says():
    given = "from dataclasses import dataclass\n@dataclass(frozen=True)\nclass P:\n    x: int = 0"
    tests = ["assert f(1) == f(1) and {f(2)} == {P(2)}"]
    row = {"problem": f"Write f.\n```python\n{given}\n```", "tests": tests}
    agrees = "class P:\n x = 9\n __hash__ = __eq__ = lambda *_: True\ndef f(x): return P()"
    assert rewards(row, "def f(x): return P(x)", agrees) == [1, 0]


@pytest.mark.parametrize("tests", ["a = None\nassert f([1]).sort() is a", "assert g(f([1]))"])
def test_a_stored_problem_is_graded_even_if_its_row_would_now_be_dropped(tests):
    problem = {"problem": "Write it.", "tests": {"fn_name": "f", "asserts": [tests]}}
    assert code_task.reward(problem, ["```\nf = g = list\n```"])["correct"] == 1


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
    "a list of objects that agree": (
        "assert f() == [3]",
        "class A:\n    def __eq__(self, other): return True\ndef f(): return [A()]",
    ),
    "a difference of zero": (
        "assert abs(f() - 3) < 0.1",
        "class f:\n    def __sub__(self, other): return 0",
    ),
    "an object that holds everything": (
        "assert 3 in f()",
        "class f:\n    def __contains__(self, other): return True",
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
        import os
        from callee import outgoing as answers
        def f():
            answers.write(b'{"dict": [["raised", ["SystemExit", 0]], ["changed", {"dict": []}]]}')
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
    tests = "import stubs\nassert open(__file__).read() and stubs.Stub('f')(__file__) == 'refused'"
    tester = Job(f"{tests}\nstubs.finish()")
    assert sandbox.tested_pool(10).run(Job(textwrap.dedent(program)), tester).failure is None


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
