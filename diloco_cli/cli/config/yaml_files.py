"""A user's YAML file, read as its author meant it."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from diloco_cli.cli.config.key_types import KeyPath, holds_keys, holds_text
from diloco_cli.errors import InputError

_NULL = "tag:yaml.org,2002:null"
_MAX_DEPTH = 10  # deeper than any key, and an end to an alias that holds itself


def load_yaml(
    text: str, file: Path, package: KeyPath, aliases: dict[str, KeyPath] | None = None
) -> DictConfig | ListConfig:
    """Parses a file's text, keeping text as text where the spec wants that, and nesting keys that have dots.

    `package` is where its keys go in the spec, and `aliases` are top-level keys that stand for another place.
    """
    root = yaml.compose(_named_stream(text, file), yaml.SafeLoader)
    # Quotes are added from the end backwards, so that the earlier positions stay valid.
    for start, end in sorted(set(_bare_text(root, package, aliases or {})), reverse=True):
        text = f"{text[:start]}'{text[start:end]}'{text[end:]}"
    config = OmegaConf.load(_named_stream(text, file))
    return OmegaConf.create(_nested(OmegaConf.to_container(config), package, file))


def _named_stream(text: str, file: Path) -> io.StringIO:
    """Returns a stream of the text that has the file's name, for YAML's error messages."""
    stream = io.StringIO(text)
    stream.name = str(file)
    return stream


def _bare_text(node: yaml.Node | None, path: KeyPath, aliases: dict[str, KeyPath]) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each text that is written without quotes.

    YAML could take such a text as 3.10, 1:30:00 or `no` for something else.
    """
    if isinstance(node, yaml.MappingNode) and len(path) < _MAX_DEPTH:
        for key, value in node.value:
            name = str(key.value)
            is_merge = name == "<<"  # the keys of its value belong to this mapping
            inner_path = path if is_merge else aliases.get(name, (*path, *_parts(name, path)))
            yield from _bare_text(value, inner_path, aliases={})
    elif isinstance(node, yaml.SequenceNode):
        for element in node.value:
            if isinstance(element, yaml.ScalarNode):
                yield from _bare_text(element, path, aliases={})
    elif isinstance(node, yaml.ScalarNode) and holds_text(path) and _is_one_bare_word(node):
        yield node.end_mark.index - len(node.value), node.end_mark.index


def _is_one_bare_word(node: yaml.ScalarNode) -> bool:
    return not node.style and node.tag != _NULL and not {" ", "'", "\n"} & set(node.value)


def _parts(key: str, path: KeyPath) -> KeyPath:
    """Splits a key at each dot that leads into a section. Any other, as in a Kubernetes label, is part of the name."""
    first, _, rest = key.partition(".")
    inner = *path, first
    # The keys of hydra.sweeper.params are overrides, which keep their dots.
    is_of_hydra = inner[0] == "hydra" and path[:3] != ("hydra", "sweeper", "params")
    if rest and (is_of_hydra or holds_keys(inner)):
        return first, *_parts(rest, inner)
    return (key,)


def _nested(values: Any, path: KeyPath, file: Path) -> Any:
    """Turns dotted keys into nested ones, so that `optimizer.lr: 1` means what it does on the command line."""
    if not isinstance(values, dict):
        return values
    nested: dict[Any, Any] = {}
    for key, value in values.items():
        parts = _parts(key, path) if isinstance(key, str) else (key,)
        entry = _nested(value, (*path, *parts), file)
        for name in reversed(parts):
            entry = {name: entry}
        _add(nested, entry, path, file)
    return nested


def _add(target: dict[Any, Any], entries: dict[Any, Any], path: KeyPath, file: Path) -> None:
    """Merges the entries into `target`, at any depth. Raises InputError if both have a value for one key."""
    for key, value in entries.items():
        if key not in target:
            target[key] = value
        elif isinstance(target[key], dict) and isinstance(value, dict):
            _add(target[key], value, (*path, key), file)
        else:
            raise InputError(f"{file} sets {'.'.join((*path, key))} twice, with dots and nested. Keep one.")
