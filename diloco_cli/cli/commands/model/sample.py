"""Generate text. It ends after --max-tokens, or where the model ends the document or its turn.

examples:
  diloco sample runs/mine --prompt 'def main('
  diloco sample HuggingFaceTB/SmolLM2-135M --prompt 'The capital of France is' --temperature 0
  diloco sample runs/tuned --chat --prompt 'How do I reset my password?'
  diloco sample runs/tuned --chat --tools tools.json --prompt 'When is high water in Oban?'
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diloco_cli.cli.arguments import (
    ARCHITECTURE,
    CHECKPOINT,
    DTYPE,
    JSON,
    SOURCE,
    TOKENIZER,
    TRUST_CODE,
    Argument,
    Options,
    flag,
)
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.architecture import length_problems

if TYPE_CHECKING:
    from diloco_cli.data.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # stands for a character that is incomplete, or must not be printed


def _not_negative(kind: Callable[[str], float]) -> Callable[[str], float]:
    """Returns an argparse type that parses a number with `kind`, and takes only finite ones from zero up."""

    def number(text: str) -> float:
        value = kind(text)
        if not 0 <= value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} must be 0 or more")
        return value

    return number


_SAMPLING = (
    Argument("--prompt", default="", metavar="TEXT", help="how the document begins, or the user's message"),
    flag("--chat", help="apply the model's chat template, and print the assistant's answer"),
    Argument("--system", metavar="TEXT", help="with --chat: a system message"),
    Argument("--tools", metavar="FILE", help="with --chat: a JSON list of the tools that the model may call"),
    Argument("--template", metavar="FILE", help="with --chat: in place of the model's own; as in data.template"),
    Argument("--max-tokens", type=_not_negative(int), default=200, metavar="N", help="default: 200"),
    Argument("--temperature", type=_not_negative(float), default=0.8, metavar="T", help="0 is greedy; default: 0.8"),
    Argument("--seed", type=_not_negative(int), default=0, help="default: 0"),
)
ARGUMENTS = SOURCE, *_SAMPLING, DTYPE, TOKENIZER, CHECKPOINT, ARCHITECTURE, TRUST_CODE, JSON


def run(options: Options) -> int:
    _check(options)

    # Imported late, so that help does not wait for them.
    from diloco_cli.inference.loaded import load_model, tokenizer_for
    from diloco_cli.inference.sampling import generate
    from diloco_cli.weights.source import open_source

    source = open_source(options.source, options.architecture, options.checkpoint)
    tokenizer = tokenizer_for(source, options.tokenizer)
    if options.chat:
        prompt, stops = _chat_prompt(tokenizer, options)
        echoed = []  # the tokens that are printed before the generated ones
    else:
        prompt = tokenizer.encode_prompt(options.prompt)
        stops = []
        echoed = prompt
    stops += source.stop_tokens()
    request = f"A prompt of {len(prompt):,} tokens with --max-tokens={options.max_tokens}"
    refuse(length_problems(source.model.architecture(), len(prompt) + options.max_tokens - 1, request))

    loaded = load_model(source, options.dtype, unrolled=True)

    def text_of(ids: list[int]) -> str:
        """Decodes the ids. An answer shows its special tokens but for the stop, since they mark calls and reasoning."""
        if options.chat:
            return tokenizer.decode([token for token in ids if token not in stops], with_special_tokens=True)
        return tokenizer.decode(ids)

    echoed_text = text_of(echoed)
    tokens: list[int] = []
    shown = ""
    for token in generate(loaded, prompt, options.max_tokens, options.temperature, options.seed, stops):
        tokens.append(token)
        if not options.json:
            # The end may be half a character, which the next token completes.
            shown = _show(text_of(echoed + tokens).rstrip(_REPLACEMENT), shown)

    # Decoded together, since a token's leading space can depend on what precedes it.
    whole = text_of(echoed + tokens)
    if options.json:
        text = whole.removeprefix(echoed_text) if whole.startswith(echoed_text) else text_of(tokens)
        print(json.dumps({"prompt_tokens": prompt, "tokens": tokens, "text": text}))
    else:
        _show(whole + "\n", shown)
    return 0


def _check(options: Options) -> None:
    for name in "prompt", "system":
        text = getattr(options, name) or ""
        # Python turns an argument's undecodable bytes into surrogates.
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError(f"--{name} has bytes that are not text in this terminal's encoding.")
    if not options.chat:
        refuse(f"--{name} needs --chat." for name in ("system", "tools", "template") if getattr(options, name))


def _chat_prompt(tokenizer: "Tokenizer", options: Options) -> tuple[list[int], list[int]]:
    """Returns the tokens of the conversation so far, and the tokens that end the answer."""
    from diloco_cli.data.chat.examples import Conversation, prompt_of
    from diloco_cli.data.chat.template import ChatTemplate, read_template
    from diloco_cli.data.chat.turns import Turn
    from diloco_cli.data.readers.records import BadRecord

    if options.template:
        tokenizer.set_chat_template(read_template(options.template))
    template = ChatTemplate(tokenizer)
    turns = [Turn("--system", "system", options.system)] if options.system else []
    turns.append(Turn("--prompt", "user", options.prompt))
    try:
        prompt = prompt_of(Conversation(turns, _tools(options.tools)), template)
        return template.encode([prompt])[0].ids, template.stop_tokens
    except BadRecord as error:
        raise InputError(f"--chat: {str(error).replace('data.template', '--template')}") from None


def _tools(file: str | None) -> list[dict[str, Any]] | None:
    """Returns the tools in a file. They may also be given as JSON in place of its name."""
    from diloco_cli.data.chat.turns import read_tools
    from diloco_cli.data.text import read_text

    if file is None:
        return None
    is_json = file.lstrip().startswith(("[", "{"))
    tools = read_tools("--tools", file if is_json else read_text(Path(file).expanduser()))
    if not tools:
        raise InputError(f"--tools: {file} lists no tool.")
    return tools


def _show(text: str, shown: str) -> str:
    """Prints the part of `text` that comes after `shown`, and returns all that has been shown by then.

    Control characters are replaced, since a model's output must not steer the terminal.
    """
    new = text[len(shown) :]
    harmless = (_REPLACEMENT if character < " " and character not in "\n\t" else character for character in new)
    print("".join(harmless), end="", flush=True)
    return shown + new
