"""An island's side of the protocol, under `method=decoupled`. `protocol.synchronous` has what differs otherwise.

At each step boundary the driver passes on what has arrived, calls `answer`, and carries out the tasks in
order. It then steps, unless there is an `obstacle`.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.data_cursor import DataCursor
from diloco_cli.protocol.participant.journal import JournalBuffer
from diloco_cli.protocol.participant.tasks import Overwrite, Restore, Store, Task
from diloco_cli.protocol.positions import Positions, Spans, listed
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import IslandSnapshot, Work
from diloco_cli.spec.faults import Corruption


class Step(NamedTuple):
    positions: list[int]  # in the run's order of sequences
    upcoming: list[int]  # those of the next step, if they are known
    progress: float  # share of the budget used once this step is done
    warmup_factor: float  # multiplies the learning rate while a fresh optimizer settles
    rate: float
    corruption: Corruption | None


class Participant:
    def __init__(self, settings: ProtocolSettings, identity: m.Hello, checksums: list[int]) -> None:
        self._settings = settings
        self._identity = identity
        self.anchors: list[m.Revision | None] = [m.Revision(m.INITIAL, checksum) for checksum in checksums]
        self._saved_anchors = list(identity.saved_anchors or [None] * len(checksums))  # until they are saved over
        self.step = 0
        self._work = Work()
        self._work_at_update = [Work()] * len(checksums)
        self._work_at_answer: dict[int, Work] = {}  # by fragment, until its anchor changes
        self._unsynced_steps = 0
        self._cold_steps = 0
        self._highest_rate = math.inf
        self._data = DataCursor()
        self._batch: Spans = ()  # of the step that is under way
        self._rate = 0.0
        self._journal = JournalBuffer(identity.incarnation)
        self._usage = m.Usage(0, 0, 0)
        self._is_active = self._stopped = False
        self._epoch = 0
        self._connection = -1
        self._transfers = itertools.count(1)
        self._forget_connection()

    @property
    def unmerged_seconds(self) -> float:
        """Of work that no update has yet taken up: the mean over fragments."""
        return self._work.seconds - sum(each.seconds for each in self._work_at_update) / len(self.anchors)

    @property
    def _backlog(self) -> int:
        """The sequences that only its own parameters hold, summed over fragments."""
        return sum(self._work.sequences - then.sequences for then in self._work_at_update)

    @property
    def _has_ended(self) -> bool:
        return self._stopped or self._data.is_dry

    def connect(self, connection: int, age: float) -> m.Hello:
        """Connections are numbered upwards. Whatever still arrives on an earlier one is dropped."""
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
        self._welcomed = self._started = False
        self._batch_size = self._identity.batch_size
        self._data.forget_connection()
        self._journal.start_over()
        self._requests: dict[int, m.Request] = {}  # by fragment
        self.in_flight: dict[int, m.Contribution] = {}  # by round: those that a snapshot would have to hold
        self._changed_on_connection: set[int] = set()  # anchors that this connection has changed
        self._evaluation: m.Evaluate | None = None

    def receive(self, connection: int, message: m.ToIsland) -> list[Task]:
        if connection != self._connection:
            return []
        if isinstance(message, m.Welcome):
            conflict = m.version_conflict(m.PROTOCOL_VERSION, message.protocol)
            if conflict:
                return [m.Exit(failed=True, reason=conflict)]
            self._welcomed = message.epoch >= self._epoch
            if message.epoch > self._epoch:
                self._epoch = message.epoch
                if message.has_begun:  # without this island, which may be taken back to an older model
                    self._data.done = Positions()
                return self._journal.hand_over_tape()
        # An island that is refused gets an Exit and no Welcome.
        if not (self._welcomed or (isinstance(message, m.Exit) and (message.failed or message.starts_over))):
            return []
        match message:
            case m.Fetch(fragment, shards) if revision := self.anchors[fragment]:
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
                store = self._store(checkpoint)
                return [*self._journal.send(), store]
            case m.StandBy(done):
                self._is_active = self._started = False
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
        self.anchors[fragment] = None
        return [m.Mismatch(fragment)]

    def warm_up(self) -> None:
        """For a fresh optimizer in the middle of a run: its first steps would be far too large."""
        self._cold_steps = self._settings.failure.warmup_steps

    def restored(self, optimizer_state: m.SavedOptimizer, snapshot: IslandSnapshot | None = None) -> None:
        self._journal.note(m.Restored(optimizer_state))

    def answer(self, unsent: int) -> list[Task]:
        """What is due at this boundary, given how many earlier contributions the link has yet to send."""
        if not self._started:
            return []
        tasks = self._contribute(unsent)
        tasks[:0] = self._journal.send() if tasks else ()
        if self._evaluation and self._evaluation.anchors in (None, tuple(self.anchors)) and all(self.anchors):
            tasks.append(self._evaluation)
            self._evaluation = None
        return tasks

    def obstacle(self) -> str | None:
        """What the island has to wait for before its next step."""
        if not self._is_active:
            return "the syncer to start it"
        if self._has_ended:
            return "the end of the run"
        if self._unsynced_steps >= self._settings.max_unsynced_steps:
            return f"an update, after {self._unsynced_steps} steps without one"
        if not self._data.steps_left(self._batch_size):
            return "a lease on more data"
        return None

    def begin_step(self, corruption: Corruption | None = None) -> Step:
        progress = min(1.0, self._usage.at(self.step + 1) / self._settings.budget)
        warmup_factor = 1 - self._cold_steps / (self._settings.failure.warmup_steps + 1)
        self._rate = min(self._settings.learning_rate(progress), self._highest_rate) * warmup_factor
        self._batch = self._data.take(self._batch_size)
        positions = listed(self._batch)
        self._journal.note_step(positions, self._rate, corruption)
        upcoming = listed(self._data.peek(self._batch_size))
        return Step(positions, upcoming, progress, warmup_factor, self._rate, corruption)

    def end_step(self, seconds: float, fields: Mapping[str, Any], timing: m.Timing | None = None) -> list[Task]:
        """Takes what the step has measured, as the `fields` of its event."""
        tokens = self._batch_size * self._settings.seq_len
        self._work += Work(1, tokens, seconds, fields.get("untrained_tokens", 0), self._batch_size, self._rate)
        self.step += 1
        self._data.unmerged.add(self.step, self._batch)
        self._trim_unmerged()
        self._unsynced_steps += 1
        self._cold_steps = max(0, self._cold_steps - 1)
        share = self._batch_size / self._identity.batch_size
        movement = m.Movement(fields["stride"], fields["descent"]) if "stride" in fields else None
        figures = timing or m.Timing(), fields.get("loss", 0), movement
        return [m.Stepped(self.step, self._batch, self._backlog, seconds, share, *figures)]

    def _trim_unmerged(self) -> None:
        self._data.unmerged.trim(-(-self._backlog // len(self.anchors)))

    def _take_lease(self, lease: m.Lease) -> None:
        self._data.extend(lease)
        self._usage = lease.usage

    def _start(self, start: m.Start) -> list[Task]:
        self._started = self._is_active = True
        self._stopped = False
        self._unsynced_steps = 0
        self._data.done = Positions(start.done)
        self.step = max(self.step, start.step)
        self._usage = start.usage
        self._highest_rate = self._settings.optimizer.lr if start.caps_rate else math.inf
        is_new_to_a_run_under_way = not self._work.steps and start.round > 0
        return [Restore(start.optimizer_state)] if start.optimizer_state or is_new_to_a_run_under_way else []

    def _contribute(self, unsent: int) -> list[Task]:
        """A link that is behind skips rounds, or every later answer would be late too."""
        room = self._settings.method.fragments - unsent if unsent <= self._settings.window else 0
        tasks: list[Task] = []
        for request in sorted(self._requests.values(), key=lambda each: each.round):
            fragment = self._settings.fragment(request.round)
            has_steps = self._work.steps > self._work_at_update[fragment].steps
            if self.anchors[fragment] == request.base and (has_steps or self._has_ended) and len(tasks) < room:
                del self._requests[fragment]
                tasks.append(self._contribution(request.round))
        return tasks

    def _store(self, checkpoint: str, snapshot: IslandSnapshot | None = None) -> Task:
        self._journal.note(m.Stored(checkpoint))
        return Store(checkpoint, snapshot)

    def _contribution(self, round: int) -> m.Contribution:
        fragment = self._settings.fragment(round)
        revision = self.anchors[fragment]
        work = self._work - self._work_at_update[fragment]
        if revision is None or not work.steps:
            return m.Contribution(round, self.step, self._has_ended)
        self._work_at_answer[fragment] = self._work
        done = msgspec.structs.asdict(work)
        done["transfer"] = next(self._transfers)
        return m.Contribution(round, self.step, self._has_ended, revision, origin=self._journal.here, **done)

    def _apply(self, update: m.Update) -> list[Task]:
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
        if self._saved_anchors[order.fragment] != order.revision:
            return self.invalidate(order.fragment)
        return [order] if self._install(m.Copy(order.fragment, order.revision)) else []

    def _install(self, change: m.Copy, is_merged: bool = False) -> list[Task]:
        """A syncer may take an island back to an older version. On one connection, versions only grow."""
        fragment = change.fragment
        held = self.anchors[change.fragment]
        if held == change.revision or (
            held and fragment in self._changed_on_connection and held.version > change.revision.version
        ):
            return []
        if change.base is not None and held != change.base:
            return self.invalidate(fragment) if held else []
        self.anchors[fragment] = change.revision
        self._saved_anchors[fragment] = None
        self._changed_on_connection.add(fragment)
        work = self._work
        answered = self._work_at_answer.pop(fragment, self._work)
        merged = answered if is_merged else work
        kept = self._settings.kept_progress if work.steps > merged.steps else 0.0
        # The steps of the overlap count with the next round, even where they are overwritten by design.
        overwritten = msgspec.structs.replace(work, seconds=merged.seconds, sequences=merged.sequences)
        self._work_at_update[fragment] = merged if kept else overwritten
        self._journal.note(m.Applied(fragment, change.revision.version, kept, is_merged))
        return [
            Overwrite(fragment, change.payload, change.base is None, change.revision, kept, is_merged, change.transfer)
        ]
