"""The version of every stored format."""

from diloco_cli.errors import InputError

VERSIONS = {
    "spec": 1,
    "events": 1,
    "summary": 1,
    "checkpoint": 1,
    "claim": 1,
    "stop": 1,
    "muster": 1,
    "tokens": 1,
    "tape": 1,
    "baseline": 1,
    "sweep": 1,
}


def check_version(kind: str, found: object, source: object) -> None:
    if found != VERSIONS[kind]:
        raise InputError(
            f"{source} has {kind} format {found}, but this diloco reads format {VERSIONS[kind]}. "
            "Open it with the diloco that wrote it, or a newer one."
        )
