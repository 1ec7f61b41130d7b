"""Finds a tokenizer's definition, its named tokens and its chat template among a model's files."""

import codecs
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from diloco_cli.data import hub
from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError

FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOLS_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
PROCESSORS_TEMPLATE_FILE = "chat_template.json"
OLDER_DEFINITIONS = "tokenizer.model", "vocab.json"
OLDER_SETTINGS = "special_tokens_map.json", "added_tokens.json"
ALL_FILES = (
    FILE,
    SETTINGS_FILE,
    *OLDER_DEFINITIONS,
    "merges.txt",
    *OLDER_SETTINGS,
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)

_MODEL_CONFIG = "config.json"  # its model_type implies a class of tokenizer


class TokenizerFiles(NamedTuple):
    definition: str  # as in a tokenizer.json
    settings: dict[str, Any]  # as in a tokenizer_config.json, with any chat template


class _AddedToken(msgspec.Struct):
    content: str


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def has_tokenizer(model: str) -> bool:
    return any(hub.fetch(model, file) for file in (FILE, *OLDER_DEFINITIONS))


def read(name: str) -> TokenizerFiles:
    """Reads a tokenizer.json, a model's folder, or a name on the Hugging Face hub."""
    path = Path(name).expanduser()
    is_file = path.is_file() or name.lower().endswith(".json")
    if is_file and path.name != FILE:  # the other files are looked for only beside one of the usual name
        return TokenizerFiles(read_text(path), {})
    model = str(path.parent) if is_file else name
    file = path if is_file else hub.fetch(model, FILE)
    if file is None and not has_tokenizer(model):
        raise InputError(f"{name} has no {FILE}, nor any other file that defines a tokenizer.")

    definition = read_text(file) if file else None
    settings_file = hub.fetch(model, SETTINGS_FILE)
    settings = hub.read_json(settings_file) if settings_file else {}
    if definition is None or _leaves_tokens_unsaid(model, definition, settings):
        definition, settings = _as_transformers_reads(model, definition, settings)
    template = _template(model, settings)
    return TokenizerFiles(definition, settings | {"chat_template": template} if template else settings)


def _leaves_tokens_unsaid(model: str, definition: str, settings: Mapping[str, Any]) -> bool:
    """Says whether the two usual files may leave special tokens to other files, or to the defaults of a class.

    Today's models say it all in those two, which spares them the seconds that transformers takes to import.
    """
    try:
        defined = {token.content for token in msgspec.json.decode(definition, type=_AddedTokens).added_tokens}
    except msgspec.DecodeError:
        return False  # the library says what is wrong with it
    listed = settings.get("added_tokens_decoder")
    if listed is None and any(hub.fetch_optional(model, file) for file in OLDER_SETTINGS):
        return True
    if any(token.get("content") not in defined for token in (listed or {}).values()):
        return True
    has_class_with_defaults = settings.get("tokenizer_class") not in ("PreTrainedTokenizerFast", "TokenizersBackend")
    return bool(settings) and has_class_with_defaults and not settings.keys() >= {"bos_token", "eos_token"}


def _as_transformers_reads(model: str, definition: str | None, settings: dict[str, Any]) -> TokenizerFiles:
    """Returns the definition and the settings with every token that transformers adds or names."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it would point out that torch is missing
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        _copy_for_transformers(model, settings, Path(folder))
        try:
            theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            inner = tokenizers.Tokenizer.from_str(definition or theirs.backend_tokenizer.to_str())
        except Exception as error:  # neither library has a class of its own
            cause = " ".join(str(error).replace(folder, model).split())
            raise InputError(f"The tokenizer of {model} cannot be read: {cause}") from None

    defined = {token.content for token in inner.get_added_tokens_decoder().values()}
    inner.add_tokens(
        [token for _, token in sorted(theirs.added_tokens_decoder.items()) if token.content not in defined]
    )
    named_tokens = {key: token for key, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    return TokenizerFiles(inner.to_str(), settings | named_tokens)


def _copy_for_transformers(model: str, settings: Mapping[str, Any], folder: Path) -> None:
    """Copies a tokenizer's files, so that transformers cannot ask the hub for more, nor find code to run."""
    for name, content in hub.read_matching(model, ALL_FILES).items():
        if "chat_template" not in name:
            (folder / name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
    safe_settings = {key: value for key, value in settings.items() if key != "auto_map"}
    model_config = hub.fetch_optional(model, _MODEL_CONFIG)
    if model_config:
        (folder / _MODEL_CONFIG).write_text(json.dumps({"model_type": hub.read_json(model_config).get("model_type")}))
    else:
        safe_settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    (folder / SETTINGS_FILE).write_text(json.dumps(safe_settings))


def _template(model: str, settings: Mapping[str, Any]) -> str | None:
    """Returns the model's chat template. One named tool_use is joined to it, for conversations that have tools."""
    by_name = _named_templates(settings.get("chat_template"))
    default_file = hub.fetch_optional(model, TEMPLATE_FILE)
    if default_file:  # files take the place of all that the settings hold
        tools_file = hub.fetch_optional(model, TOOLS_TEMPLATE_FILE)
        by_name = {"default": read_text(default_file)} | ({"tool_use": read_text(tools_file)} if tools_file else {})
    elif not by_name:
        processors_file = hub.fetch_optional(model, PROCESSORS_TEMPLATE_FILE)
        by_name = _named_templates(processors_file and hub.read_json(processors_file).get("chat_template"))

    if "tool_use" not in by_name:
        return by_name.get("default")
    with_tools = by_name["tool_use"].removesuffix("\n")  # as Jinja does at the end of a template
    without_tools = by_name.get("default", with_tools).removesuffix("\n")
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without_tools}{{% endif %}}"


def _named_templates(given: Any) -> dict[str, str]:
    match given:
        case str():
            return {"default": given}
        case dict():
            return given
        case list():
            return {entry["name"]: entry["template"] for entry in given}
    return {}


def with_template(files: Mapping[str, bytes], template: str) -> dict[str, bytes]:
    """Returns a tokenizer's files with this template in place of all that they have."""
    kept = {name: content for name, content in files.items() if "chat_template" not in name}
    return kept | {TEMPLATE_FILE: template.encode()}


def for_any_reader(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns a tokenizer's files with settings that transformers 4 and 5 and llama.cpp all read alike."""
    if SETTINGS_FILE not in files:
        return dict(files)
    given = json.loads(files[SETTINGS_FILE])
    settings = dict(given)
    if TEMPLATE_FILE in files:  # before 4.47, transformers read only the settings
        templates = {"default": files[TEMPLATE_FILE], "tool_use": files.get(TOOLS_TEMPLATE_FILE)}
        listed = [{"name": name, "template": text.decode("utf-8-sig")} for name, text in templates.items() if text]
        settings["chat_template"] = listed if len(listed) > 1 else listed[0]["template"]
    if settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])  # or 4 adds token_type_ids
    if isinstance(settings.get("extra_special_tokens"), list):  # 4 takes only an object there
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings == given:
        return dict(files)
    return {**files, SETTINGS_FILE: json.dumps(settings, indent=2, ensure_ascii=False).encode()}
