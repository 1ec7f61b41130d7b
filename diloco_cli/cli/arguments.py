"""Arguments that several commands have."""

import argparse
from pathlib import Path

CONFIG_NAME = "config"


def parser(command: str, description: str, add_help: bool = True) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(
        f"diloco {command}", description=description, formatter_class=formatter, add_help=add_help
    )


def add_run(to: argparse.ArgumentParser) -> None:
    to.add_argument("run", metavar="RUN", help="the run's directory")


def add_json(to: argparse.ArgumentParser) -> None:
    to.add_argument("--json", action="store_true", help="print only JSON")


def add_keep_tokens(to: argparse.ArgumentParser) -> None:
    to.add_argument("--keep-tokens", action="store_true", help="use the prepared tokens, whatever became of the text")


def add_multirun(to: argparse.ArgumentParser) -> None:
    to.add_argument("-m", "--multirun", action="store_true", help="sweep: one for each combination of values")


def add_overrides(to: argparse.ArgumentParser, about: str = "group=option or key=value, in Hydra's syntax") -> None:
    to.add_argument("overrides", nargs="*", default=[], help=about)
    add_config_dir(to)


def add_config_dir(to: argparse.ArgumentParser) -> None:
    to.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")


def composing(command: str, description: str, add_help: bool = True) -> argparse.ArgumentParser:
    """For a command that composes a spec."""
    add_overrides(result := parser(command, description, add_help))
    result.add_argument("-cn", "--config-name", default=CONFIG_NAME, metavar="NAME", help="the top config file")
    return result


def amending(command: str, description: str) -> argparse.ArgumentParser:
    """For a command that puts overrides on a run's stored spec."""
    add_run(result := parser(command, description))
    add_overrides(result)
    return result
