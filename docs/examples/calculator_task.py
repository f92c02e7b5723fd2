"""Long multiplication with a calculator, for a model that writes <tool_call>, as Qwen's do.

Its chat template must take tools, as Qwen2.5-Instruct's does: one that would leave them out is
refused. In a prompt, an earlier `assistant` message may have `tool_calls` and no content.

Give this file as --task and as --data, with `--stop "</tool_call>" --max-turns 3`.
"""

import json
import operator
import random
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
ARGUMENTS = {"a": {"type": "number"}, "op": {"enum": list(OPERATIONS)}, "b": {"type": "number"}}
CALCULATOR = {
    "name": "calculate",
    "description": "Compute a op b.",
    "parameters": {"type": "object", "properties": ARGUMENTS, "required": list(ARGUMENTS)},
}


def problems():
    rng = random.Random(0)
    return [{"a": rng.randrange(1000, 9999), "b": rng.randrange(1000, 9999)} for _ in range(1000)]


def calculate(call):
    """The model's text is read as data, and never run. Its mistakes go back to it as text."""
    try:
        given = json.loads(call)["arguments"]
        return f"{OPERATIONS[given['op']](float(given['a']), float(given['b'])):.15g}"
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        return f"Error: {error!r}"


def build_prompt(problem, replies=()):
    if not replies:
        question = f"What is {problem['a']} * {problem['b']}? End your reply with the number."
        tools = [{"type": "function", "function": CALCULATOR}]
        return [{"role": "user", "content": question, "tools": tools}]
    call = re.search(r"<tool_call>(.*)</tool_call>$", replies[-1], re.DOTALL)
    return [{"role": "tool", "content": calculate(call[1])}] if call else []


def reward(problem, replies):
    numbers = re.findall(r"[0-9]+(?:\.[0-9]+)?", replies[-1].replace(",", ""))
    right = numbers[-1:] == [str(problem["a"] * problem["b"])] and "<tool_call>" not in replies[-1]
    return {"correct": float(right), "_calls": len(replies) - 1}
