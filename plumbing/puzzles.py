"""Countdown puzzles: two generators, an exact solver, and the 300 kept back for evaluation."""

import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations, islice, zip_longest
from typing import Any

Puzzle = dict[str, Any]  # {"nums": [44, 19, 35], "target": 98}
Value = int | Fraction

TABLE_PER_KIND = 150
TABLE_MIN_PUZZLES = 2_000  # a smaller source cannot spare 300
TABLE_MAX_SEARCHED = 10_000  # bounds the work on a source that lacks one of the kinds


def identity(puzzle: Puzzle) -> tuple[int, ...]:
    """The order of the numbers does not make another puzzle."""
    return (*sorted(puzzle["nums"]), puzzle["target"])


def easy_puzzles() -> list[Puzzle]:
    """Two numbers and one operator, for a model too small for the real game."""
    return [
        {"nums": [a, b], "target": target}
        for a in range(2, 13)
        for b in range(2, a)
        for target in (a + b, a - b, a * b)
    ]


def random_puzzles(count: int = 20_000) -> list[Puzzle]:
    """Distinct solvable puzzles, the same on every call, with three and four numbers in turn."""
    rng = random.Random(0)
    found: dict[tuple[int, ...], Puzzle] = {}
    while len(found) < count:
        nums = [1 + int(99 * rng.random()) for _ in range(3 + len(found) % 2)]
        top, bottom = _random_fraction(nums, rng)
        if top % bottom == 0 and 10 <= top // bottom <= 100:
            rng.shuffle(nums)
            puzzle = {"nums": nums, "target": top // bottom}
            found.setdefault(identity(puzzle), puzzle)
    return list(found.values())


def _random_fraction(nums: list[int], rng: random.Random) -> tuple[int, int]:
    """Combine the numbers from left to right. Plain integers are far quicker than Fraction."""
    top, bottom = nums[0], 1
    for number in nums[1:]:
        draw = rng.random()
        if draw < 0.25:
            top += number * bottom
        elif draw < 0.5:
            top = abs(top - number * bottom)
        elif draw < 0.75:
            top *= number
        else:
            bottom *= number
    return top, bottom


def solve(nums: Sequence[int], target: int, operators: str = "+-*/") -> str | None:
    """An expression that uses each number once and equals the target exactly, if there is one."""

    def expressions(part: tuple[int, ...]) -> Iterator[tuple[Value, str]]:
        if len(part) == 1:
            yield part[0], str(part[0])
        for left, right in _splits(part):
            for a, a_text in reachable(left).items():
                for b, b_text in reachable(right).items():
                    yield from _join(a, a_text, b, b_text, operators)

    @cache
    def reachable(part: tuple[int, ...]) -> dict[Value, str]:
        return dict(expressions(part))

    for value, text in expressions(tuple(nums)):
        if value == target:
            return text.removeprefix("(").removesuffix(")")
    return None


def _splits(nums: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each way to deal the numbers into two piles, with the first number always on the right."""
    for size in range(1, len(nums)):
        for left in combinations(range(1, len(nums)), size):
            right = (number for index, number in enumerate(nums) if index not in left)
            yield tuple(nums[index] for index in left), tuple(right)


def _join(
    a: Value, a_text: str, b: Value, b_text: str, operators: str
) -> Iterator[tuple[Value, str]]:
    if "+" in operators:
        yield a + b, f"({a_text} + {b_text})"
    if "-" in operators:
        yield a - b, f"({a_text} - {b_text})"
        yield b - a, f"({b_text} - {a_text})"
    if "*" in operators:
        yield a * b, f"({a_text} * {b_text})"
    if "/" in operators and b:
        yield Fraction(a, b), f"({a_text} / {b_text})"
    if "/" in operators and a:
        yield Fraction(b, a), f"({b_text} / {a_text})"


def table(problems: Iterable[Puzzle]) -> list[Puzzle]:
    """The first 150 puzzles that + and - solve, and the first 150 that need * or /.

    They gain the columns `kind` and `count`, and the four cells take turns, so that a prefix
    covers them evenly. A source that is too small, or is short of either kind, has no table.
    """
    candidates = list(islice(_distinct_of_three_or_four(problems), TABLE_MAX_SEARCHED))
    if len(candidates) < TABLE_MIN_PUZZLES:
        return []

    missing = {"add/sub": TABLE_PER_KIND, "needs-mult": TABLE_PER_KIND}
    cells: dict[tuple[str, int], list[Puzzle]] = {(kind, n): [] for n in (3, 4) for kind in missing}
    for puzzle in candidates:
        nums, target = puzzle["nums"], puzzle["target"]
        kind = "add/sub" if solve(nums, target, "+-") else "needs-mult"
        if missing[kind] and (kind == "add/sub" or solve(nums, target)):
            missing[kind] -= 1
            cells[kind, len(nums)].append({**puzzle, "kind": kind, "count": len(nums)})
        if not any(missing.values()):
            return [puzzle for turn in zip_longest(*cells.values()) for puzzle in turn if puzzle]
    return []


def _distinct_of_three_or_four(problems: Iterable[Puzzle]) -> Iterator[Puzzle]:
    seen = set()
    for puzzle in problems:
        if len(puzzle["nums"]) in (3, 4) and identity(puzzle) not in seen:
            seen.add(identity(puzzle))
            yield puzzle
