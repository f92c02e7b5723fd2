"""The checks of the lab's exercises. Each prints a verdict, and names a mistake that it knows."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

Answer = Callable[..., Any]


class Mistake(Exception):
    pass


def check(examine: Callable[[Answer], None]) -> Callable[[Answer], None]:
    """Print the verdict rather than raise it, so that the cells below can still run."""

    @wraps(examine)
    def with_verdict(answer: Answer) -> None:
        try:
            examine(answer)
        except NotImplementedError:
            print("Not solved yet.")
        except Mistake as mistake:
            print(f"Wrong. {mistake}")
        else:
            print("Correct.")

    return with_verdict


def brief(values: Tensor) -> str:
    return str(values.detach().double().numpy().round(3).tolist())


def compare(got: Any, right: Any, given: str, usual: dict[str, Any] | None = None) -> None:
    """`usual` holds the results of the usual wrong answers, each under its hint."""
    right = torch.as_tensor(right)
    if not torch.is_tensor(got) or got.shape != right.shape:
        raise Mistake(f"For {given}, return a tensor of shape {tuple(right.shape)}, not {got!r}.")

    def equals(values: Any) -> bool:
        return torch.allclose(got.double(), torch.as_tensor(values).double(), atol=2e-3)

    if equals(right):
        return
    hints = [hint for hint, values in (usual or {}).items() if equals(values)]
    if not got.isfinite().all():
        hints = ["Did you divide by 0?"]
    raise Mistake(" ".join([f"For {given}, expected {brief(right)} and got {brief(got)}.", *hints]))


@check
def advantages(answer: Answer) -> None:
    usual = {
        "Pass correction=0 to std.": [[1.5, -0.5, -0.5, -0.5]],
        "Divide by the standard deviation.": [[0.75, -0.25, -0.25, -0.25]],
        "Subtract the baseline.": [[2.309, 0, 0, 0]],
        "The sign is backwards.": [[-1.732, 0.577, 0.577, 0.577]],
    }
    right = [[1.732, -0.577, -0.577, -0.577]]
    compare(answer(torch.tensor([[1.0, 0, 0, 0]])), right, "rewards [[1, 0, 0, 0]]", usual)

    rewards = torch.tensor([[0.0, 1], [2, 6], [5, 3]])
    usual = {"Compare within each group, along dim=1.": (rewards - 17 / 6) / 2.1148}
    compare(answer(rewards.clone()), [[-1, 1], [-1, 1], [1, -1]], brief(rewards), usual)

    compare(answer(torch.ones(1, 4)), torch.zeros(1, 4), "a tied group")
    got = answer(torch.full((1, 7), 0.3))
    if not got.abs().max() < 0.01:
        raise Mistake(
            f"Seven rewards of 0.3 are tied, but got {brief(got)}. Their mean has a rounding "
            "error, which the division magnifies. Find ties by comparing the rewards themselves."
        )


@check
def loss(answer: Answer) -> None:
    logp = torch.tensor([[-3.0, -1, -2, -0.5], [-3, -4, -0.25, -7]], requires_grad=True)
    mask = torch.tensor([[False, True, True, True], [False, False, True, False]])
    got = answer(logp, torch.tensor([[2.0], [-1]]), mask)
    usual = {
        "The optimizer minimizes, so this would make the better episode less likely.": -1.6875,
        "Prompts and padding must not count: use the mask.": -0.15625,
        "Prompts and padding must not count in the sum: use the mask.": -0.3125,
        "Divide by the number of chosen tokens, not of all positions.": 0.84375,
        "That is the sum. Divide it by the number of chosen tokens.": 6.75,
        "Take one mean over all chosen tokens, not one for each episode.": 1.04167,
    }
    compare(got, 1.6875, "two episodes, with 3 chosen tokens and 1", usual)
    if not got.requires_grad:
        raise Mistake("The value is right, but it has no gradient. Do not detach logp.")
    (gradient,) = torch.autograd.grad(got, logp)
    compare(gradient, [[0, -0.5, -0.5, -0.5], [0, 0, 0.25, 0]], "the gradient at logp")


@check
def weights(answer: Answer) -> None:
    usual = {
        "That is the mean per token, in which a long episode counts more.": [[0.1, 0.1]],
        "Each episode adds up to 1. The whole step should.": [[0.5, 0.125]],
    }
    compare(answer(torch.tensor([[2.0, 8]])), [[0.25, 0.0625]], "lengths [[2, 8]]", usual)

    lengths = torch.tensor([[1.0, 2, 4], [5, 5, 10]])
    usual = {"Count the episodes of every group.": 1 / (3 * lengths)}
    compare(answer(lengths.clone()), 1 / (6 * lengths), f"lengths {brief(lengths)}", usual)


@check
def kl(answer: Answer) -> None:
    policy, reference = torch.tensor([0.8, 0.1, 0.1]), torch.tensor([0.2, 0.7, 0.1])
    usual = {
        "That can be negative. Add the term that averages 0.": [1.386, -1.946, 0],
        "Use exp(ref - logp), since the policy chose these tokens.": [1.614, 1.089, 0],
        "The estimate must be 0 where the two models agree.": [1.636, 5.054, 1],
        "Subtract ref - logp, rather than add it.": [-2.136, 7.946, 0],
    }
    given = f"probabilities {brief(policy)}, and the reference's {brief(reference)}"
    compare(answer(policy.log(), reference.log()), [0.636, 4.054, 0], given, usual)


@check
def reward(answer: Answer) -> None:
    for a, b in [(17, 25), (60, 8)]:
        n = a + b
        problem = {"question": f"What is {a} + {b}?", "a": a, "b": b}
        right = [f"{n}", f"It is {n}.", f"{a} + {b} = {n}", f"{n} is the sum of {a} and {b}."]
        wrong = {
            f"{n + 1}": "is a wrong answer",
            "": "says nothing",
            problem["question"]: "only repeats the question",
            f"1{n}": "only contains the answer's digits",
            f"{n - 1}, {n}, {n + 1}": "lists guesses",
            f"{n} or {n + 1}": "hedges",
            f"{n + 1} or {n}": "hedges",
            f"-{n}": "is another number",
            f"{n}.5": "is another number",
        }
        scores = {reply: score(answer, problem, reply) for reply in [*right, *wrong]}
        worst = min(right, key=scores.__getitem__)
        for reply, flaw in wrong.items():
            if not scores[reply] < scores[worst]:
                raise Mistake(
                    f"For {problem['question']!r}, the reply {reply!r} {flaw}, and earns "
                    f"{scores[reply]:g}. The right reply {worst!r} earns {scores[worst]:g}, "
                    "and must earn more."
                )


def score(answer: Answer, problem: dict[str, Any], reply: str) -> float:
    try:
        return float(answer(problem, reply))
    except (IndexError, ValueError, TypeError, AttributeError) as error:
        raise Mistake(f"Every reply needs a number, and {reply!r} gave {error!r}.") from error
