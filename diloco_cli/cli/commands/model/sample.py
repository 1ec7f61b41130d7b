"""Generate text. It ends after --max-tokens, or where the model ends the document.

examples:
  diloco sample runs/mine --prompt 'def main('
  diloco sample HuggingFaceTB/SmolLM2-135M --prompt 'The capital of France is' --temperature 0
"""

import argparse
import json
import math
from collections.abc import Callable

from diloco_cli.cli.arguments import ARCHITECTURE, DTYPE, JSON, SOURCE, TOKENIZER, Argument, Options
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.architecture import length_problems


def _not_negative(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} must be 0 or more")
        return value

    return number


_SAMPLING = (
    Argument("--prompt", default="", metavar="TEXT", help="how the document begins"),
    Argument("--max-tokens", type=_not_negative(int), default=200, metavar="N", help="default: 200"),
    Argument("--temperature", type=_not_negative(float), default=0.8, metavar="T", help="0 is greedy; default: 0.8"),
    Argument("--seed", type=_not_negative(int), default=0, help="default: 0"),
)
ARGUMENTS = SOURCE, *_SAMPLING, DTYPE, TOKENIZER, ARCHITECTURE, JSON


def run(options: Options) -> int:
    if any("\ud800" <= character <= "\udfff" for character in options.prompt):
        raise InputError("--prompt has bytes that are not text in this terminal's encoding.")

    # Imported late, so that help does not wait for them.
    from diloco_cli.inference.loaded import load_model, tokenizer_for
    from diloco_cli.inference.sampling import generate
    from diloco_cli.weights.source import open_source

    source = open_source(options.source, options.architecture)
    tokenizer = tokenizer_for(source, options.tokenizer)
    prompt = tokenizer.encode_prompt(options.prompt)
    what = f"A prompt of {len(prompt):,} tokens with --max-tokens={options.max_tokens}"
    refuse(length_problems(source.model.architecture(), len(prompt) + options.max_tokens - 1, what))
    loaded = load_model(source, options.dtype, unrolled=True)
    tokens: list[int] = []
    before = tokenizer.decode(prompt)
    shown = ""
    for token in generate(loaded, prompt, options.max_tokens, options.temperature, options.seed, source.stop_tokens()):
        tokens.append(token)
        if not options.json:
            shown = _show(tokenizer.decode(prompt + tokens).rstrip("\ufffd"), shown)  # which may be half a character
    # Decoded together, since a token's leading space can depend on what precedes it.
    whole = tokenizer.decode(prompt + tokens)
    if options.json:
        text = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(tokens)
        print(json.dumps({"prompt_tokens": prompt, "tokens": tokens, "text": text}))
    else:
        _show(whole + "\n", shown)
    return 0


def _show(text: str, shown: str) -> str:
    """Prints what is new. A model's output must not steer the terminal."""
    new = text[len(shown) :]
    print("".join("\ufffd" if each < " " and each not in "\n\t" else each for each in new), end="", flush=True)
    return shown + new
