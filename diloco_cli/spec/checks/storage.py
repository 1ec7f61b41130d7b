"""Rules on where a run may be kept. Plans, dry runs and rehearsals are not held to them."""

import re
from collections.abc import Iterator

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import DESTINATION

# The leader lease is renewed five times within `failure.claim_seconds`, and an object takes one write a second.
_MIN_CLAIM_SECONDS_IN_A_BUCKET = 5


def _run_dir_suits_platform(spec: RunSpec) -> Iterator[str]:
    path = spec.run.dir or ""
    if "://" not in path:
        return
    if not spec.platform.run_dir_schemes:
        yield f"run.dir={path} is a URL. With platform={spec.platform.name}, use a directory."
    elif path.startswith("ssh://"):
        if "ssh" not in spec.platform.run_dir_schemes:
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


RULES = (_run_dir_suits_platform,)
