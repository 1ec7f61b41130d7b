"""What the coordinator and its shards say to each other. A change to these takes a new `PROTOCOL_VERSION` too.

An island is named by the number of its connection to the coordinator.
"""

import operator

from msgspec.structs import astuple

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import CheckpointName, Natural, Seconds, Version


class MergeSums(m.Value, frozen=True):
    """Statistics of a merge. They are sums over rows, so that the shards' figures add up to the fragment's."""

    gradient_squares: float = 0
    agreeing_length: float = 0  # the length that averaging leaves
    parallel_length: float = 0  # the length that it would leave if all contributions were parallel
    router_spread: float = 0  # the islands' mean squared distance from their mean, in the routers' rows
    router_squares: float = 0

    def __add__(self, other: "MergeSums") -> "MergeSums":
        return MergeSums(*map(operator.add, astuple(self), astuple(other)))


# From a shard


class ShardHello(m.Message, frozen=True):
    """A shard's first message on a connection to the coordinator."""

    protocol: Natural
    shard: Natural
    incarnation: Natural
    address: str  # where islands reach it; empty for the shard in the coordinator's own process
    settings: dict[str, str]
    held: tuple[tuple[Natural, Version], ...]  # fragments whose rows it has kept from an earlier epoch


class RowsArrived(m.Message, frozen=True):
    """The shard has its rows of an island's payload."""

    connection: Natural
    transfer: Natural
    peak: float  # an upper bound on the magnitudes in those rows, or NaN


class RowsAdopted(m.Message, frozen=True):
    """The answer to `Adopt`."""

    fragment: Natural
    checksum: Natural
    momentum: Version | None  # the fragment's version when the momentum was computed; None if it is still zero
    damage: str | None = None  # what is wrong with the checkpoint


class RowsMerged(m.Message, frozen=True):
    """The answer to `MergeRound`."""

    checksum: Natural
    sums: MergeSums


class RowsSaved(m.Message, frozen=True):
    """The answer to `SaveRows`."""

    error: str | None


class LinkReport(m.Message, frozen=True):
    """Says how long the shard's rows of one payload occupy the link from and to an island's slowest host."""

    connection: Natural
    upload: Seconds
    download: Seconds


class ModelChunk(m.Message, frozen=True):
    """The answer to `ReadModel`."""

    content: bytes


# From the coordinator


class SavedFragment(m.Value, frozen=True):
    checkpoint: CheckpointName
    version: Version


class Adopt(m.Message, frozen=True):
    """Begin the epoch with this version of a fragment.

    A shard that holds the version keeps its rows. Any other takes the outer optimizer's state from the checkpoint, and
    the values from the `donor` island or, if there is none, from the checkpoint too.
    """

    fragment: Natural
    version: Version
    is_held: bool
    saved: SavedFragment | None
    donor: tuple[Natural, Natural] | None  # a connection and its transfer


class MergeRound(m.Message, frozen=True):
    """Merge these contributions, in this order, and take the outer step."""

    version: Version
    contributions: tuple[tuple[Natural, Natural], ...]  # each a connection and its transfer
    weights: tuple[float, ...]


class Publish(m.Message, frozen=True):
    """Every shard has merged the round, whose result now replaces the fragment."""

    logged: Natural  # how many of the fragment's updates to keep


class Forward(m.Message, frozen=True):
    """Send an island the shard's rows of this message's payload."""

    connection: Natural
    header: m.Update | m.Copy


class Forget(m.Message, frozen=True):
    """Drop the payloads that came from this island, whose connection has ended."""

    connection: Natural


class SaveRows(m.Message, frozen=True):
    """Save these fragments as they are now."""

    checkpoint: CheckpointName
    part: Natural
    fragments: tuple[Natural, ...]


class ReadModel(m.Message, frozen=True):
    """The run has ended. Send the next `ModelChunk`, for the model's hash."""


FromShard = ShardHello | RowsArrived | RowsAdopted | RowsMerged | RowsSaved | LinkReport | ModelChunk
Order = Adopt | MergeRound | Publish | Forward | Forget | SaveRows
ToShard = Order | ReadModel | m.Exit | m.Ping | m.Ack
ToCoordinator = m.ToSyncer | FromShard
