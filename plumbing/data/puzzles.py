"""Countdown puzzles: two generators, an exact solver, and the 300 kept back for evaluation."""

import operator
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice, permutations, product, zip_longest

from plumbing.protocols import Problem as Puzzle  # {"nums": [44, 19, 35], "target": 98}

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
TABLE_PER_KIND = 150
TABLE_MIN_PUZZLES = 2_000  # a smaller source cannot spare 300
TABLE_MAX_SEARCHED = 10_000  # bounds the work on a source that lacks one of the kinds


def identity(puzzle: Puzzle) -> tuple[int, ...]:
    """The order of the numbers does not make another puzzle."""
    return (*sorted(puzzle["nums"]), puzzle["target"])


def is_puzzle(row: Puzzle) -> bool:
    nums = row.get("nums")
    return "target" in row and type(nums) is list and set(map(type, nums)) <= {int}


def easy_puzzles() -> list[Puzzle]:
    """Two numbers and one operator, for a model too small for the real game."""
    pairs = [(a, b) for a in range(2, 16) for b in range(2, a)]
    return [{"nums": [a, b], "target": n} for a, b in pairs for n in (a + b, a - b, a * b)]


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


def solve(nums: Sequence[int], target: int, operators: str = "+-*/") -> str | None:
    """An expression that uses each number once and equals the target exactly, if there is one."""

    def search(terms: list[tuple[Fraction, str]]) -> Iterator[str]:
        if len(terms) == 1 and terms[0][0] == target:
            yield terms[0][1].removeprefix("(").removesuffix(")")
        for (i, j), sign in product(permutations(range(len(terms)), 2), operators):
            (a, left), (b, right) = terms[i], terms[j]
            if (i < j or sign in "-/") and (b or sign != "/"):
                rest = [term for k, term in enumerate(terms) if k not in (i, j)]
                yield from search([(OPERATIONS[sign](a, b), f"({left} {sign} {right})"), *rest])

    return next(search([(Fraction(number), str(number)) for number in nums]), None)


def labelled(puzzle: Puzzle) -> Puzzle:
    """With the table's columns: `kind`, by whether + and - are enough, and `count`."""
    all_minus = -sum(puzzle["nums"])
    sums: set[int] = set()  # with at least one plus
    for number in puzzle["nums"]:  # a plus in place of its minus adds it twice
        sums |= {total + 2 * number for total in (all_minus, *sums)}
    kind = "add/sub" if puzzle["target"] in sums else "needs-mult"
    return puzzle | {"kind": kind, "count": len(puzzle["nums"])}


def table(problems: Iterable[Puzzle]) -> list[Puzzle]:
    """The first 150 puzzles that + and - solve, and the first 150 that need * or /.

    The four cells take turns, so that a prefix covers them evenly. A source that is too small,
    or is short of either kind, has no table.
    """
    distinct: dict[tuple[int, ...], Puzzle] = {}
    for puzzle in problems:
        if len(puzzle["nums"]) in (3, 4) and len(distinct) < TABLE_MAX_SEARCHED:
            distinct.setdefault(identity(puzzle), puzzle)
    marked = list(map(labelled, distinct.values())) if len(distinct) >= TABLE_MIN_PUZZLES else []
    adding = (p for p in marked if p["kind"] == "add/sub")
    multiplying = (p for p in marked if p["kind"] != "add/sub" and solve(p["nums"], p["target"]))
    kinds = [list(islice(found, TABLE_PER_KIND)) for found in (adding, multiplying)]
    cells = [[p for p in kind if p["count"] == count] for count in (3, 4) for kind in kinds]
    chosen = [puzzle for turn in zip_longest(*cells) for puzzle in turn if puzzle]
    return chosen if len(chosen) == 2 * TABLE_PER_KIND else []
