"""What the schema expects at a dotted key, for the steps that come before validation."""

import functools
from collections.abc import Iterator
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from diloco_cli.spec.keys import Section
from diloco_cli.spec.run import RunSpec

KeyPath = tuple[str, ...]


def holds_text(path: KeyPath) -> bool:
    """Text or a list of texts, and never a number."""
    return _types_at(path) == {str}


def holds_keys(path: KeyPath) -> bool:
    return any(_is_section(kind) or get_origin(kind) is dict for kind in _types_at(path))


@functools.cache
def _types_at(path: KeyPath) -> frozenset[Any]:
    """In every option of its group. A list counts as its elements."""
    if not path:
        return frozenset([RunSpec])
    parents = _types_at(path[:-1])
    name = path[-1]
    fields = (each.model_fields[name].annotation for each in parents if _is_section(each) and name in each.model_fields)
    values = (get_args(each)[1] for each in parents if get_origin(each) is dict)
    return frozenset(kind for annotation in (*fields, *values) for kind in _alternatives(annotation))


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        yield from map(type, arguments)
    elif origin in (None, dict):
        yield from {annotation} - {NoneType, ...}
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _alternatives(argument)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)
