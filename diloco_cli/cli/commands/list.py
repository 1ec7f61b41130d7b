"""List the config groups, their options and the experiments. A star marks each group's default.

examples:
  diloco list
  diloco list experiment --config-dir my_configs
"""

import shutil
import textwrap

from diloco_cli.cli.arguments import CONFIG_DIR, Argument, Options
from diloco_cli.cli.config.catalogue import ADDED_GROUPS, default_options, description, option_files
from diloco_cli.errors import InputError
from diloco_cli.wording import did_you_mean, one_of

ARGUMENTS = Argument("group", nargs="?", metavar="GROUP", help="only this one"), CONFIG_DIR
_NAME_COLUMNS = 24


def run(options: Options) -> int:
    groups = option_files(options.config_dir)
    defaults = default_options()
    wanted = (options.group or "").lstrip("+")
    if wanted and wanted not in groups:
        raise InputError(
            f"{wanted} is not a group.{did_you_mean(wanted, groups, prefix='') or f' Use {one_of(groups)}.'}"
        )
    width = max(60, shutil.get_terminal_size((1000, 0)).columns)
    for group in [wanted] if wanted else groups:
        print(f"{'+' * (group in ADDED_GROUPS)}{group}=")
        for option, file in groups[group].items():
            name = f"{'*' if defaults.get(group) == option else ' '} {option} ".ljust(_NAME_COLUMNS)
            print(textwrap.fill(name + description(file), width, subsequent_indent=" " * _NAME_COLUMNS))
    return 0
