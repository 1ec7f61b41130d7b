"""Rules on where a run may be kept. Plans, dry runs and rehearsals are not held to them."""

import re
from collections.abc import Iterator

from diloco_cli.spec.data import CachedData, TokenData
from diloco_cli.spec.platforms import Gke, OnThisMachine, Slurm, Ssh
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import DESTINATION

_MIN_CLAIM_SECONDS_IN_A_BUCKET = 5  # a leader lease is renewed five times, and an object takes one write a second


def _run_dir_suits_platform(spec: RunSpec) -> Iterator[str]:
    path = spec.run.dir or ""
    if "://" not in path:
        return
    if isinstance(spec.platform, OnThisMachine | Slurm):
        yield f"run.dir={path} is a URL. With platform={spec.platform.name}, use a directory."
    elif path.startswith("ssh://"):
        if not isinstance(spec.platform, Ssh):
            yield f"run.dir={path} needs platform=ssh."
        elif not re.match(rf"ssh://{DESTINATION}/(~/)?[^/~]", path, re.ASCII):
            yield f"run.dir={path} must be ssh://[USER@]HOST[:PORT]/PATH, or have ~/ before a path in the home folder."
    elif not re.match(r"(gs|s3)://[^/]+/+[^/]", path):
        yield f"run.dir={path} must be a directory, or gs://BUCKET/FOLDER or s3://BUCKET/FOLDER."
    elif set(path) & set("#?*["):
        yield f"run.dir={path} has one of # ? * [, which storage libraries take for a query or a pattern."
    elif spec.failure.claim_seconds < _MIN_CLAIM_SECONDS_IN_A_BUCKET:
        yield (
            f"failure.claim_seconds={spec.failure.claim_seconds:g} must be at least {_MIN_CLAIM_SECONDS_IN_A_BUCKET} "
            "in a bucket, where an object takes one write a second."
        )


def _pods_read_nothing_on_s3(spec: RunSpec) -> Iterator[str]:
    """Their only way to get keys would be platform.env, which every pod's definition shows in the clear."""
    if not isinstance(spec.platform, Gke):
        return
    places = [("run.dir", spec.run.dir), ("platform.compile_cache", spec.platform.compile_cache)]
    places += [("data.cache", spec.data.cache)] if isinstance(spec.data, CachedData) else []
    places += [("data.paths", path) for path in spec.data.paths] if isinstance(spec.data, TokenData) else []
    for key, path in places:
        if (path or "").startswith("s3://"):
            yield f"{key}={path} needs AWS credentials, which platform=gke cannot give its pods. Use gs://."


def _ssh_hosts_compile_on_their_disks(spec: RunSpec) -> Iterator[str]:
    if isinstance(spec.platform, Ssh) and "://" in (cache := spec.platform.compile_cache or ""):
        yield f"platform.compile_cache={cache} needs credentials, which islands do not get over SSH. Use a folder."


RULES = _run_dir_suits_platform, _pods_read_nothing_on_s3, _ssh_hosts_compile_on_their_disks
