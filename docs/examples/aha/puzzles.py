"""Three-number Countdown puzzles, and demonstrations of a search that usually gives up at once.

    <think>9 + 4 = 13 then * 2 = 26 vs 7: no
    9 - 4 = 5 then + 2 = 7 vs 7: yes
    </think><answer>(9 - 4) + 2</answer>

A *try* is one such line. There are nine pairs of signs to try. A demonstration starts at a random
one, whatever the target, and goes through the others in turn. So it shows how to calculate, check
and go on, but not which try is worth making, nor that going on pays.
"""

import operator
import random
from itertools import combinations_with_replacement, product

import countdown_task

Puzzle = dict
Chat = list[dict[str, str]]

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
SIGNS = list(product(OPERATIONS, repeat=2))
TARGETS = range(1, 100)
# For the tokenizer. A number is one token, and a verdict is apart from the choice that follows it.
ALONE = r"-?\d+|: (yes|no)\n|<think>"

DEMONSTRATIONS = 24_000
GIVE_UP = 0.85  # the chance of answering with a try that has just failed
PATIENT = 0.1  # the share that never give up. Without them the model cannot write a long reply
DRILLS = 0.25  # the share that only practise the check, to which a search seldom says yes


def calculate(nums: list[int], signs: tuple[str, str]) -> tuple[int, int]:
    """From left to right. -> the value after each sign."""
    middle = OPERATIONS[signs[0]](nums[0], nums[1])
    return middle, OPERATIONS[signs[1]](middle, nums[2])


def split() -> tuple[list[Puzzle], list[Puzzle]]:
    """Half of the puzzles for the trainer, which holds some out, and half to demonstrate."""
    puzzles = []
    for descending in combinations_with_replacement(range(9, 1, -1), 3):
        nums = list(descending)
        values = {calculate(nums, signs)[1] for signs in SIGNS}
        puzzles += [{"nums": nums, "target": target} for target in TARGETS if target in values]
    random.Random(0).shuffle(puzzles)
    puzzles.sort(key=lambda puzzle: puzzle["nums"])  # so that both halves have all the arithmetic
    return puzzles[::2], puzzles[1::2]


def check(value: int, target: int) -> str:
    return f" = {value} vs {target}: {'yes' if value == target else 'no'}\n"


def search(puzzle: Puzzle, give_up: float, rng: random.Random) -> Chat:
    (a, b, c), target, thought = puzzle["nums"], puzzle["target"], ""
    start = rng.randrange(len(SIGNS))
    for first, second in SIGNS[start:] + SIGNS[:start]:
        middle, value = calculate(puzzle["nums"], (first, second))
        thought += f"{a} {first} {b} = {middle} then {second} {c}{check(value, target)}"
        if value == target or rng.random() < give_up:
            break
    reply = f"<think>{thought}</think><answer>({a} {first} {b}) {second} {c}</answer>"
    return [countdown_task.build_prompt(puzzle)[0], {"role": "assistant", "content": reply}]


def drill(rng: random.Random) -> Chat:
    """Checks alone, of which half say yes. The first target is copied from the prompt."""
    targets, reply = rng.sample(TARGETS, 8), ""
    for target in targets:
        reply += check(target if rng.random() < 0.5 else rng.choice(TARGETS), target)
    ask = f"Compare with {targets[0]} first."
    return [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]


def demonstrations(puzzles: list[Puzzle], control: bool, seed: int) -> list[Chat]:
    """In the `control`, none tries twice."""
    rng, chats = random.Random(seed), []
    for _ in range(DEMONSTRATIONS):
        if rng.random() < DRILLS:
            chats.append(drill(rng))
        else:
            give_up = 0.0 if rng.random() < PATIENT else GIVE_UP
            chats.append(search(rng.choice(puzzles), 1.0 if control else give_up, rng))
    return chats
