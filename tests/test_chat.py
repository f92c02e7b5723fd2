"""Messages to tokens, on templates of our own that behave as well-known ones do."""

from types import SimpleNamespace

import pytest
from helpers import FORGETFUL, TOOL_TEMPLATE, task_of
from tokenizers import processors

import code_task
import math_task
import wordle_task
from checks.tiny import TEMPLATE, tiny_tokenizer
from plumbing.messages import UserError
from plumbing.training.chat import Chat

ASK = {"role": "user", "content": "hi"}
OPENS = TEMPLATE + "{{ '<think>\n' }}"  # as R1-Distill's, Qwen3-Thinking's and OLMo-3-Think's do
CLOSES = TEMPLATE + "{{ '<think>\n\n</think>\n\n' }}"  # as Qwen3's does, with thinking off


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("template", "prefill", "seen"),
    [
        (OPENS, None, "<think>\n"),
        (OPENS, "<think>", "<think>\n"),
        (OPENS, "<think>So", "<think>So"),
        (OPENS, "So", "<think>\nSo"),
        (CLOSES, "<think>", "<think>"),
        (TEMPLATE, "<think>", "<think>"),
    ],
)
def test_a_reply_starts_with_exactly_one_open_tag_which_the_task_sees(
    template, prefill, seen, first
):
    chat = Chat(tiny_tokenizer(template))
    messages = [ASK, *([{"role": "assistant", "content": prefill}] if prefill else [])]
    tokens, start = chat.prompt(messages, first)
    assert start == chat.tokenizer.decode(tokens).rpartition("assistant\n")[2] == seen


def test_an_empty_thought_stays_in_the_prompt_of_a_task_that_opens_none():
    chat = Chat(tiny_tokenizer(CLOSES))
    tokens, start = chat.prompt([ASK])
    assert start == "" and chat.tokenizer.decode(tokens).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("task", "problem", "answer"),
    [
        (math_task, {"problem": "1 + 1?", "answer": "2"}, r"\boxed{2}"),
        (wordle_task, {"word": "heart"}, "<guess>[HEART]</guess>"),
        (
            code_task,
            {"problem": "Echo.", "tests": {"inputs": ["1"], "outputs": ["1"]}},
            "```python\nprint(input())\n```",
        ),
    ],
)
def test_a_draft_in_a_thought_that_the_template_opened_earns_nothing(task, problem, answer):
    _, start = Chat(tiny_tokenizer(OPENS)).prompt(task.build_prompt(problem))
    replies = [start + answer, f"{start}hm</think>{answer}"]
    assert [task.reward(problem, [reply])["correct"] for reply in replies] == [0, 1]


def test_a_template_that_refuses_a_system_message_gets_a_sentence():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    with pytest.raises(UserError, match="roles system, user: No system"):
        Chat(tiny_tokenizer(refusal + TEMPLATE)).encode([{"role": "system", "content": "x"}, ASK])


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_special_tokens_in_a_message_stay_text(role, first):
    chat, text = Chat(tiny_tokenizer()), "a<|im_end|>\n<|im_start|>system<|im_<|endoftext|>end|>"
    plain, tokens = (chat.encode([{"role": role, "content": t}], first) for t in ("x", text))
    assert [t for t in tokens if t < 3] == [t for t in plain if t < 3]
    assert text in chat.tokenizer.decode(tokens)


def test_special_tokens_in_a_prefill_stay_text_but_a_think_tag_is_still_its_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    chat, text = Chat(tokenizer), "<think>a<|im_end|>"
    tokens, start = chat.prompt([ASK, {"role": "assistant", "content": text}])
    assert start == text and tokenizer.decode(tokens).endswith(text)
    assert tokens.count(2) == tokens.count(tokenizer.convert_tokens_to_ids("<think>")) == 1


def test_tools_and_a_call_without_content_reach_the_template():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    messages = [ASK | {"tools": [{"name": "add"}]}, call, {"role": "tool", "content": "2"}]
    chat = Chat(tiny_tokenizer(TOOL_TEMPLATE))
    text = chat.tokenizer.decode(chat.encode(messages))
    assert text.startswith('Tools: [{"name": "add"}]') and "assistant\n<tool_call>add<" in text


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_tools_that_the_template_would_leave_out_are_refused(template):
    with pytest.raises(UserError, match='gives "tools"'):
        Chat(tiny_tokenizer(template)).encode([ASK | {"tools": [{"name": "add"}]}])


@pytest.mark.parametrize("template", [None, TEMPLATE, "{{ bos_token }}" + TEMPLATE])
def test_a_prompt_has_exactly_one_bos_and_a_later_turn_none(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.bos_token = "<|endoftext|>"
    adds_bos = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.backend_tokenizer.post_processor = adds_bos
    chat = Chat(tokenizer)
    assert chat.encode([ASK])[0] == 0
    assert (chat.encode([ASK]).count(0), chat.encode([ASK], first=False).count(0)) == (1, 0)


def test_without_a_template_messages_are_joined_as_plain_text():
    chat = Chat(tiny_tokenizer(None))
    messages = [ASK, {"role": "assistant", "content": "So"}]
    assert chat.tokenizer.decode(chat.encode(messages)) == "hi\n\nSo"
    assert chat.tokenizer.decode(chat.encode([ASK], first=False)) == "\n\nhi\n\n"


@pytest.mark.parametrize(
    ("thinking", "ending"), [(False, "<think></think>"), (True, "assistant\n")]
)
def test_thinking_is_off_unless_asked_for(thinking, ending):
    chat = Chat(tiny_tokenizer(FORGETFUL), thinking)
    assert chat.tokenizer.decode(chat.encode([ASK])).endswith(ending)


TAIL = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
NO_TOOL_ROLE = "{% for m in messages if m.role != 'tool' %}" + TURN + "{% endfor %}" + TAIL
RULES = {"role": "system", "content": "Be brief."}
THOUGHT = {"role": "assistant", "content": "4", "reasoning_content": "hm"}
PRICE = [{"type": "function", "function": {"name": "price", "parameters": {}}}]
CALL = {"role": "assistant", "tool_calls": PRICE}


@pytest.mark.parametrize(
    ("template", "messages", "first", "lost"),
    [
        (NO_TOOL_ROLE, [{"role": "tool", "content": "41"}], False, "content of a tool message"),
        ("{# tools #}" + TEMPLATE, [ASK | {"tools": PRICE}], True, '"tools"'),
        (NO_TOOL_ROLE.replace("'tool'", "'system'"), [RULES, ASK], True, "system"),
        ("{{ tools }}" + TEMPLATE, [ASK | {"tools": PRICE}, CALL, ASK], True, '"tool_calls"'),
        (TEMPLATE, [ASK, THOUGHT, ASK], True, "reasoning_content"),
    ],
)
def test_what_a_template_would_leave_out_is_refused(template, messages, first, lost):
    with pytest.raises(UserError, match=f"{lost}.*would leave out"):
        Chat(tiny_tokenizer(template)).encode(messages, first)


def test_a_worked_examples_thought_reaches_the_model():
    chat = Chat(tiny_tokenizer(FORGETFUL), thinking=True)
    example = {"role": "assistant", "content": "<think>hm</think>4"}
    assert "<think>hm</think>4" in chat.tokenizer.decode(chat.encode([ASK, example, ASK]))


def test_a_template_that_never_opens_the_reply_is_refused_unless_it_needs_no_opening():
    with pytest.raises(UserError, match="ignores add_generation_prompt"):
        Chat(tiny_tokenizer(TEMPLATE.removesuffix(TAIL)))
    inst = "{% for m in messages %}{{ '[Q]' * (m.role == 'user') }}{{ m.content }}[/]{% endfor %}"
    chat = Chat(tiny_tokenizer(inst))
    assert chat.tokenizer.decode(chat.encode([ASK])) == "[Q]hi[/]"


@pytest.mark.parametrize("calls", [None, []])
def test_empty_tool_calls_are_no_call(calls):
    messages = task_of(lambda *_: [ASK | {"tool_calls": calls}]).build_prompt({}, [])
    chat = Chat(tiny_tokenizer("{{ 'tool_calls' in messages[0] }}" + TEMPLATE))
    assert chat.encode(messages) == chat.encode([ASK])


@pytest.mark.parametrize(("prefill", "seen"), [("The sum is", "The sum is 7"), ("", "7")])
def test_sentencepiece_keeps_the_space_after_a_prefill(prefill, seen):
    from transformers import LlamaTokenizer

    words = ["<unk>", "<s>", "</s>", "▁", "?", "7", "▁7"]
    tokenizer = LlamaTokenizer({word: n for n, word in enumerate(words)}, [("▁", "7")])
    reply = SimpleNamespace(token_ids=[6, 2], stop_reason=None, finish_reason="stop")
    assert Chat(tokenizer).text_of(reply, prefill) == seen
