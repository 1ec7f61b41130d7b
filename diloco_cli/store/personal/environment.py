"""`platform.env` may hold tokens. Its values are kept with a run's secrets, and all else gets only their names."""

import hashlib
from collections.abc import Mapping

from diloco_cli.spec.platforms import UNSET, Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.files.formats import read_if_intact, write_document
from diloco_cli.store.files.location import Location


def withheld(spec: RunSpec) -> RunSpec:
    """Returns the spec as it may be stored, logged or shown."""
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
    if isinstance(spec.platform, Scheduled) and spec.platform.env:
        write_document(file, "environment", {"values": spec.platform.env}, private=True)


def with_saved_values(spec: RunSpec, file: Location) -> RunSpec:
    """Undoes `withheld`. Where the file is missing, as it is in a run that was shared, the values stay withheld."""
    if not (isinstance(spec.platform, Scheduled) and spec.platform.withheld_env):
        return spec
    document = read_if_intact(file, "environment") or {}
    saved = document.get("values", {})
    values = {name: saved[name] for name in spec.platform.withheld_env if name in saved}
    missing = tuple(name for name in spec.platform.withheld_env if name not in values)
    return spec.with_values("platform", env=values, withheld_env=missing)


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
