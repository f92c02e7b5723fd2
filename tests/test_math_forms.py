"""Choices, units, short words, plain text, e-notation and floats. Verdicts are model-labelled."""

import json
import math
import random
from pathlib import Path

import pytest
from test_math_task import box, pairs, score

import countdown_task
import math_task

CASES = Path(__file__).with_name("verdicts.jsonl").read_text(encoding="utf-8").splitlines()

QUESTIONS = [
    "What is 3 times 4? (A) 7 (B) 9 (C) 12 (D) 15",
    "What is 3 times 4?\n\n(A) 7\n(B) 9\n(C) 12\n(D) 15\nChoose one.",
    "What is 3 times 4?\n\nA) 7 B) 9 C) 12 D) 15",
    "Take point A. What is 3 times 4?\nA. 7\nB. 9\nC. 12\nD. 15",
    "What is 3 times 4? a ) 7 , b ) 9 , c ) 12 , d ) 15",
    r"What is $3\cdot4$? $\textbf{(A)}\ 7\qquad\textbf{(B) }9\qquad\textbf{(C)}\ 12\qquad"
    r"\mathrm{(D) \ } 15$",
    "What is 3 times 4? (A) $7$ (B) $9$ (C) $12$ (D) both (A) and (B)",
]

RIGHT_CHOICES = pairs(r"""
    C | \textbf{(C)}\ 12
    C | C: 12
    C | \text{C. 12}
    C | (\text{C})\ 12.0
    C | 12 \text{ (C)}
    C | 12
    C | c
    12 | \text{(C) } 12
    12 | C
    \textbf{(C)}\ 12 | 12
    \textbf{(C)}\ 12 | C
    \textbf{(C)}\ 12 | C) 12
""")

WRONG_CHOICES = pairs(r"""
    C | \text{(B) } 9
    C | \text{(B) } 12
    C | \text{(C) } 9
    C | 9
    C | 3 \times 4
    C | (C) 12 \text{ or } (D) 15
    C | \text{(C) or (D)}
    C | (C), (D)
    C | \text{(C) is wrong}
    12 | \text{(B) } 12
    12 | \text{(C) } 9
    12 | 12 (B)
    12 | B
    \textbf{(C)}\ 12 | B
    \textbf{(C)}\ 12 | 9
    \textbf{(C)}\ 12 | (B) 12
    \textbf{(C)}\ 12 | (C) 9
""")

RIGHT = pairs(r"""
    C | \textbf{(C)}\ 12
    \textbf{(E) }\frac{1}{2} | 0.5
    \textbf{(A)}\ -2 | -2
    \text{(B) Paris} | paris
    \text{(B) Paris} | B
    14 (marbles) | 14
    14 (marbles) | 14 \text{ marbles}
    14 (pieces of candy) | 14 pieces
    1 (apple) | 1 apple
    7 (t-shirts) | 7
    7 (DVDs) | 7
    7 (M&M's) | 7
    7 (fish) | 7
    7 (m) | 7 \text{ meters}
    24 (square feet) | 24 ft^2
    24 (cm^2) | 24
    60 (miles per hour) | 60 mph
    0.25 (dollars) | \$0.25
    1/2 (cup) | 0.5
    2 1/2 (hours) | 2.5
    1,200 (people) | 1200
    20 (%) | 20\%
    20 (percent) | 20
    3:15 (p.m.) | 3:15 \text{ PM}
    5 (°F) | 5 \text{ °F}
    5 (quarters) | 5
    5 | \text{£5}
    5 | USD 5
    18 | 18 eggs
    18 | 18 children
    18 | 18 years old
    18 | 18cm
    18 | 18 km/h
    4\pi | 4\pi cm^2
    4 \text{ cm} | 4 \text{ units}
    25 | 25^\circ\text{C}
    25^\circ | 25°F
    25 \text{ degrees Celsius} | 25℃
    -5 | -5^{\circ} C
    18 | £18
    18 | 18 €
    18 | 18 USD
    -18 | -£18
    1200.5 | \text{€}1,200.50
    \pounds 18 | 18 pounds
    $18 | 18 dollars
    $\$18$ | 18
    \$5 | 5 \text{ dollars per hour}
    No | no
    up | UP
    ab | ba
    pi/2 | \frac{\pi}{2}
    pi | \pi
    -2\pi | -2*pi
    x**2 + 1 | x^2+1
    x**10/2 | \frac{x^{10}}{2}
    (x + 1)**(1/(n + 1)) | (x+1)^{\frac{1}{n+1}}
    2**-3 | 0.125
    -2**2 | -4
    0.001 | 10^-3
    sqrt(1 + sqrt(2))/2 | \frac{\sqrt{1+\sqrt2}}{2}
    2*sin(theta)**2 | 2\sin^2\theta
    exp(-x) | e^{-x}
    abs(x - 1) | \left|x-1\right|
    (-oo, 3] | (-\infty, 3]
    infinity | \infty
    0.5 | 5e-1
    30 | 3e+1
    5E-1 | 0.5
    5e-01 | 0.5
    0.3333333333333333 | \frac{1}{3}
    0.666666666666667 | 2/3
    -1.4142135623730951 | -\sqrt{2}
    0.30000000000000004 | 0.3
    3.3333333333333335e-05 | \frac{1}{30000}
    0.3333333333333333, 2 | 2, \frac13
    1, 2 | 2, 1
    7 | \mathbf{(007)}
    A^{-1} = \frac12 | 0.5
    \begin{pmatrix}1\\2\end{pmatrix} | B^{2} = \begin{pmatrix}1\\2\end{pmatrix}
    3x | g^{\prime\prime}(x) = 3x
    f^{(3)}(x) = 6 | 6
    f^\prime(x) = 2x | f'(x) = x + x
    5! = 120 | 120
    C_8^2 = 28 | 28
    10^3 = 1,000 | 1000
    \sigma^2 = 4 | 4
    \frac{d^2y}{dx^2} = 6x | 6x
    ln|x|/2 | \frac12 \ln|x|
    n = 7 \cdot 4 = 28 \text{ days} | 28
    \log_2\lvert x\rvert/2 | \frac{\log_2|x|}{2}
    \ln|\ln|x||/2 | 0.5\ln|\ln|x||
    \ln 2 \cdot 2^x | 2^x \ln 2
    \sin x/\cos x | \tan x
    \sin \pi/2 | 1
    \sin 30^\circ \cdot 4 | 2
    np.log(2)*np.pi | \pi \ln 2
    math.atan(2)/numpy.sqrt(3) | \frac{\arctan 2}{\sqrt3}
    np.log10(100) | 2
""")

WRONG = pairs(r"""
    C | \text{(B) } 12
    C | \text{(C) is wrong}
    C | C: 12, D: 15
    (A) 0 | (B) 0
    E. coli | E
    A: 5, B: 7 | A
    (A)(B+C) | A
    (A) + 2 | A
    A:B | A
    2 | 2 thousand
    2 | 2 thousand eggs
    2 | 2 dozen eggs
    2 | 2 lakhs
    2 | 2 twelfths
    2 | 2 k
    2 | 2 xy
    2 | 2 m
    2 | 2 sec x
    2 | 2 quarters
    2 | 2 cubed eggs
    0 | (A) 0 (B) 5
    2 | 2 x cm
    2 | 2 k dollars
    2 | 2 xy apples
    2 | 2 mil dollars
    2 | 2 abc
    2 | 2 (abc)
    2 | 2 (x)
    2 | 2 (x-y)
    2 | 2 pi
    2 | 2 cos x
    2 | 2 times x
    2 | 2 times three
    2 | 2 squared
    2 | 2 percent
    2 | 2 eggs or more
    2 | 2 eggs or 3 eggs
    2 | 2 eggs 3 hens
    2 | 2 (or 3)
    2 | 2 degrees below zero
    2 | £2 million
    2 | £2k
    23 | 2£3
    2 (thousand) | 2
    5 (boys) | 5 girls
    5 (cups) | 5 gallons
    5 (cm) | 5 \text{ m}
    5 (square feet) | 5 feet
    60 (miles) | 60 mph
    3:15 (p.m.) | 3:15 \text{ AM}
    25^\circ C | 25^\circ F
    \$18 | £18
    \$18 | 18 \text{ cents}
    no | on
    No | on
    ab | AB
    pi | ip
    x**2 | 2x
    x**23 | 3x^2
    2**3**2 | 64
    x**1/2 | \sqrt{x}
    sin(x) | nis(x)
    2e-1 | 0.2
    0.3333333333333333 | 0.33
    0.3333333333333333 | 0.33333333333
    0.3333333333333333 | 0.3333333333333334
    0.3333333333333333 | -\frac13
    0.33333333 | \frac13
    \frac13 | 0.3333333333333333
    1234567890123456.5 | 1234567890123457
    1, 2 | 1
    1, 2 | 1 \le x \le 2
    1, 2 | [1, 2]
    5 | x^{-1} = 5
    f^{-1}(x) = 2x | f(x) = 2x
    f^{\prime}(x) = 2x | f^{\prime\prime}(x) = 2x
    5! = 120 | 5
    5 = 2x + y | 2x + y
    \sin|x|/2 | \sin\frac{|x|}{2}
    \ln|x| \cdot 2 | \ln|2x|
    \ln{x}/3 | \ln\frac{x}{3}
    \ln 2/2 | 0
    \ln|x|^2/3 | \ln\frac{x^2}{3}
    \sin x \cdot \cos x | \sin(x \cos x)
    np.log(100) | 2
""")


@pytest.mark.parametrize("case", list(map(json.loads, CASES)), ids=lambda case: case["kind"])
def test_a_known_case_gets_its_verdict(case):
    task = {"math": math_task, "countdown": countdown_task}[case["task"]]
    assert task.reward(case["problem"], [case["reply"]])["correct"] == case["correct"]


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_choice_is_rewarded_when_all_that_it_gives_is_right(question):
    assert [pair for pair in RIGHT_CHOICES if not score(pair[0], box(pair[1]), question)] == []
    assert [pair for pair in WRONG_CHOICES if score(pair[0], box(pair[1]), question)] == []


@pytest.mark.parametrize(
    "question",
    [
        "Which? (A) d (B) a (C) b (D) c",
        "a) 1\nb) 2\nc) 3\nd) 4\ne) 5\nA. $d$\nB. a and b\nC. b\nD. c",
    ],
)
def test_among_options_that_are_small_letters_d_is_not_the_label(question):
    answers = ["D", "c", r"\text{(D) c}", "d", r"\text{d}", "(d)", "C"]
    assert [score("D", box(answer), question) for answer in answers] == [1, 1, 1, 0, 0, 0, 0]
    assert [score("c", box(answer), question) for answer in answers] == [1, 1, 1, 0, 0, 0, 0]


def test_a_sums_result_is_no_answer_when_the_question_gives_it():
    assert score("(3+3)*4 = 24", box("24"), "Make 24 from 3, 3 and 4.") == 0


def test_an_options_text_counts_as_written_so_that_repeating_the_question_earns_nothing():
    question = "Which equals $(x+1)^2$?\n(A) $x^2+1$\n(B) $x^2+2x+1$\n(C) None of these"
    answers = ["x^2 + 2x + 1", "(B)\\ x^2+2x+1", "(x+1)^2"]
    assert [score("B", box(answer), question) for answer in answers] == [1, 1, 0]
    assert score("C", box(r"\text{(C) None of these}"), question) == 1


@pytest.mark.parametrize(("gold", "answer"), RIGHT)
def test_another_form_of_the_answer_is_rewarded(gold, answer):
    assert score(gold, box(answer)) == 1


@pytest.mark.parametrize(("gold", "answer"), WRONG)
def test_a_near_miss_is_not_rewarded(gold, answer):
    assert score(gold, box(answer)) == 0


# Each is a reference and an answer, with N for the number in both.
FORMS = pairs(r"""
    N (apples) | N
    N (square feet) | N \text{ ft}^2
    N | N eggs
    N | Ncm
    N | £N
    N | N €
    N | -(-N)^\circ\text{C}
    N | \textbf{(B)}\ N
    \textbf{(B)}\ N | N
    pi/N | \frac{\pi}{N}
    -N\pi | -N*pi
    x**N + 1 | x^{N} + 1
    \sqrt{N} | sqrt(N)
    \frac{N}{10} | Ne-1
    N0 | Ne+1
    \text{4:N p.m.} | 4:N PM
    N (hours) | N:00
    N:7 (boys to girls) | \frac{N}{7}
    2:3:N | 2 : 3 : N
""")


@pytest.mark.parametrize(("gold", "answer"), FORMS)
def test_in_each_form_the_same_number_is_rewarded_and_another_never(gold, answer):
    rng = random.Random(gold + answer)
    for _ in range(4):
        number = rng.randrange(2, 100)
        others = [number + 1, number * 10, rng.randrange(100, 200)]
        for given in [number, *others]:
            reward = score(gold.replace("N", str(number)), box(answer.replace("N", str(given))))
            assert reward == (given == number), (number, given)


def test_of_all_the_letters_and_texts_only_the_right_pair_is_rewarded():
    rng = random.Random(0)
    for form in [r"\textbf{(L)}\ N", "L: N", r"\text{L) N}", "L. N"]:
        options = dict(zip("ABCD", map(str, rng.sample(range(50), 4))))
        question = "Which? " + " ".join(f"({letter}) {text}" for letter, text in options.items())
        right = rng.choice("ABCD")
        for gold in (right, options[right], f"({right}) {options[right]}"):
            for letter in options:
                for text in options.values():
                    answer = form.replace("L", letter).replace("N", text)
                    is_right = letter == right and text == options[right]
                    assert score(gold, box(answer), question) == is_right, (gold, answer)


def test_a_short_word_is_only_itself_in_either_case():
    words = ["no", "on", "up", "so", "it", "go"]
    for gold in words:
        for answer in [*words, gold[::-1]]:
            assert score(gold.title(), box(answer)) == (answer == gold), (gold, answer)


def test_a_float_stands_for_its_exact_number_and_not_for_a_neighbour():
    rng = random.Random(0)
    for _ in range(10):
        top, bottom = rng.randrange(1, 7), rng.choice([7, 11, 13, 17])
        assert score(top / bottom, box(f"{top}/{bottom}")) == 1
        assert score(top / bottom, box(f"{top}/{bottom} + 10^{{-12}}")) == 0
        assert score(top / bottom, box(f"{top / bottom:.{rng.randrange(2, 12)}f}")) == 0
        assert score(math.sqrt(bottom), box(rf"\sqrt{{{bottom}}}")) == 1
        assert score(math.sqrt(bottom), box(rf"\sqrt{{{bottom + 1}}}")) == 0


@pytest.mark.parametrize("answer", ["x != 3", "x!=3", "f(2)!=3", "x_1!=3", "x =/= 3", "x /= 3"])
def test_not_equal_names_no_value(answer):
    assert score("3", box(answer)) == 0


def test_not_equal_is_told_from_a_factorial():
    assert score(r"x \neq 3", box("x != 3")) == 1
    assert score("5!=120", box("120")) == score("120", box("n! = 120")) == 1


@pytest.mark.parametrize(
    "question, base",
    [
        ("Find it.", 10),
        ("Write 8 in base 8.", 8),
        ("Write 8 in base-eight.", 8),
        ("Write 2 in binary.", 2),
        ("Convert 1010 in base 2 to base $10$.", 10),
    ],
)
def test_an_answer_may_add_only_the_base_that_is_asked_for(question, base):
    for given in (2, 8, 10):
        assert score("10", box(f"10_{{{given}}}"), question) == (given == base)
