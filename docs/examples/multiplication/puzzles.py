"""Write Countdown puzzles whose two kinds look alike, for study.sh.

    python docs/examples/multiplication/puzzles.py FOLDER

Any three numbers have as many puzzles that need * as puzzles that do not, and every target is
within 20 of the largest number. FOLDER gets problems.jsonl and demos.jsonl, which share no puzzle.
"""

import random
import sys
from itertools import combinations, product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from easy import chat, write

SUMS = ["{a} + {b} + {c}", "{a} - {b} - {c}"]
PRODUCTS = [
    "{a} + {b} * {c}",
    "{a} - {b} * {c}",
    "{b} * {c} - {a}",
    "{a} * {c} - {b}",
    "{a} * {b} - {c}",
]


def solutions(forms, a, b, c):
    """One expression for each target that these forms reach."""
    found = {}
    for form in forms:
        expression = form.format(a=a, b=b, c=c)
        target = eval(expression)
        if target > 0 and abs(target - a) <= 20:
            found[target] = expression
    return found


def puzzles(rng):
    """Each with a right answer, in random order."""
    found = []
    for a, (c, b) in product(range(10, 41), combinations(range(2, 10), 2)):
        sums, products = solutions(SUMS, a, b, c), solutions(PRODUCTS, a, b, c)
        for target in (a + b + c, a + b - c, a - b + c, a - b - c):
            products.pop(abs(target), None)  # it would not need *
        count = min(len(sums), len(products))
        for kind in (sums, products):
            for target, expression in rng.sample(sorted(kind.items()), count):
                nums = rng.choice([[a, b, c], [c, b, a]])
                found.append(({"nums": nums, "target": target}, expression))
    rng.shuffle(found)
    return found


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    solved = puzzles(random.Random(0))
    demos = []
    for puzzle, expression in solved[::2]:
        demos.append(chat("countdown", puzzle, [f"<think></think><answer>{expression}</answer>"]))
    write(Path(sys.argv[1]), [puzzle for puzzle, _ in solved[1::2]], demos)
