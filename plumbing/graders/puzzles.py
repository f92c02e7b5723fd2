"""Countdown puzzles: two generators and an exact solver."""

import operator
import random
from collections.abc import Sequence
from fractions import Fraction
from itertools import permutations, product

from plumbing.training.protocols import Problem as Puzzle  # {"nums": [44, 19, 35], "target": 98}

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def identity(puzzle: Puzzle) -> tuple[int, ...]:
    """The order of the numbers does not make another puzzle."""
    return (*sorted(puzzle["nums"]), puzzle["target"])


def easy_puzzles() -> list[Puzzle]:
    """Two numbers and one operator, for a model too small for the real game."""
    puzzles = []
    for a in range(2, 16):
        for b in range(2, a):
            puzzles += [{"nums": [a, b], "target": target} for target in (a + b, a - b, a * b)]
    return puzzles


def random_puzzles(count: int = 20_000) -> list[Puzzle]:
    """Distinct solvable puzzles, the same on every call, with three and four numbers in turn."""
    rng = random.Random(0)
    found: dict[tuple[int, ...], Puzzle] = {}
    while len(found) < count:
        target = 10 + int(91 * rng.random())
        nums = _take_apart(target, 3 + len(found) % 2, rng)
        if 1 <= nums[-1] <= 99:
            nums.sort(key=lambda _: rng.random())
            puzzle = {"nums": nums, "target": target}
            found.setdefault(identity(puzzle), puzzle)
    return list(found.values())


def _take_apart(value: int, size: int, rng: random.Random) -> list[int]:
    """Undo random operations, starting from the target. What is left is the last number.

    The odds make about half of the puzzles need * or /, as on the hub. Only rng.random() is
    used, since Python may change how its other methods draw.
    """
    nums = []
    for _ in range(size - 1):
        operation, draw = rng.random(), rng.random()
        if operation < 0.7:
            number = 1 + int(99 * draw)
            value = abs(value - number) if operation < 0.35 else value + number
        elif operation < 0.85:
            divisors = [n for n in range(2, 100) if value % n == 0] or [1]
            number = divisors[int(len(divisors) * draw)]
            value //= number
        else:
            number = 2 + int(11 * draw)
            value *= number
        nums.append(number)
    return [*nums, value]


def solve(nums: Sequence[int | Fraction], target: int, operators: str = "+-*/") -> bool:
    """Whether some expression uses each number once and equals the target exactly."""
    if len(nums) == 1:
        return nums[0] == target
    for (i, j), sign in product(permutations(range(len(nums)), 2), operators):
        if (i < j or sign in "-/") and (nums[j] or sign != "/"):
            rest = [number for k, number in enumerate(nums) if k not in (i, j)]
            operation = Fraction if sign == "/" else OPERATIONS[sign]
            if solve([operation(nums[i], nums[j]), *rest], target, operators):
                return True
    return False
