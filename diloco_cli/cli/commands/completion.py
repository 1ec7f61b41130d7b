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
from diloco_cli.cli.config.catalogue import PACKAGED, as_typed, group_options, option_files, read_config
from diloco_cli.cli.main import COMMANDS, load
from diloco_cli.errors import InputError

ARGUMENTS = (
    Argument("shell", choices=["bash", "zsh", "fish"], help="the shell to print it for"),
    Argument("--line", help="print what could complete this command line; the scripts use it"),
)
# Which commands take overrides is listed here, since importing one to ask it would make Tab take a second.
_TAKE_OVERRIDES = "train", "plan", "simulate", "doctor", "data", "cache"
_TAKE_OVERRIDES_AFTER_A_PATH = "resume", "join", "replay", "eval"
# We do not use argcomplete: it would import the command too, and the scripts that users have sourced call `--line`.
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
        # The mark makes a last word even where the line ends in a space.
        *before, marked_word = shlex.split(options.line + "\0")[1:]
        word = marked_word[:-1]
        for candidate in sorted(set(_candidates(before, word))):
            if candidate.startswith(word):
                print(candidate)
    return 0


def _candidates(before: list[str], word: str) -> Iterator[str]:
    """Yields what may follow the words `before`. Not all of it need start with the unfinished `word`."""
    match before:
        case []:
            yield from COMMANDS
        case [command, *_] if command in COMMANDS and word.startswith("-"):
            yield "--help"
            for argument in load(command).ARGUMENTS:
                yield from (name for name in argument.names if name.startswith("--"))
        case ["data"]:
            yield "prepare"
        case ["cache"]:
            yield from ("list", "prune")
        case ["completion"]:
            yield from _SCRIPTS
        case ["list"]:
            yield from group_options(None)
        case [*_, "-cd" | "--config-dir" | "-o" | "--out" | "--secrets"]:
            pass  # a path follows, which the shell completes
        case [command, *rest] if command in _TAKE_OVERRIDES or (rest and command in _TAKE_OVERRIDES_AFTER_A_PATH):
            yield from _overrides(word, _config_dir(rest))


def _config_dir(words: list[str]) -> Path | None:
    for flag, value in itertools.pairwise(words):
        if flag in ("-cd", "--config-dir"):
            return Path(value).expanduser()
    return None


def _overrides(word: str, config_dir: Path | None) -> Iterator[str]:
    """Yields overrides a part at a time: a group and then its option, or a section and then its key."""
    groups = {as_typed(group): options for group, options in group_options(config_dir).items()}
    key, equals, values = word.partition("=")
    if equals:
        earlier_values = values[: values.rfind(",") + 1]  # of a sweep, with their last comma
        yield from (f"{key}={earlier_values}{option}" for option in groups.get(key, ()))
        return

    yield from (f"{group}=" for group in groups)
    for config in _packaged_configs(group=word.partition(".")[0]):
        for name in _keys(config):
            next_dot = name.find(".", len(word))
            yield name if next_dot == -1 else name[: next_dot + 1]


def _packaged_configs(group: str) -> Iterator[dict[str, Any]]:
    """Yields the top config, and then each option of the group with its keys under the group's name."""
    yield read_config(PACKAGED / "config.yaml")
    for file in option_files(None).get(group, {}).values():
        config = read_config(file)
        yield config if group in config else {group: config}


def _keys(config: dict[str, Any]) -> Iterator[str]:
    """Yields each dotted key of a config, with its equals sign."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{inner}" for inner in _keys(value))
        elif key != "defaults":
            yield f"{key}="
