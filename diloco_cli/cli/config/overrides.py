"""One override of the command line, in Hydra's grammar."""

import contextlib
import re

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from diloco_cli.cli.config.key_types import holds_text
from diloco_cli.errors import InputError

SEARCH_PATH_KEY = "hydra.searchpath"

_QUOTED = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*\""""
_ELEMENT = re.compile(rf"{_QUOTED}|[^,\[\]]+")
_ENTRY = re.compile(rf"{_QUOTED}|(?P<key>[\w.-]+)\s*:\s*(?P<value>[^,{{}}\[\]'\"]+)")
_CONVERTED = re.compile(r"[+-]?([\d_.]+(e[+-]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


def parse_override(text: str, loader: ConfigLoader | None = None) -> Override:
    """Hydra's grammar refuses `~`, accents and `=` outside quotes. Such a value can only be meant as text."""
    key, equals, value = text.partition("=")
    is_plain = equals and not value.startswith(("[", "{", "'", '"')) and not {",", "("} & set(value)
    as_typed = key + equals + _text_as_typed(tuple(key.lstrip("+").split(".")), value)
    for spelling in (as_typed, f"{key}={quoted(value)}") if is_plain else (as_typed,):
        with contextlib.suppress(HydraException):
            return OverridesParser.create(loader).parse_overrides([spelling])[0]
    advice = f"""Quote values that have special characters: "{key}='...'".""" if equals else "Write key=value."
    raise InputError(f"{text} is not a valid override. {advice}")


def spelled_for_hydra(text: str) -> str:
    return str(parse_override(text).input_line)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0]


def is_of_hydra(override: str) -> bool:
    """Whether it sets up Hydra's sweep, as opposed to the run."""
    return override.lstrip("+~").startswith(("hydra=", "hydra.", "hydra/")) and key_of(override) != SEARCH_PATH_KEY


def _text_as_typed(path: tuple[str, ...], value: str) -> str:
    """Quotes what Hydra would take for a number or a boolean, such as 3.10, where the key holds text."""

    def element(match: re.Match[str]) -> str:
        return quoted(word) if _CONVERTED.fullmatch(word := match[0].strip()) else match[0]

    def entry(match: re.Match[str]) -> str:
        return f"{match['key']}:{_text_as_typed((*path, match['key']), match['value'])}" if match["key"] else match[0]

    if value.startswith("{"):
        return _ENTRY.sub(entry, value)
    return _ELEMENT.sub(element, value) if holds_text(path) and "(" not in value else value
