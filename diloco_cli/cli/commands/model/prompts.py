"""The prompts of `diloco sample`, from its options to their tokens."""

from pathlib import Path
from typing import Any, NamedTuple

from diloco_cli.cli.arguments import Options
from diloco_cli.data.chat.examples import Conversation, prompt_of
from diloco_cli.data.chat.template import ChatTemplate, read_template
from diloco_cli.data.chat.turns import Turn, read_tools
from diloco_cli.data.readers import json_records, records
from diloco_cli.data.readers.records import BadRecord
from diloco_cli.data.text import read_text
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError


class Prompts(NamedTuple):
    tokens: list[list[int]]
    stops: list[int]  # the tokens that end an answer under the chat template, if there is one


def read_prompts(tokenizer: Tokenizer, options: Options) -> Prompts:
    """Returns the tokens of --prompt, or of each prompt in the file --prompts."""
    texts = _texts_in(Path(options.prompts).expanduser()) if options.prompts else [options.prompt]
    if not options.chat:
        return Prompts([tokenizer.encode_prompt(text) for text in texts], stops=[])

    if options.template:
        tokenizer.set_chat_template(read_template(options.template))
    template = ChatTemplate(tokenizer)
    system = [Turn("--system", "system", options.system)] if options.system else []
    try:
        tools = _tools(options.tools)
        conversations = [Conversation([*system, Turn("--prompt", "user", text)], tools) for text in texts]
        encodings = template.encode([prompt_of(conversation, template) for conversation in conversations])
        return Prompts([encoding.ids for encoding in encodings], template.stop_tokens)
    except BadRecord as error:
        raise InputError(f"--chat: {str(error).replace('data.template', '--template')}") from None


def _texts_in(file: Path) -> list[str]:
    """Returns the prompts in a file of JSON or JSON Lines."""
    texts = []
    for place, record in json_records.records_in(str(file), iter([read_text(file)])):
        try:
            texts.append(_text_of(record))
        except BadRecord as error:
            raise InputError(f"{place}: {error}") from None
    if not texts:
        raise InputError(f"--prompts: {file} holds no prompt.")
    return texts


def _text_of(record: Any) -> str:
    if isinstance(record, BadRecord):
        raise record
    text = record.get(records.matching_name(record, "prompt")) if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise BadRecord('a prompt must be a string, or an object with a string in its field "prompt".')
    records.check_text(text)
    return text


def _tools(file: str | None) -> list[dict[str, Any]] | None:
    """Returns the tools in a file. They may also be given as JSON in place of its name."""
    if file is None:
        return None
    is_json = file.lstrip().startswith(("[", "{"))
    tools = read_tools("--tools", file if is_json else read_text(Path(file).expanduser()))
    if not tools:
        raise InputError(f"--tools: {file} lists no tool.")
    return tools
