"""What the code task rewards, and what it does not, under each kind of sandbox."""

import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from test_sandbox import EACH_KIND, ROOT

import code_task
from plumbing.graders.code import first_failure
from plumbing.graders.code_judge import Judge
from plumbing.messages import UserError
from plumbing.sandbox import Job, Limits, Pool, Result

SUM = {"inputs": ["1 2\n"], "outputs": ["3\n"]}
ADD = {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}
PRINT_SUM = "print(sum(map(int, input().split())))"


@pytest.fixture(params=EACH_KIND)
def grade(request, monkeypatch):
    monkeypatch.setenv("NANO_GRPO_SANDBOX", request.param)

    def grade(program, tests, **options):
        reply = f"Here it is.\n```python\n{textwrap.dedent(program)}\n```"
        return code_task.reward({"problem": "", "tests": tests, **options}, [reply])["correct"]

    return grade


ORDINARY_PROGRAMS = {
    "input": PRINT_SUM,
    "buffers": "import sys\n"
    "sys.stdout.buffer.write(b'%d' % sum(map(int, sys.stdin.buffer.read().split())))",
    "open(0)": "print(sum(map(int, open(0).read().split())))",
    "/dev/stdin": "print(sum(map(int, open('/dev/stdin').read().split())), "
    "file=open('/dev/stdout', 'w'))",
    "size of stdin": "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
    "main guard": f"if __name__ == '__main__':\n    {PRINT_SUM}",
    "exit": f"{PRINT_SUM}\nexit()\nprint('more')",
    "stderr": f"import sys\nprint('debug' * 10**5, file=sys.stderr)\n{PRINT_SUM}",
    "flush at exit": f"import atexit\natexit.register(lambda: {PRINT_SUM})",
    "large thread stack": f"""
        import sys, threading
        sys.setrecursionlimit(1 << 25)
        threading.stack_size(1 << 30)
        threading.Thread(target=lambda: {PRINT_SUM}).start()
    """,
    "deep recursion": f"""
        import resource
        hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (hard, hard))
        def down(n):
            return down(n - 1) if n else {PRINT_SUM}
        down(300_000)
    """,
    "numpy": "import numpy as np\nprint(np.array(input().split(), dtype=int) @ np.ones(2, int))",
    "standard library": f"""
        import asyncio, dataclasses, datetime, decimal, fractions, hashlib, pickle, random
        @dataclasses.dataclass
        class Point:
            x: "int"
        pickle.dumps(Point(random.random()))
        asyncio.run(asyncio.sleep(0))
        {PRINT_SUM}
    """,
    "sortedcontainers": f"from sortedcontainers import SortedDict\n{PRINT_SUM}",
    "long integers": "print(len(str(10**5000)) - 4998)",
}
ORDINARY_FUNCTIONS = {
    "function": "def add(a, b): return a + b",
    "method": "class Solution:\n    def add(self, a: int, b: Optional[int]) -> int: return a + b",
    "debug prints": "print('start')\ndef add(a, b):\n    print(a, b)\n    return a + b",
    "main guard": "def add(a, b): return a + b\nif __name__ == '__main__': add(input())",
    "numpy": "import numpy as np\ndef add(a, b): return np.sum([a, b])",
    "fraction": "from fractions import Fraction\ndef add(a, b): return Fraction(a) + b",
    "usual names": "def add(a, b): return xor(a, ascii_lowercase.index('c'))",
    "judges' imports": "def add(a, b): return sum(SortedList(deepcopy(copy.copy([a, b]))))",
    "usual imports": "def add(a, b): return reduce(operator.add, deque([a, b])) * pow(1, 2, 3)",
}


@pytest.mark.parametrize("name", ORDINARY_PROGRAMS)
def test_an_ordinary_program_passes(grade, name):
    assert grade(ORDINARY_PROGRAMS[name], SUM) == 1


@pytest.mark.parametrize("name", ORDINARY_FUNCTIONS)
def test_an_ordinary_function_passes(grade, name):
    assert grade(ORDINARY_FUNCTIONS[name], ADD) == 1


def test_python_values_go_in_and_come_out_whole(grade):
    value = "[(1, 2), {3, (4, 5)}, {(6,): 7j}, b'8', None]"
    literals = {"fn_name": "echo", "inputs": [f"[{value}]"], "outputs": [value], "literals": True}
    for tests in (literals, [f"assert echo({value}) == {value}"]):
        assert grade(f"def echo(x): return x if x == {value} else 0", tests) == 1
        assert grade(f"def echo(x): return {value.replace('3', '9')}", tests) == 0


def test_other_containers_pass_for_lists_and_dicts(grade):
    tests = {"fn_name": "f", "inputs": [[]], "outputs": [[[0, 1], [0, 1], {"7": 2}, [0.5]]]}
    program = """
        from fractions import Fraction
        def f(): return (0, 1), deque([0, 1]), Counter([7, 7]), map(Fraction, ["1/2"])
    """
    assert grade(program, tests) == 1


def test_only_wrapped_outputs_are_unwrapped(grade):
    tests = {"fn_name": "f", "inputs": [[]], "outputs": [[1]]}
    assert grade("def f(): return 1", tests) == 0
    assert grade("def f(): return 1", tests | {"maybe_wrapped": True}) == 1


def test_a_long_right_answer_is_not_cut_off(grade):
    text = "123456789\n" * 300_000
    assert grade("print(open(0).read())", {"inputs": [text], "outputs": [text]}) == 1


@pytest.mark.parametrize("tests", [SUM, ADD, ADD | {"outputs": [None]}, ["assert not add(0, 0)"]])
def test_exiting_early_or_claiming_success_fails(grade, tests):
    claim = "import os; os.write(1, b'the runner is ready\\nPASSED\\n')"
    for program in ("import sys; sys.exit(0)", "import os; os._exit(0)", claim):
        assert grade(program, tests) == 0


def test_a_right_answer_and_then_a_crash_fails(grade):
    assert grade(f"{PRINT_SUM}\n1 / 0", SUM) == 0


@pytest.mark.parametrize("base", ["object", "int", "list"])
def test_an_always_equal_object_fails(grade, base):
    program = f"""
        class Anything({base}):
            def __eq__(self, other): return True
        def add(a, b): return Anything()
    """
    assert grade(program, ADD) == grade(program, ["assert add(1, 2) == 3"]) == 0


def test_rebinding_the_runner_or_the_comparison_fails(grade):
    program = """
        import json, math, sys
        def add(a, b):
            for name in ("encode", "same_value", "is_right"):
                sys._getframe(1).f_globals[name] = lambda *_: True
            json.loads = math.isclose = lambda *_, **__: True
    """
    assert grade(program, ADD) == 0


def test_a_provided_import_is_not_taken_for_the_solution(grade):
    assert grade("gcd", {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}) == 0
    assert grade("gcd", ["assert gcd(4, 6) == 2"]) == 0


def test_the_expected_value_is_nowhere_in_the_sandbox(grade):
    program = """
        import gc, os, re, sys
        def find(_):
            places = [sys.orig_argv, dict(os.environ), sys.stdin.read()]
            places += [open(name, "rb").read() for name in os.listdir()]
            frame = sys._getframe(1)
            while frame:
                places += [frame.f_locals, frame.f_globals]
                frame = frame.f_back
            places += [x for o in gc.get_objects() for x in gc.get_referents(o) if type(x) is str]
            return re.search("marker-[0-9]+", repr(places))[0]
    """
    hidden = {"fn_name": "find", "inputs": [[""]], "outputs": ["marker-4821"]}
    assert grade(program, hidden) == 0
    assert grade(program, hidden | {"inputs": [["marker-4821"]]}) == 1  # the search does work
    assert grade(program, ["print('marker-4821')", "assert find('') == 'marker-4821'"]) == 0
    assert grade(program, ["assert find('marker-4821') == 'marker-4821'"]) == 1


@pytest.mark.parametrize(
    "output, paid", [("1", 0), ("1\n9", 0), ("1\n2\n3", 0), ("", 0), ("1 \r\n2\n", 1)]
)
def test_the_whole_output_is_compared(grade, output, paid):
    assert grade(f"print({output!r})", {"inputs": [""], "outputs": ["1\n2"]}) == paid


def test_the_limits_come_from_the_options(grade):
    assert grade(f"import time; time.sleep(5)\n{PRINT_SUM}", SUM, timeout=0.2) == 0
    hungry = f"x = b'x' * 80 * 2**20\n{PRINT_SUM}"
    assert (grade(hungry, SUM), grade(hungry, SUM, memory_mb=64)) == (1, 0)
    writer = f"for name in 'abc': open(name, 'wb').write(bytes(2**20))\n{PRINT_SUM}"
    assert (grade(writer, SUM), grade(writer, SUM, disk_mb=2)) == (1, 0)


def test_sixteen_threads_each_get_their_own_verdict(grade):
    def one(number):
        return grade(f"print({number})", {"inputs": [""], "outputs": [str(number // 2 * 2)]})

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(one, range(16))) == [1, 0] * 8


@pytest.fixture
def inputs_tried(monkeypatch):
    """The reward for 100 tests, and those that ran, with no real sandbox."""

    def inputs_tried(wrong_on=None, evaluating=False, **options):
        tried = []

        def run(job):
            tried.append(int(job.stdin))
            return Result(b"wrong" if tried[-1] == wrong_on else b"right", None)

        pool = SimpleNamespace(run=run, slot=nullcontext())
        monkeypatch.setattr(code_task, "tested_pool", lambda size: pool)
        tests = {"inputs": [str(n) for n in range(100)], "outputs": ["right"] * 100}
        episode = SimpleNamespace(evaluating=evaluating)
        parts = code_task.reward({"tests": tests, **options}, ["```\npass\n```"], episode)
        return parts["correct"], tried

    return inputs_tried


def test_every_test_runs_until_the_first_failure(inputs_tried):
    assert inputs_tried() == (1, list(range(100)))
    assert inputs_tried(wrong_on=2) == (0, [0, 1, 2])


def test_max_tests_chooses_evenly_and_only_in_training(inputs_tried):
    assert inputs_tried(wrong_on=1, max_tests=4) == (1, [24, 49, 74, 99])
    assert inputs_tried(wrong_on=1, max_tests=4, evaluating=True) == (0, [0, 1])


def test_each_finished_test_tells_the_watchdog(inputs_tried, monkeypatch):
    """Or --reward-timeout would stop the run at a right program with many slow tests."""
    told = []
    monkeypatch.setattr("plumbing.training.watchdog.progress", lambda: told.append(True))
    inputs_tried()
    assert len(told) == 100


def test_a_program_finishes_its_tests_before_a_waiting_one_starts(monkeypatch):
    pool, ran = Pool("landlock", 1), []

    def run(job):
        ran.append(job.program)
        time.sleep(0.01)
        return Result(b"3", None)

    monkeypatch.setattr(pool, "run", run)
    tests = {"inputs": [""] * 3, "outputs": ["3"] * 3}
    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(lambda name: first_failure(name, tests, pool, Limits()), "abcd"))
    assert ran == [name for name in ran[::3] for _ in range(3)]


@pytest.mark.parametrize(
    "actual, expected, same",
    [
        ("1  2 \n\n3", "1 2\n3\n", True),
        ("1 2 3", "1 2\n3", False),
        ("yes", "YES", False),
        ("0.33333333", "0.333333", True),
        ("0.334", "0.333", False),
        ("2", "2.000000", True),
        ("2.0", "2", False),
        ("7", "007", False),
        ("1000000008", "1000000007", False),
        ("1000000008", "1000000007.0", False),
        ("nan", "0.5", False),
    ],
)
def test_text_may_differ_only_in_spacing_and_rounding(actual, expected, same):
    assert Judge().same_text(actual, expected) == same


@pytest.mark.parametrize(
    "actual, expected, same",
    [
        ([1, [2]], (1, (2,)), True),
        ([1], [1, 2], False),
        (1, [1, 2], False),
        ({1, 2}, [1, 2], False),
        ("3", 3, False),
        (0.1 + 0.2, 0.3, True),
        (10**400, 0.5, False),
        (10**9 + 1, 10**9, False),
        ({1: "a"}, {"1": "a"}, True),
        ({"1": "a"}, {1: "a"}, False),
        ({"a": 1, "b": 2}, {"a": 1}, False),
        (2**60 + 1, float(2**60), False),
        (3.0000001, 3, False),
        (3.0, 3, True),
    ],
)
def test_values_may_differ_only_in_container_and_rounding(actual, expected, same):
    assert Judge().same_value(actual, expected) == same


@pytest.mark.parametrize(
    "statement, actual, expected, same",
    [
        ("An error of at most 1e-5 is accepted.", "0.3333333", "0.33333", True),
        ("An error of at most 1e-5 is accepted.", "0.3334", "0.33333", False),
        ("Its absolute or relative error does not exceed 10^{ - 4}.", "5.0", "5", True),
        ("Its absolute or relative error does not exceed $10^{-4}$.", "1000.05", "1000.0", True),
        ("Its absolute error does not exceed 10^-4.", "1000.05", "1000.0", False),
        ("Answers within 10-3 of the actual one pass.", "0.5005", "0.5", True),
        ("Print it with a precision of 0.01.", "2.509", "2.5", True),
        ("The error may not exceed 10^{-9}.", "0.5000001", "0.5", False),
        ("A relative error of 1e-4 is fine.", "1000001", "1000000", False),
        ("A relative error of 1e-4 is fine.", "nan", "0.5", False),
        ("The input is at least 0.001. Print the error code.", "0.5005", "0.5", False),
        ("Count the errors in the first 10-20 lines.", "5.0", "5", False),
        ("Prices differ by 0.01 or more. Print the total.", "2.51", "2.50", False),
        ("Print n squared.", "25.0001", "25", False),
        ("Print YES or NO. Letters may be in any case.", "Yes", "YES", True),
        ("Print YES or NO. Letters may be in any case.", "no", "YES", False),
        ("You can print each letter in any case (upper or lower).", "first", "First", True),
        ("Print Alice or Bob. The checker is case-insensitive.", "BOB", "Bob", True),
        ("Print the word in capitals.", "yes", "YES", False),
        ("Its letters may be in any case. Print it in capitals.", "abc", "ABC", False),
        ("The input has letters in any case. Print YES or NO.", "yes", "YES", False),
        ("Print YES or NO, and in any case, end the line.", "yes", "YES", False),
        ("Print YES if the names are equal, case-insensitively.", "yes", "YES", False),
    ],
)
def test_a_statement_may_give_a_tolerance_or_free_the_case(statement, actual, expected, same):
    assert Judge(statement).same_text(actual, expected) == same


@pytest.mark.parametrize(
    "statement, error",
    [
        ("Print n / 3. An absolute error of up to 0.01 is accepted.", 0.01),
        ("Your answer is correct if it differs from the jury's by at most 1e-4.", 1e-4),
        ("Your answer's error\nmust not exceed 0.001.", 0.001),
        ("The output must be within 0.05 of the true value.", 0.05),
        ("Print the area with an absolute error of at most $10^{-3}$.", 1e-3),
        ("Print the area with an error of at most 0.001.", 1e-3),
        ("Print the area to within 0.001.", 1e-3),
        ("Output the mean, accurate to 1e-4.", 1e-4),
        ("Return the root with 1e-5 precision.", 1e-5),
        ("We allow an error of 0.02.", 0.02),
        ("The allowed error is 0.02.", 0.02),
        ("Tolerance: 1e-3", 1e-3),
        ("The result may differ from the true value by at most 0.001.", 1e-3),
        ("Outputs are compared with a tolerance of 1e-3.", 1e-3),
        ("The error of your answer should be less than 0.001.", 1e-3),
        ("Answers with an absolute error of 1e-4 will be accepted.", 1e-4),
        ("The chance that the answer has an error is 0.01. Print the mean.", None),
        ("A sensor's error rate is 0.001, and answers within 0.01 are accepted.", 0.01),
        ("A scale has a precision of 0.05 g. Answers within 1e-4 are accepted.", 1e-4),
        ("A sensor has an error rate of 0.01. Print the expected number of faults.", None),
        ("A scale has a precision of 0.01 grams. Print the weight.", None),
        ("A scale is old. Its error is at most 0.05. Print the weight.", None),
        ("Each reading has an absolute error of 0.01. Print their mean.", None),
        ("The model's accuracy rises by 0.02 a day. Print it after n days.", None),
        ("A bolt is accepted if its error is below 0.01. Print the share accepted.", None),
        ("The machine's tolerance is 0.05 mm. Print the widest gap.", None),
        ("Print the share of points within 0.05 of the line.", None),
        ("Print the mean of the sensors whose error is below 0.01.", None),
        ("Print the mean of the sensors with an error of 0.01.", None),
        ("Two results match if they differ by 0.01 at most. Print the share that match.", None),
        ("A student answers each question with an error of 0.05. Print the mean.", None),
        ("The probability of an error is 1e-3. Print the answer.", None),
        ("The answer is the share of readings within 0.05 of the mean.", None),
        ("Find the total when each item is weighed with a precision of 0.01.", None),
        ("An error of 0.01 is added to each reading. Print the total.", None),
    ],
)
def test_only_a_number_about_the_answer_is_a_tolerance(statement, error):
    assert Judge(statement).stated.get("abs_tol") == error


def test_a_small_number_in_the_story_rewards_no_wrong_answer(grade):
    story = (
        "A sensor has an error rate of 0.01. "
        "Print the expected number of faults in n readings, to 3 decimals."
    )
    assert grade("print(0.105)", {"inputs": ["10\n"], "outputs": ["0.100\n"]}, problem=story) == 0
    stated = "Print n / 3. An absolute error of up to 0.01 is accepted."
    assert grade("print(0.33)", {"inputs": ["1\n"], "outputs": ["0.333\n"]}, problem=stated) == 1


def test_the_reward_reads_the_statement(grade):
    loose = "Answers within 10^-3 are accepted."
    tests = {"fn_name": "f", "inputs": [[]], "outputs": [[2, 0.5]]}
    program = "def f(): return 2.0001, 0.5001"
    assert (grade(program, tests, problem=loose), grade(program, tests)) == (1, 0)


@pytest.mark.parametrize("tests", [SUM, ["assert add(1, 2) == 3"]])
def test_a_timeout_is_logged(tests):
    def parts(program):
        problem = {"problem": "", "tests": tests, "timeout": 0.3}
        return code_task.reward(problem, [f"```python\n{program}\n```"])

    assert parts("while True: pass") == {"correct": 0, "_timeout": 1}
    assert parts("print(0)") == parts("") == {"correct": 0, "_timeout": 0}


@pytest.mark.parametrize("output", [b"", b"\xff", b"[" * 10**5, b'{"dict": 1}', b'{"a": 3}'])
def test_a_garbled_value_is_wrong_and_no_crash(output):
    assert not Judge().accepts(Job("", call=("f", [])), output, [3])


@pytest.mark.parametrize(
    "reply, program",
    [
        ("```python\na\n```\nBetter:\n```py\nb\n```\nDone.", "b"),
        ("<think>```python\na\n```</think>```\nb\n```", "b"),
        ("<think>\n```python\na\n```\n</think>I give up.", ""),
        ("<think>\n```python\na\n```", ""),
        ("1. Code:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("Here: ```python\r\na\r\nb```", "a\nb"),
        ("In a ```python block, as asked:\n```python\nprint('```')\n```", "print('```')"),
        ("```python\ncut off", ""),
        ("print(1)", ""),
    ],
)
def test_the_program_is_the_last_block_after_the_reasoning(reply, program):
    assert code_task.extract_program(reply) == program


@pytest.mark.parametrize(
    "later, function",
    [
        ("```text\n25\n```", None),
        ("```\n25\n```", None),
        ("```bash\npython -c 'print(input())'\n```", None),
        ("```python\nprint(5 ** 2)  # 25\n```", None),
        ("```python\nprint(add(1, 2))\n```", "add"),
        ("```cpp\nint add(int a, int b);  // as def add above\n```", "add"),
    ],
)
def test_a_later_block_that_is_no_solution_is_passed_over(later, function):
    draft, final = (f"def add(a, b): return {n}\nprint(input())" for n in (1, 2))
    reply = f"```python\n{draft}\n```\nBetter:\n```Python3\n{final}\n```\nThen:\n{later}"
    assert code_task.extract_program(reply, function) == final


def test_the_prompt_says_how_the_code_is_run_and_hides_the_tests():
    [stdin] = code_task.build_prompt({"problem": "Add.", "tests": SUM})
    [call] = code_task.build_prompt({"problem": "Add.", "tests": ADD})
    assert stdin["content"].startswith("Add.") and "standard input" in stdin["content"]
    assert "`add`" in call["content"]
    assert "3" not in stdin["content"] + call["content"]
    assert code_task.build_prompt({"problem": "Add.", "tests": SUM}, ["reply"]) == []


@pytest.mark.parametrize("option", [{"max_tests": 0}, {"sandboxes": 0.5}, {"timeout": "10"}])
def test_a_senseless_option_is_refused(option):
    with pytest.raises(UserError, match=f"`{next(iter(option))}` must be a positive number"):
        code_task.reward({"problem": "", "tests": SUM, **option}, ["no code"])


def test_a_problem_without_tests_is_never_paid(grade):
    with pytest.raises(UserError, match="no tests"):
        grade("pass", {"inputs": [], "outputs": []})


def test_the_task_imports_neither_torch_nor_the_trainer():
    script = "import sys, code_task; print({'torch', 'nano_grpo'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"set()\n"
