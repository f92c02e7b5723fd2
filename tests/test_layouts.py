import json

import pytest

import math_task
from plumbing.data.layouts import code_row, countdown_row, math_row, wordle_row
from plumbing.messages import UnusableRow

DAPO_PROMPT = (
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer (without quotes) where $Answer is the answer to the problem.\n\n"
    'Why?\n\nRemember to put your answer on its own line after "Answer:".'
)


def chat(text, role="user"):
    return [{"role": role, "content": text}]


@pytest.mark.parametrize("nums", [[4, 19], [4.0, "19"], "[4, 19]", "4 19", "(4;19)", "['4','19']"])
def test_countdown_numbers_are_read_however_they_are_written(nums):
    problem = countdown_row({"nums": nums, "target": "23.0", "from": "me", "notes": "x" * 200})
    assert problem == {"nums": [4, 19], "target": 23, "kind": "add/sub", "count": 2, "from": "me"}


@pytest.mark.parametrize(
    ("nums", "target"),
    [([1, 2.5], 3), ([1, True], 2), ([1], 1), (None, 1), ([1, 2], None), ([1, 2], "1.000")],
)
def test_countdown_row_without_whole_numbers_is_unusable(nums, target):
    with pytest.raises(UnusableRow):
        countdown_row({"nums": nums, "target": target})


def test_wordle_word_is_five_lower_case_letters():
    assert wordle_row({"word": " HEART "}) == {"word": "heart"}
    for word in ["hearts", "café!", None]:
        with pytest.raises(UnusableRow):
            wordle_row({"word": word})


def test_code_row_keeps_its_tests():
    row = {"problem": "Echo.", "tests": {"inputs": ["1"], "outputs": ["1"]}}
    assert code_row(row) == row


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"prompt": "Why?", "verification_info": '{"ground_truth": 0}'}, "0"),
        ({"prompt": "Why?", "verification_info": '{"ground_truth": ["a", "b"]}'}, ["a", "b"]),
        ({"problem": "Why?", "answer": '["1/2", "0.5"]'}, ["1/2", "0.5"]),
        ({"problem": "Why?", "answer": "[1, 2]"}, "[1, 2]"),
        ({"problem": "Why?", "answer": r"\boxed{\frac{1}{2}}"}, r"\frac{1}{2}"),
        ({"problem": "Why?", "answer": r"\boxed{1}+\frac{1}{2}"}, r"\boxed{1}+\frac{1}{2}"),
        ({"problem": "Why?", "answer": 1e-5}, "0.00001"),
        ({"problem": "Why?", "answer": "007"}, "007"),
        ({"problem": "Why?", "ground_truth": [1, 2.5]}, "[1, 2.5]"),
        ({"problem": "Why?", "answer": [7]}, "7"),
        ({"problem": "Why?", "answer": "no solution"}, "no solution"),
        ({"problem": "Why?", "answer": r"Six sevens make $\boxed{42}$, so we are done."}, "42"),
        ({"problem": "3b", "question": "Why?", "answer": 2}, "2"),
        ({"problem": "Problem 12", "prompt": "Why?", "answer": 2}, "2"),
        ({"prompt": chat("Why?"), "solution": r"$\frac{1}{2}$"}, r"\frac{1}{2}"),
        ({"messages": chat("Why?"), "solution": "<answer> 42 </answer>"}, "42"),
        ({"messages": [*chat("Why?"), *chat("It is 5.", "assistant")], "ground_truth": "5"}, "5"),
        ({"problem": "Why?", "solution": r"So $x \equiv \boxed{\{2\}} \pmod 4$."}, r"\{2\}"),
        ({"problem": "Why?", "solution": "#### Step 1\nWe get \\boxed{9}."}, "9"),
        ({"question": "Why?", "solution": ["So."], "final_answer": ["$1$, $2$"]}, "1, 2"),
        ({"question": "Why?", "context": None, "final_answer": ["$x$", r"$\$5$"]}, r"x, \$5"),
        ({"question": "Why?", "answer": "So, 3.\n#### -1,450,000"}, "-1450000"),
        (
            {
                "prompt": [{"role": "user", "content": DAPO_PROMPT}],
                "reward_model": {"ground_truth": "-3", "style": "rule"},
                "extra_info": {"index": "a"},
            },
            "-3",
        ),
    ],
)
def test_math_layouts_give_the_bare_problem_and_answer(row, answer):
    assert math_row(row) == {"problem": "Why?", "answer": answer}


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        ({"answer": "proof", "solution": r"\boxed{1}"}, "placeholder"),
        ({"answer": "notfound"}, "placeholder"),
        ({"solution": r"That ends it. $\boxed{\text{Proof}}$"}, "placeholder"),
        ({"solution": "Both sides are even, so 2 divides them."}, "no single boxed answer"),
        ({"solution": r"The roots are $\boxed{1}$ and $\boxed{2}$."}, "no single boxed answer"),
    ],
)
def test_row_with_nothing_to_check_a_reply_against_is_dropped(gold, reason):
    with pytest.raises(UnusableRow, match=reason):
        math_row({"problem": "Why?"} | gold)


@pytest.mark.parametrize(
    "text, is_question",
    [("Factor 91", True), ("Differentiate sin(x)", True), ("Problem 12", False), ("3(a)", False)],
)
def test_a_short_question_is_not_taken_for_a_number(text, is_question):
    problem = math_row({"problem": text, "prompt": "What is 1 + 1?", "answer": "2"})
    assert (problem["problem"] == text) == is_question


@pytest.mark.parametrize("text", ["17-9", "2.5-1", "9-(4-1)", "-3-4"])
def test_a_subtraction_that_may_be_a_number_is_not_guessed_at(text):
    row = {"problem": text, "answer": "8"}
    with pytest.raises(UnusableRow, match="a subtraction or a question's number"):
        math_row(row | {"prompt": "Compute this."})
    assert math_row(row)["problem"] == text
    assert math_row(row | {"prompt": f"What is {text}?"})["problem"] == f"What is {text}?"
    assert math_row(row | {"prompt": "Compute this."}, released=True)["problem"] == text


@pytest.mark.parametrize("number", ["2024-I-1", "Exercise 3-12", "3.12"])
def test_a_number_that_is_no_subtraction_gives_way_to_the_question(number):
    assert math_row({"problem": number, "question": "Why?", "answer": "8"})["problem"] == "Why?"


def test_list_of_numbers_is_one_answer():
    problem = math_row({"problem": "Give the point (x, y).", "answer": [3, 4]})
    replies = [rf"\boxed{{{answer}}}" for answer in ("(3,4)", "3", "4", "(4,3)")]
    assert [math_task.reward(problem, [reply])["correct"] for reply in replies] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "request_",
    [
        'Let\'s think step by step and output the final answer after "####".',
        "Please put your answer in <answer> </answer> tags, e.g.<answer> 1 </answer>.",
        'End your reply with "Answer: " and the number.',
    ],
)
def test_prompt_asks_for_one_answer_format(request_):
    question = "Write 2.5 as a fraction. What is its numerator?"
    prompt = [*chat(f"Be brief. {request_}", "system"), *chat(f"{question} {request_}")]
    problem = math_row({"prompt": prompt, "reward_model": {"ground_truth": "5"}})
    assert problem == {"problem": question, "answer": "5", "system": "Be brief."}


def test_request_that_cannot_be_cut_from_the_question_drops_the_row():
    with pytest.raises(UnusableRow, match="another answer format"):
        math_row({"problem": "Give 2 + 2 as an answer after ####.", "answer": "4"})


def test_olympiadbench_question_keeps_its_context():
    row = {"context": "Let $n$ be 3.", "question": "Find $2n$.", "final_answer": ["6"]}
    assert math_row(row) == {"problem": "Let $n$ be 3.\n\nFind $2n$.", "answer": "6"}


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "1", "question": "Why?", "answer": "proof"},
        {"problem": 'Why? Put the answer after "####".', "answer": r"So \boxed{1}."},
        {"problem": "Why is $\tan x$?", "answer": ["1", "2"]},
    ],
)
def test_released_run_reads_a_row_as_it_did(row):
    assert math_row(row, released=True) == {k: row[k] for k in ("problem", "answer")}


@pytest.mark.parametrize("info", [None, "{", '{"ground_truth": null}', "[]"])
def test_unreadable_verification_info_is_no_answer(info):
    with pytest.raises(UnusableRow, match="no answer"):
        math_row({"prompt": "Why?", "verification_info": info})


@pytest.mark.parametrize(("padded", "answer"), [("025", "25"), ("000", "0"), ("100", "100")])
def test_aime_answers_lose_their_padding(padded, answer):
    row = {"problem": "Why?", "answer": padded, "url": "u", "year": "2024"}
    assert math_row(row)["answer"] == answer


def test_lost_backslashes_are_mended_and_real_tabs_kept():
    row = {"problem": "$\frac12 \times \tfrac13$\n\treturn x", "answer": "\frac16"}
    mended = {"problem": "$\\frac12 \\times \\tfrac13$\n\treturn x", "answer": "\\frac16"}
    assert math_row(row) == mended


@pytest.mark.parametrize("command", ["tan", "rho", "tau", "neq", "forall", "textbf", "rfloor"])
def test_command_that_json_read_as_an_escape_gets_its_backslash_back(command):
    text = json.loads(f'"$\\{command} x$"')
    assert math_row({"problem": text, "answer": "1"})["problem"] == f"$\\{command} x$"


def test_real_tabs_and_line_breaks_before_words_stay():
    text = "Solve the\nequation\tand\n\to = (0, 0);"
    assert math_row({"problem": text, "answer": "1"})["problem"] == text


@pytest.mark.parametrize(("level", "number"), [("Level 3", 3), (3, 3), ("Level ?", None)])
def test_math_keeps_labels_and_leaves_solutions(level, number):
    kept = {"problem": "Why?", "answer": "1", "type": "Algebra", "unique_id": 0}
    row = kept | {"level": level, "solution": "Because.", "essay": "long " * 50}
    assert math_row(row) == kept | {"level": number, "subject": "Algebra"}
