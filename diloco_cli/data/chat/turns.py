"""One turn of a conversation, as OpenAI-style servers, TRL, LlamaFactory, axolotl and ShareGPT write it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from diloco_cli.data.readers.records import BadRecord, kind_of, listed
from diloco_cli.wording import one_of

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
THINK = "<think>"
END_THINK = "</think>"

_ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
_CALLING_ROLES = "function_call", "tool_call"  # the content of such a turn is the assistant's call
_OTHER_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    **dict.fromkeys(_CALLING_ROLES, "assistant"),
    **dict.fromkeys(["function", "observation", "function_response", "tool_response"], "tool"),
}
_SCHEMA_KEYS = {"input_schema": "parameters", "inputSchema": "parameters"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_CONTENT_KEYS = {"content", "refusal", "tool_calls", "function_call", "function_calls", *REASONING_KEYS}
# The keys that say whether a turn is trained on, each with the value that means yes.
_FLAGS = dict.fromkeys(["weight", "loss", "loss_mask", "loss_scale", "train", "training", "label"], True)
_FLAGS["masked"] = False
_FLAG_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_REFUSED_KEYS = {
    **dict.fromkeys(["train_detail", "training_detail"], "A turn is trained on whole or not at all. Use weight."),
    "tool_responses": "Write each result as a turn of its own, with the role tool.",
    "tools": "Put them into the record's field tools.",
    **dict.fromkeys(["image", "images", "audio", "videos"], "Only text can be trained on."),
}
_ARGUMENT_KEYS = "arguments", "parameters", "args", "input"
_TEXT_PARTS = "text", "input_text", "output_text", "refusal"
_REASONING_PARTS = "thinking", "reasoning"
_LEADING_REASONING = re.compile(rf"\s*{THINK}(.*?){END_THINK}(.*)", re.DOTALL)


class Turn(NamedTuple):
    place: str  # names it in errors, such as "turn 2"
    role: str
    content: str
    is_trained: bool = False
    reasoning: str = ""
    calls: tuple[dict[str, Any], ...] = ()  # in OpenAI's form, but with the arguments as an object
    others: Mapping[str, Any] = {}  # further keys for the template, such as tool_call_id

    @property
    def is_blank(self) -> bool:
        return not (self.content.strip() or self.reasoning or self.calls or self.others.get("function_calls"))


def read_turns(field: str, value: Any) -> list[Turn]:
    """Returns the turns that a field lists. Calls that stand as turns of their own join the answer before them."""
    given_turns = parsed(f"the field {field}", value)
    if not isinstance(given_turns, list):
        raise BadRecord(f"the field {field} holds {kind_of(given_turns)}, not an array of turns.")
    turns: list[Turn] = []
    for number, given in enumerate(given_turns, 1):
        turn, is_call = _read_turn(f"turn {number}", given)
        if is_call and turns and _can_join(turns[-1], turn):
            turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)
        else:
            turns.append(turn)
    return turns


def read_tools(what: str, value: Any) -> list[dict[str, Any]]:
    """Returns the definitions of the tools, each in OpenAI's form. `what` names the value in errors."""
    tools = [_as_function(tool) for tool in _objects(what, value)]
    if not all(isinstance(tool["function"].get("name"), str) for tool in tools):
        raise BadRecord(f"{what} has a tool with no name.")
    for tool in tools:  # Anthropic and MCP have other names for the parameters
        tool["function"] = {_SCHEMA_KEYS.get(key, key): item for key, item in tool["function"].items()}
    return tools


def read_flag(what: str, value: Any) -> bool:
    """Returns the truth of a boolean, of 0 or 1, or of their spellings. `what` names the value in errors."""
    flag = _FLAG_VALUES.get(str(value).strip().lower())
    if flag is None:
        raise BadRecord(f"{what} is {str(value)[:40]!r}. It says whether to train, so it must be 0, 1, true or false.")
    return flag


def read_text(what: str, value: Any) -> str:
    """Returns the text of a string, a number, a null, or content in typed parts. `what` names the value in errors."""
    match value:
        case str() | None:
            return value or ""
        case int() | float() if not isinstance(value, bool):
            return str(value)
        case dict() if value.get("type") in _TEXT_PARTS:
            return read_text(what, _value_of_part(what, value))
        case {"type": str(kind)}:
            raise BadRecord(f"{what} has a part of the type {kind[:40]!r}. Only text can be trained on.")
        case list() if all(isinstance(part, Mapping) for part in value):
            return "".join(read_text(what, part) for part in value)
    raise BadRecord(f"{what} holds {kind_of(value)}, not text.")


def parsed(what: str, value: Any) -> Any:
    """Parses a value that is text as JSON, since that is how a table's cell or a server holds a structure."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} holds text that is not JSON ({error}).") from None


def split_reasoning(content: str) -> tuple[str, str]:
    """Returns the reasoning that opens the content between think tags, or else "", and the rest of the content."""
    found = _LEADING_REASONING.match(content)
    return (found[1].strip("\n"), found[2].lstrip("\n")) if found else ("", content)


def _read_turn(place: str, given: Any) -> tuple[Turn, bool]:
    """Returns a turn in its usual form, and whether it was given as nothing but a call."""
    if not isinstance(given, Mapping):
        raise BadRecord(f"{place} is {kind_of(given)}, not an object with a role and content.")
    keys: dict[str, Any] = {_SHAREGPT_KEYS.get(key) or key: value for key, value in given.items() if value is not None}
    has_content = len(keys) == 1 or "content" in given or not _CONTENT_KEYS.isdisjoint(keys)
    if "role" not in keys or not has_content:
        raise BadRecord(f"{place} needs a role and content, or from and value. It has {listed(keys)}.")
    given_role = str(keys.pop("role")).strip().lower()
    role = _OTHER_ROLES.get(given_role, given_role)
    if role not in _ROLES:
        known = one_of([*_ROLES, "human", "gpt", "function_call", "observation"])
        raise BadRecord(f"{place} has the unknown role {given_role[:40]!r}. Use {known}.")

    content = keys.pop("content", None)
    is_call = given_role in _CALLING_ROLES
    if not keys and isinstance(content, str) and not is_call:  # as nearly all turns are
        return Turn(place, role, content, role == "assistant"), False

    for key in keys.keys() & _REFUSED_KEYS:
        if keys.pop(key):
            raise BadRecord(f"{place} has {key}, which cannot be obeyed. {_REFUSED_KEYS[key]}")
    is_trained = _take_flags(place, role, keys)
    if role in ("tool", "ipython") and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if is_call:
        keys["reasoning"], keys["tool_calls"] = _reasoning_and_calls(content, keys.get("reasoning"))
        content = None
    content, reasoning = _take_text(place, content, keys)
    calls = _take_calls(place, keys)
    if not reasoning and (keys.get("reasoning_details") or keys.get("channel", "final") != "final"):
        raise BadRecord(f"{place} has reasoning_details or a channel. Write its reasoning under the key reasoning.")
    if role != "assistant" and (reasoning or calls):
        raise BadRecord(f"{place} has reasoning or tool_calls, but its role is {role}. Only the assistant has those.")
    return Turn(place, role, content, is_trained, reasoning, calls, keys), is_call


def _can_join(earlier: Turn, call: Turn) -> bool:
    return earlier.role == "assistant" and earlier.is_trained == call.is_trained and not call.reasoning


def _take_flags(place: str, role: str, keys: dict[str, Any]) -> bool:
    """Removes the turn's flags from its keys, and returns whether it is trained on."""
    flags = [key for key in keys if key in _FLAGS]
    verdicts = [read_flag(f"the {key} of {place}", keys.pop(key)) == _FLAGS[key] for key in flags]
    if role != "assistant" and any(verdicts):
        key = flags[verdicts.index(True)]
        raise BadRecord(f"the {key} of {place} asks to train on the role {role}. Only the assistant is trained on.")
    return role == "assistant" and all(verdicts)


def _is_text(content: Any) -> bool:
    """Says whether a tool's result is text or typed parts, and so not data that has to be written as JSON."""
    if isinstance(content, list) and content:
        return all(isinstance(part, Mapping) and part.get("type") in (*_TEXT_PARTS, "image") for part in content)
    return isinstance(content, str | None)


def _reasoning_and_calls(content: Any, reasoning: Any) -> tuple[Any, Any]:
    """Splits the content of a turn that is a call. LlamaFactory puts any reasoning before the call's JSON."""
    if not isinstance(content, str):
        return reasoning, content
    leading_reasoning, calls = split_reasoning(content)
    return leading_reasoning or reasoning, calls


def _take_text(place: str, content: Any, keys: dict[str, Any]) -> tuple[str, str]:
    """Returns the turn's words and its reasoning, and removes them from its keys."""
    given_reasoning = [keys.pop(key) for key in REASONING_KEYS if key in keys]
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, Mapping) and part.get("type") in _REASONING_PARTS]
        given_reasoning += [_value_of_part(f"the content of {place}", part) for part in thoughts]
        content = [part for part in content if part not in thoughts]
    words = read_text(f"the content of {place}", content)
    words += read_text(f"the refusal of {place}", keys.pop("refusal", None))
    # Servers send the same reasoning under two keys.
    distinct_reasoning = dict.fromkeys(read_text(f"the reasoning of {place}", value) for value in given_reasoning)
    return words, "\n\n".join(filter(str.strip, distinct_reasoning))


def _value_of_part(what: str, part: Mapping[str, Any]) -> Any:
    """Returns what a typed part of the content holds. The key for it differs between tools."""
    for key in "text", part["type"], "value", "content":
        if part.get(key) is not None:
            return part[key]
    raise BadRecord(f"{what} has a part of the type {part['type']!r} with no text. It has {listed(part)}.")


def _take_calls(place: str, keys: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Returns the turn's calls with their arguments parsed, and removes them from its keys."""
    what = f"the call in {place}"
    given = _objects(what, keys.pop("tool_calls", None)) or _objects(what, keys.get("function_call"))
    keys.pop("function_call", None)
    return tuple(_with_arguments(what, _as_function(call)) for call in given)


def _with_arguments(what: str, call: dict[str, Any]) -> dict[str, Any]:
    """Returns a call with its arguments as an object, under their usual key."""
    function = dict(call["function"])
    given = [keys.pop(key) for keys in (function, call) for key in _ARGUMENT_KEYS if key in keys]
    arguments = parsed(f"`arguments` of {what}", next(filter(None, given), {}))
    has_them_elsewhere = not given and function.keys() - {"name", "index"}
    if not isinstance(function.get("name"), str) or not isinstance(arguments, Mapping) or has_them_elsewhere:
        raise BadRecord(f"{what} needs a name, and arguments that are an object. It has {listed(call['function'])}.")
    return call | {"function": function | {"arguments": arguments}}


def _objects(what: str, value: Any) -> list[Mapping[str, Any]]:
    """Returns a list of objects. It may be given as one object, and the list or each object as JSON."""
    value = parsed(what, value or [])
    objects = [parsed(what, item) for item in value] if isinstance(value, list) else [value]
    for item in objects:
        if not isinstance(item, Mapping):
            raise BadRecord(f"{what} holds {kind_of(item)}, not an object.")
    return objects


def _as_function(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a call or a tool with its name and the rest inside `function`, where a server's template finds them."""
    keys = {key: value for key, value in given.items() if value is not None}
    if isinstance(keys.get("function"), Mapping):
        return keys if "type" in keys else {"type": "function"} | keys
    keys.pop("type", None)
    outer = {"id": keys.pop("id")} if "id" in keys else {}
    return {"type": "function", **outer, "function": keys}
