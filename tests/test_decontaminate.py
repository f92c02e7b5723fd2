from plumbing.data.decontaminate import unlike

BOILERPLATE = "Express your answer as a common fraction in lowest terms, with no spaces."
MARBLES = (
    r"A jar holds $7$ red marbles and $5$ green ones. Two are drawn without replacement. "
    f"What is the probability that their colours differ? {BOILERPLATE}"
)
BENCHMARK = [MARBLES, r"Simplify $\dfrac{18}{24}$."]


def near_duplicates(texts, against):
    problems = [{"problem": text, "place": place} for place, text in enumerate(texts)]
    kept = unlike(problems, [{"problem": text} for text in against])
    return set(range(len(texts))) - {problem["place"] for problem in kept}


def test_a_copy_is_found_whatever_its_case_spacing_and_latex():
    texts = ["Solve $x^2 = 49$.", MARBLES.upper(), r"simplify  \(\frac{18}{24}\)"]
    assert near_duplicates(texts, BENCHMARK) == {1, 2}


def test_a_light_edit_is_found():
    assert near_duplicates([MARBLES.replace("7", "9").replace("green", "blue")], BENCHMARK) == {0}


def test_a_copy_inside_a_longer_text_is_found():
    wrapped = f"Here is a question from last year's county contest, for practice. {MARBLES} Enjoy!"
    assert near_duplicates([wrapped], BENCHMARK) == {0}


def test_shared_boilerplate_is_not_a_duplicate():
    assert near_duplicates([f"What is half of one third? {BOILERPLATE}"], BENCHMARK) == set()


def test_other_scripts_are_compared_too():
    assert near_duplicates(["求三角形的面积", "解下列方程"], ["求三角形的面积。"]) == {0}


def test_nothing_matches_nothing():
    assert near_duplicates(["", "?"], ["", "!"]) == set()
    assert near_duplicates([MARBLES], []) == set()
    assert near_duplicates([], BENCHMARK) == set()
