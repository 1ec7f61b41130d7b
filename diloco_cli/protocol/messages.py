"""What islands and the syncer say to each other.

A message is sent as its class's name and its fields in order, so a change to those needs a new `PROTOCOL_VERSION`.
`Hello`, `Welcome` and `Exit` only ever gain fields at their end, so that two versions can still tell each other apart.

A payload goes between the island's hosts and the syncer's shards, each pair moving the rows that both hold. Its header
goes between the island's first host and the coordinator. The header's `transfer` numbers it within its connection and
direction, and so brings the two together again.
"""

from typing import Annotated, Literal, TypeVar

import msgspec

from diloco_cli.spec.faults import Corruption

Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Name = Annotated[str, msgspec.Meta(pattern=r"^[a-z][a-z0-9-]{0,62}\Z")]
CheckpointName = Annotated[str, msgspec.Meta(pattern=r"^[0-9]+-[0-9]+\Z")]
Spans = tuple[tuple[Natural, Natural], ...]  # ranges of positions, each with its start and its stop; see `positions`
RunState = Literal["finished", "stopped", "failed"]

PROTOCOL_VERSION = 4  # a handshake that names no version is of version 1
NO_PAYLOAD = memoryview(b"")
MAX_REPORTED_SPANS = 2**12  # sequences that a report leaves out are repeated, never skipped


class Value(msgspec.Struct, frozen=True, array_like=True):
    """The base of everything that is sent. It is encoded as an array of its fields, without their names."""


class Version(Value, frozen=True, order=True):
    """Identifies a state of a fragment. An epoch is one coordinator's time in charge of the run."""

    epoch: Natural
    round: int  # the last round that was merged into the fragment


INITIAL = Version(epoch=0, round=-1)


class Revision(Value, frozen=True):
    """A fragment's version and checksum, which together identify its bits."""

    version: Version
    checksum: Natural


class Usage(Value, frozen=True):
    """Lets an island estimate how much of the budget is used, which sets its learning rate.

    The run had used `tokens` when this island finished `step`, and uses `per_step` more for each further step.
    """

    step: Natural
    tokens: Natural
    per_step: Natural

    def at(self, step: int) -> int:
        """Returns the tokens that the run will have used when the island has finished `step`."""
        return max(0, self.tokens + (step - self.step) * self.per_step)


class SavedOptimizer(Value, frozen=True):
    """Says where an optimizer's state was saved."""

    checkpoint: CheckpointName
    island: Name
    is_snapshot: bool = False  # the receiver goes on exactly where the saved island was


class HostShare(Value, frozen=True):
    """The longest that any host of an island spent on one part of a step."""

    seconds: Seconds = 0
    host: Natural = 0


class Timing(Value, frozen=True):
    """How long the parts of a step took."""

    data: HostShare = HostShare()
    compute: HostShare = HostShare()
    stalled: HostShare = HostShare()  # the time for which its machine kept a host from running
    is_disturbed: bool = False  # by a compile, a restore or a checkpoint


class Movement(Value, frozen=True):
    """How a step changed the parameters, as `train.step` measures it."""

    stride: float
    descent: float


class Origin(Value, frozen=True):
    """A place in an island's journal."""

    incarnation: Natural = 0
    entries: Natural = 0


# The entries of a journal: all that changes an island's parameters or optimizer state


class StepTaken(Value, frozen=True, tag="step"):
    """The island took a step on these sequences, at this learning rate."""

    runs: tuple[tuple[Natural, Count], ...]  # the first position and the length of each run of sequences
    rate: float
    corruption: Corruption | None = None  # the fault that `chaos` injected into this step


class Applied(Value, frozen=True, tag="apply"):
    """The island wrote this version of a fragment over its parameters."""

    fragment: Natural
    version: Version
    kept: float = 0  # the share of its progress since it contributed that the island kept
    is_merged: bool = False  # its contribution is part of the update


class Stored(Value, frozen=True, tag="store"):
    """The island saved its state in this checkpoint."""

    checkpoint: CheckpointName


class Restored(Value, frozen=True, tag="restore"):
    """The island loaded a saved optimizer state."""

    optimizer_state: SavedOptimizer


class WasReset(Value, frozen=True, tag="reset"):
    """The island went back to its anchors, with a fresh optimizer."""


Entry = StepTaken | Applied | Stored | Restored | WasReset


class Message(Value, frozen=True, tag=True):
    """The base of every message, including those in `shard.messages`."""


# From an island


class Hello(Message, frozen=True):
    """An island's first message on a connection. It says who the island is, and what it holds."""

    island: Name
    incarnation: Natural  # grows each time that the island's process is started
    attempt: Natural  # grows with each connection of one incarnation
    batch_size: Count
    devices: Count
    extra: bool  # it was added to the live run, and takes nobody's active slot
    settings: dict[str, str]
    anchors: tuple[Revision | None, ...]
    microbatches: Count = 1
    kind: str = ""  # the same for islands that are declared to be equally fast
    hosts: tuple[str, ...] = ()  # their names
    setup: str = ""  # what a replay needs to build this island again
    # What has happened in this incarnation, from which a new syncer rebuilds the run.
    age: Seconds = 0
    epoch: Natural = 0
    training: bool = False
    step: Natural = 0
    tokens: Natural = 0
    # These two only keep `protocol` at the place where every version looks for it.
    retired_usage: Usage = Usage(0, 0, 0)
    retired_blocks: tuple[Natural, ...] = ()
    protocol: Natural = 1
    declared_upload: Seconds = 0  # for one contribution, at the rate that the spec gives the island's link
    saved_anchors: tuple[Revision | None, ...] = ()  # left on its hosts' disks by an earlier incarnation
    reads_checkpoints: bool = False
    leased: Spans = ()
    unmerged: tuple[tuple[Natural, Spans], ...] = ()  # by step
    done: Spans = ()  # what any island has finished, as far as this one was told


class Goodbye(Message, frozen=True):
    """The island is leaving, because it was told to."""


class Heartbeat(Message, frozen=True):
    """The connection is alive. This says nothing about the step loop."""


class Stepped(Message, frozen=True):
    """The island has finished a step, on the sequences in `spans`."""

    step: Natural
    spans: Spans
    backlog: Natural  # the sequences that only its own parameters hold, summed over fragments
    seconds: Seconds
    share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1  # the share of a whole batch that the step took
    timing: Timing = Timing()
    loss: float = 0
    gradient_norm: float = 0.0
    movement: Movement | None = None


class Journal(Message, frozen=True):
    """Carries new entries of the island's journal, before any contribution or checkpoint that rests on them."""

    first: Natural
    entries: tuple[Entry, ...]


class Returned(Message, frozen=True):
    """The island has given back the data that a `Recall` asked for."""

    serial: Natural  # of the `Recall`


class Paused(Message, frozen=True):
    """The step loop is alive, but is waiting or evaluating."""


class Contribution(Message, frozen=True):
    """An island's outer gradient for a round.

    With no steps and no payload, it says that the island has nothing to give to a round that waits for it.
    """

    round: Natural
    step: Natural  # the island's step when it answered
    final: bool  # the island will not step again, unless it is leased more
    base: Revision | None = None
    steps: Natural = 0
    tokens: Natural = 0
    seconds: Seconds = 0  # the stepping time that counts as goodput if this is merged
    peak: float = 0  # the largest magnitude, before error feedback and encoding
    payload: memoryview = NO_PAYLOAD
    origin: Origin = Origin()
    untrained_tokens: Natural = 0  # among the tokens: prompts and padding, which have no loss
    transfer: Natural = 0
    sequences: Natural = 0  # how many leave the island's backlog if this is merged
    rates: float = 0  # the sum of its steps' learning rates


class Copied(Message, frozen=True):
    """The island has dealt with the `Copy` or `Reload` of this version of a fragment."""

    fragment: Natural
    version: Version


class Mismatch(Message, frozen=True):
    """The island's anchor is not what it should be."""

    fragment: Natural


class Evaluated(Message, frozen=True):
    """The answer to `Evaluate`."""

    ticket: Natural
    loss: float
    sets: dict[str, float] = {}  # the loss on each source, or on each of data.eval_paths
    metrics: dict[str, float] = {}  # the objective's own, such as reward_accuracy
    scores: dict[str, float] = {}  # on eval.tasks


class Saved(Message, frozen=True):
    """The island has saved its part of a checkpoint, or has failed to."""

    checkpoint: CheckpointName
    error: str | None = None


# In both directions


class Copy(Message, frozen=True):
    """A fragment's exact float32 values or, with a base, the encoded update that leads from there."""

    fragment: Natural
    revision: Revision
    base: Revision | None = None
    payload: memoryview = NO_PAYLOAD
    transfer: Natural = 0
    shards: tuple[Natural, ...] = ()  # if an island sends it: the shards that the `Fetch` named


class TapeLine(Message, frozen=True):
    """A line of the tape that the syncer has yet to store. An island keeps it, and hands it to the next syncer."""

    number: Natural
    stored: Natural  # lines below this number are safe, and can be forgotten
    content: bytes


class Ping(Message, frozen=True):
    """Times a link. An island's network thread sends it straight back, and each end adds what only it can measure."""

    sent: float
    round_trip: Seconds = 0  # from the syncer: how long the last ping took
    upload_seconds: Seconds = 0  # from the island: how long a contribution occupies the link


class Ack(Message, frozen=True):
    """Says how many chunks have arrived on a data stream so far."""

    stream: Natural
    chunks: Natural


# From the syncer


class Welcome(Message, frozen=True):
    """The syncer has admitted the island."""

    epoch: Natural
    protocol: Natural = 1
    has_begun: bool = False  # the epoch has settled on a model, and ignores what the `Hello` says is done


class Route(Message, frozen=True):
    """Says where the shards are. It comes before any payload is sent or asked for."""

    connection: Natural  # the number by which the shards know the island
    addresses: tuple[str, ...]  # an empty one is the coordinator's own


class Fetch(Message, frozen=True):
    """Send a `Copy` of the anchor of this fragment."""

    fragment: Natural
    shards: tuple[Natural, ...]  # those that lack their rows of the fragment


class Reload(Message, frozen=True):
    """Take up one of the `saved_anchors`."""

    fragment: Natural
    revision: Revision


class ReadCheckpoint(Message, frozen=True):
    """Read a fragment from storage, in the background, and then treat it as a `Copy` that has arrived."""

    fragment: Natural
    revision: Revision
    checkpoint: CheckpointName
    transfer: Natural


class Lease(Message, frozen=True):
    """Train on the sequences at these positions too."""

    serial: Natural  # counts the leases and recalls of a connection, from 1
    spans: Spans
    usage: Usage
    padding_from: Natural | None = None  # if there is no more data: where to take sequences to fill the last batch


class Start(Message, frozen=True):
    """Start training. The island's anchors are current, and rounds count on it from here on."""

    round: Natural
    step: Natural  # the step to count on from; under a synchronous method, its place in the shared timetable
    usage: Usage
    done: Spans
    optimizer_state: SavedOptimizer | None
    caps_rate: bool = False  # the rate may not exceed optimizer.lr, since the run has been rolled back


class Request(Message, frozen=True):
    """Send a contribution to this round, computed against the revision `base`."""

    round: Natural
    base: Revision


class Update(Message, frozen=True):
    """A round is over. `revision` is None, and there is no payload, if there is nothing for this island to apply."""

    round: Natural
    base: Revision
    usage: Usage
    save: CheckpointName | None = None  # take this snapshot right after applying the update
    revision: Revision | None = None
    merged: bool = False  # this island's contribution is part of the update
    payload: memoryview = NO_PAYLOAD
    transfer: Natural = 0
    done: Spans = ()  # the sequences that have reached the global model since the last update


class Evaluate(Message, frozen=True):
    """Measure the held-out loss of the anchors, and answer with `Evaluated`."""

    ticket: Natural
    anchors: tuple[Revision, ...] | None  # evaluate exactly these; None: whichever the island holds


class Save(Message, frozen=True):
    """Save the optimizer's state in this checkpoint, and answer with `Saved`."""

    checkpoint: CheckpointName


class StandBy(Message, frozen=True):
    """The island has no active slot, and its leases are void. Follow the updates, but do not step."""

    done: Spans = ()


class Recall(Message, frozen=True):
    """Give back these positions, except for those that a step has already taken."""

    serial: Natural  # as in `Lease`
    spans: Spans


class Throttle(Message, frozen=True):
    """Take smaller steps, to keep pace with the other islands, or go back to whole ones."""

    microbatches: Count  # how many to take in each step from now on


class Drain(Message, frozen=True):
    """Stop stepping, since the run is about to save and end, or this island is about to leave it."""


class Reset(Message, frozen=True):
    """A contribution was refused: go back to the anchors with a fresh optimizer, then connect again."""


class Exit(Message, frozen=True):
    """End the process, because the run is over or has no place for it."""

    failed: bool
    reason: str
    blamed: str | None = None  # the host of a slow or faulty island that is to be replaced
    starts_over: bool = False  # what the island holds is from before a rollback, and a new incarnation is wanted


ToSyncer = (
    Hello
    | Goodbye
    | Heartbeat
    | Stepped
    | Paused
    | Contribution
    | Copied
    | Mismatch
    | Evaluated
    | Saved
    | Copy
    | Journal
    | Returned
    | TapeLine
    | Ping
    | Ack
)
ToIsland = (
    Welcome
    | Route
    | Fetch
    | Reload
    | ReadCheckpoint
    | Start
    | Lease
    | Request
    | Update
    | Evaluate
    | Save
    | StandBy
    | Drain
    | Reset
    | Exit
    | Copy
    | Recall
    | Throttle
    | TapeLine
    | Ping
    | Ack
)
WithPayload = Contribution | Update | Copy
W = TypeVar("W", bound=WithPayload)
T = TypeVar("T")


def has_payload(message: Message) -> bool:
    """Returns whether a payload belongs to the message. It looks only at the header."""
    match message:
        case Contribution(steps=steps):
            return steps > 0
        case Update(revision=revision):
            return revision is not None
    return isinstance(message, Copy)


def by_payload_kind(message: Message, contribution: T, update: T, exact: T) -> T:
    """Returns whichever of the last three arguments stands for the kind of payload that the message has."""
    if isinstance(message, Contribution):
        return contribution
    if isinstance(message, Copy) and message.base is None:
        return exact
    return update


def without_payload(message: W) -> W:
    return msgspec.structs.replace(message, payload=NO_PAYLOAD)


def version_conflict(theirs: int, syncer: int, role: str = "island") -> str | None:
    """Returns an explanation if an island or shard speaks another protocol version than the syncer, and else None."""
    if theirs == syncer:
        return None
    return (
        f"the {role} speaks protocol version {theirs}, and the syncer version {syncer}. Install the same diloco on both"
    )
