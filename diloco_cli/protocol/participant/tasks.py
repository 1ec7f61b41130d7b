"""What the participant asks its driver to do. A message for the syncer is a task too: send it.

The driver has to add the payload to two kinds of message. For a `Contribution` that has steps, it is the anchor minus
the parameters, encoded. For a `Copy` it is the anchor, but if the anchor no longer has the checksum that the message
names, the driver calls `invalidate` instead.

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
    transfer: int = 0  # the number under which the payload arrives


class Store(Struct, frozen=True):
    """Save the optimizer's state, then send `Saved`. For a snapshot, save the parameters and payloads in flight too."""

    checkpoint: str
    snapshot: IslandSnapshot | None = None


class Restore(Struct, frozen=True):
    """Load the optimizer's state and call `restored`, or call `warm_up` if there is none to load.

    After loading a snapshot, send its contributions in flight again.
    """

    optimizer_state: m.SavedOptimizer | None


Task = m.ToSyncer | Overwrite | Store | Restore | m.Reload | m.ReadCheckpoint | m.Evaluate | m.Reset | m.Exit
