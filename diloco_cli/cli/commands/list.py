"""List the config groups, their options and the experiments. A star marks each group's default.

examples:
  diloco list
  diloco list experiment --config-dir my_configs
"""

import shutil
import textwrap

from diloco_cli.cli.arguments import CONFIG_DIR, Argument, Options
from diloco_cli.cli.config.catalogue import as_typed, default_options, description, option_files
from diloco_cli.errors import InputError
from diloco_cli.wording import did_you_mean, one_of

ARGUMENTS = Argument("group", nargs="?", metavar="GROUP", help="only this one"), CONFIG_DIR
_NAME_COLUMNS = 24


def run(options: Options) -> int:
    groups = option_files(options.config_dir)
    defaults = default_options()
    wanted = (options.group or "").lstrip("+")
    if wanted and wanted not in groups:
        hint = did_you_mean(wanted, groups, prefix="") or f" Use {one_of(groups)}."
        raise InputError(f"{wanted} is not a group.{hint}")
    if wanted:
        groups = {wanted: groups[wanted]}

    width = max(60, shutil.get_terminal_size(fallback=(1000, 0)).columns)  # so that no line is wrapped in a pipe
    for group, files in groups.items():
        print(f"{as_typed(group)}=")
        for option, file in files.items():
            star = "*" if defaults.get(group) == option else " "
            name = f"{star} {option} ".ljust(_NAME_COLUMNS)
            print(textwrap.fill(name + description(file), width, subsequent_indent=" " * _NAME_COLUMNS))
    return 0
