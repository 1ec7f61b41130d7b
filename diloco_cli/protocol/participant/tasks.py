"""What the participant asks its driver to do. A message for the syncer is a task too: send it.

Two of them lack their payload. A `Contribution` that has steps takes the anchor minus the parameters, encoded. A `Copy`
takes the anchor, but if that no longer has the checksum that the message names, call `invalidate` instead.

A `Reload` is an `Overwrite` with the values that the island's own disk has.
"""

from msgspec import Struct

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.state import IslandSnapshot


class Overwrite(Struct, frozen=True):
    """Move the anchor by an update, or replace it by exact values, and write it over the parameters.

    The parameters keep a share `kept` of their change since the fragment's last contribution. If the anchor then does
    not have the revision's checksum, call `invalidate`.
    """

    fragment: int
    payload: memoryview
    is_exact: bool
    revision: m.Revision
    kept: float
    is_merged: bool = False  # the last contribution is part of the update
    transfer: int = 0  # of the payload


class Store(Struct, frozen=True):
    """Save the optimizer's state, then say `Saved`. With a snapshot, also the parameters and payloads in flight."""

    checkpoint: str
    snapshot: IslandSnapshot | None = None


class Restore(Struct, frozen=True):
    """Load the optimizer's state and call `restored`, or call `warm_up`. Resend what a snapshot has in flight."""

    optimizer_state: m.SavedOptimizer | None


Task = m.ToSyncer | Overwrite | Store | Restore | m.Reload | m.ReadCheckpoint | m.Evaluate | m.Reset | m.Exit
