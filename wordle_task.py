"""Wordle: find a five-letter word in six guesses. A task of several turns.

A problem is {"word": "heart"}, plus the trainer's `max_turns`. We keep no state: both functions
replay the game from the model's replies, so any number of games can run at once.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from plumbing.graders import after_thinking
from plumbing.graders.words import is_word
from plumbing.messages import UserError

__all__ = ["LAYOUT", "build_prompt", "reward"]

LAYOUT = "wordle"  # how a dataset's rows become problems: plumbing/data/layouts/wordle.py
EXAMPLE = {"word": "heart"}  # a made-up problem, for the model card

MAX_TURNS = 6
GUESS = re.compile(r"<guess>\s*\[([A-Za-z]{5})\]\s*</guess>")
RULES = """\
Let's play Wordle. Find the secret five-letter English word.
After each guess I will mark its letters:
G: the word has this letter in this place.
Y: the word has this letter in another place.
X: the word does not have this letter, or not as many times as you used it.
Make one guess in each reply, and write it like this: <guess>[SLATE]</guess>"""


@dataclass(frozen=True)
class Turn:
    feedback: str
    marks: str = ""  # such as "XXGYY"; empty if the guess was refused

    @property
    def won(self) -> bool:
        return self.marks == "GGGGG"


def build_prompt(problem: dict, replies: Sequence[str] = ()) -> list[dict[str, str]]:
    """The rules, then feedback on each reply, then [] once the game is won or lost."""
    turns = play(problem, replies)
    left = problem.get("max_turns", MAX_TURNS) - len(turns)
    if turns and (turns[-1].won or left == 0):
        return []

    text = turns[-1].feedback if turns else RULES
    guesses = "guess" if left == 1 else "guesses"
    return [{"role": "user", "content": f"{text}\nYou have {left} {guesses} left."}]


def reward(problem: dict, replies: Sequence[str]) -> dict[str, float]:
    """At most 2.2, for a bare first guess that wins."""
    # Early in training few games are won, and a group that loses every game would tie and teach
    # nothing. The smaller parts rank the losses, and a win still beats any of them.
    turns = play(problem, replies)
    won = any(turn.won for turn in turns)
    accepted = [turn for turn in turns if turn.marks]
    last_marks = accepted[-1].marks if accepted else ""
    formats = [format_score(reply) for reply in replies[: len(turns)]]
    return {
        "correct": float(won),
        "partial": 0.0 if won else 0.2 * last_marks.count("G") + 0.1 * last_marks.count("Y"),
        "length_bonus": 1 / len(turns) if won else 0.0,
        "format": 0.2 * sum(formats) / max(len(formats), 1),
    }


def play(problem: dict, replies: Sequence[str]) -> list[Turn]:
    """One turn for each reply until the game ends. A refused guess costs its turn."""
    word = problem.get("word")
    if not isinstance(word, str) or not re.fullmatch("[A-Za-z]{5}", word.strip()):
        raise UserError(f"A Wordle problem's `word` must be five letters from A to Z: {word!r}.")
    secret = word.strip().upper()

    turns = []
    tried = set()
    for reply in replies[: problem.get("max_turns", MAX_TURNS)]:
        guess = read_guess(reply)
        if guess is None:
            turns.append(Turn("I found no guess. Write five letters as <guess>[SLATE]</guess>."))
        elif guess in tried:
            turns.append(Turn(f"You have already guessed {guess}."))
        elif guess != secret and not is_word(guess):
            turns.append(Turn(f"{guess} is not a word in my dictionary."))
        else:
            tried.add(guess)
            marks = mark(guess, secret)
            turns.append(Turn(f"{' '.join(guess)}\n{' '.join(marks)}", marks))
        if guess == secret:
            break
    return turns


def mark(guess: str, secret: str) -> str:
    """Each letter of the secret marks at most one of the guess: SPEED for ABIDE is XXYXY."""
    # Greens take their letters first. Yellows share what is left, from left to right.
    spare = Counter(wanted for letter, wanted in zip(guess, secret) if letter != wanted)
    marks = ""
    for letter, wanted in zip(guess, secret):
        if letter == wanted:
            marks += "G"
        elif spare[letter] > 0:
            marks += "Y"
            spare[letter] -= 1
        else:
            marks += "X"
    return marks


def read_guess(reply: str) -> str | None:
    """The reply's last guess, in capitals, or None if that is missing or malformed."""
    text = after_thinking(reply)
    found = GUESS.match(text, max(text.rfind("<guess>"), 0))
    return found[1].upper() if found else None


def format_score(reply: str) -> float:
    """1 for a bare guess, 0.8 for one with other text, 0.2 for the tag alone, otherwise 0."""
    if read_guess(reply) is None:
        return 0.2 if "<guess>" in after_thinking(reply) else 0.0
    without_tags = reply.replace("<think>", "").replace("</think>", "")
    return 1.0 if GUESS.fullmatch(without_tags.strip()) else 0.8
