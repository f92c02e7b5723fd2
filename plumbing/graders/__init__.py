"""What the tasks' rewards are built on (docs/grading.md)."""


def after_thinking(reply: str) -> str:
    """What follows the last </think>, or nothing if the model is still writing a draft."""
    text = reply.rpartition("</think>")[2]
    return "" if "<think>" in text else text
