"""Generate text. It ends after --max-tokens, or where the model ends the document or its turn.

examples:
  diloco sample runs/mine --prompt 'def main('
  diloco sample HuggingFaceTB/SmolLM2-135M --prompt 'The capital of France is' --temperature 0
  diloco sample runs/mine --prompts prompts.jsonl > answers.jsonl
  diloco sample runs/tuned --chat --prompt 'How do I reset my password?'
  diloco sample runs/tuned --chat --tools tools.json --prompt 'When is high water in Oban?'
"""

import argparse
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
from diloco_cli.spec.architecture import length_problems, task_problems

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
    Argument("--prompts", metavar="FILE", help="JSON Lines of prompts to take in batches; prints JSON Lines"),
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
    from diloco_cli.cli.commands.model.prompts import read_prompts
    from diloco_cli.inference.loaded import load_model, tokenizer_for
    from diloco_cli.inference.sampling import generate, generate_for_each
    from diloco_cli.weights.source import open_source

    source = open_source(options.source, options.architecture, options.checkpoint)
    tokenizer = tokenizer_for(source, options.tokenizer)
    prompts, stops = read_prompts(tokenizer, options)
    stops = stops + source.stop_tokens()
    architecture = source.model.architecture()
    longest = max(map(len, prompts))
    request = f"A prompt of {longest:,} tokens with --max-tokens={options.max_tokens}"
    refuse(length_problems(architecture, longest + options.max_tokens - 1, request))
    if options.prompts:
        refuse(task_problems(architecture, "--prompts"))

    loaded = load_model(source, options.dtype, unrolled=True)
    settings = options.max_tokens, options.temperature, options.seed, stops
    printer = _Printer(tokenizer, stops, is_chat=options.chat)
    if options.prompts:
        for prompt, tokens in zip(prompts, generate_for_each(loaded, prompts, *settings), strict=True):
            printer.print_json(prompt, tokens)
    elif options.json:
        printer.print_json(prompts[0], list(generate(loaded, prompts[0], *settings)))
    else:
        printer.stream(prompts[0], generate(loaded, prompts[0], *settings))
    return 0


@dataclass
class _Printer:
    """Prints what a model has generated for a prompt."""

    tokenizer: "Tokenizer"
    stops: list[int]
    is_chat: bool

    def print_json(self, prompt: list[int], tokens: list[int]) -> None:
        echoed = self._text(prompt, [])
        whole = self._text(prompt, tokens)
        text = whole.removeprefix(echoed) if whole.startswith(echoed) else self._text([], tokens)
        print(json.dumps({"prompt_tokens": prompt, "tokens": tokens, "text": text}))

    def stream(self, prompt: list[int], generated: Iterable[int]) -> None:
        """Prints the text as its tokens come."""
        tokens = []
        shown = ""
        for token in generated:
            tokens.append(token)
            # The end may be half a character, which the next token completes.
            shown = _show(self._text(prompt, tokens).rstrip(_REPLACEMENT), shown)
        _show(self._text(prompt, tokens) + "\n", shown)

    def _text(self, prompt: list[int], tokens: list[int]) -> str:
        """Returns a document with its prompt, or an answer alone.

        An answer shows its special tokens but for the stop, since they mark calls and reasoning.
        """
        if self.is_chat:
            answer = [token for token in tokens if token not in self.stops]
            return self.tokenizer.decode(answer, with_special_tokens=True)
        return self.tokenizer.decode(prompt + tokens)  # together, since a token's leading space depends on the last


def _check(options: Options) -> None:
    for name in "prompt", "system":
        text = getattr(options, name) or ""
        # Python turns an argument's undecodable bytes into surrogates.
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError(f"--{name} has bytes that are not text in this terminal's encoding.")
    if options.prompt and options.prompts:
        raise InputError("--prompt has no effect with --prompts. Name only one of them.")
    if not options.chat:
        refuse(f"--{name} needs --chat." for name in ("system", "tools", "template") if getattr(options, name))


def _show(text: str, shown: str) -> str:
    """Prints the part of `text` that comes after `shown`, and returns all that has been shown by then.

    Control characters are replaced, since a model's output must not steer the terminal.
    """
    new = text[len(shown) :]
    harmless = (_REPLACEMENT if character < " " and character not in "\n\t" else character for character in new)
    print("".join(harmless), end="", flush=True)
    return shown + new
