"""The commands that use a trained model, and the arguments that they share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from diloco_cli.cli import arguments

N = TypeVar("N", int, float)


def parser(command: str, description: str) -> argparse.ArgumentParser:
    result = arguments.parser(command, description)
    result.add_argument(
        "source", metavar="SOURCE", help="a run's directory, or a Hugging Face model: a folder or a name"
    )
    result.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    return result


def add_running_options(result: argparse.ArgumentParser) -> None:
    result.add_argument("--tokenizer", help="for a model that comes without one; as in data.tokenizer")
    arguments.add_json(result)


def not_negative(kind: Callable[[str], N]) -> Callable[[str], N]:
    def number(text: str) -> N:
        if not 0 <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} must be 0 or more")
        return value

    return number
