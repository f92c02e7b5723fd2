"""Write problems that a 135M model can learn in minutes, and demonstrations for its warm start.

    python docs/examples/easy.py TASK FOLDER      # math, code, wordle or wordle-short

FOLDER gets problems.jsonl and demos.jsonl. A demonstration shows only a reply's form: its operator
or its guess is random. easy.sh trains on them, and docs/results.md has the results.
"""

import json
import random
import sys
from importlib import import_module
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from plumbing.graders.puzzles import OPERATIONS
from plumbing.graders.words import secrets

rng = random.Random(0)
STORIES = {
    "+": ["{} has {} pens and buys {} more.", "{} has {} pens and is given {}."],
    "-": ["{} has {} pens and loses {}.", "{} has {} pens and gives away {}."],
    "*": ["{} has {} boxes of {} pens each.", "{} fills {} bags with {} pens each."],
}
ORDERS = {
    "+": ["Return x increased by {}.", "Return the sum of x and {}.", "Add {} to x."],
    "-": ["Return x decreased by {}.", "Return {} less than x.", "Take {} away from x."],
    "*": ["Return x multiplied by {}.", "Return the product of x and {}.", "Scale x by {}."],
}


def math():
    """A calculation is in one problem only, so no training story gives a held-out one away."""
    problems, demos, pairs = [], [], [(a, b) for b in range(2, 10) for a in range(b + 1, 17)]
    for sign, (a, b) in product(STORIES, pairs):
        name, shown = rng.choice(["Ann", "Ben", "Eva", "Max", "Sam"]), rng.choice("+-*")
        stories = [f"{story.format(name, a, b)} How many pens?" for story in STORIES[sign]]
        rng.shuffle(stories)
        answer = str(OPERATIONS[sign](a, b))
        reply = rf"{a} {shown} {b} = \boxed{{{OPERATIONS[shown](a, b)}}}"
        problems.append({"problem": stories[0], "answer": answer})
        demos.append(({"problem": stories[1], "answer": answer}, [reply]))
    return problems, demos


def code():
    rows, inputs = [], [-3, 7, 100]
    for sign, n in product(ORDERS, range(2, 100)):
        outputs = [OPERATIONS[sign](x, n) for x in inputs]
        tests = {"fn_name": "f", "inputs": [[x] for x in inputs], "outputs": outputs}
        for order in ORDERS[sign]:
            reply = f"```python\ndef f(x):\n    return x {rng.choice('+-*')} {n}\n```"
            rows.append(({"problem": order.format(n), "tests": tests}, reply))
    rng.shuffle(rows)
    return [problem for problem, _ in rows[240:]], [(p, [reply]) for p, reply in rows[:240]]


def wordle():
    """Every secret begins with S. The demonstrations are lost games of two random guesses."""
    words, demos = secrets(), []
    others = [word for word in words if word[0] != "s"]
    for word in rng.sample(others, 240):
        guesses = rng.sample([guess for guess in words if guess != word], 2)
        replies = [f"<guess>[{guess}]</guess>" for guess in guesses]
        demos.append(({"word": word, "max_turns": 2}, replies))
    return [{"word": word} for word in words if word not in others], demos


def wordle_short():
    """Six secrets. A demonstration opens with the first, and then guesses another at random."""
    words, demos = rng.sample(secrets(), 6), []
    opener, *others = words
    for word, second in product(words, others):
        guesses = [opener] if word == opener else [opener, second]
        replies = [f"<guess>[{guess.upper()}]</guess>" for guess in guesses]
        demos.append(({"word": word, "max_turns": 2}, replies))
    return [{"word": word} for word in words], demos


def chat(task, problem, replies):
    """The task's own prompts, with these replies."""
    messages = []
    for turn, reply in enumerate(replies):
        prompt = import_module(f"{task}_task").build_prompt(problem, replies[:turn])
        messages += prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
        messages.append({"role": "assistant", "content": reply})
    return {"messages": messages}


def write(folder, problems, demos):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"problems": problems, "demos": demos}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    sets = {make.__name__: make for make in (math, code, wordle)}
    sets["wordle-short"] = wordle_short
    if len(sys.argv) != 3 or sys.argv[1] not in sets:
        sys.exit(__doc__)
    problems, demos = sets[sys.argv[1]]()
    task = sys.argv[1].removesuffix("-short")
    write(Path(sys.argv[2]), problems, [chat(task, *demo) for demo in demos])
