"""The arguments that several commands have. A command lists its own in `ARGUMENTS`, and its docstring is its help."""

import argparse
from pathlib import Path
from typing import Any

CONFIG_NAME = "config"
Options = argparse.Namespace


class Argument:
    """The arguments of one call of argparse's `add_argument`."""

    def __init__(self, *names: str, help: str, **settings: Any) -> None:
        self.names = names
        self.settings = settings | {"help": help}


def flag(*names: str, help: str) -> Argument:
    return Argument(*names, help=help, action="store_true")


RUN = Argument("run", metavar="RUN", help="the run's directory")
JSON = flag("--json", help="print only JSON")
KEEP_TOKENS = flag("--keep-tokens", help="use the prepared tokens, whatever became of the text")
TRUST_CODE = flag("--trust-code", help="run the code that a stored run names, though you did not start it here")
MULTIRUN = flag("-m", "--multirun", help="sweep: one for each combination of values")

OVERRIDES = Argument("overrides", nargs="*", default=[], help="group=option or key=value, in Hydra's syntax")
CONFIG_DIR = Argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
TOP_CONFIG = Argument("-cn", "--config-name", default=CONFIG_NAME, metavar="NAME", help="the top config file")
COMPOSING = OVERRIDES, CONFIG_DIR, TOP_CONFIG, TRUST_CODE  # for a command that composes a spec
AMENDING = RUN, OVERRIDES, CONFIG_DIR, TRUST_CODE  # for a command that puts overrides on a run's stored spec

SOURCE = Argument("source", metavar="SOURCE", help="a run's directory, or a Hugging Face model: a folder or a name")
CHECKPOINT = Argument("--checkpoint", metavar="ID", help="one that `diloco checkpoints` lists; default: the newest")
ARCHITECTURE = Argument("--architecture", metavar="CLASS", help="for an export of your own model: its model._target_")
DTYPE = Argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
TOKENIZER = Argument("--tokenizer", help="for a model that comes without one; as in data.tokenizer")

SECRETS = Argument(
    "--secrets", metavar="DIR", type=Path, help="in place of RUN/secrets/; DILOCO_TOKEN takes precedence"
)
PARENT_PIPE = Argument("--parent-pipe", metavar="FD", type=int, help="exit once this inherited pipe closes")
