"""What the participant asks its driver to do."""

from msgspec import Struct

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.state import IslandSnapshot


class Say(Struct, frozen=True):
    message: m.ToSyncer


class Contribute(Struct, frozen=True):
    """Send `header` with the anchor minus the parameters, encoded."""

    fragment: int
    header: m.Contribution


class Upload(Struct, frozen=True):
    """Send `header` with the anchor. If that no longer has the checksum in the header, call `distrust`."""

    header: m.Copy


class Overwrite(Struct, frozen=True):
    """Move the anchor by an update, or replace it by exact values, and write it over the parameters.

    If its checksum is then not `checksum`, call `distrust`.
    """

    fragment: int
    payload: memoryview
    is_exact: bool
    checksum: int


class Store(Struct, frozen=True):
    """Save the optimizer's state, then say `Saved`. With a snapshot, also the parameters and payloads in flight."""

    checkpoint: str
    snapshot: IslandSnapshot | None = None


class Restore(Struct, frozen=True):
    """Load the optimizer's state and call `restored`, or call `warm_up`. Resend what a snapshot has in flight."""

    optimizer_state: m.SavedOptimizer | None


Task = Say | Contribute | Upload | Overwrite | Store | Restore | m.Evaluate | m.Reset | m.Exit
