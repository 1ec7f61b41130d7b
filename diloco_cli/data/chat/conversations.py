"""The forms in which people save conversations, all read as a list of messages."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from diloco_cli.data.chat.template import ChatTemplate, Conversation
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, check_text, kind_of, listed, matching_name
from diloco_cli.wording import one_of

# A form is one field that holds the turns, or two that hold a prompt and its answer. The last form is Alpaca's.
_USUAL_FIELDS = ("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")
_OPTIONAL_FIELDS = "system", "tools", "input"
_ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}

Turn = dict[str, Any]


class Conversations(NamedTuple):
    """The schema of `data=chat`, which takes each record for a conversation."""

    fields: Sequence[str] | None
    template: ChatTemplate

    def columns(self, names: Collection[str]) -> list[str]:
        """Returns the columns to read: those of every form that is there, since a table may mix forms."""
        needed = [field for form in self._forms_in(names) for field in form]
        if not needed:
            return []
        matches = [matching_name(names, field) for field in (*needed, *_OPTIONAL_FIELDS)]
        return list(dict.fromkeys(name for name in matches if name))

    def missing(self, names: Iterable[str]) -> str:
        forms = one_of(" with ".join(form) for form in self._forms)
        return f"a conversation needs {forms}. The fields present: {listed(names)}. Name yours with data.fields."

    def pieces(self, record: Any) -> list[Piece]:
        """Returns the record's conversation as one piece, which is empty if all of its answers are blank."""
        if not isinstance(record, Mapping):
            raise BadRecord(f"a conversation is an object, but this is {kind_of(record)}.")
        turns = self._turns(record)
        tools = _parsed("tools", _field(record, "tools") or None)

        answers = [index for index, turn in enumerate(turns) if _is_trained_on(turn)]
        if not answers:
            raise BadRecord("the conversation has no assistant turn to train on.")
        if all(_is_blank(turns[index]) for index in answers):
            return [Piece(starts_document=True)]
        text, trained = self.template.render(Conversation(turns, tools), answers)
        check_text(text)
        return [Piece(text, starts_document=True, ends_document=True, trained=trained)]

    @property
    def _forms(self) -> Sequence[Sequence[str]]:
        return [self.fields] if self.fields else _USUAL_FIELDS

    def _forms_in(self, names: Collection[str]) -> list[Sequence[str]]:
        """Returns the forms whose fields are all among these names."""
        return [form for form in self._forms if all(matching_name(names, field) for field in form)]

    def _turns(self, record: Mapping[str, Any]) -> list[Turn]:
        """Returns the record's turns, in the first form that it fills. A `system` field becomes the first turn."""
        forms = self._forms_in(record)
        if not forms:
            raise BadRecord(self.missing(record))
        filled_forms = (form for form in forms if _field(record, form[0]))
        match next(filled_forms, forms[0]):
            case [name]:
                turns = _listed_turns(name, _parsed(name, _field(record, name) or []))
            case [prompt, answer]:
                turns = _prompt_turns(record, prompt) + _turns_in_field(record, answer, "assistant")

        system = _text("system", _field(record, "system"))
        has_system_turn = any(turn["role"] == "system" for turn in turns)
        if system.strip() and not has_system_turn:
            return [{"role": "system", "content": system}, *turns]
        return turns


def _is_trained_on(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def _is_blank(turn: Turn) -> bool:
    return not turn["content"].strip() and not turn.get("tool_calls")


def _field(record: Mapping[str, Any], wanted: str) -> Any:
    """Returns the value of a field, whatever the letter case of its name, or None if the record lacks it."""
    name = matching_name(record, wanted)
    return record[name] if name else None


def _parsed(field: str, value: Any) -> Any:
    """Parses a value that is text as JSON, since that is how a table's cell holds a list."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"the field {field} holds text that is not JSON ({error}).") from None


def _prompt_turns(record: Mapping[str, Any], field: str) -> list[Turn]:
    """Returns the turns of a prompt, none of which is trained on. Alpaca's `input` is added to its instruction."""
    turns: list[Turn] = [turn | {"weight": 0} for turn in _turns_in_field(record, field, "user")]
    if field == "instruction":
        context = _text("input", _field(record, "input"))
        if context.strip():
            turns[-1]["content"] += f"\n\n{context}"
    return turns


def _turns_in_field(record: Mapping[str, Any], field: str, role: str) -> list[Turn]:
    """Returns the turns that the field lists, or else its text as one turn of this role."""
    value = _field(record, field)
    if value and isinstance(value, list):
        return _listed_turns(field, value)
    return [{"role": role, "content": _text(field, value)}]


def _listed_turns(field: str, turns: Any) -> list[Turn]:
    if not isinstance(turns, list):
        raise BadRecord(f"the field {field} holds {kind_of(turns)}, not an array of turns.")
    return [_turn(f"turn {number}", turn) for number, turn in enumerate(turns, 1)]


def _turn(place: str, given: Any) -> Turn:
    """Checks a turn, and returns it with a usual role and with text as its content. `place` names it in errors."""
    if not isinstance(given, Mapping):
        raise BadRecord(f"{place} is {kind_of(given)}, not an object with a role and content.")
    # In Parquet and Arrow, every turn has the keys of all the others, as nulls.
    turn: Turn = {_SHAREGPT_KEYS.get(key) or key: value for key, value in given.items() if value is not None}
    has_content = bool(given.keys() & {"content", "value", "tool_calls"})
    if "role" not in turn or not has_content:
        raise BadRecord(f"{place} needs a role and content, or from and value. It has {listed(turn)}.")

    role = str(turn["role"]).strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        known = one_of([*_ROLES, *_SHAREGPT_ROLES])
        raise BadRecord(f"{place} has the unknown role {str(turn['role'])[:40]!r}. Use {known}.")
    return turn | {"role": role, "content": _text(f"the content of {place}", turn.get("content"))}


def _text(what: str, value: Any) -> str:
    """Returns the text of a string, a number, a null, or content in typed parts. `what` names the value in errors."""
    match value:
        case str() | None:
            return value or ""
        case int() | float() if not isinstance(value, bool):
            return str(value)
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)}:
            raise BadRecord(f"{what} has a part of the type {kind[:40]!r}. Only text can be trained on.")
        case list() if all(isinstance(part, Mapping) for part in value):
            return "".join(_text(what, part) for part in value)
    raise BadRecord(f"{what} holds {kind_of(value)}, not text.")
