from types import SimpleNamespace

import pytest

from countdown_task import build_prompt, reward


def score(answer, nums, target):
    return reward(
        {"nums": nums, "target": target}, [f"<think>hm</think>\n<answer>{answer}</answer>"]
    )


@pytest.mark.parametrize(
    ("answer", "nums", "target"),
    [
        ("44 + 19 + 35", [44, 19, 35], 98),
        (" (5 + 5)\n/ 2 ", [5, 5, 2], 5),
        ("8/(3-8/3)", [3, 3, 8, 8], 24),
        ("-3 + 7", [7, 3], 4),
    ],
)
def test_a_true_solution_is_rewarded_in_exact_fractions(answer, nums, target):
    assert score(answer, nums, target) == {"format": 1, "correct": 1}


@pytest.mark.parametrize(
    ("answer", "nums", "target"),
    [
        ("5*2", [5, 5, 2], 10),
        ("5*2*2/2", [5, 2], 10),
        ("7/2", [7, 2], 3),
        ("8/(3-3)+8", [3, 3, 8, 8], 24),
        ("23", [2, 3], 23),
    ],
)
def test_arithmetic_that_misuses_the_numbers_or_misses_the_target_is_wrong(answer, nums, target):
    assert score(answer, nums, target) == {"format": 1, "correct": 0}


@pytest.mark.parametrize(
    "answer",
    ["2**3", "7//2", "9**9**9", "2 * 3 = 6", "two", "", "()", "2(3)", "2 3", "2.0 * 3", "(" * 199],
)
def test_an_answer_that_is_not_arithmetic_gets_half_the_format(answer):
    assert score(answer, [2, 3], 8) == {"format": 0.5, "correct": 0}


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        (" 69 + 69 - 67 = 71 ", True),
        ("69+69-67=71", True),
        ("69 + 69 - 67 = 72", False),
        ("69 + 69 + 67 = 71", False),
        ("69 + 69 + 67 = 205", False),
        ("69 + 69 - 67 = 70 = 71", False),
        ("69 + 69 - 67 = 71 + 1", False),
        ("69 + 69 - 67 =", False),
        ("71 = 71", False),
        ("= 71", False),
    ],
)
def test_an_equals_sign_and_the_target_count_in_a_score_and_not_in_training(answer, is_right):
    problem, reply = (
        {"nums": [67, 69, 69], "target": 71},
        f"<think></think><answer>{answer}</answer>",
    )
    for evaluating in (False, True):
        parts = reward(problem, [reply], SimpleNamespace(evaluating=evaluating))
        assert parts == {"format": 0.5, "correct": is_right and evaluating}


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("<think>maybe <answer>2*3</answer>", 1),
        ("<think>a</think><answer>2*3</answer>\nDone.", 1),
        ("<think>a</think>So: <answer>3 *\n2</answer><answer>2+3</answer>", 1),
        ("<think>a</think><answer>2+3</answer><answer>2*3</answer>", 0),
        ("<think>I will put it in <answer> tags.</think>\n<answer>2*3</answer>", 1),
        ("<think>Perhaps <answer>2*3</answer>. No.</think>\n<answer>2+3</answer>", 0),
        ("<think>Perhaps <answer>2+3</answer>. No.</think>\n<answer>2*3</answer>", 1),
        ("<think><answer>2*3</answer></think>", 0),
        ("<answer>2*3</answer>, I think.</think><answer>2+3</answer>", 0),
        ("<think>a</think><think><answer>2*3</answer></think><answer>2+3</answer>", 0),
        ("<think>a</think><answer>2*3</answer><think>b</think><answer>2+3</answer>", 1),
        ("<think>a</think><answer>2*3</answer><think>b", 1),
        ("<answer>2*3</answer>", 1),
        ("<think>a</think>2*3", 0),
        ("<think>a</think><answer>2*3", 0),
        ("<think>a<answer></think>2*3</answer>", 0),
        ("<think>" + "</think><answer>" * 50_000, 0),
    ],
    ids=lambda value: str(value)[:50],
)
def test_wrong_tags_lose_the_format_and_the_first_answer_after_the_thought_counts(reply, correct):
    assert reward({"nums": [2, 3], "target": 6}, [reply]) == {"format": 0, "correct": correct}


def test_the_prompt_gives_the_puzzle_the_operations_and_the_tags_and_prefills_think():
    question, prefill = build_prompt({"nums": [44, 19, 35], "target": 98})
    assert all(part in question["content"] for part in ("[44, 19, 35]", "98", *"+-*/", "<answer>"))
    assert prefill == {"role": "assistant", "content": "<think>"}
    assert build_prompt({"nums": [1], "target": 1}, ["a reply"]) == []
