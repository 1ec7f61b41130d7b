"""The `diloco` command. Imports only the command that was asked for, so that help is instant."""

import argparse
import gc
import importlib
import io
import os
import re
import signal
import sys
from types import ModuleType
from typing import NoReturn

from diloco_cli.errors import DilocoError, InputError, log_cause
from diloco_cli.wording import did_you_mean, one_of

COMMANDS = {
    "train": "train a model on several islands",
    "plan": "estimate a run's memory, traffic and cost",
    "status": "show where a run stands",
    "stop": "have a run save and stop",
    "resume": "continue a run from its newest checkpoint",
    "branch": "start a new run from a checkpoint of another",
    "checkpoints": "list and verify a run's checkpoints",
    "join": "add islands to a live run",
    "leave": "take an island out of a live run",
    "metrics": "serve a run's figures to Prometheus",
    "report": "write an HTML page about runs",
    "simulate": "estimate a fleet's goodput in virtual time",
    "replay": "repeat a run from its tape, bit for bit",
    "doctor": "measure this machine",
    "data": "`data prepare`: tokenize a corpus once",
    "cache": "list or prune the token and compile caches",
    "eval": "measure a model's loss, or score it on benchmarks",
    "sample": "generate text with a model",
    "export": "write a model that transformers loads",
    "list": "show the groups, options and experiments",
    "completion": "print a completion script for your shell",
    "syncer": "run the syncer of a run (train starts it for you)",
    "island": "run one island of a run (train starts them for you)",
}
# The subpackage of each command that is not directly in `commands`.
_FOLDERS = {"eval": "model.", "sample": "model.", "export": "model.", "syncer": "worker.", "island": "worker."}
_USE_WHAT_JAX_FINDS = ("eval", "sample")  # the other commands must not claim an accelerator, or look for one
# Arguments with which `diloco train` needs no fork server. This is a guess, before the config is known. A wrong one
# costs an idle process, or a second.
_TRAINS_NOTHING_HERE = re.compile(r"-[hmc]$|--(help|multirun|cfg|info)|dry_run=|platform=(?!local)")

_HELP = """\
usage: diloco COMMAND [arguments]

Train language models across unreliable, distant, mismatched accelerators.

commands:
{commands}

`diloco COMMAND --help` says more. Start with `diloco train`."""


def main() -> NoReturn:
    """Runs the command in `sys.argv` and exits. Our own errors become a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not end a run over its name
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except DilocoError as error:
        if sys.argv[1] in ("syncer", "island"):
            log_cause(error)
        else:
            print(error, file=sys.stderr)
        code = error.exit_code
    except BrokenPipeError:  # the reader of the output has gone, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    gc.freeze()  # otherwise the exit would look through every object for garbage
    sys.exit(code)


def load(command: str) -> ModuleType:
    """Imports a command's module."""
    gc.disable()  # imports make millions of objects, all of which last
    module = importlib.import_module(f"diloco_cli.cli.commands.{_FOLDERS.get(command, '')}{command}")
    gc.freeze()
    gc.enable()
    return module


def parse(command: str, arguments: list[str]) -> argparse.Namespace:
    """Parses a command's arguments. One with `TAKES_ANY_FLAG` gets those that it does not list as `other_flags`."""
    module = load(command)
    parser = argparse.ArgumentParser(
        f"diloco {command}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        conflict_handler="resolve",
    )
    for argument in module.ARGUMENTS:
        parser.add_argument(*argument.names, **argument.settings)
    options = argparse.Namespace(parser=parser, arguments=arguments)
    if hasattr(module, "TAKES_ANY_FLAG"):
        _, options.other_flags = parser.parse_known_intermixed_args(arguments, options)
        return options
    # Only a list of values can be mixed with flags. Parsing so has a price: `--` no longer protects a leading dash.
    if any("nargs" in argument.settings for argument in module.ARGUMENTS):
        return parser.parse_intermixed_args(arguments, options)
    return parser.parse_args(arguments, options)


def _dispatch(arguments: list[str]) -> int:
    match arguments:
        case [] | ["-h" | "--help" | "help", *_]:
            print(_HELP.format(commands="\n".join(f"  {name:13}{job}" for name, job in COMMANDS.items())))
            return 0
        case ["--version"]:
            from importlib.metadata import version

            print(f"diloco {version('diloco')}")
            return 0
        case [command, *rest] if command in COMMANDS:
            return _run(command, rest)
    hint = did_you_mean(arguments[0], COMMANDS, prefix="diloco ") or f" Use {one_of(COMMANDS)}."
    raise InputError(f"{arguments[0]} is not a command.{hint}")


def _run(command: str, arguments: list[str]) -> int:
    if command not in _USE_WHAT_JAX_FINDS:
        os.environ["JAX_PLATFORMS"] = "cpu"  # an island then asks for its own kind of chip
    if command == "train" and not any(map(_TRAINS_NOTHING_HERE.match, arguments)):
        from diloco_cli.worker.fork_server import start_fork_server

        start_fork_server()  # first, since its imports take longer than all that this process has to do before a run
    options = parse(command, arguments)
    if getattr(options, "trust_code", False):
        from diloco_cli.store.personal import trust

        os.environ[trust.VARIABLE] = "1"
    return load(command).run(options)
