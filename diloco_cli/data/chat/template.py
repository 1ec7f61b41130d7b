"""Applies a tokenizer's chat template as transformers does."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from diloco_cli.data.chat import sandbox
from diloco_cli.data.chat.habits import STAND_IN, Habits, Message
from diloco_cli.data.chat.turns import END_THINK, THINK, Turn
from diloco_cli.data.readers.records import BadRecord
from diloco_cli.data.text import read_text
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError

# Unicode keeps this character out of text, for a program's own use. It breaks up a special token's spelling in a
# message, until special tokens have been looked for.
_BREAK = "\ufdd0"
_MATCHES_NOTHING = "(?!)"


class ChatTemplate:
    """Turns messages into text and tokens, by a tokenizer's Jinja template.

    Special tokens that the template writes are real ones. The same spelling in a message stays text, once escaped.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.chat_template or ""
        self._name = tokenizer.name
        self._template = sandbox.compiled(source, tokenizer.named_tokens) if source else None

        inner = tokenizer.as_library()
        self._tokenizer = inner
        spellings = set(tokenizer.special_spellings)
        self.special_token = _any_of(spellings)
        self._special_token_in_answer = _any_of(spellings - {THINK, END_THINK})  # those two are the answer's to write
        self.habits = Habits(self.write, self.special_token, source)

        # The library looks for special tokens first, and only then normalizes, which takes the breaks out again.
        unbreak = tokenizers.normalizers.Replace(_BREAK, "")
        inner.normalizer = tokenizers.normalizers.Sequence([unbreak, inner.normalizer]) if inner.normalizer else unbreak

    def write(
        self, messages: Sequence[Message], tools: Any = None, as_prompt: bool = False, variables: Mapping[str, Any] = {}
    ) -> str:
        """Returns the text of escaped messages. If `as_prompt`, it goes on to where the assistant's answer begins."""
        if self._template is None:
            raise InputError(
                f"The tokenizer, {self._name}, has no chat template. Name a Jinja file, or a model to take it "
                "from, with data.template (for `diloco sample`, with --template)."
            )
        try:
            given = {"messages": messages, "tools": tools, "add_generation_prompt": as_prompt}
            return self._template.render({"documents": None, **variables, **given})
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the chat template fails on this conversation: {str(error).rstrip('.')}.") from None

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._tokenizer.encode_batch(texts, add_special_tokens=False)

    @property
    def stop_tokens(self) -> list[int]:
        """The special tokens that end the assistant's words and its calls. There are none if its words have none."""
        if self._template is None or not self.special_token.fullmatch(self.habits.answer_stop):
            return []
        spellings = dict.fromkeys([self.habits.answer_stop, self.habits.call_stop])
        return [self._tokenizer.token_to_id(spelling) for spelling in spellings]

    def escaped_turn(self, turn: Turn) -> Turn:
        special_token = self._special_token_in_answer if turn.role == "assistant" else self.special_token
        content = _escaped_text(turn.content, special_token)
        if turn.reasoning or turn.calls or turn.others:
            reasoning, calls, others = self.escaped([turn.reasoning, turn.calls, turn.others])
            return turn._replace(content=content, reasoning=reasoning, calls=tuple(calls), others=others)
        return turn if content is turn.content else turn._replace(content=content)

    def escaped(self, value: Any) -> Any:
        """Returns a copy of nested data in which no string spells a special token, so that all of it stays text."""
        match value:
            case str():
                return _escaped_text(value, self.special_token)
            case dict():
                return {self.escaped(key): self.escaped(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(self.escaped, value))
        return value


template_of = functools.lru_cache(maxsize=1)(ChatTemplate)


def check_stops(tokenizer: Tokenizer) -> None:
    """Refuses to train on a template that gives the model no way to end its answer."""
    try:
        template = template_of(tokenizer)
        stop = template.habits.answer_stop
    except BadRecord as error:
        raise InputError(f"With one question and its answer, {error}") from None
    if not template.special_token.fullmatch(stop):
        raise InputError(
            f"The chat template ends the assistant's turn with no special token of {tokenizer.name}, so the model "
            "would never learn to stop. Name a Jinja file with data.template that writes one after each answer, "
            "such as {{ eos_token }}."
        )


def read_template(name: str) -> str:
    """Returns the chat template in a Jinja file, or that of a model's folder or name."""
    path = Path(name).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".j2"):
        template = read_text(path)
        if "messages" not in template or path.suffix == ".json":
            raise InputError(f"{name} is not a chat template, which is Jinja that writes out `messages`.")
        return template
    borrowed = Tokenizer.load(name).chat_template
    if not borrowed:
        raise InputError(f"{name} has no chat template to take.")
    return borrowed


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def _escaped_text(text: str, special_token: re.Pattern[str]) -> str:
    if _BREAK in text or STAND_IN in text:
        raise BadRecord("it holds U+FDD0 or U+FDD1, which are not characters.")
    return special_token.sub(_broken_up, text)


def _broken_up(found: re.Match[str]) -> str:
    return _BREAK.join(found[0])
