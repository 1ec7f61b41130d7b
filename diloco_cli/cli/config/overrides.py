"""The overrides of the command line: reading them in Hydra's grammar, and refusing those that it would misread."""

import contextlib
import functools
import re
from collections.abc import Iterator

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException

from diloco_cli.cli.config.catalogue import ADDED_GROUPS, without_ending
from diloco_cli.cli.config.key_types import holds_text
from diloco_cli.errors import InputError
from diloco_cli.wording import did_you_mean, one_of

SEARCH_PATH_KEY = "hydra.searchpath"

_QUOTED = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*\""""
# An element of a list, or a single value.
_ELEMENT = re.compile(rf"{_QUOTED}|[^,\[\]]+")
# An entry of a mapping. Quoted text is matched too, so that nothing inside it is taken for an entry.
_ENTRY = re.compile(rf"{_QUOTED}|(?P<key>[\w.-]+)\s*:\s*(?P<value>[^,{{}}\[\]'\"]+)")
# A word that Hydra turns into a number or a boolean.
_CONVERTED = re.compile(r"[+-]?([\d_.]+(e[+-]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)  # a sweep parses the same few overrides for each point
def parse_override(text: str, loader: ConfigLoader | None = None) -> Override:
    """Parses an override in Hydra's grammar, and more leniently.

    The grammar refuses `~`, accents and `=` outside quotes. Such a value can only be meant as text, and is quoted.
    """
    key, equals, value = text.partition("=")
    path = tuple(key.lstrip("+").split("."))
    spellings = [key + equals + _text_as_typed(path, value)]
    is_one_bare_value = equals and not value.startswith(("[", "{", "'", '"')) and not {",", "("} & set(value)
    if is_one_bare_value:
        spellings.append(f"{key}={quoted(value)}")
    for spelling in spellings:
        with contextlib.suppress(HydraException):
            return OverridesParser.create(loader).parse_overrides([spelling])[0]
    advice = f"""Quote values that have special characters: "{key}='...'".""" if equals else "Write key=value."
    raise InputError(f"{text} is not a valid override. {advice}")


def spelled_for_hydra(text: str) -> str:
    """Returns the override with the quotes that Hydra's own parser needs."""
    return str(parse_override(text).input_line)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0]


def is_of_hydra(override: str) -> bool:
    """Returns whether the override sets up Hydra's sweep, as opposed to the run."""
    return override.lstrip("+~").startswith(("hydra=", "hydra.", "hydra/")) and key_of(override) != SEARCH_PATH_KEY


def screened(text: str, options: dict[str, list[str]]) -> str:
    """Returns an override of a single run as Hydra should get it, or raises InputError.

    `options` holds the names of each group's options.
    """
    override = parse_override(text)
    key = override.key_or_group
    if override.is_sweep_override():
        raise InputError(f"{text} has several values. Add -m to sweep them, or write a list as [a,b].")
    if is_of_hydra(text):
        raise InputError(f"{text} has no effect on a single run. Its directory is set by run.dir.")
    if override.is_delete():
        return text
    if key in options and not override.is_force_add():
        return _screened_option(override, options[key])
    if isinstance(override.value(), str) and "." not in key:
        hint = did_you_mean(key, options, prefix="")
        if hint:
            raise InputError(f"{key} is not a group.{hint}")
    # Forced in, a key that does not exist is left for validation, which can name all of them at once.
    return "++" + str(override.input_line).lstrip("+")


def _screened_option(override: Override, options: list[str]) -> str:
    """Checks the choice of a group's option, and returns it with the plus that Hydra needs for some groups."""
    group = override.key_or_group
    value = override.value()
    prefix = f"+{group}=" if group in ADDED_GROUPS or override.type == OverrideType.ADD else f"{group}="
    chosen = value if isinstance(value, list) else [value]
    for option in map(str, chosen):
        if without_ending(option) not in options:
            hint = did_you_mean(option, options, prefix)
            reminder = "" if hint else " One of your own needs --config-dir."
            raise InputError(f"{prefix}{option} is not an option.{hint} Use {one_of(options)}.{reminder}")
    return prefix + override.get_value_element_as_str()


def budget_set_twice(overrides: list[str]) -> Iterator[str]:
    """Yields a problem if the overrides set `train.tokens` beside a key that replaces it."""
    values = {key_of(text): text.partition("=")[2] for text in overrides}
    set_keys = {key for key, value in values.items() if value != "null"}
    for rival in ("train.steps", "train.epochs"):
        if {"train.tokens", rival} <= set_keys:
            yield f"train.tokens has no effect, because {rival} replaces it. Set only one of them."


def _text_as_typed(path: tuple[str, ...], value: str) -> str:
    """Quotes what Hydra would take for a number or a boolean, such as 3.10, where the key holds text."""

    def element(match: re.Match[str]) -> str:
        word = match[0].strip()
        return quoted(word) if _CONVERTED.fullmatch(word) else match[0]

    def entry(match: re.Match[str]) -> str:
        key = match["key"]
        if not key:
            return match[0]
        return f"{key}:{_text_as_typed((*path, key), match['value'])}"

    if value.startswith("{"):
        return _ENTRY.sub(entry, value)
    calls_a_function = "(" in value  # such as range(1,5)
    return _ELEMENT.sub(element, value) if holds_text(path) and not calls_a_function else value
