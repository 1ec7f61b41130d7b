"""The forms in which people save conversations, all read as a list of turns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from diloco_cli.data.chat.examples import Conversation, examples_of
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.chat.turns import REASONING_KEYS, Turn, parsed, read_flag, read_text, read_tools, read_turns
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.readers.records import BadRecord, Cells, check_text, kind_of, listed, matching_name
from diloco_cli.wording import one_of

# A form is one field that holds the turns, or two that hold a prompt and its answer. The last form is Alpaca's.
_USUAL_FIELDS = ("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")
_SYSTEM_FIELDS = "system", "system_prompt"
_TOOL_FIELDS = "tools", "functions"
_INPUT_FIELDS = "input", "context"  # they go with an instruction
_VARIABLES = "enable_thinking", "reasoning_effort", "documents"  # for the template, beside chat_template_kwargs
_FLAGS = "label", "kto_tag", "weight"
_MEDIA_FIELDS = "image", "images", "videos", "audios"
_OPTIONAL_FIELDS = (
    *_SYSTEM_FIELDS,
    *_TOOL_FIELDS,
    *_INPUT_FIELDS,
    *_VARIABLES,
    *_FLAGS,
    *_MEDIA_FIELDS,
    *REASONING_KEYS,
    "history",
    "chosen",
    "chat_template_kwargs",
)
_NOTHING: tuple[object, ...] = None, "", [], "[]"

Fields = dict[str, Any]  # those of a record that are not empty, by the names that are asked for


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
        """Returns the record's conversation as one piece, which has no text if there is nothing to learn from it."""
        if not isinstance(record, Mapping):
            raise BadRecord(f"a conversation is an object, but this is {kind_of(record)}.")
        form = self._form_of(record)
        optional = _optional_fields(record, form.values())
        turns = _turns(record, form, optional)
        _check_obeyable(optional, turns)

        answers = [turn for turn in turns if turn.is_trained]
        if not answers or not _is_wanted(optional):
            return [Piece(is_unwanted=True)]
        if all(answer.is_blank for answer in answers):
            return [Piece(starts_document=True)]
        tools = read_tools("the field tools", _first_of(optional, _TOOL_FIELDS))
        examples = examples_of(Conversation(turns, tools or None, _variables(optional)), self.template)
        text = "".join(example.text for example in examples)
        check_text(text)
        return [Piece(text, starts_document=True, ends_document=True, examples=examples)]

    @property
    def _forms(self) -> Sequence[Sequence[str]]:
        return [self.fields] if self.fields else _USUAL_FIELDS

    def _forms_in(self, names: Collection[str]) -> list[Sequence[str]]:
        """Returns the forms whose fields are all among these names."""
        return [form for form in self._forms if all(matching_name(names, field) for field in form)]

    def _form_of(self, record: Mapping[str, Any]) -> dict[str, str]:
        """Returns the fields of the first form that the record fills, each with the record's own spelling of it."""
        empty_forms = []
        for fields in self._forms:
            form = {field: matching_name(record, field) or "" for field in fields}
            if not all(form.values()):
                continue
            if record[form[fields[0]]]:
                return form
            empty_forms.append(form)
        if not empty_forms:
            raise BadRecord(self.missing(record))
        return empty_forms[0]


def _optional_fields(record: Mapping[str, Any], taken: Collection[str]) -> Fields:
    """Returns the record's further fields that are not empty, by their names in lower case."""
    return {
        name.strip().casefold(): value for name, value in record.items() if name not in taken and value not in _NOTHING
    }


def _first_of(optional: Fields, names: Iterable[str]) -> Any:
    return next((optional[name] for name in names if name in optional), None)


def _turns(record: Mapping[str, Any], form: Mapping[str, str], optional: Fields) -> list[Turn]:
    """Returns all the turns: those of the form, after any that the fields `system` and `history` hold."""
    match list(form.items()):
        case [(field, name)]:
            turns = read_turns(field, record[name] or [])
        case [(prompt_field, prompt_name), (answer_field, answer_name)]:
            are_cells = isinstance(record, Cells)
            prompt = _turns_in_field(prompt_field, record[prompt_name], "user", are_cells)
            answer = _turns_in_field(answer_field, record[answer_name], "assistant", are_cells)
            turns = _as_prompt(prompt, prompt_field, optional) + _with_reasoning(answer, optional)
    if not any(turn.role == "assistant" for turn in turns):
        raise BadRecord("the conversation has no assistant turn to train on.")
    if "history" in optional:
        system_turns = turns[:1] if turns[0].role == "system" else []
        turns = system_turns + _history(optional["history"]) + turns[len(system_turns) :]
    return _with_system(turns, read_text("the field system", _first_of(optional, _SYSTEM_FIELDS)))


def _turns_in_field(field: str, value: Any, role: str, is_cell: bool) -> list[Turn]:
    """Returns the turns that the field lists, or else its text as one turn of this role."""
    if is_cell:
        value = _turns_in_cell(value) or value
    if value and isinstance(value, list):
        return read_turns(field, value)
    return [Turn(f"the field {field}", role, read_text(f"the field {field}", value), is_trained=role == "assistant")]


def _turns_in_cell(text: str) -> list[Any] | None:
    """Returns the list of turns that a table's cell holds as JSON, or None if it holds any other text."""
    try:
        value = parsed("", text) if text.startswith("[") else None
    except BadRecord:
        return None
    match value:
        case [{"role": _} | {"from": _}, *_]:
            return value
    return None


def _as_prompt(turns: list[Turn], field: str, optional: Fields) -> list[Turn]:
    """Returns the turns with none of them trained on. Alpaca's `input` is added to its instruction."""
    *earlier, last = (turn._replace(is_trained=False) for turn in turns)
    if field == "instruction":
        context = read_text("the field input", _first_of(optional, _INPUT_FIELDS))
        if context.strip():
            last = last._replace(content=f"{last.content}\n\n{context}")
    return [*earlier, last]


def _with_reasoning(answer: list[Turn], optional: Fields) -> list[Turn]:
    """Gives an answer the reasoning that stands in a field beside it."""
    reasoning = _first_of(optional, REASONING_KEYS)
    first, *later = answer
    if not isinstance(reasoning, str) or first.reasoning:
        return answer
    return [first._replace(reasoning=reasoning), *later]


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


def _check_obeyable(optional: Fields, turns: Sequence[Turn]) -> None:
    """Refuses a record that has more to say than its turns hold."""
    for field in _MEDIA_FIELDS:
        if field in optional:
            raise BadRecord(f"the field {field} is not empty. Only text can be trained on.")
    if "chosen" in optional and turns[-1].role != "assistant":
        raise BadRecord("its last answer is in the field chosen. Append that to the turns.")


def _is_wanted(optional: Fields) -> bool:
    """Says whether the record is to be learned from. KTO's data marks its bad answers with a false label."""
    flags = {name: optional[name] for name in _FLAGS if name in optional}
    label = str(flags.pop("label", True)).strip().lower()
    if label in ("0", "0.0"):
        raise BadRecord("its label is 0, which may be a class or a bad answer. Write false, or rename the field.")
    return label != "false" and all(read_flag(f"the field {name}", value) for name, value in flags.items())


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
