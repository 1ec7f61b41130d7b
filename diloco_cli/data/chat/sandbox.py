"""Compiles a chat template with what transformers offers one, in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from diloco_cli.errors import InputError

# What a template gets for today's date, so that the same conversations give the same tokens on any day.
DATE = datetime.datetime(2026, 1, 1)

_ATTRIBUTES_OF_DICTS = frozenset(dir(dict))


def compiled(source: str, named_tokens: Mapping[str, str]) -> jinja2.Template:
    try:
        template = _Sandbox().from_string(source, dict(named_tokens))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"The chat template is not valid Jinja, in line {error.lineno}: {error}") from None
    template.globals = dict(template.globals)  # Jinja's chain of maps is slow to copy, which each rendering does
    return template


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with shortcuts to the same answers. Its checks are otherwise most of a template's time."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = DATE.strftime
        self._verdicts: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _ATTRIBUTES_OF_DICTS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Remembers Jinja's verdicts, which depend only on the object's type and the attribute's name."""
        key = type(obj), attr
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _GenerationTag(jinja2.ext.Extension):
    """Accepts the tag `generation`, which changes nothing in the text.

    Some templates put the assistant's words inside it, for transformers.
    """

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
