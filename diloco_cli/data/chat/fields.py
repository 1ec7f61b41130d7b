"""The fields of a record that go with its turns, such as its tools or its system message."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from diloco_cli.data.chat.examples import Conversation
from diloco_cli.data.chat.turns import REASONING_KEYS, Turn, parsed, read_flag, read_text, read_tools, read_turns
from diloco_cli.data.readers.records import BadRecord, matching_name

_FLAGS = "label", "kto_tag", "weight"
_SYSTEM_FIELDS = "system", "system_prompt"
_TOOL_FIELDS = "tools", "functions"
_INPUT_FIELDS = "input", "context"  # they go with a prompt
_VARIABLES = "enable_thinking", "reasoning_effort", "documents"  # for the template, beside chat_template_kwargs
_MEDIA_FIELDS = "image", "images", "videos", "audios"
_FOR_A_TEMPLATE = *_SYSTEM_FIELDS, *_TOOL_FIELDS, *_VARIABLES, "history", "chat_template_kwargs"
_OPTIONAL_FIELDS = *_FOR_A_TEMPLATE, *_INPUT_FIELDS, *_MEDIA_FIELDS, *_FLAGS, *REASONING_KEYS, "chosen", "rejected"
_NOTHING: tuple[object, ...] = None, "", [], "[]"

Fields = dict[str, Any]  # those of a record that are not empty, by their names in lower case


def columns_among(names: Collection[str], needed: Iterable[str]) -> list[str]:
    """Returns those of a table's columns that hold the needed fields or any optional one."""
    matches = [matching_name(names, field) for field in (*needed, *_OPTIONAL_FIELDS)]
    return list(dict.fromkeys(filter(None, matches)))


def optional_fields(record: Mapping[str, Any], taken: Collection[str]) -> Fields:
    return {
        name.strip().casefold(): value for name, value in record.items() if name not in taken and value not in _NOTHING
    }


def first_of(optional: Fields, names: Iterable[str]) -> Any:
    return next((optional[name] for name in names if name in optional), None)


def needing_a_template(optional: Fields) -> list[str]:
    """Returns those of the fields that only a conversation has a place for."""
    return [name for name in (*_FOR_A_TEMPLATE, *_INPUT_FIELDS) if name in optional]


def refuse_media(optional: Fields) -> None:
    for field in _MEDIA_FIELDS:
        if field in optional:
            raise BadRecord(f"the field {field} is not empty. Only text can be trained on.")


def conversation(turns: Sequence[Turn], optional: Fields) -> Conversation:
    """Returns the turns with the record's tools, and with what it tells the template."""
    tools = read_tools("the field tools", first_of(optional, _TOOL_FIELDS))
    return Conversation(turns, tools or None, _variables(optional))


def turns_in(field: str, value: Any, role: str) -> list[Turn]:
    """Returns the turns that the field holds, or else its text as one turn of this role."""
    if value and isinstance(value, list):
        return read_turns(field, value)
    if isinstance(value, Mapping) and "type" not in value:
        return read_turns(field, [value])
    return [Turn(f"the field {field}", role, read_text(f"the field {field}", value), is_trained=role == "assistant")]


def turns_in_cell(text: str) -> Any:
    """Returns the turn or the turns that a table's cell holds as JSON, or None if it holds any other text."""
    try:
        value = parsed("", text) if text.startswith(("[", "{")) else None
    except BadRecord:
        return None
    match value:
        case [{"role": _} | {"from": _}, *_] | {"role": _, "content": _} | {"from": _, "value": _}:
            return value
    return None


def prompt_turns(field: str, value: Any, optional: Fields) -> list[Turn]:
    """Returns the turns of a prompt, none of which is trained on. A prompt that is text gets any `input` added."""
    turns = [turn._replace(is_trained=False) for turn in turns_in(field, value, "user")]
    if isinstance(value, list | Mapping):
        return turns
    *earlier, last = turns
    for name in _INPUT_FIELDS:
        addition = read_text(f"the field {name}", optional.get(name))
        if addition.strip() not in ("", last.content.strip()):
            last = last._replace(content=f"{last.content}\n\n{addition}")
    return [*earlier, last]


def is_wanted(optional: Fields) -> bool:
    """Says whether the record is to be learned from. KTO's data marks its bad answers with a false label."""
    flags = {name: optional[name] for name in _FLAGS if name in optional}
    label = str(flags.pop("label", True)).strip().lower()
    if label in ("0", "0.0", "-1", "-1.0"):
        raise BadRecord(
            f"its label is {label}, which may be a class or a bad answer. Write false, or rename the field."
        )
    return label != "false" and all(read_flag(f"the field {name}", value) for name, value in flags.items())


def with_earlier_turns(turns: list[Turn], optional: Fields) -> list[Turn]:
    """Returns the turns after any that the fields `system` and `history` hold."""
    if "history" in optional:
        system_turns = turns[:1] if turns[0].role == "system" else []
        turns = system_turns + _history(optional["history"]) + turns[len(system_turns) :]
    return _with_system(turns, read_text("the field system", first_of(optional, _SYSTEM_FIELDS)))


def _history(value: Any) -> list[Turn]:
    """Returns LlamaFactory's earlier questions and answers as turns. As there, the answers are trained on."""
    pairs = parsed("the field history", value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("the field history must be an array of pairs, each of a question and its answer.")
    turns = []
    for number, (question, answer) in enumerate(pairs, 1):
        place = f"pair {number} of the history"
        turns.append(Turn(place, "user", read_text(place, question)))
        turns.append(Turn(place, "assistant", read_text(place, answer), is_trained=True))
    return turns


def _with_system(turns: list[Turn], system: str) -> list[Turn]:
    """Puts the text of the field `system` first, unless a turn has it already."""
    system_turns = [turn.content.strip() for turn in turns if turn.role == "system"]
    if not system.strip() or system.strip() in system_turns:
        return turns
    if system_turns:
        raise BadRecord("the field system and the turn with the role system differ. Keep one of them.")
    return [Turn("the field system", "system", system), *turns]


def _variables(optional: Fields) -> dict[str, Any]:
    """Returns what the record tells the template, such as enable_thinking."""
    variables = {name: optional[name] for name in _VARIABLES if name in optional}
    if "enable_thinking" in variables:
        variables["enable_thinking"] = read_flag("the field enable_thinking", variables["enable_thinking"])
    if "documents" in variables:
        variables["documents"] = parsed("the field documents", variables["documents"])
    given = parsed("the field chat_template_kwargs", optional.get("chat_template_kwargs", {}))
    if not isinstance(given, Mapping) or given.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise BadRecord("chat_template_kwargs must be an object, without messages, tools or add_generation_prompt.")
    return variables | {name: value for name, value in given.items() if value is not None}
