"""The arguments of every command that composes a spec."""

import argparse
from pathlib import Path

from diloco_cli.cli.compose import CONFIG_NAME


def parser(command: str, description: str, add_help: bool = True) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    result = argparse.ArgumentParser(
        f"diloco {command}", description=description, formatter_class=formatter, add_help=add_help
    )
    result.add_argument("overrides", nargs="*", default=[], help="group=option or key=value, in Hydra's syntax")
    result.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
    result.add_argument("-cn", "--config-name", default=CONFIG_NAME, metavar="NAME", help="the top config file")
    return result
