"""`platform.env` may hold tokens, and `alerts.url` is one.

Their values are kept with a run's secrets. All else gets only the variables' names, and a placeholder for the URL.
"""

import contextlib
import hashlib
import os
from collections.abc import Mapping

from diloco_cli.errors import StorageError
from diloco_cli.spec.platforms import UNSET, Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import WITHHELD
from diloco_cli.store.files.formats import read_if_intact, write_document
from diloco_cli.store.files.location import Location

ALERTS_VARIABLE = "DILOCO_ALERTS_URL"


def withheld(spec: RunSpec) -> RunSpec:
    """Returns the spec as it may be stored, logged or shown."""
    if spec.alerts.url:
        spec = spec.with_values("alerts", url=WITHHELD)
    if not isinstance(spec.platform, Scheduled):
        return spec
    names = sorted({*spec.platform.env, *spec.platform.withheld_env})
    return spec.with_values("platform", env={}, withheld_env=tuple(names))


def left_to_fill_in(spec: RunSpec) -> RunSpec:
    """Returns the spec with a placeholder for each value, for the manifests that are kept in the run's directory."""
    if not isinstance(spec.platform, Scheduled):
        return spec
    return spec.with_values("platform", env=dict.fromkeys(spec.platform.env, UNSET))


def digests(values: Mapping[str, str]) -> dict[str, str]:
    """Returns a digest of each value, which tells two sets of values apart without showing them."""
    return {name: hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest() for name, value in values.items()}


def save_values(spec: RunSpec, file: Location) -> None:
    variables = spec.platform.env if isinstance(spec.platform, Scheduled) else {}
    url = spec.alerts.known_url
    if variables or url:
        write_document(file, "environment", {"values": variables, "alerts_url": url}, private=True)


def with_saved_values(spec: RunSpec, file: Location) -> RunSpec:
    """Undoes `withheld`. Where the file is missing, as it is in a run that was shared, the values stay withheld.

    A process that cannot read the file may have been handed the URL in its environment.
    """
    names = spec.platform.withheld_env if isinstance(spec.platform, Scheduled) else ()
    lacks_url = spec.alerts.url == WITHHELD
    document = {}
    if names or lacks_url:
        with contextlib.suppress(StorageError):  # the run's own processes may not be allowed to read it
            document = read_if_intact(file, "environment") or {}
    if lacks_url:
        url = document.get("alerts_url") or os.environ.get(ALERTS_VARIABLE) or WITHHELD
        spec = spec.with_values("alerts", url=url)
    if not names:
        return spec
    saved = document.get("values", {})
    values = {name: saved[name] for name in names if name in saved}
    missing = tuple(name for name in names if name not in values)
    return spec.with_values("platform", env=values, withheld_env=missing)


def missing_url(spec: RunSpec) -> list[str]:
    """Returns a problem if a launch would go without the run's webhook."""
    if spec.alerts.url != WITHHELD:
        return []
    return [
        "alerts.url is not among the secrets that this machine has of the run. "
        f"Set it again, with alerts.url=... or in {ALERTS_VARIABLE}, or go without it, with alerts.url=null."
    ]


def missing_values(spec: RunSpec) -> list[str]:
    """Returns a problem for each variable that a launch would go without."""
    if not isinstance(spec.platform, Scheduled):
        return []
    return [
        f"The value of platform.env.{name} is not among the secrets that this machine has of the run. "
        f"Set it again, with platform.env.{name}=..."
        for name in spec.platform.withheld_env
        if name not in spec.platform.env
    ]
