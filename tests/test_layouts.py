import json

import pytest

import math_task
from plumbing.data import layouts
from plumbing.data.spreadsheets import SheetRow
from plumbing.messages import UnusableRow, UserError

DAPO_PROMPT = (
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer (without quotes) where $Answer is the answer to the problem.\n\n"
    'Why?\n\nRemember to put your answer on its own line after "Answer:".'
)


def problems(rows, name="math"):
    layout = layouts.load(name)
    columns = layout.find_columns(rows)
    return [layout.to_problem(row, columns) for row in rows]


def math_row(row):
    return problems([row])[0]


def countdown_row(row):
    return problems([row], "countdown")[0]


def wordle_row(row):
    return problems([row], "wordle")[0]


def asked(rows):
    return [problem["problem"] for problem in problems(rows)]


def rewards(problem, *answers):
    return [math_task.reward(problem, [rf"\boxed{{{answer}}}"])["correct"] for answer in answers]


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


@pytest.mark.parametrize("text", ["25,100,5", "[25,100,5]", "25, 100, 5"])
def test_commas_that_are_all_alike_part_the_numbers(text):
    assert countdown_row({"nums": text, "target": 5})["nums"] == [25, 100, 5]


@pytest.mark.parametrize(
    "text", ["1,000,25,5", "25,100, 3", "[3, 75,100]", "1,000, 25", "[25 2,500]", "25;1,250"]
)
def test_a_comma_that_may_mark_thousands_is_not_guessed_at(text):
    with pytest.raises(UnusableRow, match="may mark thousands"):
        countdown_row({"nums": text, "target": 5})


@pytest.mark.parametrize(
    ("nums", "target", "reason"),
    [
        ([10**9 + 3**n for n in range(30)], 5, "more than 16 numbers"),
        ("7 " * 17, 5, "more than 16 numbers"),
        ([1, -(10**12)], 5, "more than 12 digits"),
        ([1, 10**5_000], 5, "more than 12 digits"),
        ([1, 2], "9" * 5_000, "more than 12 digits"),
    ],
    ids=["list", "text", "negative", "huge", "huge text"],
)
def test_countdown_row_of_very_many_or_huge_numbers_is_dropped(nums, target, reason):
    with pytest.raises(UnusableRow, match=reason):
        countdown_row({"nums": nums, "target": target})


def test_countdown_row_at_the_limits_is_read():
    nums = [10**12 - 3**n for n in range(16)]
    assert countdown_row({"nums": " ".join(map(str, nums)), "target": 5})["nums"] == nums


def test_wordle_word_is_five_lower_case_letters():
    assert wordle_row({"word": " HEART "}) == {"word": "heart"}
    for word in ["hearts", "café!", None]:
        with pytest.raises(UnusableRow):
            wordle_row({"word": word})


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
        ({"problem": "Why?", "ground_truth": [1, 2.5]}, "1, 2.5"),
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


@pytest.mark.parametrize("text", ["17-9", "2.5-1", "9-(4-1)", "-3-4", "91", "x+2x", "7 * 8"])
def test_a_bare_question_is_not_asked_without_its_instruction(text):
    row = {"problem": text, "answer": "8"}
    assert asked([row]) == [text]
    for instruction in ("Compute this.", "Simplify:", "Evaluate."):
        with pytest.raises(UserError, match="spread over problem, prompt"):
            asked([row | {"prompt": instruction}])


@pytest.mark.parametrize("text", ["1 + 2 = ?", r"\frac{6}{2}"])
def test_a_bare_question_gives_way_to_a_prompt_that_holds_it(text):
    row = {"problem": text, "answer": "3"}
    assert asked([row | {"prompt": chat(text)}]) == [text]
    assert asked([row | {"prompt": f"Compute {text}"}]) == [f"Compute {text}"]


@pytest.mark.parametrize("numbers", [["12", "13"], ["3-1", "3-2"], ["", None]])
def test_a_column_is_numbering_or_question_for_the_whole_file(numbers):
    rows = [
        {"problem": number, "question": text, "answer": "8"}
        for number, text in zip(numbers, ["17-9", "What is twice 4?"])
    ]
    assert asked(rows) == ["17-9", "What is twice 4?"]


@pytest.mark.parametrize(("text", "number"), [("problem", "question"), ("question", "problem")])
def test_either_column_may_be_the_one_that_numbers(text, number):
    texts = ["How many sides has a square?", "What is twice two?"]
    rows = [{text: question, number: n, "answer": 4} for n, question in enumerate(texts, 12)]
    assert asked(rows) == texts


def test_a_short_question_among_worded_ones_stays_the_question():
    texts = ["What is twice 4?", "17-9", "Find half of 16."]
    assert asked([{"problem": t, "prompt": "Be brief.", "answer": "8"} for t in texts]) == texts


@pytest.mark.parametrize("column", ["body", "context", "passage", "story", "problem"])
def test_a_story_is_joined_to_its_question_and_the_working_is_not(column):
    stories = {"Ana has 9 plums and eats 2.": 7.0, "Raj has 8 nuts and eats 5.": 3.0}
    given_away = {"equation": "9 - 2", "formula": "9-2=7", "rationale": "It is 7.", "hint": "7"}
    rows = [
        {column: story, "question": "How many are left?", "answer": answer, **given_away}
        for story, answer in stories.items()
    ]
    assert asked(rows) == [f"{story}\n\nHow many are left?" for story in stories]
    whole = [row | {"question": f"{row[column]} How many?"} for row in rows]
    assert asked(whole) == [row["question"] for row in whole]


PRIMES = ["8", "9", "11", "15"]
LISTED = "Which is prime?\n\n(A) 8\n(B) 9\n(C) 11\n(D) 15"


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": PRIMES, "answer": 2},
        {"choices": str(PRIMES), "answer": "2"},
        {"choices": [8, 9, 11, 15], "answer": "c"},
        {"options": ["A)8", "B)9", "C)11", "D)15"], "correct": "C", "rationale": "C"},
        {"options": PRIMES, "answer": None, "label": "C"},
        {**dict(zip("abcd", PRIMES)), "answer": "(C)"},
        {f"option_{letter}": text for letter, text in zip("abcd", PRIMES)} | {"answer": "C"},
        {"choices": {"text": PRIMES, "label": list("ABCD")}, "answerkey": "C"},
        {"choices": {"text": PRIMES[::-1], "label": list("DCBA")}, "answerkey": "C"},
        {"options": dict(zip("ABCD", PRIMES)) | {"E": None}, "answer": "C"},
        {"options": json.dumps(dict(zip("abcd", PRIMES))), "answer": "c"},
        {"question": LISTED, "choices": PRIMES, "answer": "C"},
    ],
)
def test_options_are_in_the_question_and_the_answer_is_a_letter(columns):
    problem = math_row({"question": "Which is prime?"} | columns)
    assert (problem["problem"], problem["answer"]) == (LISTED, "C")
    assert rewards(problem, "C", "B", "2") == [1, 0, 0]


def test_options_that_are_labelled_by_number_keep_their_numbers():
    row = {"question": "Which?", "choices": {"text": ["8", "1"], "label": ["1", "2"]}, "answer": 2}
    assert math_row(row) == {"problem": "Which?\n\n(1) 8\n(2) 1", "answer": "2"}


def test_options_in_one_text_stay_as_they_are():
    row = {"question": "Which is prime?", "options": "A) 8 B) 9 C) 11", "answer": "C"}
    assert math_row(row) == {"problem": "Which is prime?\n\nA) 8 B) 9 C) 11", "answer": "C"}


@pytest.mark.parametrize(
    ("golds", "answers"),
    [([0, 2], ["A", "C"]), ([2, 4], ["B", "D"]), ([2, 7], [["A", "2"], ["D", "7"]])],
)
def test_the_file_says_whether_a_number_is_an_option_or_its_place(golds, answers):
    rows = [{"question": f"Pick {g}.", "choices": [2, 3, 5, 7], "answer": g} for g in golds]
    assert [problem["answer"] for problem in problems(rows)] == answers
    with pytest.raises(UserError, match="an option's number, or its text"):
        problems([rows[0] | {"answer": 2}])


def test_the_numbers_of_a_sum_are_not_taken_for_options():
    assert asked([{"question": "Add 3 and 4.", "answer": 7, "a": 3, "b": 4}]) == ["Add 3 and 4."]


@pytest.mark.parametrize("options", [["7"], {"right": "7", "wrong": "8"}, [{"text": "7"}] * 2, 4])
def test_a_question_is_not_asked_without_options_that_cannot_be_read(options):
    with pytest.raises(UnusableRow, match="options that are not a list"):
        math_row({"question": "Which is prime?", "options": options, "answer": "A"})


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "system", "value": "Be brief."}, {"from": "user", "value": "Why?"}],
        [
            {"from": "system", "value": "Be brief."},
            {"from": "human", "value": "Why?"},
            {"from": "gpt", "value": "42"},
        ],
        chat([{"type": "text", "text": "Be brief."}], "system")
        + chat([{"type": "text", "text": "Why?", "image": None}]),
    ],
)
@pytest.mark.parametrize("column", ["prompt", "conversations"])
def test_a_chat_is_read_however_its_turns_are_written(column, turns):
    problem = math_row({column: turns, "answer": 42})
    assert problem == {"problem": "Why?", "answer": "42", "system": "Be brief."}


def test_a_question_with_an_image_is_not_asked_without_it():
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "How many?"}]
    with pytest.raises(UnusableRow, match="an image"):
        math_row({"prompt": chat(parts), "answer": 3})


@pytest.mark.parametrize(
    "more", [{"images": [{"path": "a.png"}]}, {"image": "a.png"}, {"problem": "<image>Find x."}]
)
def test_an_image_beside_the_question_drops_the_row(more):
    row = {"problem": "Find x.", "answer": "3", "images": [], "image": None}
    assert asked([row]) == ["Find x."]
    with pytest.raises(UnusableRow, match="an image"):
        math_row(row | more)


@pytest.mark.parametrize("number", ["2024-I-1", "Exercise 3-12", "3.12"])
def test_a_number_that_is_no_subtraction_gives_way_to_the_question(number):
    assert math_row({"problem": number, "question": "Why?", "answer": "8"})["problem"] == "Why?"


def test_list_of_numbers_is_one_answer():
    problem = math_row({"problem": "Give the point (x, y).", "answer": [3, 4]})
    replies = [rf"\boxed{{{answer}}}" for answer in ("(3,4)", "3", "4", "(4,3)")]
    assert [math_task.reward(problem, [reply])["correct"] for reply in replies] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Find all roots of x^2 - 3x + 2.", "1, 2"),
        ("Solve x^2 + 2 = 3x in the interval [0, 5].", "1, 2"),
        ("List the zeros, in any order.", "1, 2"),
        ("Find the range of f.", "[1, 2]"),
        ("Find $x$ and $y$.", "(1, 2)"),
        ("List the roots in increasing order.", "(1, 2)"),
    ],
)
def test_the_question_says_what_a_list_of_numbers_is(question, answer):
    assert math_row({"problem": question, "answer": [1, 2]})["answer"] == answer


def test_roots_are_all_needed_and_are_no_interval():
    problem = math_row({"problem": "Find all roots of x^2 - 3x + 2.", "answer": [1, 2]})
    assert rewards(problem, "1, 2", "2, 1", "1", r"1 \le x \le 2") == [1, 1, 0, 0]


def test_a_float_stands_for_the_exact_number():
    problem = math_row({"problem": "What is 1 divided by 3?", "answer": 1 / 3})
    assert rewards(problem, r"\frac{1}{3}", "0.33") == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "A bag has 3 red and 4 blue balls. Give the number of blue balls in <answer> tags.",
        "A path is 1500 m long. How long is it? Give your answer in km, inside <answer> tags.",
        "Reply in this layout:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>",
        "Give 2 + 2 as an answer after ####.",
    ],
)
def test_a_question_and_a_system_message_stay_whole(text):
    problem = math_row({"prompt": chat(text, "system") + chat(text), "answer": "4"})
    assert problem == {"problem": text, "answer": "4", "system": text}


def test_verls_request_for_another_format_is_removed():
    text = 'Why? Let\'s think step by step and output the final answer after "####".'
    assert asked([{"prompt": chat(text), "reward_model": {"ground_truth": "5"}}]) == ["Why?"]


def test_olympiadbench_question_keeps_its_context():
    row = {"context": "Let $n$ be 3.", "question": "Find $2n$.", "final_answer": ["6"]}
    assert math_row(row) == {"problem": "Let $n$ be 3.\n\nFind $2n$.", "answer": "6"}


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


DATES = ["1/2/2026", "1/2/26 0:00", "2026-01-03 00:00:00", "2026-01-03T00:00:00", "02.01.2026"]
DATES += ["Mar-32", "2-Jan", "02-janv.", "01. Feb", "3-Okt-26", "1月2日"]


@pytest.mark.parametrize("gold", [*DATES, "#N/A", "#DIV/0!", "#NAME?", "#WERT!", "Err:502"])
def test_a_spreadsheets_date_or_error_is_no_answer(gold):
    with pytest.raises(UnusableRow, match="spreadsheet"):
        math_row(SheetRow(problem="Simplify 2/4.", answer=gold))


@pytest.mark.parametrize("gold", ["1/2", "1 1/2", "1.5", "1-2", "2-x", "4-gon", "June 20", "#3"])
def test_an_answer_that_is_only_like_a_date_stays(gold):
    assert math_row(SheetRow(problem="Why?", answer=gold))["answer"] == gold


@pytest.mark.parametrize(
    ("question", "gold"),
    [
        ("What date is a day after 1/1/2026?", "1/2/2026"),
        ("On which day does the trip end?", "2024-03-05"),
        ("She stays a week. When does she leave?", "5-Mar"),
        ("今天是几月几日", "3月5日"),
        ("Give the sides in the form a-b-c.", "10-24-26"),
        ("Halve 1.5.", "1.5/2"),
        ("Give the sides.", "3-4-5"),
        ("Give the sides.", "5-12-13"),
        ("Give the sides.", "30-40-50"),
        ("Write 30 as a product of primes.", "2.3.5"),
    ],
)
def test_a_date_that_is_asked_for_or_that_no_spreadsheet_writes_stays(question, gold):
    row = SheetRow(problem=question, answer=gold)
    assert math_row(row) == row


@pytest.mark.parametrize(
    "wrong",
    [
        {"incorrect_answer_1": "iron", "incorrect_answer_2": "tin"},
        {"distractor1": "iron", "distractor2": "tin"},
        {"incorrect_answers": ["iron", "tin"]},
        {"wrong_a": "iron", "wrong_b": "tin"},
        {"option_1": "iron", "option_2": "argon"},
        {"answer_a": "iron", "answer_b": "argon"},
        {"incorrect": ["iron", "tin"]},
        {"alternatives": ["iron", "argon"]},
    ],
)
def test_options_that_would_not_reach_the_prompt_are_refused(wrong):
    row = {"question": "Which of these is a gas?", "correct_answer": "argon", "is_wrong": 0}
    assert math_row(row | {"incorrect": False, "wrong": 3})["answer"] == "argon"
    with pytest.raises(UserError, match=f"options in {', '.join(wrong)} would not reach"):
        math_row(row | wrong)
    assert math_row(row | wrong | {"options": ["iron", "argon"]})["answer"] == ["B", "argon"]
    assert math_row(row | dict.fromkeys(wrong))["answer"] == "argon"


@pytest.mark.parametrize(
    ("ability", "gold"),
    [
        (None, '{"inputs": ["3 4"], "outputs": ["12"]}'),
        (None, '[{"input": "3 4", "output": "12"}]'),
        (None, '["assert f(3, 4) == 12", "assert f(1, 1) == 1"]'),
        (None, "def check(f):\n    assert f(3, 4) == 12"),
        ("code", "eJxrYJmqyMAAAAxLAXk="),
    ],
)
def test_a_code_row_is_no_math_problem(ability, gold):
    row = {"prompt": chat("Multiply."), "ability": ability, "reward_model": {"ground_truth": gold}}
    with pytest.raises(UnusableRow, match="a code problem"):
        math_row(row)
