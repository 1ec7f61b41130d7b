"""Pairs of a chosen and a rejected answer, in the forms of TRL and of LlamaFactory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from diloco_cli.data.chat import fields
from diloco_cli.data.chat.examples import examples_of
from diloco_cli.data.chat.fields import Fields
from diloco_cli.data.chat.habits import common_prefix_length
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.chat.turns import Turn
from diloco_cli.data.readers.pieces import Example, Piece
from diloco_cli.data.readers.records import BadRecord, Cells, check_text, kind_of, listed, matching_name
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.spec.data import PreferenceData

_SIDES = "chosen", "rejected"
_PROMPTS = "prompt", "conversations", "instruction", "question", "input", "messages"
_DIFFERENT_PROMPTS = "the two sides answer different prompts. They must be alike up to where an answer begins."


class _Given(NamedTuple):
    """One field of a pair."""

    field: str  # the name that it was asked for by
    name: str  # the record's own spelling of that
    value: Any

    @classmethod
    def of(cls, record: Mapping[str, Any], field: str) -> Self:
        name = matching_name(record, field) or field
        turns = fields.turns_in_cell(record[name]) if isinstance(record, Cells) else None
        return cls(field, name, turns or record[name])

    @property
    def is_empty(self) -> bool:
        return not self.value.strip() if isinstance(self.value, str) else self.value in (None, [], {})


class Preferences(NamedTuple):
    """The schema of `data=preferences`, which takes each record for a pair."""

    data: PreferenceData
    template: ChatTemplate
    tokenizer: Tokenizer

    def columns(self, names: Collection[str]) -> list[str]:
        """Returns the columns to read. Without a prompt those are all, since any other one may be the prompt."""
        if not all(matching_name(names, field) for field in self._needed):
            return []
        if not self.data.fields and not any(matching_name(names, field) for field in _PROMPTS):
            return [name for name in names if name.strip()]
        return fields.columns_among(names, [*self._needed, *self._prompts])

    def missing(self, names: Iterable[str]) -> str:
        needed = " and ".join(self._needed)
        return f"a pair needs the fields {needed}. Those present: {listed(names)}. Name yours with data.fields."

    def pieces(self, record: Any) -> list[Piece]:
        """Returns the record's pair as one piece, with the chosen side's example first."""
        if not isinstance(record, Mapping):
            raise BadRecord(f"a pair is an object, but this is {kind_of(record)}.")
        if not self.columns(record):
            raise BadRecord(self.missing(record))
        sides = [_Given.of(record, field) for field in self._needed[-2:]]
        prompts = (_Given.of(record, field) for field in self._prompts if matching_name(record, field))
        prompt = next((prompt for prompt in prompts if not prompt.is_empty), None)
        optional = fields.optional_fields(record, taken=[given.name for given in (prompt, *sides) if given])
        fields.refuse_media(optional)
        if not fields.is_wanted(optional):
            return [Piece(is_unwanted=True)]
        if prompt is None and all(side.is_empty for side in sides):
            return [Piece(starts_document=True)]
        for side in sides:
            if side.is_empty:
                raise BadRecord(f"the field {side.field} is empty, and a pair needs both of its sides.")

        are_strings = all(isinstance(given.value, str) for given in (prompt, *sides) if given)
        if are_strings and (prompt is None or (prompt.field == "prompt" and self.data.strings == "text")):
            self._check_is_plain_text(record, prompt, optional)
            first, second = self._as_text(prompt, sides)
        else:
            first, second = self._as_conversations(prompt, sides, optional)
        if first.text == second.text:
            raise BadRecord(f"{sides[0].field} and {sides[1].field} give the same text, so that neither is preferred.")
        text = first.text + second.text
        check_text(text)
        return [Piece(text, starts_document=True, ends_document=True, examples=(first, second), is_pair=True)]

    @property
    def _needed(self) -> Sequence[str]:
        return self.data.fields or _SIDES

    @property
    def _prompts(self) -> Sequence[str]:
        return self.data.fields[:-2] if self.data.fields else _PROMPTS

    def _check_is_plain_text(self, record: Mapping[str, Any], prompt: _Given | None, optional: Fields) -> None:
        """Refuses a pair in TRL's standard form if the record has more than that form has a place for."""
        if prompt is None:
            has_other_text = any(isinstance(value, str | list) for value in optional.values())
            has_empty_prompt = any(matching_name(record, field) for field in self._prompts)
            if self.data.strings == "turns" or has_empty_prompt or (has_other_text and not self.data.fields):
                raise BadRecord(
                    f"it has no prompt. The fields present: {listed(record)}. Name yours with "
                    "data.fields=[PROMPT,CHOSEN,REJECTED], or only the last two if each side begins with the prompt."
                )
        unplaced = fields.needing_a_template(optional)
        if unplaced:
            raise BadRecord(
                f"the field {unplaced[0]} needs the chat template, which strings get with data.strings=turns."
            )

    def _as_text(self, prompt: _Given | None, sides: Sequence[_Given]) -> list[Example]:
        """Joins each side to the prompt as TRL does. Without a prompt, that is the text with which both begin."""
        beginning = prompt.value if prompt else ""
        start = self.tokenizer.start_spelling if self.tokenizer.adds_start else ""
        end = self.tokenizer.declared_end
        texts = [start + (beginning + side.value).removeprefix(start).removesuffix(end) + end for side in sides]
        prompt_length = len(start + beginning.removeprefix(start))
        if not prompt:
            prompt_length = len(texts[0][: common_prefix_length(*texts)].removesuffix(" "))
            if prompt_length <= len(start):
                raise BadRecord(f"it has no prompt, and {_DIFFERENT_PROMPTS}")
        return [Example(text, trained=((prompt_length, len(text)),)) for text in texts]

    def _as_conversations(self, prompt: _Given | None, sides: Sequence[_Given], optional: Fields) -> list[Example]:
        context, answers = _context_and_answers(prompt, sides, optional)
        examples = []
        for side, answer in zip(sides, answers, strict=True):
            if all(turn.is_blank or not turn.is_trained for turn in answer):
                raise BadRecord(f"the field {side.field} has no answer, and a pair needs both of its sides.")
            example, *others = examples_of(fields.conversation([*context, *answer], optional), self.template)
            if others:
                raise BadRecord(f"the chat template cannot write the answers of {side.field} in one text. Keep one.")
            # As in TRL, what the template writes after the last answer counts as a part of it.
            *spans, (start, end) = example.trained
            end = len(example.text) if answer[-1].is_trained else end
            examples.append(Example(example.text, (*spans, (start, end))))
        return examples


def _context_and_answers(
    prompt: _Given | None, sides: Sequence[_Given], optional: Fields
) -> tuple[list[Turn], list[list[Turn]]]:
    """Returns the turns that come before the answers, none of them trained on, and those of each side after them."""
    answers = [fields.turns_in(side.field, side.value, "assistant") for side in sides]
    context = fields.prompt_turns(prompt.field, prompt.value, optional) if prompt else []
    have_own_prompts = any(answer[0].role != "assistant" for answer in answers)
    if have_own_prompts or not context:
        shared = _shared_turns(*answers)
        own_context = answers[0][:shared]
        answers = [answer[shared:] for answer in answers]
        if not own_context or any(answer[0].role != "assistant" for answer in answers if answer):
            raise BadRecord(_DIFFERENT_PROMPTS)
        # Some datasets repeat the chosen side whole as `messages`.
        if prompt and not all(any(_is_same(turn, own) for own in own_context + answers[0]) for turn in context):
            raise BadRecord(
                f"the field {prompt.field} and the two sides have different prompts. To take that of the sides, use "
                f"'data.fields=[{sides[0].field},{sides[1].field}]'."
            )
        context = own_context
    context = fields.with_earlier_turns(context, optional)
    return [turn._replace(is_trained=False) for turn in context], answers


def _shared_turns(first: Sequence[Turn], second: Sequence[Turn]) -> int:
    """Returns how many turns both begin with. Of two equal conversations, the last answer is not counted."""
    pairs = zip(first, second, strict=False)
    differing = (number for number, (one, other) in enumerate(pairs) if not _is_same(one, other))
    shorter = min(len(first), len(second))
    are_equal_so_far = len(first) == len(second) and first[-1].role == "assistant"
    return next(differing, shorter - 1 if are_equal_so_far else shorter)


def _is_same(first: Turn, second: Turn) -> bool:
    def said(turn: Turn) -> object:
        return turn.role, turn.content.strip(), turn.reasoning, turn.calls

    return said(first) == said(second)
