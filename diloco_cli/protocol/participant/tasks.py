"""What the participant asks its driver to do."""

from dataclasses import dataclass

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.state import IslandSnapshot


@dataclass(frozen=True)
class Say:
    message: m.ToSyncer


@dataclass(frozen=True)
class Contribute:
    """Send `header` with the anchor minus the parameters, encoded."""

    fragment: int
    header: m.Contribution


@dataclass(frozen=True)
class Upload:
    """Send `header` with the anchor. If that no longer has the checksum in the header, call `distrust`."""

    header: m.Copy


@dataclass(frozen=True)
class Overwrite:
    """Move the anchor by an update, or replace it by exact values, and write it over the parameters.

    If its checksum is then not `checksum`, call `distrust`.
    """

    fragment: int
    payload: memoryview
    is_exact: bool
    checksum: int


@dataclass(frozen=True)
class Store:
    """Save the optimizer's state, then say `Saved`. With a snapshot, also the parameters and payloads in flight."""

    checkpoint: str
    snapshot: IslandSnapshot | None = None


@dataclass(frozen=True)
class Restore:
    """Load the optimizer's state, or start it fresh. From a snapshot, also call `return_to` and resend its payloads."""

    optimizer_state: m.SavedOptimizer | None


Task = Say | Contribute | Upload | Overwrite | Store | Restore | m.Evaluate | m.Reset | m.Exit
