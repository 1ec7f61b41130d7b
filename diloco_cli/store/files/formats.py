"""The version of every stored format, and JSON documents that carry one and a checksum."""

import json
import zlib
from typing import Any

from diloco_cli.errors import DamageError, InputError, warn
from diloco_cli.spec.migrations import SPEC_FORMAT
from diloco_cli.store.files.location import Location

VERSIONS = {
    # A tape and a sweep hold the keys of specs, and so share their number.
    **dict.fromkeys(("spec", "tape", "sweep"), SPEC_FORMAT),
    "events": 1,
    "summary": 1,
    "checkpoint": 3,  # format 2 lists its files and can be set aside, and 3 names the positions that are trained on
    "claim": 1,  # a leader lease
    "stop": 1,
    "muster": 1,  # a rendezvous
    "tokens": 3,  # format 2 can hold packed conversations, and 3 names its shards, which may have any size
    "sources": 1,  # of an entry in the token cache
    "baseline": 1,
    "files": 1,  # the checksums of a folder's files
    "backup": 1,
    "interventions": 1,
    "evaluated": 1,
    "alerts": 1,  # those that a webhook has yet to take
    "environment": 1,  # the values of platform.env and alerts.url
    "digest": 2,  # one of an earlier format is made again from the events
    "anchors": 1,  # on an island's hosts; those of another version are left unused
}

_CHECKSUM = b',"crc32":"%08x"}'  # the last field of a JSON object, and its closing brace
_CHECKSUM_BYTES = len(_CHECKSUM % 0)
_CHECKSUM_KEY = _CHECKSUM.partition(b"%")[0]


def check_version(kind: str, found: Any, source: object) -> int:
    """Returns the version that was found, or refuses one that this diloco does not know.

    Every earlier version is accepted, so whoever raises a version also has to migrate the earlier ones.
    """
    if found not in range(1, VERSIONS[kind] + 1):
        raise InputError(
            f"{source} has {kind} format {found}, but this diloco reads formats up to {VERSIONS[kind]}. "
            "Open it with the diloco that wrote it, or a newer one."
        )
    return found


def with_checksum(json_object: bytes) -> bytes:
    """Returns the JSON object with a last field added, which is the checksum of all that stands before it."""
    body = json_object[:-1]
    return body + _CHECKSUM % zlib.crc32(body)


def verified(json_object: bytes) -> bytes:
    """Returns the JSON object without its checksum, or raises ValueError if they do not match.

    An object that was stored with no checksum passes as it is.
    """
    body = json_object[:-_CHECKSUM_BYTES]
    end = json_object[-_CHECKSUM_BYTES:]
    if not end.startswith(_CHECKSUM_KEY):
        return json_object
    if end != _CHECKSUM % zlib.crc32(body):
        raise ValueError("it does not match its checksum")
    return body + b"}"


def write_document(file: Location, kind: str, fields: dict[str, Any], private: bool = False) -> None:
    """Writes the fields as JSON, with the current format of this kind of document and a checksum."""
    document = json.dumps({"format": VERSIONS[kind], **fields}, indent=2).encode()
    file.write(with_checksum(document) + b"\n", private)


def read_document(file: Location, kind: str, keep_format: bool = False) -> dict[str, Any] | None:
    """Returns the fields of a document, or None if there is no such file. A damaged one raises DamageError."""
    content = file.read()
    if content is None:
        return None
    try:
        fields = json.loads(verified(content.rstrip()))
        if not (isinstance(fields, dict) and "format" in fields):
            raise ValueError("it names no format")
    except ValueError as error:
        raise DamageError(f"{file} is damaged: {error}.") from None
    check_version(kind, fields["format"], file)
    if not keep_format:
        del fields["format"]
    fields.pop("crc32", None)  # `verified` does not find the checksum of a document that was reformatted
    return fields


def read_if_intact(file: Location, kind: str, keep_format: bool = False) -> dict[str, Any] | None:
    """Reads a document that a run can do without. For a damaged one, it warns and returns None."""
    try:
        return read_document(file, kind, keep_format)
    except DamageError as error:
        warn(f"{error} It is ignored.")
        return None
