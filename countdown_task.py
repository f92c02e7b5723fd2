"""Countdown: reach a target from a few numbers, using each once with + - * and /.

Problems have `nums` and `target`. The reward is `format` (0, 0.5 or 1) plus `correct` (0 or 1).
The format part gives a base model something to climb before it ever finds a right answer.
The two are judged apart: `correct` reads the first <answer> after the thought.
"""

import ast
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

__all__ = ["LAYOUT", "build_prompt", "reward"]

LAYOUT = "countdown"  # how a dataset's rows become problems: plumbing/data/layouts/countdown.py
EXAMPLE = {"nums": [9, 8], "target": 17}  # a made-up problem, for the model card

RULES = (
    "Using each of the numbers {nums} exactly once, write an expression that equals {target}. "
    "You may use +, -, *, / and parentheses. Work it out inside <think> </think> tags, then give "
    "only the expression inside <answer> </answer> tags, like <answer>(1 + 2) / 3</answer>."
)

# A very small model cannot follow rules, but it can follow examples: --task-args examples=true.
SHORT_RULES = "Make the target with +, -, * or /."
EXAMPLES = [
    ("Make 48 from 16 and 3", "<think>48 = 16 * 3</think><answer>16 * 3</answer>"),
    ("Make 23 from 17 and 6", "<think>23 = 17 + 6</think><answer>17 + 6</answer>"),
    ("Make 9 from 16 and 7", "<think>9 = 16 - 7</think><answer>16 - 7</answer>"),
]

OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
TAG = re.compile(r"</?(?:think|answer)>")
WELL_FORMED = re.compile(r"<think>.*</think>\s*<answer>(.*)</answer>", re.DOTALL)
ARITHMETIC = re.compile(r"[0-9+\-*/() ]{1,200}")


def build_prompt(problem: dict[str, Any], replies: Sequence[str] = ()) -> list[dict[str, str]]:
    if replies:
        return []
    prefill = {"role": "assistant", "content": "<think>"}
    if not problem.get("examples", False):
        return [{"role": "user", "content": RULES.format(**problem)}, prefill]

    messages = [{"role": "system", "content": SHORT_RULES}]
    for question, reply in EXAMPLES:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    question = f"Make {problem['target']} from {' and '.join(map(str, problem['nums']))}"
    return [*messages, {"role": "user", "content": question}, prefill]


def reward(problem: dict, replies: Sequence[str], episode: Any = None) -> dict[str, float]:
    reply = replies[-1].strip()
    answer = _first_answer(reply)
    # Training pays only for the bare expression that the prompt asks for. But a score also counts
    # "9 + 8 = 17", or a model would seem to learn arithmetic by learning to leave that off.
    expression, _, result = answer.partition("=")
    if episode and episode.evaluating and result.strip() == str(problem["target"]):
        answer = expression
    return {"format": _format(reply), "correct": float(_solves(problem, answer))}


def _format(reply: str) -> float:
    if len(TAG.findall(reply)) != 4:  # each tag once
        return 0.0
    match = WELL_FORMED.fullmatch(reply)
    if not match:
        return 0.0
    return 0.5 if _parse(match[1]) is None else 1.0


def _first_answer(reply: str) -> str:
    """Drafts in a closed thought do not count, or a right one would reward a wrong final answer."""
    if "</think>" in reply:
        _, *between, last = reply.split("</think>")
        reply = "".join(part.partition("<think>")[0] for part in between) + last
    answer, closed, _ = reply.partition("<answer>")[2].partition("</answer>")
    return answer if closed else ""


def _solves(problem: dict[str, Any], answer: str) -> bool:
    expression = _parse(answer)
    if expression is None:
        return False
    used: list[Any] = [n.value for n in ast.walk(expression) if isinstance(n, ast.Constant)]
    try:
        return sorted(used) == sorted(problem["nums"]) and _value(expression) == problem["target"]
    except ZeroDivisionError:
        return False


def _parse(text: str) -> ast.expr | None:
    """The answer as a tree of whole numbers and the four operations, if that is all it holds."""
    # The characters alone would let in ** and //, and `eval` would spend for ever on 9**9**9.
    text = " ".join(text.split())
    if not ARITHMETIC.fullmatch(text):
        return None
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError:
        return None
    allowed = (ast.BinOp, ast.Constant, ast.UnaryOp, ast.USub, *OPERATIONS)
    return tree if all(isinstance(node, allowed) for node in ast.walk(tree)) else None


def _value(node: Any) -> Fraction:
    """Exact: in floats, 8 / (3 - 8 / 3) falls just short of 24."""
    if isinstance(node, ast.BinOp):
        return OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    if isinstance(node, ast.UnaryOp):
        return -_value(node.operand)
    return Fraction(node.value)
