"""Tasks deal in chat messages, and the loop in tokens. `Chat` translates."""

import re
from collections.abc import Sequence
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from plumbing.messages import UserError
from plumbing.training.protocols import Message

# Rendering the real history again would change tokens that the model has already seen: Qwen3's
# template drops earlier reasoning. So a later turn is rendered after this, and cut from it.
EARLIER = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@REPLY@"}]
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*\Z")
THINK_TAGS = ("<think>", "</think>")  # a task may write these, even where they are special tokens
BREAK = "\ufdd0"  # no token may span this mark, which Unicode keeps out of real text
# Some templates cut the thought out of an earlier reply. With this inside its tag, they miss it.
HIDDEN_TAG = "</\ufdd1think>"


class Chat:
    """Writes a task's messages the way this model's chat template does."""

    def __init__(self, tokenizer: Any, thinking: bool = False, now: datetime | None = None) -> None:
        """A template may print the date. It gets `now`, so that a run's prompts never change."""
        self.tokenizer, self.thinking, self._now = tokenizer, thinking, now or datetime.now()
        added = tokenizer.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        texts = [re.escape(text) for text in special.values() if text not in THINK_TAGS]
        self._starts_special = re.compile(f"(?s)(?={'|'.join(texts) or '(?!)'}).")
        self._checked: set[str] = set()  # the kinds of prompt that the template keeps whole
        self._check_opening()
        # A reply may end with the token that closes a turn, which base models do not list as EOS.
        closing = self.encode(EARLIER[:1], first=False)
        self.stop_tokens = [token for token in closing if token in special][:1]

    @cached_property
    def longest_token(self) -> int:
        """In characters. With it, a text can be known to be too long without encoding it."""
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, messages: Sequence[Message], first: bool = True) -> list[int]:
        return self.prompt(messages, first)[0]

    def prompt(self, messages: Sequence[Message], first: bool = True) -> tuple[list[int], str]:
        """The tokens that open an episode or, if not `first`, that follow a reply; and the text
        with which they start the next reply."""
        start = ""
        if messages[-1]["role"] == "assistant":  # such as "<think>": it starts the model's reply
            start, messages = messages[-1]["content"], messages[:-1]
        messages = [self._for_template(message) for message in messages]
        self._check_kept(messages if first else [*EARLIER, *messages])
        if first:
            text = self._render(messages)
        else:
            text = self._render([*EARLIER, *messages]).partition("@REPLY@")[2]
        text = text.replace(HIDDEN_TAG, "</think>")
        if self.tokenizer.chat_template:
            text, start = _one_think_tag(text, start)

        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        opening, *pieces = (text + self._as_text(start)).split(BREAK)
        tokens = self.tokenizer.encode(opening, add_special_tokens=first and not has_bos)
        for piece in pieces:
            tokens += self.tokenizer.encode(piece, add_special_tokens=False)
        return tokens, start

    def next_prompt(self, messages: Sequence[Message], after: int) -> tuple[list[int], str]:
        """`prompt` for a later turn, which follows a reply whose last token was `after`."""
        tokens, start = self.prompt(messages, first=False)
        if tokens[0] == after and after in self.stop_tokens:
            return tokens[1:], start  # the model has closed its turn itself
        return tokens, start

    def text_of(self, reply: Any, prefill: str) -> str:
        """vLLM's reply as text, without the token that ended it and with a whole stop string."""
        # SentencePiece drops a text's first space, which after a prefill is no first one.
        before = self.tokenizer.encode("?", add_special_tokens=False) if prefill else []
        tokens, stop = list(reply.token_ids), reply.stop_reason
        end_tokens = [*self.stop_tokens, self.tokenizer.eos_token_id]
        at_a_string = isinstance(stop, str) and tokens[-1] not in end_tokens
        if reply.finish_reason != "length" and not at_a_string:
            tokens.pop()
        text = self.tokenizer.decode(before + tokens).removeprefix(self.tokenizer.decode(before))
        return prefill + ("".join(text.partition(stop)[:2]) if at_a_string else text)

    def _for_template(self, message: Message) -> Message:
        """An empty `tool_calls`, as a table gives to every row, is no call."""
        content = self._as_text(message.get("content") or "").replace("</think>", HIDDEN_TAG)
        return {key: value for key, value in message.items() if value} | {"content": content}

    def _as_text(self, content: str) -> str:
        """A row, a web page or a quoted reply may hold "<|im_end|>", which must end no turn."""
        return self._starts_special.sub(lambda first: first[0] + BREAK, content)

    def _check_opening(self) -> None:
        asked = self._render(EARLIER[:1])
        opening = self._render(EARLIER).partition("@REPLY@")[0]
        is_unopened = asked == self._render(EARLIER[:1], add_generation_prompt=False)
        if is_unopened and opening.startswith(asked) and opening.removeprefix(asked).strip():
            raise UserError(
                f"This model's chat template starts a reply with {opening.removeprefix(asked)!r}, "
                "but ignores add_generation_prompt. Add that branch to its chat_template.jinja."
            )

    def _check_kept(self, messages: Sequence[Message]) -> None:
        """Put a mark in each text, and see that the template writes them all, and every tool."""
        kind = repr([(m["role"], [key for key in m if m[key]]) for m in messages])
        if kind in self._checked:
            return
        marked, wanted = [deepcopy(message) for message in messages], {}
        for number, message in enumerate(marked):
            for key in ("content", "reasoning_content", "thinking"):
                if message.get(key):
                    message[key] = f"@{key}{number}@"
                    wanted[message[key]] = f"the {key} of a {message['role']} message"
            for key in ("tools", "tool_calls"):
                for tool in message.get(key, ()):
                    mark = getattr(tool, "__name__", f"{key}_{len(wanted)}_mark")
                    wanted[mark] = f'"{key}"'
                    if isinstance(tool, dict):  # and not a function, which keeps its name
                        tool.get("function", tool)["name"] = mark
        text = self._render(marked)
        for mark, what in wanted.items():
            if mark not in text:
                raise UserError(
                    f"The task gives {what}, which this model's chat template would leave out. "
                    "Write it into a user message's text, or choose a model that is made for it."
                )
        self._checked.add(kind)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        template, tools = self.tokenizer.chat_template, messages[0].get("tools") or None
        if not template:
            return "".join(message["content"] + "\n\n" for message in messages)
        options = {"add_generation_prompt": add_generation_prompt, "enable_thinking": self.thinking}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, strftime_now=self._now.strftime, **options
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"This model's chat template refuses messages with the roles {roles}: {error}. "
                "Change the task's messages; a system message's text can open the user's."
            ) from error


def _one_think_tag(text: str, start: str) -> tuple[str, str]:
    """A template may open <think> itself, or write an empty thought, and so may the task. Leave
    one open tag at most, in `start`, where the reward sees whether the model ever closed it."""
    task_opens = start.lstrip().startswith("<think>")
    opened = OPEN_THOUGHT.search(text)
    if not opened:
        if task_opens:
            text = EMPTY_THOUGHT.sub("", text)
        return text, start
    text, tag = text[: opened.start()], opened[0]
    if tag.startswith(start):
        return text, tag
    return text, start if task_opens else tag + start
