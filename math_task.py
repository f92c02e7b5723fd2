r"""Competition maths: solve a problem and put the answer in \boxed{}.

A problem is {"problem": "What is 2/4 in lowest terms?", "answer": r"\frac{1}{2}"}. The answer is
bare LaTeX, or a list of them of which any counts. A problem may also have a `system` message.
"""

import re
from collections.abc import Sequence

from plumbing.graders import after_thinking
from plumbing.graders.maths import equivalent

__all__ = ["LAYOUT", "build_prompt", "reward"]

LAYOUT = "math"  # how a dataset's rows become problems: plumbing/data/layouts/math.py
EXAMPLE = {"problem": "What is 2/4 in lowest terms?", "answer": "1/2"}  # for the model card

INSTRUCTION = r"Please reason step by step, and put your final answer within \boxed{}."
# A box with something in it. "I put it in \boxed{}" and "the \boxed command" only mention one.
BOX = re.compile(r"\\boxed\s*(?=\{(?![\s.]*\}|\\[lc]?dots\})|-?\d|-?\\[a-z]|[A-Za-z]\$)")


def build_prompt(problem: dict, replies: Sequence[str] = ()) -> list[dict[str, str]]:
    """One question and no second turn."""
    if replies:
        return []
    system = [{"role": "system", "content": problem["system"]}] if problem.get("system") else []
    gap = "\n\n" if problem.get("blank_line", True) else "\n"  # --task-args blank_line=false
    return [*system, {"role": "user", "content": f"{problem['problem']}{gap}{INSTRUCTION}"}]


def reward(problem: dict, replies: Sequence[str]) -> dict[str, float]:
    """1 if the last box holds the answer in any form, so that 0.5 and 1/2 both count."""
    # Only one box counts, and only after the thinking. If every box did, the model would learn
    # to box each number that crossed its mind.
    answer = last_box(after_thinking(replies[-1]))
    if answer is None:
        return {"correct": 0.0, "_timeout": 0.0}

    golds = problem["answer"] if isinstance(problem["answer"], list) else [problem["answer"]]
    question = problem.get("problem", "")
    verdicts = [equivalent(str(gold), answer, question) for gold in golds if gold is not None]
    correct = any(verdicts)
    # A part whose name starts with _ is logged, and is no part of the reward.
    return {"correct": float(correct), "_timeout": float(not correct and None in verdicts)}


def last_box(text: str) -> str | None:
    r"""What the last \boxed{} holds, or None if there is none or it never closes."""
    starts = [box.end() for box in BOX.finditer(text)]
    if not starts:
        return None
    rest = text[starts[-1] :]
    if not rest.startswith("{"):  # $\boxed 7$ runs to the end of its formula or sentence
        return re.split(r"(?<!\\)\$|\\[)\]]|\.\s|\n", rest, maxsplit=1)[0]

    # Braces nest, as in \boxed{\frac{1}{2}}, so we count them. Escaped ones, \{ and \}, are text.
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return rest[1 : token.start()]
    return None
