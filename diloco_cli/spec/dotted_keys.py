"""Turns a nested config into one whose keys have dots, as overrides spell them."""

from typing import Any


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Removes one level of nesting: {"a": {"b": 1}} becomes {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return flat


def leaves(config: dict[str, Any]) -> dict[str, Any]:
    """Removes every level of nesting, as `flatten` removes one."""
    while any(isinstance(value, dict) for value in config.values()):
        config = flatten(config)
    return config
