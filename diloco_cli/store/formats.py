"""The version of every stored format, and JSON documents that carry one."""

import json
from typing import Any

from diloco_cli.errors import InputError
from diloco_cli.spec.migrations import SPEC_FORMAT
from diloco_cli.store.location import Location

VERSIONS = {
    # A tape and a sweep hold the keys of specs, and so share their number.
    **dict.fromkeys(("spec", "tape", "sweep"), SPEC_FORMAT),
    "events": 1,
    "summary": 1,
    "checkpoint": 1,
    "claim": 1,  # a leader lease
    "stop": 1,
    "muster": 1,  # a rendezvous
    "tokens": 2,  # which can hold packed conversations
    "baseline": 1,
}


def check_version(kind: str, found: Any, source: object) -> int:
    """Every earlier version is accepted, so whoever raises one also migrates what it reads."""
    if found not in range(1, VERSIONS[kind] + 1):
        raise InputError(
            f"{source} has {kind} format {found}, but this diloco reads formats up to {VERSIONS[kind]}. "
            "Open it with the diloco that wrote it, or a newer one."
        )
    return found


def write_document(file: Location, kind: str, fields: dict[str, Any]) -> None:
    file.write(json.dumps({"format": VERSIONS[kind], **fields}, indent=2).encode() + b"\n")


def read_document(file: Location, kind: str, keep_format: bool = False) -> dict[str, Any] | None:
    if (content := file.read()) is None:
        return None
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}.") from None
    check_version(kind, fields.get("format") if keep_format else fields.pop("format", None), file)
    return fields
