"""Chooses the kind of location that a path or URL stands for."""

from pathlib import Path

from diloco_cli.store.buckets.location import Bucket
from diloco_cli.store.files.location import Disk, Location, is_url
from diloco_cli.store.ssh.location import SshDisk


def location_of(path: str | Path | Location) -> Location:
    if isinstance(path, Location):
        return path
    if str(path).startswith("ssh://"):
        return SshDisk(str(path).rstrip("/"))
    if is_url(str(path)):
        return Bucket(str(path).rstrip("/"))
    return Disk(str(Path(path).expanduser()))
