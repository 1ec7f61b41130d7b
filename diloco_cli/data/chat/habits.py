"""Finds out how a chat template wants its messages, and how it ends a turn, by having it write a few of our own."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from diloco_cli.data.chat.turns import END_THINK, REASONING_KEYS, THINK, Turn, split_reasoning
from diloco_cli.data.readers.records import BadRecord

# Unicode keeps this character out of text, for a program's own use. It shows where a template writes something.
STAND_IN = "\ufdd1"

Message = dict[str, Any]

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": STAND_IN}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters
_RESULT = {"role": "tool", "name": "look", "tool_call_id": _CALL_ID, "content": "Seen"}
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A place"}}}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _PARAMETERS}}]


class _CallStyle(NamedTuple):
    """How a template wants a turn that calls tools."""

    no_content: str | None  # the content of a turn that has only calls
    takes_json: bool  # whether the arguments are to be JSON in a string, and not an object

    def message(self, content: str, calls: tuple[dict[str, Any], ...]) -> Message:
        if self.takes_json:
            calls = tuple(map(_with_json_arguments, calls))
        return {"role": "assistant", "content": content or self.no_content, "tool_calls": list(calls)}


class Habits:
    """What one template does. Each habit is found out when it is first needed."""

    def __init__(self, write: Callable[..., str], special_token: re.Pattern[str], source: str) -> None:
        """`write` renders messages, `special_token` matches any special token, and `source` is the Jinja."""
        self._write = write
        self._special_token = special_token
        self._knows_think_tags = THINK in source or END_THINK in source

    def message(self, turn: Turn) -> Message:
        """Returns the turn as this template wants it."""
        content = turn.content
        reasoning = turn.reasoning
        if turn.role == "assistant" and not reasoning and END_THINK in content and self._needs_reasoning_apart:
            reasoning, content = split_reasoning(content)
        if reasoning and not self.reasoning_key and self._knows_think_tags:
            content = _with_think_tags(reasoning, content)

        if turn.calls:
            message = self._call_style.message(content, turn.calls)
        else:
            message = {"role": turn.role, "content": content}
        if reasoning and self.reasoning_key:
            message[self.reasoning_key] = reasoning
        return {**message, **turn.others}

    @functools.cached_property
    def missing_header(self) -> str:
        """What opens an answer, in a template that writes no generation prompt. In any other it is empty."""
        prompt = self._tried([_QUESTION], as_prompt=True)
        opening, _, _ = self._tried([_QUESTION, _ANSWER]).partition(STAND_IN)
        if not prompt or prompt != self._tried([_QUESTION]) or not opening.startswith(prompt):
            return ""
        header = opening.removeprefix(prompt)
        # Without a role's name, it is the beginning of the answer itself, such as a space or empty reasoning.
        return header if re.search(r"\w", header.replace(THINK, "").replace(END_THINK, "")) else ""

    @functools.cached_property
    def answer_stop(self) -> str:
        """What ends the assistant's words. It is a special token, unless the template writes none."""
        _, found, as_last = self._write([_QUESTION, _ANSWER]).partition(STAND_IN)
        if not found:
            raise BadRecord("the chat template leaves the assistant's words out.")
        followed = self._after_stand_in([_QUESTION, _ANSWER, _QUESTION]).partition(_QUESTION["content"])[0]
        in_both = self._special_tokens_in_both(as_last, followed)
        opens_another_turn = re.search(r"\w", self._special_token.sub("", as_last))  # as some do, asked or not
        if in_both and not opens_another_turn:
            return in_both[-1]
        token = self._special_token.search(as_last + followed)
        return token[0] if token else as_last.rstrip() or as_last

    @functools.cached_property
    def stops_at_next_turn(self) -> bool:
        """Whether the template ends no turn, as GLM's. Its model stops at the token that opens the next one."""
        return self.answer_stop not in self._after_stand_in([_QUESTION, _ANSWER])

    @functools.cached_property
    def call_stop(self) -> str:
        """The token that ends a turn which calls tools."""
        call = _probing_call(self._call_style)
        as_last = self._after_stand_in([_QUESTION, call], _TOOLS)
        followed = self._after_stand_in([_QUESTION, call, _RESULT], _TOOLS).partition(_RESULT["content"])[0]
        in_both = self._special_tokens_in_both(as_last, followed)
        if self.answer_stop in in_both:
            return self.answer_stop
        if self.stops_at_next_turn:
            in_both = []
            followed = followed.removeprefix(as_last)
        candidates = [*reversed(in_both), *self._special_token.findall(followed), self.answer_stop]
        return candidates[0]

    @functools.cached_property
    def writes_calls(self) -> bool:
        call = _probing_call(self._call_style)
        return any(STAND_IN in self._tried([_QUESTION, call, *after], _TOOLS) for after in ([_RESULT], []))

    @functools.cached_property
    def writes_tools(self) -> bool:
        return self._tried([_QUESTION], _TOOLS, as_prompt=True) != self._tried([_QUESTION], as_prompt=True)

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        """The first style in which the template writes a call, and does not print its arguments as Python's."""
        styles = list(itertools.starmap(_CallStyle, itertools.product(["", None], [False, True])))
        for style in styles:
            text = self._tried([_QUESTION, _probing_call(style), _RESULT], _TOOLS)
            if STAND_IN in text:  # Python would have printed it as an escape
                return style
        return styles[0]

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template takes reasoning, if there is one."""
        answer = {"role": "assistant", "content": "Hi"}
        call = self._call_style.message("", (_call_with("here"),))
        for key, message in itertools.product(REASONING_KEYS, [answer, call]):
            if STAND_IN in self._tried([_QUESTION, message | {key: STAND_IN}], enable_thinking=True):
                return key
        return None

    @functools.cached_property
    def _needs_reasoning_apart(self) -> bool:
        """Whether the template has a place for reasoning, but takes think tags in the content for ordinary words."""
        if not self.reasoning_key:
            return False
        apart = {"role": "assistant", "content": "Hi", self.reasoning_key: "Hm"}
        tagged = {"role": "assistant", "content": _with_think_tags("Hm", "Hi")}
        tags = [self._tried([_QUESTION, message], enable_thinking=True).count(END_THINK) for message in (apart, tagged)]
        return tags[0] != tags[1]

    def _special_tokens_in_both(self, first: str, second: str) -> list[str]:
        """Returns the special tokens in the text with which both begin."""
        return self._special_token.findall(first[: common_prefix_length(first, second)])

    def _after_stand_in(self, messages: list[Message], tools: Any = None) -> str:
        return self._tried(messages, tools).partition(STAND_IN)[2]

    def _tried(self, messages: list[Message], tools: Any = None, as_prompt: bool = False, **variables: Any) -> str:
        """Returns the text of the messages, or "" if the template refuses them."""
        try:
            return self._write(messages, tools, as_prompt, variables)
        except BadRecord:
            return ""


def common_prefix_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - no paths


def _call_with(argument: str) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": "look", "arguments": {"at": argument}}}


def _probing_call(style: _CallStyle) -> Message:
    return style.message("", (_call_with(STAND_IN),))


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _with_think_tags(reasoning: str, content: str) -> str:
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"
