def build_prompt(problem, replies=()):
    question = f"Spell {problem['word']} backwards. Reply with that alone."
    return [{"role": "user", "content": question}]


def reward(problem, replies):
    wanted, given = problem["word"][::-1], replies[-1].strip().lower()
    letters = sum(a == b for a, b in zip(wanted, given)) / len(wanted)
    return {"correct": float(given == wanted), "letters": 0.5 * letters}
