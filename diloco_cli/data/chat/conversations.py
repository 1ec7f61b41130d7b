"""The forms in which people save conversations, all read as a list of messages."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from diloco_cli.data.chat.template import ChatTemplate, Conversation
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, check_text, kind_of, listed, matching_name
from diloco_cli.wording import one_of

# A field of turns, or those of a prompt and its answer. The last is Alpaca's.
_USUAL_FIELDS = ("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")
_OPTIONAL_FIELDS = "system", "tools", "input"
_ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}

Turn = dict[str, Any]


class Conversations(NamedTuple):
    """The schema of `data=chat`."""

    fields: Sequence[str] | None
    template: ChatTemplate

    def columns(self, names: Collection[str]) -> list[str]:
        """Of every form that is there, since a table may mix them."""
        needed = [field for form in self._forms_in(names) for field in form]
        wanted = (matching_name(names, field) for field in (*needed, *_OPTIONAL_FIELDS) if needed)
        return list(dict.fromkeys(filter(None, wanted)))

    def missing(self, names: Iterable[str]) -> str:
        forms = one_of(" with ".join(form) for form in self._forms)
        return f"a conversation needs {forms}. The fields present: {listed(names)}. Name yours with data.fields."

    def pieces(self, record: Any) -> list[Piece]:
        if not isinstance(record, Mapping):
            raise BadRecord(f"a conversation is an object, but this is {kind_of(record)}.")
        turns = self._turns(record)
        tools = _parsed("tools", _field(record, "tools") or None)
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight") != 0]
        if not answers:
            raise BadRecord("the conversation has no assistant turn to train on.")
        if not any(turns[index]["content"].strip() or turns[index].get("tool_calls") for index in answers):
            return [Piece(starts_document=True)]
        text, trained = self.template.render(Conversation(turns, tools), answers)
        check_text(text)
        return [Piece(text, starts_document=True, ends_document=True, trained=trained)]

    @property
    def _forms(self) -> Sequence[Sequence[str]]:
        return [self.fields] if self.fields else _USUAL_FIELDS

    def _forms_in(self, names: Collection[str]) -> list[Sequence[str]]:
        return [form for form in self._forms if all(matching_name(names, field) for field in form)]

    def _turns(self, record: Mapping[str, Any]) -> list[Turn]:
        forms = self._forms_in(record)
        if not forms:
            raise BadRecord(self.missing(record))
        match next((form for form in forms if _field(record, form[0])), forms[0]):
            case [name]:
                turns = _listed_turns(name, _parsed(name, _field(record, name) or []))
            case [prompt, answer]:
                asked: list[Turn] = [turn | {"weight": 0} for turn in _side(record, prompt, "user")]
                if prompt == "instruction" and (context := _text("input", _field(record, "input"))).strip():
                    asked[-1]["content"] += f"\n\n{context}"
                turns = asked + _side(record, answer, "assistant")
        system = _text("system", _field(record, "system"))
        lacks_system = system.strip() and all(turn["role"] != "system" for turn in turns)
        return [{"role": "system", "content": system}, *turns] if lacks_system else turns


def _field(record: Mapping[str, Any], wanted: str) -> Any:
    name = matching_name(record, wanted)
    return record[name] if name else None


def _parsed(field: str, value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"the field {field} holds text that is not JSON ({error}).") from None


def _side(record: Mapping[str, Any], field: str, role: str) -> list[Turn]:
    value = _field(record, field)
    is_list = value and isinstance(value, list)
    return _listed_turns(field, value) if is_list else [{"role": role, "content": _text(field, value)}]


def _listed_turns(field: str, turns: Any) -> list[Turn]:
    if not isinstance(turns, list):
        raise BadRecord(f"the field {field} holds {kind_of(turns)}, not an array of turns.")
    return [_turn(f"turn {number}", each) for number, each in enumerate(turns, 1)]


def _turn(place: str, given: Any) -> Turn:
    if not isinstance(given, Mapping):
        raise BadRecord(f"{place} is {kind_of(given)}, not an object with a role and content.")
    # In Parquet and Arrow, every turn has the keys of all the others, as nulls.
    turn: Turn = {_SHAREGPT_KEYS.get(key) or key: value for key, value in given.items() if value is not None}
    if "role" not in turn or not (given.keys() & {"content", "value", "tool_calls"}):
        raise BadRecord(f"{place} needs a role and content, or from and value. It has {listed(turn)}.")
    role = str(turn["role"]).strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        known = one_of([*_ROLES, *_SHAREGPT_ROLES])
        raise BadRecord(f"{place} has the unknown role {str(turn['role'])[:40]!r}. Use {known}.")
    return turn | {"role": role, "content": _text(f"the content of {place}", turn.get("content"))}


def _text(what: str, value: Any) -> str:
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
