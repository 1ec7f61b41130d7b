"""Fake CPU devices: how many each island gets, given the user's XLA_FLAGS."""

import re

from diloco_cli.errors import InputError

_FLAG = "--xla_force_host_platform_device_count"
_PATTERN = re.compile(rf"(?<!\S){_FLAG}=(\S*)")


def flagged_count(flags: str) -> int | None:
    if not (values := _PATTERN.findall(flags)):
        return None
    if not re.fullmatch(r"[1-9][0-9]*", values[-1]):
        raise InputError(f"XLA_FLAGS has {_FLAG}={values[-1]}, which must be a whole number from 1 up.")
    return int(values[-1])


def with_count(flags: str, count: int) -> str:
    """The user's other flags are kept."""
    return f"{_PATTERN.sub('', flags).strip()} {_FLAG}={count}".strip()
