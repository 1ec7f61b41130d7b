"""Print the script that completes commands, flags, groups, options and keys in your shell.

examples:
  eval "$(diloco completion bash)"      (in ~/.bashrc)
  eval "$(diloco completion zsh)"       (in ~/.zshrc, after compinit)
  diloco completion fish | source       (in ~/.config/fish/config.fish)
"""

import contextlib
import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diloco_cli.cli.arguments import Argument, Options
from diloco_cli.cli.config.catalogue import ADDED_GROUPS, PACKAGED, group_options, option_files, read_config
from diloco_cli.cli.main import COMMANDS, load
from diloco_cli.errors import InputError

ARGUMENTS = (
    Argument("shell", choices=["bash", "zsh", "fish"], help="the shell to print it for"),
    Argument("--line", help="print what could complete this command line; the scripts use it"),
)
# Which commands take overrides is listed here, since importing one to ask it would make Tab take a second.
_TAKE_OVERRIDES = "train", "plan", "simulate", "doctor", "data", "cache"
_TAKE_OVERRIDES_AFTER_A_PATH = "resume", "join", "replay", "eval"
# Not argcomplete's: it would import the command too, and the scripts that users have sourced call `--line`.
_SCRIPTS = {
    "bash": """\
_diloco() {
    local line=${COMP_LINE:0:COMP_POINT} IFS=$'\\n'
    COMPREPLY=($(diloco completion bash --line="$line"))
    [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} == *[=.] ]] && compopt -o nospace
    return 0
}
complete -o default -F _diloco diloco""",
    "zsh": """\
_diloco() {
    local -a found=(${(f)"$(diloco completion zsh --line="${words[1,CURRENT]}")"})
    compadd -S '' -- ${(M)found:#*[=.]}
    compadd -- ${found:#*[=.]}
    (( $#found )) || { compset -P '*='; _files }
}
compdef _diloco diloco""",
    "fish": "complete -c diloco -a '(diloco completion fish --line=(commandline -cp))'",
}


def run(options: Options) -> int:
    if options.line is None:
        print(_SCRIPTS[options.shell])
        return 0
    with contextlib.suppress(ValueError, InputError):  # a quote that is still open, or a folder that is not there
        *before, word = shlex.split(options.line + "\0")[1:]
        for candidate in sorted({each for each in _candidates(before, word[:-1]) if each.startswith(word[:-1])}):
            print(candidate)
    return 0


def _candidates(before: list[str], word: str) -> Iterator[str]:
    match before:
        case []:
            yield from COMMANDS
        case [command, *_] if command in COMMANDS and word.startswith("-"):
            names = (name for each in load(command).ARGUMENTS for name in each.names)
            yield from (name for name in ("--help", *names) if name.startswith("--"))
        case ["data"]:
            yield "prepare"
        case ["cache"]:
            yield from ("list", "prune")
        case ["completion"]:
            yield from _SCRIPTS
        case ["list"]:
            yield from group_options(None)
        case [*_, "-cd" | "--config-dir" | "-o" | "--out" | "--secrets"]:
            pass
        case [command, *rest] if command in _TAKE_OVERRIDES or (rest and command in _TAKE_OVERRIDES_AFTER_A_PATH):
            folders = (folder for flag, folder in itertools.pairwise(rest) if flag in ("-cd", "--config-dir"))
            yield from _overrides(word, next((Path(each).expanduser() for each in folders), None))


def _overrides(word: str, config_dir: Path | None) -> Iterator[str]:
    """A part at a time: a group and then its option, or a section and then its key."""
    key, equals, values = word.partition("=")
    groups = {"+" * (group in ADDED_GROUPS) + group: options for group, options in group_options(config_dir).items()}
    if equals:
        chosen = values[: values.rfind(",") + 1]
        yield from (f"{key}={chosen}{option}" for option in groups.get(key, ()))
        return
    yield from (f"{group}=" for group in groups)
    configs = [read_config(PACKAGED / "config.yaml")]
    for file in option_files(None).get(group := word.partition(".")[0], {}).values():
        config = read_config(file)
        configs.append(config if group in config else {group: config})
    for name in (name for config in configs for name in _keys(config)):
        yield name[: name.find(".", len(word)) + 1 or None]


def _keys(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{each}" for each in _keys(value))
        elif key != "defaults":
            yield f"{key}="
