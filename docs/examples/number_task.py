import re


def guess_in(reply):
    numbers = re.findall(r"\b[0-9]{1,3}\b", reply)
    return int(numbers[-1]) if numbers else None


def build_prompt(problem, replies=()):
    guess = guess_in(replies[-1]) if replies else None
    if not replies:
        text = "Guess my number, from 1 to 20. Reply with one number."
    elif guess == problem["secret"]:
        return []
    elif guess is None:
        text = "Reply with one number."
    else:
        text = "Higher." if guess < problem["secret"] else "Lower."
    return [{"role": "user", "content": text}]


def reward(problem, replies):
    won = guess_in(replies[-1]) == problem["secret"]
    named = sum(guess_in(reply) is not None for reply in replies) / len(replies)
    return {"correct": float(won), "format": 0.1 * named, "_turns": len(replies)}
