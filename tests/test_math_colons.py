"""Times and ratios. Verdicts are model-labelled."""

import random

import pytest
from test_math_task import box, pairs, score

RIGHT = pairs(r"""
    4:30 | 04:30
    4:30 | 4:30 p.m.
    \text{4:30} | 04:30
    4:30 p.m. | 16:30
    16:30 | 4:30 PM
    4:30 p.m. | 4:30pm
    4:30 p.m. | \text{4:30pm}
    4:30 p.m. | 4{:}30\,\text{p.m.}
    4:00 | 4
    4:00 | 4 o'clock
    \text{Monday at 4:30} | \text{monday at 4:30}
    \text{3:4} | 3/4
    3:4 (boys to girls) | 3:4
    3:4 (boys to girls) | 3/4
    3:4 (boys to girls) | 3:4 \text{ (boys to girls)}
    1:50000 | 1:50,000
    1:\sqrt{2} | 1 : \sqrt2
    3:00 PM | 3 \text{ o'clock}
    3 | 3 \text{ o'clock}
    4:30 p.m. | 4:30:00 PM
    00:30 | 12:30 AM
    1:100 | 0.01
""")

WRONG = pairs(r"""
    4:30 | 2/15
    \text{4:30} | 2/15
    4:30 | 16:30
    4:30 | 4
    4:30 | 4:30 or 5:30
    4:30 a.m. | 16:30
    12:30 p.m. | 0:30
    12:30 p.m. | 24:30
    1:05 | 1:5
    1:05 | 0.2
    1:05 | 20\%
    1:00 | 1\%
    4:00 | 4 cm
    4:00 | 4 apples
    4 | 4:01
    4 | 8:02
    2 | 14:00 p.m.
    04:30 | 4:30 PM
    00:30 | 0:30 PM
    4:30 p.m. | 04:30
    7:30 | 19:30 PM
    2:30 | 2:30:00
    3:4 | 3:4 \text{ (losses to wins)}
    3:4 | 6:8
    3:4 | 3:4 cm
    1:2, 3:4 | 1:3, 2:4
    4:30, 5:30 | 2/15, 1/6
    3:4 (boys to girls) | 4:3
    3:4 (boys to girls) | 3:4 (girls to boys)
    1:2:3 | 1/6
    1/6 | 1:2:3
""")


@pytest.mark.parametrize(("gold", "answer"), RIGHT)
def test_another_form_of_a_time_or_ratio_is_rewarded(gold, answer):
    assert score(gold, box(answer)) == 1


@pytest.mark.parametrize(("gold", "answer"), WRONG)
def test_another_time_or_ratio_is_not_rewarded(gold, answer):
    assert score(gold, box(answer)) == 0


@pytest.mark.parametrize(
    ("question", "is_ratio"),
    [
        ("What time does the train leave?", False),
        ("Sam begins at ten and works 15 mins. Give the finish.", False),
        ("The ratio of their speeds is 2:3. At what time does Bo arrive?", False),
        ("The ratio of their speeds is 2:3. When does Bo arrive?", False),
        ("Find the ratio of Ann's time to Bob's.", True),
        ("In triangle ABC, AD:DB = 10:5. Find AD:AB.", True),
        ("When both have left, how do their shares compare? Answer as $a:b$.", True),
    ],
)
def test_the_question_decides_a_reference_that_could_be_either(question, is_ratio):
    assert score("10:15", box(r"\frac{2}{3}"), question) == is_ratio
    assert score(r"\frac{2}{3}", box("10:15"), question) == is_ratio
    assert score("10:15", box("10:15"), question) == 1
    assert score("10:15", box("10:15 AM"), question) == (not is_ratio)


@pytest.mark.parametrize("form", ["{h}:{m:02}pm", "{h}{{:}}{m:02}", "{H}:{m:02}"])
def test_in_each_form_the_same_time_is_rewarded_and_another_never(form):
    rng = random.Random(form)
    for _ in range(10):
        hour, minute = rng.randrange(1, 11), rng.randrange(1, 59)
        gold = f"{hour}:{minute:02} p.m."
        for h, m in [(hour, minute), (hour + 1, minute), (hour, minute + 1), (hour, 0)]:
            answer = form.format(h=h, H=h + 12, m=m)
            assert score(gold, box(answer)) == ((h, m) == (hour, minute)), (gold, answer)
