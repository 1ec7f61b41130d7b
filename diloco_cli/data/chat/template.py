"""Applies a chat template as transformers does, and finds the assistant's words in what it writes."""

import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from diloco_cli.data.readers.records import BadRecord
from diloco_cli.data.text import read_text
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError

# Unicode keeps these two characters out of text, for a program's own use.
_BREAK = "\ufdd0"  # breaks up a special token's spelling in a message, until special tokens have been looked for
_STAND_IN = "\ufdd1"  # takes the place of the assistant's words, to show where a template writes them
_STAND_IN_TURN = {"role": "assistant", "content": _STAND_IN}

# What a template gets for today's date, so that the same conversations give the same tokens on any day.
DATE = datetime.datetime(2026, 1, 1)

_MATCHES_NOTHING = "(?!)"

Span = tuple[int, int]


class Conversation(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    tools: Any = None


class ChatTemplate:
    """Turns conversations into text and tokens, by a tokenizer's Jinja template.

    Special tokens that the template writes are real ones. The same spelling in a message stays text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"The tokenizer, {tokenizer.name}, has no chat template. Name a Jinja file, or a model to take it "
                "from, with data.template (for `diloco sample`, with --template)."
            )
        try:
            self._template = _SANDBOX.from_string(tokenizer.chat_template, tokenizer.named_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja, in line {error.lineno}: {error}") from None

        inner = tokenizer.as_library()
        self._tokenizer = inner
        specials = (token.content for token in inner.get_added_tokens_decoder().values() if token.special)
        spellings = sorted(specials, key=len, reverse=True)
        self._special_token_pattern = re.compile("|".join(map(re.escape, spellings)) or _MATCHES_NOTHING)

        # The library looks for special tokens first, and only then normalizes, which takes the breaks out again.
        unbreak = tokenizers.normalizers.Replace(_BREAK, "")
        inner.normalizer = tokenizers.normalizers.Sequence([unbreak, inner.normalizer]) if inner.normalizer else unbreak

    def render(self, conversation: Conversation, trained_turns: Sequence[int]) -> tuple[str, tuple[Span, ...]]:
        """Returns the conversation's text for `encode`, and the span of each trained turn, with what ends the turn.

        A turn's words are where the text differs once they are replaced. That holds for templates that trim them, that
        write tool calls, or that treat the last turn differently.
        """
        try:
            messages, tools = self._escaped(tuple(conversation))
        except RecursionError:
            raise BadRecord("the conversation is nested too deeply.") from None
        text = self._write(messages, tools)

        spans = []
        for turn in trained_turns:
            with_stand_in = [*messages[:turn], _STAND_IN_TURN, *messages[turn + 1 :]]
            before, after = self._text_around_stand_in(with_stand_in, tools)
            start = _common_prefix_length(before, text)
            end = len(text) - _common_suffix_length(after, text[start:])
            if text.startswith(self._turn_ending, end):
                end += len(self._turn_ending)
            spans.append((start, end))
        return text, tuple(spans)

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._tokenizer.encode_batch(texts, add_special_tokens=False)

    def encode_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Returns the ids of the messages, up to where the assistant's answer begins."""
        text = self._write(self._escaped(messages), add_generation_prompt=True)
        return self.encode([text])[0].ids

    @property
    def stop_tokens(self) -> list[int]:
        """The special token that ends the assistant's turn, if there is one."""
        return [
            self._tokenizer.token_to_id(spelling) for spelling in self._special_token_pattern.findall(self._turn_ending)
        ]

    @functools.cached_property
    def _turn_ending(self) -> str:
        """What the template writes after the assistant's words, up to and including the first special token."""
        _, after = self._text_around_stand_in([{"role": "user", "content": "Hello"}, _STAND_IN_TURN])
        token = self._special_token_pattern.search(after)
        if token:
            return after[: token.end()]
        return after.rstrip() or after

    def _text_around_stand_in(self, messages: Sequence[Mapping[str, Any]], tools: Any = None) -> tuple[str, str]:
        """Renders messages that contain the stand-in, and returns the text before it and the text after it."""
        before, found, after = self._write(messages, tools).partition(_STAND_IN)
        if not found:
            raise BadRecord("the chat template leaves the assistant's words out.")
        return before, after

    def _write(self, messages: Any, tools: Any = None, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the chat template fails on this conversation: {str(error).rstrip('.')}.") from None

    def _escaped(self, value: Any) -> Any:
        """Returns a copy of nested data in which no string spells a special token, so that all of it stays text."""
        match value:
            case str() if _BREAK in value or _STAND_IN in value:
                raise BadRecord("it holds U+FDD0 or U+FDD1, which are not characters.")
            case str():
                return self._special_token_pattern.sub(lambda found: _BREAK.join(found[0]), value)
            case Mapping():
                return {self._escaped(key): self._escaped(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(self._escaped, value))
        return value


template_of = functools.lru_cache(maxsize=1)(ChatTemplate)


def writes_date(tokenizer: Tokenizer) -> bool:
    """Says whether the tokenizer's chat template asks for today's date."""
    return "strftime_now" in (tokenizer.chat_template or "")


def check_stops(tokenizer: Tokenizer) -> None:
    """Refuses to train on a template that gives the model no way to end its answer."""
    try:
        stop_tokens = template_of(tokenizer).stop_tokens
    except BadRecord as error:
        raise InputError(f"With one question and its answer, {error}") from None
    if not stop_tokens:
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


def _common_prefix_length(first: str, second: str) -> int:
    if second.startswith(first):  # the usual case, and much faster
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - no paths


def _common_suffix_length(first: str, second: str) -> int:
    return _common_prefix_length(first[::-1], second[::-1])


class _GenerationTag(jinja2.ext.Extension):
    """Accepts the tag `generation`, which changes nothing in the text.

    Some templates put the assistant's words inside it, for transformers.
    """

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = DATE.strftime
