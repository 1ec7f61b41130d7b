"""What the schema expects at a dotted key, for the steps that come before validation."""

import functools
from collections.abc import Iterator
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from diloco_cli.spec.keys import Section
from diloco_cli.spec.run import RunSpec

KeyPath = tuple[str, ...]


def holds_text(path: KeyPath) -> bool:
    """Returns whether the key takes text or a list of texts, and never a number."""
    return _types_at(path) == {str}


def holds_keys(path: KeyPath) -> bool:
    """Returns whether the key is a section or a mapping, and so has keys inside it."""
    return any(_is_section(kind) or get_origin(kind) is dict for kind in _types_at(path))


@functools.cache
def _types_at(path: KeyPath) -> frozenset[Any]:
    """Returns the types that a key may have, under any option of its group. A list counts as its elements."""
    if not path:
        return frozenset([RunSpec])
    name = path[-1]
    types: set[Any] = set()
    for parent in _types_at(path[:-1]):
        if _is_section(parent) and name in parent.model_fields:
            types.update(_alternatives(parent.model_fields[name].annotation))
        elif get_origin(parent) is dict:
            _, value_type = get_args(parent)
            types.update(_alternatives(value_type))
    return frozenset(types)


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yields the plain types in an annotation, looking inside unions, tuples and `Annotated`. None is left out."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        yield from map(type, arguments)
    elif origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin in (None, dict):
        if annotation not in (NoneType, ...):
            yield annotation
    else:
        for argument in arguments:
            yield from _alternatives(argument)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)
