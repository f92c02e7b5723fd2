import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import psutil
import pytest
from test_sandbox import is_gone, wait_until

import math_task
from plumbing.graders import maths
from plumbing.messages import UserError
from plumbing.sandbox.workers import Workers

ROOT = Path(math_task.__file__).parent
TOWER = "9^{9^{9^{9}}}"


def score(gold, reply, question="A question."):
    return math_task.reward({"problem": question, "answer": gold}, [reply])["correct"]


def box(answer):
    return rf"So it is $\boxed{{{answer}}}$."


def pairs(table):
    return [tuple(side.strip() for side in line.split(" | ")) for line in table.strip().split("\n")]


RIGHT = pairs(r"""
    y=2x+1 | 4x-2y+2=0
    x^2-4x+13=0 | 2x^2+26=8x
    y=\frac{1}{x} | xy=1
    4:30 | 4: 30
    \text{4:30 p.m.} | 4:30 \text{ p.m.}
    \text{4:30 p.m.} | 4:30 p.m.
    \text{4:30 p.m.} | 4:30 \text{ PM}
    \text{4:30 p.m.} | 4:30
    4:30 p.m. | \text{4:30 p.m.}
    4:30 p.m. | 04:30 p.m.
    4:00 p.m. | 4 p.m.
    3:4 | \frac{3}{4}
    25\% | 1:4
    \text{1st} | 1\text{st}
    \dfrac{9}{7} | 9/7
    025 | 25
    \frac12 | 0.5
    \frac{1}{2} | .50
    \frac{1}{6} | 0.1\overline{6}
    1500 | 1.5 \times 10^3
    1e-07 | 0.0000001
    5 | 5.0
    -\frac{3}{2} | -1\frac{1}{2}
    137 \frac{1}{2} | 137.5
    10,\!080 | 10080
    58500 | 58,500
    \$32,\!348 | 32348
    \$18.90 | 18.9
    1-\sqrt{2} | -\sqrt2 + 1
    \frac{\sqrt{3}}{3} | \frac{1}{\sqrt{3}}
    2\sqrt{2} | \sqrt{8}
    \frac{\pi}{2} | 0.5\pi
    6 - 5i | -5i + 6
    x^2 + 2x + 1 | (x+1)^2
    \cot x | \frac{\cos x}{\sin x}
    \log_2 3 | \frac{\log 3}{\log 2}
    2^{-100} | \frac{1}{2^{100}}
    6 | 2(3)
    3 | \log_2(8)
    \frac12 | \sin 30^\circ
    90^\circ | 90
    90 | 90^{\circ}
    140\text{ degrees} | 140^\circ
    180\text{ miles} | 180
    81 | 81 \text{ teachers}
    5 | 5 cm
    5 | \text{5 apples}
    5 | \textbf{5}
    15\mbox{ cm}^2 | 15 \text{ square centimeters}
    50\% | 50
    50\% | 50\text{\%}
    50\% | 0.5
    \frac{1}{4} | 25\%
    52_8 | 52_{8}
    52_8 | 52
    x = 5 | 5
    5 | x = 5
    5 | \text{area} = 5
    5 | 2 + 3 = 5
    \frac12 | x = \frac{2}{4} = 0.5
    y = 2x + 3 | y = 3 + 2x
    y = 2x + 3 | 2x - y + 3 = 0
    x + y - z + 1 = 0 | -x - y + z - 1 = 0
    1,-2 | -2, 1
    1,-2 | x = 1 \text{ or } x = -2
    12\text{ and }13 | 13, 12
    \{1, 2\} | 2, 1
    3 \pm 2\sqrt{2} | 3 + 2\sqrt{2}, 3 - 2\sqrt{2}
    \left( 3, \frac{1}{2} \right) | (3, 0.5)
    (1,2) | (x, y) = (1, 2)
    (1,250) | (1.0, 250)
    x \in [-2,7] | [-2, 7]
    (3,4] | 3 < x \le 4
    (-\infty, 2) \cup (3, \infty) | (3,\infty) \cup (-\infty,2)
    \begin{pmatrix} 1/2 \\ 2 \end{pmatrix} | \begin{bmatrix} 0.5 \\ 2 \end{bmatrix}
    \text{Evelyn} | evelyn
    \text{(C)} | C
    C | \textbf{(C)}
    \text{C, F, H} | F, C, H
    \text{1:03 PM} | \text{1:03 pm}
    3:5 | \frac{3}{5}
    (-\infty,-4)\cup(6,\infty) | x<-4 \text{ or } x>6
    x \le 1 \text{ or } x \ge 3 | (-\infty,1] \cup [3,\infty)
    x \le 1 \text{ or } x \ge 3 | x ≥ 3 \lor 1 \geq x
    x < 1 \text{ or } x > 3 | x < 1, x > 3
    x < 1 \text{ or } x > 3 | x \in (-∞, 1) ∪ (3, +∞)
    x < 1 \text{ or } x > 3 | \{x \mid x < 1 \text{ or } x > 3\}
    2 < x < 9 | x > 2 \text{ and } x < 9
    (2, 9) | x < 9, x > 2
    \{1\} \cup (3, \infty) | a = 1 \text{ or } a > 3
    (-\infty,3)\cup(3,\infty) | x \neq 3
    x \ne 1 \text{ and } x \ne 2 | \mathbb{R} \setminus \{1, 2\}
    [\sqrt{2} - 1, \infty) | t \ge \frac{1}{\sqrt{2} + 1}
    (0, \frac12) \cup (2, \infty) | 0 < k < 0.5 \text{ or } k > 2
    x < a | a > x
    a > 0, b > 0 | b > 0 \text{ and } a > 0
    x < -a \text{ or } x > a | x > a \text{ or } x < -a
    x^2 + y^2 < 1 | 1 > y^2 + x^2
    \mathbb{R} | (-\infty,\infty)
    (-\infty,+\infty) | \text{all real numbers}
    \mathbb{R} | x ∈ ℝ
    \emptyset | \varnothing
    \varnothing | \{\}
    \frac{17}{5} | 3 2/5
    -1 1/4 | -1.25
    2.5 | 2½
    3/4 | ¾
    1234567 | 1 234 567
    12\ 000.5 | 12000.5
    \log_2 256 | 8
    3e8 | 3 \times 10^{8}
    4.5e33 | 4.5 \cdot 10^{33}
    0.00001 | 1e-5
    2E+3 | 2000
    1e-1 | 0.1
    2e27 | 2 \times 10^{27} \text{ kg}
    12.0\overline{09} | 12 + \frac{1}{110}
    .\overline{3} | 1/3
    \sqrt[4]{2} | ∜2
    7e-3 | 7 × 10⁻³ \text{ cm}
    2e-3 | -3 + 2e
    2e-1 | -1 + 2e
    12-3\sqrt{7} | 12 - 3√7
    2\sqrt{3} | √12
    \frac{\sqrt{x+1}}{2} | √(x+1)/2
    2 | ∛8
    x^{12}+1 | x¹²+1
    a_1 + a_2 | a₂ + a₁
    (3,\infty) | (3, ∞)
    1 \pm \sqrt{2} | 1 ± √2
    2+3i | 2+3\mathrm{i}
    2+3i | 3{\rm i} + 2
    e^2 | \mathrm{e}^{2}
    E_{1},E_{2} | E_2,E_1
    |PQ|=5 | 5
    5 | |PQ|=5
    \frac{a}{b}=\frac{2}{3} | \frac{4}{6}
    \angle ABC = 60^\circ | 60
    S_{\triangle ABC} = 6 | 6
    \sin A = \frac35 | 0.6
    f'(2) = 4 | f'(2) = 8/2
    (3,8) | x=3, y=8
    (3,8) | y=8 \text{ and } x=3
    (8,3,1) | a=8, b=3, c=1
    x=3, y=8 | (3,8)
    x=3, y=8 | 3, 8
    n=3, k=8 | k=8, n=3
    1, 2 | x_1 = 2, x_2 = 1
    (1,2), (2,1) | x=2, y=1 \text{ or } x=1, y=2
    x=1 \text{ and } x=2 | x=2 \text{ or } x=1
    x=2 \text{ or } 3x-4y+5=0 | 3x-4y+5=0, x=2
    \text{A and B} | B, A
""")

WRONG = pairs(r"""
    x^2-4x+13=0 | x^2+1=0
    x^2+x+1=0 | x^2+5=0
    x^3=1 | x=1
    x^2-2x+1=0 | x-1=0
    0 | never 0
    x=2^{-2004}, x=1 | x=2^{-2005}, x=1
    [0,2^{-2004}] | [0,2^{-2005}]
    (1,2,2^{-2004}) | (1,2,2^{-2005})
    \dfrac{9}{7} | 9
    1-\sqrt{2} | 1
    0.0000001 | 0.0000002
    0 | 0.0000001
    \frac{1}{3} | 0.333333
    \pi | 3.14159265358979323846
    2^{-2004} | 2^{-2005}
    \frac{\pi}{10^{30}} | \frac{\pi}{10^{31}}
    (0, 2^{-100}) | (0, 2^{-101})
    y = 2^{-100} | y = 2^{-101}
    x < 2^{-100} | x < 2^{-101}
    10^{30} | 10^{30} + 1
    12345678901234567890 | 12345678901234567891.0
    50 | 50\%
    0.5\% | 0.5 \text{ cm}
    50\% | 0.5\%
    (1,2) | (2,1)
    (1,2) | \{1,2\}
    (1,2) | [1,2]
    (1,2) | (1,2]
    1,2 | (1,2)
    1,2,3 | (1,2,3)
    (1,2,3) | \{1,2,3\}
    1,2,2 | 1,2
    1,2,3 | 1,2,3,\ldots
    1234 | (1,234)
    x=1, y=2 | x=2, y=1
    x=1, y=2 | 2, 1
    x = 5 | y = 5
    x + y = 5 | 5
    5 | 2x = 5
    5 | 4 = 5
    5 | x = 4 = 5
    5 | x > 5
    5 | x \ne 5
    5 | 5 \in S
    x < 5 | x \le 5
    1 < x < 5 | 1 < x
    y = 2x + 3 | y = 2x - 3
    x^2 + y^2 = 1 | x^2 + y^2 = 2
    5 | 5, 6
    5 | 4 \text{ or } 5
    5 | 5 \text{ or } 6 \text{ cm}
    5 | 5 \text{ cm or maybe six}
    5 | 5 \text{ or more}
    5 | 5 \text{ million}
    5 | 5 \text{ sixths}
    5 | 5\mathrm{i}
    5 | \pm 5
    0 | \text{not } 0
    5 | 5 \\ 6
    5 | 2(3)
    6 | 2 3
    23 | 2 3
    2 | 2t
    3 | 3ab
    5\text{ cm} | 5\text{ m}
    5\text{ cm}^2 | 5\text{ cm}^3
    30^\circ | 30 \text{ radians}
    \sin 30^\circ | \sin 30
    52_8 | 52_9
    4:30 | 2:15
    4:30 \text{ p.m.} | 4:30 \text{ a.m.}
    \text{4:30 p.m.} | \text{4:30 a.m.}
    \text{4:30 p.m.} | 2:15 p.m.
    \text{4:30 p.m.} | \frac{2}{15}
    2:30 (hours) | \frac{1}{15}
    4:30 p.m. | 4 p.m.
    10:00 a.m. | 1:00 a.m.
    4 cm | 4:00
    \$4 | 4:00
    60^\circ | 60:00
    east | seat
    \text{even} | \text{odd}
    \text{(C)} | \text{(C) or (D)}
    2R + r | 2r + R
    5 | 5 + \unknown{3}
    5 | \unknown 5
    5 | 5 )
    5 | 5 @ 6
    0 | the answer is not 0
    \infty | -\infty
    \frac{1}{0} | \frac{2}{0}
    x<-4 \text{ or } x>6 | x<-4 \text{ and } x>6
    x>2 \text{ and } x<9 | x>2 \text{ or } x<9
    x>2, x<9 | x>2 \text{ or } x<9
    a>0 \text{ and } b>0 | a>0 \text{ or } b>0
    x<-a \text{ or } x>a | x<-a \text{ and } x>a
    x=3 \text{ and } y=8 | x=3 \text{ or } y=8
    x=3 \text{ or } y=8 | x=3 \text{ and } y=8
    (3,8) | x=3 \text{ or } y=8
    \text{A and B} | \text{A or B}
    x=1, y=2 \text{ or } x=2, y=1 | x=1, y=1 \text{ or } x=2, y=2
    (-\infty,-4)\cup(6,\infty) | x \le -4 \text{ or } x>6
    (-\infty,-4)\cup(6,\infty) | x<-4 \text{ or } y>6
    (-\infty,-4)\cup(6,\infty) | x>6
    (-\infty,-2)\cup(2,\infty) | x^2 > 4
    -2 < x < 2 | |x| < 2
    x > 3 | 2x > 6
    x > 3 | y > 3
    x > 3 | 3
    (0, 2^{-100}) \cup (1, 2) | (0, 2^{-101}) \cup (1, 2)
    \mathbb{R} | (0,\infty)
    \mathbb{R} | \emptyset
    \emptyset | 0
    \emptyset | \{0\}
    \frac{32}{5} | 3 2/5
    \frac{6}{5} | 3 2/5
    1234 | 12 34
    3e8 | 3 \times 10^{7}
    3e8 | 3
    2e7 | 14e
    5 | |x| = 5
    5 | \sqrt{x} = 5
    2e-1 | 0.2
    1e-20 | 1e-21
    1e-20 | 0
    2\sqrt{1} | √12
    x^2 | x2
    32 | 3²
    2^{1}0 | 2^10
    E_1, E_2 | E_1, E_3
    |PQ|=5 | 6
    |PQ|=5 | |PR|=5
    xy = 6 | 6
    y^2 = 4x | 4x
    5 | -x = 5
    5 | \text{not } x = 5
    (3,8) | x=8, y=3
    (3,8) | y=3, x=8
    (3,8) | x=3, x=8
    (3,8) | x>3, y>8
    [3,8] | x=3, y=8
    (3,8) | x=3, y=8, z=0
""")


def test_prompt_is_the_problem_then_the_instruction():
    problem = {"problem": "What is 1+1?", "answer": "2"}
    instruction = r"Please reason step by step, and put your final answer within \boxed{}."
    assert math_task.build_prompt(problem) == [
        {"role": "user", "content": f"What is 1+1?\n\n{instruction}"}
    ]
    assert math_task.build_prompt(problem, ["2"]) == []
    (message,) = math_task.build_prompt(problem | {"blank_line": False})
    assert message["content"] == f"What is 1+1?\n{instruction}"


def test_a_rows_system_message_comes_first():
    problem = {"problem": "What is 1+1?", "answer": "2"}
    system, user = math_task.build_prompt(problem | {"system": "Be brief."})
    assert system == {"role": "system", "content": "Be brief."}
    assert [user] == math_task.build_prompt(problem)


@pytest.mark.parametrize(("gold", "answer"), RIGHT)
def test_another_form_of_the_answer_is_rewarded(gold, answer):
    assert score(gold, box(answer)) == 1


@pytest.mark.parametrize(("gold", "answer"), WRONG)
def test_a_near_miss_is_not_rewarded(gold, answer):
    assert score(gold, box(answer)) == 0


def test_a_percent_sign_is_a_unit_when_the_question_is_about_percentages():
    assert score("50", box(r"50\%"), "What percent of 8 is 4?") == 1
    assert score("50", box(r"5000\%"), "What percent of 8 is 4?") == 0


def test_any_of_several_golds_counts_and_a_gold_may_be_a_number():
    assert [score(["3", "1/2"], box(answer)) for answer in ("3", "0.5", "4")] == [1, 1, 0]
    assert [score(0, box(answer)) for answer in ("0", "1")] == [1, 0]


@pytest.mark.parametrize("gold", ["", " ", "$$", "{}", r"\text{}", None, [], [""]])
def test_an_empty_gold_is_never_rewarded(gold):
    assert [score(gold, box(answer)) for answer in ("", "0", "None", gold)] == [0, 0, 0, 0]


def test_only_the_last_box_counts_with_its_nested_braces():
    reply = r"\boxed{3} no, \boxed{\frac{1}{2}}"
    assert (score("1/2", reply), score("3", reply)) == (1, 0)
    assert math_task.last_box(r"\boxed {\left\{ 1 \right.} }") == r"\left\{ 1 \right."


@pytest.mark.parametrize("reply", ["", "4", r"\boxed{4", r"\boxed{4} or \boxed{", r"\boxed{}"])
def test_a_reply_without_a_whole_last_box_is_not_rewarded(reply):
    assert score("4", reply) == 0


@pytest.mark.parametrize(
    ("reply", "held"),
    [
        (r"\boxed{58}. I put it in \boxed{} as asked.", "58"),
        (r"\boxed{58}, in \boxed{ }, \boxed{...}, \boxed{\ldots} or $\boxed$.", "58"),
        (r"\boxed{58}. The \boxed command marks it.", "58"),
        (r"\boxed{21} or rather \boxed{2", None),
        (r"\boxed{21} or rather $\boxed 7$.", "7"),
        (r"\(\boxed 72 + x\), I think", "72 + x"),
        (r"$\boxed\frac12$", r"\frac12"),
        (r"It is \boxed -1.5. Done.", "-1.5"),
        (r"$\boxed C$", "C"),
    ],
)
def test_a_mention_is_no_box_and_a_box_needs_no_braces(reply, held):
    assert math_task.last_box(reply) == held


def test_a_box_counts_only_after_the_thinking():
    assert score("4", r"<think>maybe \boxed{4}") == 0
    assert score("4", r"<think>maybe \boxed{4}</think>I give up.") == 0
    assert score("4", r"<think>maybe \boxed{3}</think>\boxed{4}") == 1
    assert score("4", r"ok</think>\boxed{4}") == 1


@pytest.mark.parametrize("filler", ["{", "\\", r"\boxed{", "9", " ", "<think>"])
def test_a_huge_reply_is_graded(filler):
    assert score("4", box(filler * 100_000)) == 0
    assert score("4", filler * 100_000 + "</think>" + box(4)) == 1


def test_sixteen_threads_each_get_their_own_verdict():
    def grade(number):
        return score(str(number), box(rf"\frac{{{2 * number + number % 2}}}{{2}}"))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(grade, range(2, 66))) == [1, 0] * 32


@pytest.fixture
def workers(monkeypatch):
    """A pool of one in the place of the shared one, behind an empty cache."""
    workers = Workers("plumbing.graders.maths.worker", 1)
    monkeypatch.setattr(maths, "_ask_a_worker", lru_cache(workers.ask))
    yield workers
    workers.close()


def started(workers):
    assert workers.ask("1", "2/2", "", 5)
    return workers._idle.queue[0]


def test_a_tower_of_powers_is_killed_and_the_next_answer_graded(workers, monkeypatch):
    stuck = started(workers)
    monkeypatch.setattr(maths, "CPU_SECONDS", 0.3)  # less than the next worker needs to start
    assert score("1", box(TOWER)) == 0
    assert stuck.returncode == -signal.SIGPROF
    assert score("1", box("3/3")) == 1


def test_a_timeout_is_logged_and_not_remembered(workers, monkeypatch):
    problem, slow = {"problem": "", "answer": "1"}, [box(r"\sin^2 x + \cos^2 x")]
    with monkeypatch.context() as patch:
        patch.setattr(maths, "CPU_SECONDS", 1e-6)
        assert math_task.reward(problem, slow) == {"correct": 0, "_timeout": 1}
    assert maths._ask_a_worker.cache_info().currsize == 0
    assert math_task.reward(problem, slow) == {"correct": 1, "_timeout": 0}
    assert math_task.reward(problem, [box(2)]) == {"correct": 0, "_timeout": 0}


def test_time_in_the_queue_or_off_the_cpu_is_no_timeout(workers, monkeypatch):
    process = started(workers)
    monkeypatch.setattr(maths, "CPU_SECONDS", 0.5)
    process.send_signal(signal.SIGSTOP)  # as a busy machine would hold it up
    threading.Timer(1, process.send_signal, [signal.SIGCONT]).start()
    with ThreadPoolExecutor(256) as pool:
        assert set(pool.map(lambda n: score(str(n), box(f"{2 * n}/2")), range(256))) == {1}


def test_a_worker_that_cannot_start_is_an_error(workers):
    workers._command[1:] = ["-c", "import os; os.kill(os.getpid(), 9)"]
    with pytest.raises(UserError, match="did not start"):
        score("1", box("2/2"))


def test_a_worker_is_small_and_outlives_ctrl_c_and_the_thread_that_started_it(workers, capfd):
    with ThreadPoolExecutor(1) as pool:
        process = pool.submit(started, workers).result()
    assert os.getsid(process.pid) != os.getsid(0)  # out of the terminal's reach
    assert started(workers) is process
    assert capfd.readouterr().err == ""

    assert "torch" not in Path(f"/proc/{process.pid}/maps").read_text()
    limits = Path(f"/proc/{process.pid}/limits").read_text()
    assert limits.partition("Max address space")[2].split()[0] == str(2**30)


def test_a_worker_that_died_while_idle_costs_no_right_answer(workers):
    process = started(workers)
    process.kill()
    process.wait()
    assert score("1", box("3/3")) == 1


def test_a_busy_worker_dies_with_a_killed_trainer_run_from_any_folder(tmp_path):
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import math_task
from plumbing.graders.maths import _workers
assert not {{"torch", "sympy"}} & set(sys.modules)
print(_workers.ask("1", "2/2", "", 600), flush=True)
_workers.ask("1", {TOWER!r}, "", 600)
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"True\n"
        [worker] = psutil.Process(trainer.pid).children()
        idle = worker.cpu_times().user
        wait_until(lambda: worker.cpu_times().user > idle + 0.3)
        trainer.kill()
    wait_until(lambda: is_gone(worker))
