"""The forms in which people save conversations, all read as a list of turns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from diloco_cli.data.chat import fields
from diloco_cli.data.chat.examples import examples_of
from diloco_cli.data.chat.fields import Fields
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.chat.turns import REASONING_KEYS, Turn, read_text, read_turns
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, Cells, check_text, kind_of, listed, matching_name
from diloco_cli.wording import one_of

# A form is one field that holds the turns, or two that hold a prompt and its answer. The last form is Alpaca's.
_USUAL_FIELDS = ("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")
_OF_A_PAIR = (
    "it is a pair of a chosen and a rejected answer. Train on those with data=preferences objective=dpo. To train on "
    "the chosen side alone, use data.fields=chosen or 'data.fields=[prompt,chosen]'."
)


class Conversations(NamedTuple):
    """The schema of `data=chat`, which takes each record for a conversation."""

    named_fields: Sequence[str] | None
    template: ChatTemplate

    def columns(self, names: Collection[str]) -> list[str]:
        """Returns the columns to read: those of every form that is there, since a table may mix forms."""
        needed = [field for form in self._forms_in(names) for field in form]
        return fields.columns_among(names, needed) if needed else []

    def missing(self, names: Iterable[str]) -> str:
        names = list(names)
        if self._is_pair(names):
            return _OF_A_PAIR
        forms = one_of(" with ".join(form) for form in self._forms)
        return f"a conversation needs {forms}. The fields present: {listed(names)}. Name yours with data.fields."

    def pieces(self, record: Any) -> list[Piece]:
        """Returns the record's conversation as one piece, which has no text if there is nothing to learn from it."""
        if not isinstance(record, Mapping):
            raise BadRecord(f"a conversation is an object, but this is {kind_of(record)}.")
        form = self._form_of(record)
        optional = fields.optional_fields(record, taken=form.values())
        if "rejected" in optional and self._is_pair(optional):
            raise BadRecord(_OF_A_PAIR)
        fields.refuse_media(optional)
        turns = _turns(record, form, optional)

        answers = [turn for turn in turns if turn.is_trained]
        if not answers or not fields.is_wanted(optional):
            return [Piece(is_unwanted=True)]
        if all(answer.is_blank for answer in answers):
            return [Piece(starts_document=True)]
        examples = examples_of(fields.conversation(turns, optional), self.template)
        text = "".join(example.text for example in examples)
        check_text(text)
        return [Piece(text, starts_document=True, ends_document=True, examples=examples)]

    @property
    def _forms(self) -> Sequence[Sequence[str]]:
        return [self.named_fields] if self.named_fields else _USUAL_FIELDS

    def _is_pair(self, names: Collection[str]) -> bool:
        """Says whether these are the fields of a preference, of which the user has not chosen one side."""
        return not self.named_fields and all(matching_name(names, side) for side in ("chosen", "rejected"))

    def _forms_in(self, names: Collection[str]) -> list[Sequence[str]]:
        """Returns the forms whose fields are all among these names."""
        return [form for form in self._forms if all(matching_name(names, field) for field in form)]

    def _form_of(self, record: Mapping[str, Any]) -> dict[str, str]:
        """Returns the fields of the first form that the record fills, each with the record's own spelling of it."""
        empty_forms = []
        for wanted in self._forms:
            form = {field: matching_name(record, field) or "" for field in wanted}
            if not all(form.values()):
                continue
            if record[form[wanted[0]]]:
                return form
            empty_forms.append(form)
        if not empty_forms:
            raise BadRecord(self.missing(record))
        return empty_forms[0]


def _turns(record: Mapping[str, Any], form: Mapping[str, str], optional: Fields) -> list[Turn]:
    """Returns all the turns: those of the form, after any that the fields `system` and `history` hold."""
    values = [record[name] for name in form.values()]
    if isinstance(record, Cells):
        values = [fields.turns_in_cell(text) or text for text in values]
    match list(zip(form, values, strict=True)):
        case [(field, listing)]:
            turns = read_turns(field, listing or [])
        case [(prompt_field, prompt), (answer_field, answer)]:
            turns = fields.prompt_turns(prompt_field, prompt, optional)
            turns += _with_reasoning(fields.turns_in(answer_field, answer, "assistant"), optional)
    if not any(turn.role == "assistant" for turn in turns):
        raise BadRecord("the conversation has no assistant turn to train on.")
    return fields.with_earlier_turns(turns, optional)


def _with_reasoning(answer: list[Turn], optional: Fields) -> list[Turn]:
    """Gives an answer the reasoning that stands in a field beside it."""
    reasoning = fields.first_of(optional, REASONING_KEYS)
    if isinstance(reasoning, list):  # of steps
        reasoning = "\n".join(read_text("the field reasoning", step) for step in reasoning)
    first, *later = answer
    if not isinstance(reasoning, str) or first.reasoning:
        return answer
    return [first._replace(reasoning=reasoning), *later]
