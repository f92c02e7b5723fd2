"""Rows of each code dataset's layout become problems, or are refused with a reason."""

import base64
import json
import pickle
import zlib
from contextlib import nullcontext

import pytest

import code_task
from plumbing.data.layouts import code
from plumbing.messages import UnusableRow

SUM = {"inputs": ["1 2\n"], "outputs": ["3\n"]}


def code_problem(row):
    return code.to_problem(row, code.find_columns([row]))


def intellect_row(**tests):
    info = {"source": "contest", "tests": json.dumps(tests)}
    return {"question": "Solve it.", "info": json.dumps(info), "avg@8": 0.25, "solution": "pass"}


def mbpp_row(*asserts):
    return {"task_id": 7, "text": "Pair up.", "code": "pass", "test_list": list(asserts)}


@pytest.mark.parametrize(
    "columns, is_code",
    [
        ("problem tests", True),
        ("question info", True),
        ("question input_output solutions", True),
        ("text test_list", True),
        ("prompt test entry_point", True),
        ("question test_cases", True),
        ("problem answer", False),
        ("question answer info", False),
        ("nums target", False),
    ],
)
def test_code_rows_are_known_by_their_columns(columns, is_code):
    found = code.find_columns([dict.fromkeys(columns.split(), "x")])
    assert all(found.values()) == is_code


def test_the_columns_are_chosen_once_for_a_file():
    rows = [{"problem": "A1", "question": "Add them.", "tests": None, "test_cases": SUM}]
    assert code.find_columns(rows) == {"question": ["question"], "tests": ["test_cases"]}


@pytest.mark.parametrize("value", ["2 seconds", 1])
def test_a_column_never_sets_an_option(value):
    columns = dict.fromkeys(code_task.DEFAULTS, value)
    in_info = {"question": "Add.", "info": json.dumps({"tests": SUM} | columns)}
    for row in ({"problem": "Add.", "tests": SUM} | columns, in_info):
        problem = code_problem(row)
        assert code_task.read_options(problem) == code_task.DEFAULTS
        assert problem["dataset_timeout"] == value


@pytest.mark.parametrize("tests", [SUM, json.dumps(SUM), SUM | {"fn_name": None}])
def test_our_layout_keeps_its_labels_and_drops_solutions(tests):
    row = {"problem": "Add.", "tests": tests, "topic": "sums", "solution": "print(3)", "tags": []}
    assert code_problem(row) == {"problem": "Add.", "tests": SUM, "topic": "sums"}


def test_intellect_tests_are_decoded_twice_and_lines_are_joined():
    row = intellect_row(inputs=[["1", "2"]], outputs=[["3"]], fn_name="")
    problem = {
        "problem": "Solve it.",
        "tests": {"inputs": ["1\n2"], "outputs": ["3"]},
        "source": "contest",
        "avg@8": 0.25,
    }
    assert code_problem(row) == problem
    assert code_problem(row | {"info": json.loads(row["info"])}) == problem


def test_intellect_arguments_may_be_json_python_or_a_list():
    row = intellect_row(
        fn_name="f", inputs=["[2,7]\ntrue", "'a'\nNone", [1, 2]], outputs=["[0, 1]", "text", '"5"']
    )
    assert code_problem(row)["tests"] == {
        "fn_name": "f",
        "inputs": [[[2, 7], True], ["a", None], [1, 2]],
        "outputs": [[0, 1], "text", "5"],
    }


def test_tests_that_were_stored_as_literals_load_unchanged():
    tests = {"fn_name": "f", "inputs": ["[{1: (2,)}]"], "outputs": ["True"], "literals": True}
    assert code_problem({"problem": "Solve it.", "tests": tests})["tests"] == tests


@pytest.mark.parametrize("outputs, wrapped", [([[1], [2]], True), ([[1], [1, 2]], False)])
def test_apps_outputs_count_as_wrapped_only_if_all_are(outputs, wrapped):
    row = {
        "problem_id": 12,
        "question": "Count.",
        "input_output": json.dumps({"fn_name": "f", "inputs": [[1], [2]], "outputs": outputs}),
        "starter_code": "def f(n):\n\t",
        "solutions": '["pass"]',
    }
    problem = code_problem(row)
    assert problem["tests"].get("maybe_wrapped", False) == wrapped
    assert problem["problem"].endswith("```python\ndef f(n):\n```")
    assert problem.keys() == {"id", "problem", "tests"}


def test_only_the_first_of_mbpps_asserts_is_shown():
    problem = code_problem(mbpp_row("assert pair(1, 'a')==(1, 'a')", "assert pair(-2, {3}) == ()"))
    assert problem == {
        "id": 7,
        "problem": "Pair up.\n\nFor example:\n```python\nassert pair(1, 'a')==(1, 'a')\n```",
        "tests": {
            "fn_name": "pair",
            "asserts": ["assert pair(1, 'a')==(1, 'a')", "assert pair(-2, {3}) == ()"],
        },
    }
    assert code_problem(json.loads(json.dumps(problem))) == problem


def test_mbpps_example_is_shown_beside_hidden_tests_and_is_never_one_of_them():
    hidden = {"hidden_tests": ["assert pair(2) == 2"]}
    row = mbpp_row("assert pair(1) == pi") | hidden | {"test_imports": ["from math import pi"]}
    problem = code_problem(row)
    assert problem["problem"].endswith("from math import pi\nassert pair(1) == pi\n```")
    assert problem["tests"]["asserts"][-1] == "assert pair(2) == 2"
    rows = [row, mbpp_row() | hidden]
    assert code.to_problem(rows[1], code.find_columns(rows))["problem"] == "Pair up."


CHECK = """
METADATA = {}
def check(candidate):
    "Simple cases."
    assert candidate(2) == True, "two"
    assert True
    assert candidate(3) == False
"""
PYTEST = """
from solution import even
def test_two():
    n = 2
    assert even(n) == True
def test_three():
    answer = even(3)
    assert answer == False
"""
EVALPLUS = """
import numpy as np
def assertion(out, exp, atol):
    assert out == exp
inputs = [[2], [3]]
results = [True, False]
for i, (inp, exp) in enumerate(zip(inputs, results)):
    assertion(even(*inp), exp, 0)
"""
ASSERTS = ["assert even(2) == True", "assert even(3) == False"]


ASSERT_LAYOUTS = {
    "a list": {"tests": ASSERTS},
    "its JSON": {"tests": json.dumps(ASSERTS)},
    "AceCode": {"test_cases": ASSERTS},
    "HumanEval": {"test": CHECK, "entry_point": "even"},
    "KodCode": {"test": PYTEST},
    "MBPP+": {"test_list": ASSERTS[:1], "test": EVALPLUS},
    "asserts and a script": {"test_list": ASSERTS[:1], "test": CHECK},
    "one script twice": {"tests": CHECK, "test": CHECK, "entry_point": "even"},
}


@pytest.mark.parametrize("name", ASSERT_LAYOUTS)
def test_asserts_load_from_each_layout_and_all_run(name):
    problem = code_problem({"prompt": "Is it even?"} | ASSERT_LAYOUTS[name])
    assert "even(3)" not in code_task.build_prompt(problem)[0]["content"]
    replies = [f"```python\ndef even(n): return {value}\n```" for value in ("n % 2 == 0", "True")]
    assert [code_task.reward(problem, [reply])["correct"] for reply in replies] == [1, 0]


ASK = "Print their product."
CHAT = [{"role": "user", "content": ASK}]
RECORDS = [{"input": "3 4\n", "output": "12\n"}, {"input": "5 6\n", "output": "30\n"}]
BOTH = {"inputs": ["3 4\n", "5 6\n"], "outputs": ["12\n", "30\n"]}
TYPED = [record | {"type": "stdin_stdout", "fn_name": None} for record in RECORDS]
PICKLED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps(RECORDS)))).decode()
STDIN_LAYOUTS = {
    "records": {"problem": ASK, "tests": RECORDS},
    "their JSON": {"problem": ASK, "tests": json.dumps(TYPED), "entry_point": "main"},
    "verl": {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": json.dumps(BOTH)}},
    "verification": {"problem": ASK, "verification_info": {"test_cases": TYPED}},
    "its repr": {"problem": ASK, "verification_info": repr({"test_cases": TYPED})},
    "a count of more": {"problem": ASK, "official_tests": RECORDS, "generated_tests": 9},
    "two usual names": {"problem": ASK, "tests": RECORDS[:1], "test_cases": RECORDS[1:]},
    "a singular name": {"problem": ASK, "tests": RECORDS[:1], "private_test": RECORDS[1:]},
    "examples in prose": {"problem": ASK, "example_tests": "3 4 -> 12", "tests": RECORDS},
    "a contest": {
        "description": ASK,
        "public_tests": {"input": ["3 4\n"], "output": ["12\n"]},
        "private_tests": {"input": ["5 6\n"], "output": ["30\n"]},
        "generated_tests": {"input": [], "output": []},
    },
}


@pytest.mark.parametrize("name", STDIN_LAYOUTS)
def test_all_tests_load_from_each_layout_hidden_ones_too(name):
    problem = code_problem(STDIN_LAYOUTS[name])
    assert (problem["problem"], problem["tests"]) == (ASK, BOTH)


def test_a_statements_sections_are_joined():
    row = {"description": ASK, "input_format": "Two.", "output_format": None, "tests": RECORDS}
    assert code_problem(row)["problem"] == f"{ASK}\n\nTwo."


@pytest.mark.parametrize(
    "record, more, flags",
    [
        ({"input": "[1]\n2", "output": "[3]"}, {"metadata": '{"func_name": "f"}'}, {}),
        ({"input": [[1], 2], "output": [3]}, {"entry_point": "Solution().f"}, {}),
        ({"input": [[1], 2], "output": [3], "fn_name": "f"}, {"solutions": []}, {"maybe_wrapped"}),
    ],
)
def test_a_record_may_be_a_call(record, more, flags):
    tests = code_problem({"problem": ASK, "tests": [record]} | more)["tests"]
    call = {"fn_name": "f", "inputs": [[[1], 2]], "outputs": [[3]]}
    assert tests == call | dict.fromkeys(flags, True)


def test_an_output_is_read_as_a_value_only_where_the_layout_says_so():
    def outputs(tests):
        return code_problem({"problem": ASK, "fn_name": "f", "tests": tests})["tests"]["outputs"]

    assert outputs([{"input": "1", "output": "1", "testtype": "functional"}]) == [1]
    assert outputs({"inputs": [[1], [2]], "outputs": ["1", "2"]}) == ["1", "2"]
    assert outputs({"inputs": ["1", "3"], "outputs": ["1", "Fizz"]}) == ["1", "Fizz"]
    assert outputs({"inputs": ["1", "2"], "outputs": [1, 2]}) == [1, 2]
    for tests in ({"inputs": ["1", "2"], "outputs": ["1", "2"]}, [{"input": "1", "output": "1"}]):
        with pytest.raises(UnusableRow, match="strings or the text of values"):
            outputs(tests)


STARTER = "class Solution:\n    def even(self, n):\n        "
KEYWORDS = "def check(candidate):\n    assert candidate(n = 2)\n    assert not candidate(n = 3)\n"


@pytest.mark.parametrize(
    "row",
    [
        {"problem": ASK, "tests": {"functional": f"{KEYWORDS}check(Solution().even)"}},
        {"problem": ASK, "starter_code": STARTER, "test": KEYWORDS},
        {"description": ASK, "prompt": "import math", "entry_point": "even", "test": KEYWORDS},
        {
            "problem_description": ASK,
            "prompt": "import math\nfrom typing import *\n",
            "entry_point": "Solution().even",
            "input_output": [{"input": "n = 2", "output": "True"}],
            "test": KEYWORDS,
        },
    ],
)
def test_leetcodes_layouts_give_the_statement_and_the_asserts(row):
    problem = code_problem(row)
    assert problem["problem"].startswith(ASK) and problem["tests"]["fn_name"] == "even"
    assert KEYWORDS.strip() in problem["tests"]["asserts"][0]


@pytest.mark.parametrize(
    "tests, function",
    [
        ("assert sum(10, 15) == 6", "sum"),
        ("assert check(70) == False", "check"),
        ("assert int(lobb(5, 3)) == 35", "lobb"),
        ("assert abs(pow(2, 3) - 8) < 1e-6", "pow"),
        ("assert Counter(gcd(4, 6)) == Counter([2])", "gcd"),
        ("root = Node(1)\nassert height(root) == 1", "height"),
        ("solver = Solution()\nassert solver.add(1, 2) == 3", "add"),
        ("def check(candidate): assert candidate(1)\ncheck(odd)", "odd"),
        ("import sympy\nassert sympy.isprime(f(1))", "f"),
        ("import solution\nassert solution.add(1, 2) == 3", "add"),
    ],
)
def test_the_function_under_test_is_found(tests, function):
    row = {"problem": "Write it, and any Node.", "tests": tests}
    assert code_problem(row)["tests"]["fn_name"] == function


def test_kodcodes_signature_joins_the_statement():
    info = [{"function_declaration": "def even(n):", "function_name": "even"}]
    problem = code_problem({"question": "Is it even?", "test": PYTEST, "test_info": info})
    assert problem["problem"].endswith("```python\ndef even(n):\n```")


@pytest.mark.parametrize(
    "statement, many",
    [
        ("If there are multiple answers, print any.", True),
        ("If there are several, you can output any of them.", True),
        ("Print any permutation that fits.", True),
        ("Output n integers — any suitable array.", True),
        ("Any valid answer will be accepted.", True),
        ("You may return the answer in any order.", True),
        ("Print the divisors in any order.", True),
        ("Print all numbers that divide n,\nin any order.", True),
        ("The pairs may be printed in any order.", True),
        ("Do not print any spaces.", False),
        ("You can print each letter in any case.", False),
        ("Any case is accepted.", False),
        ("Join the lists in any order. Print the least cost.", False),
        ("If there are several answers, print the smallest.", False),
    ],
)
def test_a_problem_with_many_right_answers_is_dropped(statement, many):
    for tests in (SUM, ["assert f(6) == [2, 3]"]):
        with pytest.raises(UnusableRow, match="any valid answer") if many else nullcontext():
            assert code_problem({"problem": statement, "tests": tests})["problem"] == statement


@pytest.mark.parametrize(
    "row, reason",
    [
        ({"problem": " ", "tests": SUM}, "empty problem"),
        ({"problem": "Add. " * 10**6, "tests": SUM}, "too long for a prompt"),
        ({"problem": "Add.", "tests": "{"}, "unreadable tests"),
        ({"problem": "Add.", "tests": {"inputs": [None], "outputs": ["1"]}}, "not text"),
        ({"question": "Add.", "input_output": ""}, "no tests"),
        ({"question": "Add.", "info": "{}"}, "no tests"),
        (intellect_row(inputs=[], outputs=[]), "no tests"),
        (intellect_row(inputs=["1", "2"], outputs=["1"]), "unequal numbers"),
        (intellect_row(fn_name="f", inputs=["print(1)"], outputs=["1"]), "neither JSON nor"),
        (intellect_row(fn_name="a b", inputs=["1"], outputs=["1"]), "not a Python name"),
        (intellect_row(fn_name="f", inputs=[["1"]], outputs=["("], literals=1), "neither JSON"),
        (intellect_row(fn_name="f", inputs=["{1: (2,)}"], outputs=["1"]), "more than JSON"),
        (mbpp_row(), "no tests"),
        (mbpp_row(3), "unreadable tests"),
        (mbpp_row("assert f(1"), "not valid Python"),
        (mbpp_row("import absent", "assert absent.g(f(1))"), "absent, which is not installed"),
        (mbpp_row("f(1)"), "assert nothing"),
        (mbpp_row("assert True"), "call no function"),
        (mbpp_row("assert f(1) == unknown"), "a name that nothing defines"),
        (mbpp_row("assert f(lambda x: x) == 1"), "pass a function"),
        (mbpp_row("s = Stack()", "s.push(1)", "assert s.pop() == 1"), "problem does not name"),
        (mbpp_row("assert f(1)", "assert f(make_chain([4])) == 1"), "problem does not name"),
        (mbpp_row("def g(x): return x", "assert f(g, 2) == 2"), "pass a function"),
        (mbpp_row("for g in [lambda: 1]: assert f(g)"), "pass a function"),
        (mbpp_row("assert f(x for x in 'ab')"), "pass a function"),
        (mbpp_row("g = lambda: 1", "assert f(g)"), "pass a function"),
        (mbpp_row("a = [1]", "assert f(a) is a"), "more than copies"),
        (mbpp_row("a = [1]", "b = [a]", "assert f(b) is a"), "more than copies"),
        (mbpp_row("for a in [[[1]]]: assert f(a) is a[0]"), "more than copies"),
        (mbpp_row("a, b = f(1)", "assert a is b"), "more than copies"),
        (mbpp_row("assert f(1) is f(1)"), "more than copies"),
        (mbpp_row("a = [1]", "assert id(f(a)) == id(a)"), "more than copies"),
        (mbpp_row("assert f(1) == Point(1, 1)"), "more than copies"),
        (mbpp_row("@f\ndef g(): pass", "assert g()"), "more than copies"),
        (mbpp_row("class P: pass", "assert f(P())"), "more than copies"),
        (mbpp_row("assert f([2, 1]) == None"), "only None"),
        ({"prompt": "import math\nfrom typing import *", "test": CHECK}, "only imports"),
        ({"problem": "This is an interactive problem.", "tests": SUM}, "interactive"),
        ({"problem": "Add.", "starter_code": STARTER, "tests": SUM}, "a class to write"),
        ({"problem": "Add.", "tests": [RECORDS[0] | {"testtype": "functional"}]}, "is missing"),
        ({"problem": "Add.", "tests": [RECORDS[0], {"stdin": "1"}]}, "unreadable tests"),
        ({"problem": "Add.", "tests": [RECORDS[0], RECORDS[1] | {"fn_name": "f"}]}, "several"),
        ({"problem": "Add.", "tests": CHECK, "hidden_tests": KEYWORDS}, "would replace"),
        ({"problem": "Add.", "tests": SUM, "hidden_tests": "see the judge"}, "unreadable tests"),
        ({"problem": "Add.", "public_tests": SUM, "private_test_cases": PICKLED}, "unreadable"),
        ({"prompt": CHAT, "reward_model": {"ground_truth": "23"}}, "unreadable tests"),
        (mbpp_row("import os", "f('a')", "assert os.path.exists('a')"), "the tests use os"),
        (mbpp_row("assert f(1)", "def test_it(capsys): assert f(2)"), "need a test runner"),
        (mbpp_row("assert f(1)", "class TestIt:\n def test(_): assert f(2)"), "need a test runner"),
    ],
)
def test_an_unusable_row_says_why(row, reason):
    with pytest.raises(UnusableRow, match=reason):
        code_problem(row)
