"""Turns a conversation into texts to train on, under one guarantee.

Each trained turn follows the very prompt that the model gets when it is asked for that turn. All its parts, and the
token that ends it, are trained on. Every other part of the record is in a prompt, and is not trained on. A conversation
for which a template cannot do that is refused.

Usually one text does it all, and that text is the one that transformers writes. Where a template writes a turn
differently once others follow, as those that drop earlier reasoning do, the turn gets a text of its own.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from diloco_cli.data.chat.habits import STAND_IN, Message, common_prefix_length
from diloco_cli.data.chat.parts import LeftOut, Part, end_of_turn, parts_of, require, texts_in
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.chat.turns import Turn
from diloco_cli.data.readers.pieces import Example
from diloco_cli.data.readers.records import BadRecord

_UP_TO_LAST_BOUNDARY = re.compile(r".*[^\w<\[|/]", re.DOTALL)  # without a word, or a token such as <|a|>, half begun


class Conversation(NamedTuple):
    turns: Sequence[Turn]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}  # for the template


class _Answer(NamedTuple):
    """A trained turn, and the characters of a text that the loss is on for it."""

    turn: int
    start: int
    end: int


class _Draft(NamedTuple):
    text: str
    answers: list[_Answer]  # in the order of the text


def examples_of(conversation: Conversation, template: ChatTemplate) -> tuple[Example, ...]:
    """Returns the texts that train each of the conversation's trained turns once. It raises BadRecord if none can."""
    try:
        writer = _Writer(conversation, template)
    except RecursionError:
        raise BadRecord("the conversation is nested too deeply.") from None
    drafts = writer.drafts()
    writer.check_context(drafts)
    return tuple(Example(text, tuple((start, end) for _, start, end in answers)) for text, answers in drafts)


def prompt_of(conversation: Conversation, template: ChatTemplate) -> str:
    """Returns the text after which the model is asked for the next turn. It raises BadRecord if that lacks a part."""
    return _Writer(conversation, template).checked_prompt()


class _Writer:
    """Writes one conversation with one template."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self._template = template
        self._habits = template.habits
        self._turns = [template.escaped_turn(turn) for turn in conversation.turns]
        self._tools = template.escaped(conversation.tools)
        self._variables = template.escaped(conversation.variables)
        self._messages = [self._habits.message(turn) for turn in self._turns]
        self._parts = [parts_of(turn) for turn in self._turns]

    def drafts(self) -> list[_Draft]:
        """Goes from the last answer to the first, and keeps each in the text at hand if that has it as it should be."""
        drafts = [_Draft(self._write(self._messages), [])]
        for index in reversed(range(len(self._turns))):
            if not self._turns[index].is_trained:
                continue
            text, answers = drafts[0]
            later = answers[0] if answers else _Answer(len(self._turns), len(text), len(text))
            prompt = self._prompt(index)
            answer = self._within(text, index, prompt, later)
            if answer is None:
                own_text, answer = self._as_last_turn(index, prompt)
                if not text.startswith(own_text[: answer.end], 0, later.start):
                    drafts.insert(0, _Draft(own_text, []))
            drafts[0].answers.insert(0, answer)
        return [draft for draft in drafts if draft.answers]

    def check_context(self, drafts: Sequence[_Draft]) -> None:
        """Refuses the conversation unless all that is not trained on is in the prompt of the next answer."""
        unchecked_turn = 0
        for text, answers in drafts:
            position = 0
            for answer in answers:
                require(self._context(unchecked_turn, answer.turn), text, position, answer.start)
                unchecked_turn = answer.turn + 1
                position = answer.end
        # A call that a template drops can seem to be there, if the turn's words name it.
        calls = [part for part in self._context(0, unchecked_turn) if part.name == "tool_calls"]
        if calls and not self._habits.writes_calls:
            raise LeftOut(calls[0])
        last = drafts[-1]
        require(self._attachments(), last.text, 0, last.answers[-1].start)

    def checked_prompt(self) -> str:
        end_turn = len(self._turns)
        prompt = self._prompt(end_turn) + self._habits.missing_header
        require(self._context(0, end_turn) + self._attachments(), prompt, 0, len(prompt))
        return prompt

    def _within(self, text: str, index: int, prompt: str, later: _Answer) -> _Answer | None:
        """Finds a turn in a text that goes on to a `later` answer. Returns None if it is not all there, as prompted."""
        if not text.startswith(prompt):
            return None
        start = self._after_header(text, len(prompt))
        stop = self._stop(index)
        try:
            position = text.find(stop, end_of_turn(self._parts[index], text, start, later.start), later.start)
            if position < 0:
                return None
            end = position + len(stop)
            # If the turn's parts were found only where the next turn repeats them, the span has swallowed that turn.
            require(self._context(index + 1, later.turn), text, end, later.start)
        except LeftOut:
            return None
        return _Answer(index, start, end)

    def _as_last_turn(self, index: int, prompt: str) -> tuple[str, _Answer]:
        """Returns a text that ends with this turn, as the model would have written it after its prompt."""
        text = self._write(self._messages[: index + 1])
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._spliced(index, prompt)
        start = self._after_header(text, start)
        end_of_parts = end_of_turn(self._parts[index], text, start, len(text))

        stop = self._stop(index)
        position = text.find(stop, end_of_parts)
        if position >= 0:
            return text, _Answer(index, start, position + len(stop))
        # A record's variables can make a template end the turn with another token, as Llama 3's builtin_tools do.
        other_stops = list(self._template.special_token.finditer(text, end_of_parts))
        if other_stops and not self._habits.stops_at_next_turn:
            return text, _Answer(index, start, other_stops[-1].end())
        return text + stop, _Answer(index, start, len(text + stop))

    def _spliced(self, index: int, prompt: str) -> tuple[str, int]:
        """Joins a prompt to a turn whose own text does not begin with it. Returns the text and where the turn starts.

        The two may differ early on, as where a system message is written only into a prompt. The prompt is then right.
        They may also differ at its end, as where it opens reasoning that the turn lacks. The turn is then right.
        """
        context = self._messages[:index]
        if context:
            context[-1] = context[-1] | {"content": (context[-1]["content"] or "") + STAND_IN}
        prompt_ending = self._write(context, as_prompt=True).rpartition(STAND_IN)[2]
        turn = self._write([*context, self._messages[index]]).rpartition(STAND_IN)[2]
        shared = turn[: common_prefix_length(prompt_ending, turn)]
        if shared != prompt_ending:
            boundary = _UP_TO_LAST_BOUNDARY.match(shared)
            shared = boundary[0] if boundary else ""
        start = len(prompt) - len(prompt_ending) + len(shared)
        return prompt[:start] + turn[len(shared) :], start

    def _prompt(self, index: int) -> str:
        """Returns the text after which the model is asked for this turn."""
        try:
            return self._write(self._messages[:index], as_prompt=True)
        except BadRecord:
            if any(turn.role == "user" for turn in self._turns[:index]):
                raise
        # Many templates cannot ask for a greeting, though they write one.
        greeting = {"role": "assistant", "content": STAND_IN}
        return self._write([*self._messages[:index], greeting, *self._messages[index + 1 :]]).partition(STAND_IN)[0]

    def _after_header(self, text: str, position: int) -> int:
        header = self._habits.missing_header
        return position + len(header) if text.startswith(header, position) else position

    def _stop(self, index: int) -> str:
        return self._habits.call_stop if self._turns[index].calls else self._habits.answer_stop

    def _context(self, first_turn: int, end_turn: int) -> list[Part]:
        return list(itertools.chain.from_iterable(self._parts[first_turn:end_turn]))

    def _attachments(self) -> list[Part]:
        """Returns the parts of the record that are in no turn. It raises LeftOut for tools that no text can have."""
        if self._tools and not self._habits.writes_tools:
            raise LeftOut(Part("tools", "the record", ()))
        parts = []
        for tool in self._tools or ():
            function = tool["function"]
            texts = texts_in([function["name"], function.get("description")])
            parts.append(Part("tools", "the record", tuple(texts)))
        if self._variables.get("documents"):
            parts.append(
                Part("documents", "the record", tuple(texts_in(self._variables["documents"], with_keys=False)))
            )
        return parts

    def _write(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        return self._template.write(messages, self._tools, as_prompt, self._variables)
