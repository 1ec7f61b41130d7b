"""An island's side of the protocol, under `method=decoupled`. `protocol.synchronous` has what differs otherwise.

At each step boundary the driver passes on what has arrived, calls `answer`, and carries out the tasks in
order. It then steps, unless there is an `obstacle`.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.data_cursor import DataCursor
from diloco_cli.protocol.participant.journal import JournalBuffer
from diloco_cli.protocol.participant.tasks import Overwrite, Restore, Store, Task
from diloco_cli.protocol.positions import Positions, Spans, listed
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import IslandSnapshot, Work
from diloco_cli.spec.faults import Corruption


class Step(NamedTuple):
    """What the driver needs to know to take one training step."""

    positions: list[int]  # in the run's order of sequences
    upcoming: list[int]  # those of the next step, if they are known
    progress: float  # share of the budget used once this step is done
    warmup_factor: float  # multiplies the learning rate while a fresh optimizer settles
    rate: float
    corruption: Corruption | None


class Participant:
    """An island's state machine. It tracks the anchors' revisions and the data, and returns tasks for its driver."""

    def __init__(self, settings: ProtocolSettings, identity: m.Hello, checksums: list[int]) -> None:
        self._settings = settings
        self._identity = identity
        self.anchors: list[m.Revision | None] = [m.Revision(m.INITIAL, checksum) for checksum in checksums]
        self._saved_anchors = list(identity.saved_anchors or [None] * len(checksums))  # until they are saved over
        self.step = 0
        self._work = Work()  # all that this incarnation has done
        # By fragment: `_work` at its last update. What has been done since then goes into its next contribution.
        self._work_at_update = [Work()] * len(checksums)
        # By fragment: `_work` at its last contribution, until its anchor changes.
        self._work_at_answer: dict[int, Work] = {}
        self._unsynced_steps = 0  # steps since the last update of any fragment
        self._cold_steps = 0  # steps that are left of a fresh optimizer's warm-up
        self._highest_rate = math.inf
        self._data = DataCursor()
        self._batch: Spans = ()  # of the step that is under way
        self._rate = 0.0
        self._journal = JournalBuffer(identity.incarnation)
        self._usage = m.Usage(0, 0, 0)
        self._is_active = False  # it may step. Unlike `_started`, this outlasts a connection
        self._stopped = False  # the syncer has sent `Drain`
        self._epoch = 0
        self._connection = -1
        self._transfers = itertools.count(1)
        self._forget_connection()

    @property
    def unmerged_seconds(self) -> float:
        """The seconds of work that no update has yet taken up, averaged over fragments."""
        return self._work.seconds - sum(at_update.seconds for at_update in self._work_at_update) / len(self.anchors)

    @property
    def _backlog(self) -> int:
        """The number of sequences that only the island's own parameters hold, summed over fragments."""
        return sum(self._work.sequences - at_update.sequences for at_update in self._work_at_update)

    @property
    def _has_ended(self) -> bool:
        return self._stopped or self._data.is_dry

    def connect(self, connection: int, age: float) -> m.Hello:
        """Starts on a new connection, and returns the `Hello` to send on it.

        Connections are numbered upwards, and whatever still arrives on an earlier one is dropped. `age` is the seconds
        since the island's process started.
        """
        self._connection = connection
        self._forget_connection()
        self._trim_unmerged()
        return msgspec.structs.replace(
            self._identity,
            protocol=m.PROTOCOL_VERSION,
            attempt=connection,
            settings=dict(self._settings.shared),
            anchors=tuple(self.anchors),
            saved_anchors=tuple(self._saved_anchors),
            age=age,
            epoch=self._epoch,
            training=self._is_active,
            step=self.step,
            tokens=self._work.tokens,
            leased=self._data.leased.spans,
            unmerged=tuple(self._data.unmerged)[-m.MAX_REPORTED_SPANS :],
            done=self._data.done.spans[: m.MAX_REPORTED_SPANS],
        )

    def _forget_connection(self) -> None:
        self._welcomed = False
        self._started = False
        self._batch_size = self._identity.batch_size
        self._data.forget_connection()
        self._journal.start_over()
        self._requests: dict[int, m.Request] = {}  # by fragment
        self.in_flight: dict[int, m.Contribution] = {}  # by round: those that a snapshot would have to hold
        self._changed_on_connection: set[int] = set()  # anchors that this connection has changed
        self._evaluation: m.Evaluate | None = None

    def receive(self, connection: int, message: m.ToIsland) -> list[Task]:
        """Takes a message from the syncer, and returns the tasks that follow from it."""
        if connection != self._connection:
            return []
        if isinstance(message, m.Welcome):
            return self._take_welcome(message)
        # An island that is refused gets an Exit and no Welcome.
        is_refusal = isinstance(message, m.Exit) and (message.failed or message.starts_over)
        if self._welcomed or is_refusal:
            return self._obey(message)
        return []

    def _take_welcome(self, welcome: m.Welcome) -> list[Task]:
        """Accepts the syncer unless it is outdated, and hands a new one the tape lines of its predecessor."""
        conflict = m.version_conflict(m.PROTOCOL_VERSION, welcome.protocol)
        if conflict:
            return [m.Exit(failed=True, reason=conflict)]
        self._welcomed = welcome.epoch >= self._epoch
        if welcome.epoch <= self._epoch:
            return []
        self._epoch = welcome.epoch
        if welcome.has_begun:
            # The epoch has begun without this island, which may therefore be taken back to an older model.
            self._data.done = Positions()
        return self._journal.hand_over_tape()

    def _obey(self, message: m.ToIsland) -> list[Task]:
        """Acts on a message from the accepted syncer. One that is repeated or does not apply is ignored."""
        match message:
            case m.Fetch(fragment, shards):
                revision = self.anchors[fragment]
                if revision:
                    return [m.Copy(fragment, revision, transfer=next(self._transfers), shards=shards)]
            case m.Copy(fragment, revision):
                return [*self._install(message), m.Copied(fragment, revision.version)]
            case m.Reload(fragment, revision):
                return [*self._reload(message), m.Copied(fragment, revision.version)]
            case m.ReadCheckpoint():
                return [message]
            case m.Start() if not self._started:
                return self._start(message)
            case m.Lease() if self._data.is_next(message):
                self._take_lease(message)
            case m.Recall() if self._data.is_next(message):
                return [self._data.give_back(message)]
            case m.Throttle(microbatches) if microbatches <= self._identity.microbatches:
                self._batch_size = self._identity.batch_size // self._identity.microbatches * microbatches
            case m.Request(round):
                self._requests[self._settings.fragment(round)] = message
            case m.Update():
                return self._apply(message)
            case m.Evaluate():
                self._evaluation = message
            case m.Save(checkpoint):
                store = self._store(checkpoint)  # first, so that the journal that is sent includes it
                return [*self._journal.send(), store]
            case m.StandBy(done):
                self._is_active = False
                self._started = False
                self._data.leased = Positions()
                self._data.done = Positions(done)
            case m.TapeLine():
                self._journal.hold(message)
            case m.Drain():
                self._stopped = True
            case m.Reset():
                self._work_at_update = [self._work] * len(self.anchors)
                self._journal.note(m.WasReset())
                self.warm_up()
                self._is_active = False  # until the syncer can watch its steps again
                self._forget_connection()
                return [message]
            case m.Exit():
                return [message]
        return []

    def invalidate(self, fragment: int) -> list[Task]:
        """Marks an anchor as wrong, and returns the message that makes the syncer replace it."""
        self.anchors[fragment] = None
        return [m.Mismatch(fragment)]

    def warm_up(self) -> None:
        """Starts a warm-up of the rate, because a fresh optimizer's first steps in mid-run would be far too large."""
        self._cold_steps = self._settings.failure.warmup_steps

    def restored(self, optimizer_state: m.SavedOptimizer, snapshot: IslandSnapshot | None = None) -> None:
        """Notes that the driver has loaded this optimizer state. Only the synchronous variant uses `snapshot`."""
        self._journal.note(m.Restored(optimizer_state))

    def answer(self, unsent: int) -> list[Task]:
        """Returns the tasks that are due at this step boundary: contributions, and an evaluation that can begin.

        `unsent` is the number of earlier contributions that the link has yet to send.
        """
        if not self._started:
            return []
        tasks = self._contribute(unsent)
        if tasks:
            tasks = [*self._journal.send(), *tasks]
        if self._evaluation and self._has_anchors_for(self._evaluation):
            tasks.append(self._evaluation)
            self._evaluation = None
        return tasks

    def _has_anchors_for(self, evaluation: m.Evaluate) -> bool:
        are_the_wanted_ones = evaluation.anchors is None or evaluation.anchors == tuple(self.anchors)
        return are_the_wanted_ones and all(self.anchors)

    def obstacle(self) -> str | None:
        """Returns what the island has to wait for before its next step, or None if it may step."""
        if not self._is_active:
            return "the syncer to start it"
        if self._has_ended:
            return "the syncer to let it go"
        if self._unsynced_steps >= self._settings.max_unsynced_steps:
            return f"an update, after {self._unsynced_steps} steps without one"
        if not self._data.steps_left(self._batch_size):
            return "a lease on more data"
        return None

    @property
    def leased(self) -> Positions:
        """The positions that the island's next steps will take, lowest first."""
        return self._data.leased

    def begin_step(self, corruption: Corruption | None = None) -> Step:
        """Takes the next batch, works out the step's learning rate, and notes both in the journal."""
        progress = min(1.0, self._usage.at(self.step + 1) / self._settings.budget)
        warmup_factor = 1 - self._cold_steps / (self._settings.failure.warmup_steps + 1)
        self._rate = min(self._settings.learning_rate(progress), self._highest_rate) * warmup_factor
        self._batch = self._data.take(self._batch_size)
        positions = listed(self._batch)
        self._journal.note_step(positions, self._rate, corruption)
        upcoming = listed(self._data.peek(self._batch_size))
        return Step(positions, upcoming, progress, warmup_factor, self._rate, corruption)

    def end_step(self, seconds: float, fields: Mapping[str, Any], timing: m.Timing | None = None) -> list[Task]:
        """Counts a finished step, and returns its report for the syncer.

        `fields` are those of the step's event, and hold what the step has measured.
        """
        self._work += Work(
            steps=1,
            tokens=self._batch_size * self._settings.seq_len,
            seconds=seconds,
            untrained_tokens=fields.get("untrained_tokens", 0),
            sequences=self._batch_size,
            rates=self._rate,
        )
        self.step += 1
        self._data.unmerged.add(self.step, self._batch)
        self._trim_unmerged()
        self._unsynced_steps += 1
        self._cold_steps = max(0, self._cold_steps - 1)

        report = m.Stepped(
            step=self.step,
            spans=self._batch,
            backlog=self._backlog,
            seconds=seconds,
            share=self._batch_size / self._identity.batch_size,
            timing=timing or m.Timing(),
            loss=fields.get("loss", 0),
            gradient_norm=fields.get("gradient_norm", 0),
            movement=m.Movement(fields["stride"], fields["descent"]) if "stride" in fields else None,
        )
        return [report]

    def _trim_unmerged(self) -> None:
        """Keeps as many of the newest sequences as the average fragment lacks. See `coordinator.data.ledger`."""
        self._data.unmerged.trim(ceil_div(self._backlog, len(self.anchors)))

    def _take_lease(self, lease: m.Lease) -> None:
        self._data.extend(lease)
        self._usage = lease.usage

    def _start(self, start: m.Start) -> list[Task]:
        """Becomes active, and asks for a `Restore` if there is an optimizer state to load or a warm-up to do."""
        self._started = True
        self._is_active = True
        self._stopped = False
        self._unsynced_steps = 0
        self._data.done = Positions(start.done)
        self.step = max(self.step, start.step)
        self._usage = start.usage
        self._highest_rate = self._settings.optimizer.lr if start.caps_rate else math.inf
        is_new_to_a_run_under_way = not self._work.steps and start.round > 0
        return [Restore(start.optimizer_state)] if start.optimizer_state or is_new_to_a_run_under_way else []

    def _contribute(self, unsent: int) -> list[Task]:
        """Answers the requests that can be answered, oldest first, as far as the link has room."""
        # A link that is behind skips rounds, or every later answer would be late too.
        is_link_behind = unsent > self._settings.window
        room = 0 if is_link_behind else self._settings.method.fragments - unsent

        tasks: list[Task] = []
        for request in sorted(self._requests.values(), key=lambda request: request.round):
            fragment = self._settings.fragment(request.round)
            has_base = self.anchors[fragment] == request.base
            has_steps = self._work.steps > self._work_at_update[fragment].steps
            if has_base and (has_steps or self._has_ended) and len(tasks) < room:
                del self._requests[fragment]
                tasks.append(self._contribution(request.round))
        return tasks

    def _store(self, checkpoint: str, snapshot: IslandSnapshot | None = None) -> Task:
        self._journal.note(m.Stored(checkpoint))
        return Store(checkpoint, snapshot)

    def _contribution(self, round: int) -> m.Contribution:
        """Returns the header of the contribution to a round. It is empty if there is no anchor or no new step."""
        fragment = self._settings.fragment(round)
        revision = self.anchors[fragment]
        work = self._work - self._work_at_update[fragment]
        if revision is None or not work.steps:
            return m.Contribution(round, self.step, final=self._has_ended)
        self._work_at_answer[fragment] = self._work
        return m.Contribution(
            round,
            self.step,
            final=self._has_ended,
            base=revision,
            origin=self._journal.here,
            transfer=next(self._transfers),
            **msgspec.structs.asdict(work),
        )

    def _apply(self, update: m.Update) -> list[Task]:
        """Takes the end of a round: drops the request for it, and installs its update if there is one."""
        fragment = self._settings.fragment(update.round)
        request = self._requests.get(fragment)
        if request and request.round <= update.round:
            del self._requests[fragment]
        self._unsynced_steps = 0
        self._usage = update.usage
        if update.revision is None:
            return []
        self._data.done.add(update.done)
        change = m.Copy(fragment, update.revision, update.base, update.payload, update.transfer)
        return self._install(change, update.merged)

    def _reload(self, order: m.Reload) -> list[Task]:
        """Takes up an anchor from the island's own disk, or reports a mismatch if the disk has another revision."""
        if self._saved_anchors[order.fragment] != order.revision:
            return self.invalidate(order.fragment)
        return [order] if self._install(m.Copy(order.fragment, order.revision)) else []

    def _install(self, change: m.Copy, is_merged: bool = False) -> list[Task]:
        """Moves an anchor to a new revision, and returns the task that overwrites the parameters with it.

        A change that is repeated or outdated is ignored, and one that starts from other bits invalidates the anchor.
        `is_merged` says that the island's last contribution is part of the change.
        """
        fragment = change.fragment
        held = self.anchors[fragment]
        # A new syncer may take an island back to an older version. On one connection, versions only grow.
        is_outdated = held and fragment in self._changed_on_connection and held.version > change.revision.version
        if held == change.revision or is_outdated:
            return []
        is_exact = change.base is None
        if not is_exact and held != change.base:
            return self.invalidate(fragment) if held else []

        self.anchors[fragment] = change.revision
        self._saved_anchors[fragment] = None
        self._changed_on_connection.add(fragment)
        kept = self._settle_work(fragment, is_merged)
        self._journal.note(m.Applied(fragment, change.revision.version, kept, is_merged))
        return [Overwrite(fragment, change.payload, is_exact, change.revision, kept, is_merged, change.transfer)]

    def _settle_work(self, fragment: int, is_merged: bool) -> float:
        """Sets where a fragment's next contribution counts from, since its anchor has changed.

        Returns the share that the parameters keep of the overlap, which is the steps since the merged contribution.
        """
        at_answer = self._work_at_answer.pop(fragment, self._work)
        settled = at_answer if is_merged else self._work
        has_overlap = self._work.steps > settled.steps
        kept = self._settings.kept_progress if has_overlap else 0.0
        if kept:
            self._work_at_update[fragment] = settled
        else:
            # The overlap's seconds and sequences count with the next round, even though it is overwritten by design.
            self._work_at_update[fragment] = msgspec.structs.replace(
                self._work, seconds=settled.seconds, sequences=settled.sequences
            )
        return kept
