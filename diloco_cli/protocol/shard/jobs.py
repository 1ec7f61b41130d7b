"""What a shard asks its driver to do, and the results that it expects in `JobDone`."""

from typing import Any

from msgspec import Struct

from diloco_cli.protocol.messages import Version
from diloco_cli.protocol.shard.messages import MergeSums, SavedFragment


class HeldRows(Struct, frozen=True):
    """A shard's portion of one version of a fragment. Nothing ever changes it, so sending or saving needs no copy."""

    values: memoryview
    checksum: int
    outer_state: Any = None  # the outer optimizer's state, which only the driver looks into


class MergeJob(Struct, frozen=True, eq=False):
    """Merge these contributions into the `old` rows. The result is a `MergeResult`."""

    version: Version
    old: HeldRows
    contributions: tuple[memoryview, ...]
    weights: tuple[float, ...]


class MergeResult(Struct, frozen=True):
    rows: HeldRows
    update: memoryview
    sums: MergeSums


class LoadJob(Struct, frozen=True, eq=False):
    """Load a fragment's rows. The result is `HeldRows`, or a text that says what is wrong with the checkpoint.

    If `saved` is None, the outer optimizer starts fresh.
    """

    fragment: int
    version: Version
    saved: SavedFragment | None
    values: memoryview | None  # an island's values, to use in place of the checkpoint's


class SaveJob(Struct, frozen=True, eq=False):
    """Save these rows as one part of a checkpoint. The result is None, or a text that says what went wrong."""

    checkpoint: str
    part: int
    fragments: dict[int, HeldRows]


Job = MergeJob | LoadJob | SaveJob
JobResult = MergeResult | HeldRows | str | None


class JobDone(Struct, frozen=True):
    job: Job
    result: JobResult
