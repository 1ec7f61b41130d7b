"""A coordinator and its participants, joined in memory and run in virtual time.

A fragment is one integer, of which each shard holds some bits. The world keeps its own account of what happened, and
checks the protocol's invariants against it at every turn.
"""

import itertools
import math
import random
import struct
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.methods import COORDINATORS, PARTICIPANTS
from diloco_cli.protocol.ordering import may_overtake
from diloco_cli.protocol.participant.tasks import Overwrite, Restore, Store
from diloco_cli.protocol.positions import listed
from diloco_cli.protocol.settings import PayloadBounds, ProtocolSettings
from diloco_cli.protocol.shard.in_process import CoordinatorWithShard, as_received
from diloco_cli.protocol.shard.jobs import HeldRows, JobDone, LoadJob, MergeJob, MergeResult, SaveJob
from diloco_cli.protocol.shard.messages import MergeSums
from diloco_cli.protocol.shard.shard import SyncerShard
from diloco_cli.protocol.state import CoordinatorState, Interventions, PastRollback, RestoredState
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.transport.framing import Decoder, to_chunks
from diloco_cli.transport.sizes import Sizes

MODULUS = 2**32
BOUNDS = PayloadBounds(update_share=0.13, copies_in_transit=2, fragments_per_part=2)
PAYLOAD = struct.Struct("<3Q")


def unpack(payload):
    return PAYLOAD.unpack(bytes(payload).ljust(PAYLOAD.size, b"\0"))


def pack(*numbers):
    return memoryview(PAYLOAD.pack(*numbers, *[0] * (3 - len(numbers))))


def copies_of(lists):
    return [list(items) for items in lists]


@dataclass
class Weather:
    """The chance that each message meets each fate."""

    reorder: float = 0
    duplicate: float = 0
    drop: float = 0
    cut: float = 0  # the connection breaks partway through the message


@dataclass(eq=False)
class Connection:
    number: int
    island: "Island"
    attempt: int
    syncer: Coordinator
    open: bool = True
    last_arrival: dict = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    busy_until: dict = field(default_factory=lambda: {"up": 0.0, "down": 0.0})
    overtaken: dict = field(default_factory=lambda: {"up": [], "down": []})  # messages, each with its arrival


class Island:
    def __init__(
        self, world, name, step_seconds=1.0, batch_size=2, latency=0.01, jitter=0.05, extra=False, parts=1, *,
        in_place=False, read_seconds=None,
    ):  # fmt: skip
        """In place, it finds the disk of its last incarnation. With `read_seconds`, it can read checkpoints."""
        self.disk = dict(world.islands[name].disk) if in_place else {}  # by fragment: a revision, a value, if flipped
        self.read_seconds = read_seconds
        self.world, self.name = world, name
        self.step_seconds, self.batch_size, self.latency, self.jitter = step_seconds, batch_size, latency, jitter
        self.payload_seconds = 0.0  # for which each payload occupies its link
        # Seeded initialisation may differ between kinds of device.
        self.anchors = [world.random.randrange(2) + 10 * index for index in range(world.settings.method.fragments)]
        self.changes = [0] * len(self.anchors)
        identity = m.Hello(name, next(world.serial), 0, batch_size, 1, extra, {}, (), microbatches=parts)
        saved = tuple(self.disk[index][0] if index in self.disk else None for index in range(len(self.anchors)))
        identity = msgspec.structs.replace(identity, saved_anchors=saved, reads_checkpoints=read_seconds is not None)
        self.protocol = PARTICIPANTS[world.settings.method.name](world.settings, identity, self.anchors)
        self.started_at, self.sent, self.restored, self.answered = world.now, {}, [], {}
        self.attempts = itertools.count()
        self.connection, self.inbox = None, []
        self.alive, self.busy, self.stuck, self.poisoned, self.exit = True, False, False, False, None
        self.frozen_until = 0.0
        self.amplification = 1  # of its contributions
        self.flipped, self.contributed = set(), set()
        self.unmerged = [[] for _ in self.anchors]  # by fragment: the batches that have changed it since its update
        self.trace, self.step_times, self.waits = [], [], Counter()
        world.islands[name] = self
        world.lives.append(self)
        self.connect()
        self.heartbeat()
        self.ping()

    def connect(self):
        if self.alive and not self.world.coordinator:
            self.world.after(0.2, self.connect)
        elif self.alive and not self.world.end:
            self.connection = Connection(next(self.world.serial), self, next(self.attempts), self.world.coordinator)
            self.world.connections[self.connection.number] = self.connection
            self.arrive(self.connection, None)

    def heartbeat(self):
        if self.alive and not self.world.end:
            if self.world.now >= self.frozen_until:
                self.say(m.Heartbeat())
                if not self.busy and not self.stuck:
                    self.say(m.Paused())
            self.world.after(self.world.settings.failure.heartbeat_seconds / 4, self.heartbeat)

    def ping(self):
        if self.alive and not self.world.end:
            if (connection := self.connection) and connection.open and self.world.now >= self.frozen_until:
                times = act.LinkTimes(2 * self.latency, self.payload_seconds, self.payload_seconds)
                self.world.after(
                    2 * self.latency, self.world.tell, connection.syncer, act.LinkTimed(connection.number, times)
                )
            self.world.after(5 * self.step_seconds, self.ping)

    def kill(self):
        self.alive = False
        self.world.sever(self.connection)

    def flip_a_bit(self, fragment):
        self.anchors[fragment] ^= 1 << self.world.random.randrange(32)
        self.flipped.add(fragment)

    def say(self, message):
        self.world.transmit(self.connection, "up", message)

    def arrive(self, connection, message):
        self.inbox.append((connection, message))
        self.world.after(0, self.boundary)

    def boundary(self):
        if self.busy or self.stuck or not self.alive:
            return None
        if self.world.now < self.frozen_until:
            return self.world.at(self.frozen_until, self.boundary)
        inbox, self.inbox = self.inbox, []
        for connection, message in inbox:
            if message is None:
                self.world.transmit(
                    connection, "up", self.protocol.connect(connection.attempt, self.world.now - self.started_at)
                )
            else:
                self.carry_out(self.protocol.receive(connection.attempt, message))
        self.carry_out(self.protocol.answer(unsent=0))
        self.world.check_island(self)
        if obstacle := self.protocol.obstacle():
            self.waits[obstacle] += 1
        elif self.alive:
            self.busy = True
            seconds = self.step_seconds * (1 + self.world.random.uniform(-self.jitter, self.jitter))
            seconds *= len((step := self.protocol.begin_step()).positions) / self.batch_size
            self.world.after(seconds, self.finish_step, step, seconds)
        return None

    def finish_step(self, step, seconds):
        self.busy = False
        if self.world.now < self.frozen_until:
            self.busy = True
            self.world.at(self.frozen_until, self.finish_step, step, seconds)
        elif self.alive and not self.stuck:
            self.world.trained.update(step.positions)
            effect = hash((tuple(step.positions), step.progress))
            self.changes = [(change + effect) % MODULUS for change in self.changes]
            self.trace.append(step)
            for unmerged in self.unmerged:
                unmerged.append(step.positions)
            self.step_times.append(self.world.now)
            self.carry_out(self.protocol.end_step(seconds, self.world.figures_of(self, step)))
            self.boundary()

    def carry_out(self, tasks):
        for task in tasks:
            match task:
                case m.Contribution() as header if header.steps:
                    fragment = self.world.settings.fragment(header.round)
                    identity = next(self.world.serial)
                    self.contributed.add(fragment)
                    self.world.contributions[identity] = (self, header, self.poisoned, fragment in self.flipped)
                    self.world.batches[identity] = list(self.unmerged[fragment])
                    self.answered[fragment] = len(self.unmerged[fragment])
                    payload = pack(identity, self.anchors[fragment], self.changes[fragment])
                    peak = (
                        self.world.random.choice([math.nan, math.inf, 1e6]) if self.poisoned else self.peak_of(header)
                    )
                    self.sent[header.round] = msgspec.structs.replace(header, payload=payload, peak=peak)
                    self.say(self.sent[header.round])
                case m.Copy() as header if self.anchors[header.fragment] != header.revision.checksum:
                    self.carry_out(self.protocol.invalidate(header.fragment))
                case m.Copy() as header:
                    self.say(msgspec.structs.replace(header, payload=pack(self.anchors[header.fragment])))
                case Overwrite(fragment, payload, is_exact, revision, kept):
                    assert fragment in self.contributed or not kept, "progress was kept since no contribution"
                    self.contributed.discard(fragment)
                    # The steps of the overlap count with the next round, as they do for the protocol.
                    del self.unmerged[fragment][: self.answered.get(fragment) if task.is_merged else None]
                    value = unpack(payload)[0]
                    self.anchors[fragment] = value if is_exact else self.anchors[fragment] ^ value
                    self.changes[fragment] = hash((kept, self.changes[fragment])) % MODULUS if kept else 0
                    self.disk[fragment] = revision, self.anchors[fragment], fragment in self.flipped
                    if self.anchors[fragment] == revision.checksum:
                        self.flipped.discard(fragment)
                    else:
                        assert fragment in self.flipped, "an anchor went wrong with no fault to explain it"
                        self.carry_out(self.protocol.invalidate(fragment))
                case m.Reload(fragment, revision):
                    _, value, is_flipped = self.disk[fragment]
                    self.flipped |= {fragment} if is_flipped else set()
                    self.carry_out([Overwrite(fragment, pack(value), True, revision, 0)])
                case m.ReadCheckpoint(fragment, revision, checkpoint, transfer):
                    value = self.world.saved_value(checkpoint, fragment)
                    copy = m.Copy(fragment, revision, payload=pack(value), transfer=transfer)
                    self.world.after(self.read_seconds, self.arrive, self.connection, copy)
                case Store(checkpoint, snapshot):
                    in_flight = [self.sent[h.round] if h.steps else h for h in snapshot.in_flight] if snapshot else []
                    self.world.island_saves[checkpoint, self.name] = snapshot, list(self.changes), in_flight
                    self.world.saved_batches[checkpoint, self.name] = copies_of(self.unmerged), dict(self.answered)
                    self.world.after(0.3, self.world.transmit, self.connection, "up", m.Saved(checkpoint))
                case Restore(moments):
                    self.restore(moments)
                case m.Evaluate(ticket, final_model):
                    if final_model:
                        self.world.evaluated = list(self.anchors), set(self.flipped)
                    self.say(m.Evaluated(ticket, next(self.world.held_out_losses)))
                case m.Reset():
                    self.changes = [0] * len(self.anchors)
                    self.unmerged = [[] for _ in self.anchors]
                    self.poisoned = self.world.poison_lasts
                case m.Exit():
                    self.exit = task
                    self.kill()
                    if task.starts_over:
                        self.world.after(3, Island, self.world, self.name, self.step_seconds, self.batch_size)
                case _:
                    self.say(task)

    def peak_of(self, header):
        """Each step moves some value by its whole rate."""
        return header.rates * self.amplification

    def restore(self, moments):
        self.restored.append(moments)
        if moments is None:
            self.protocol.warm_up()
            return
        snapshot, changes, in_flight = self.world.island_saves[moments.checkpoint, moments.island]
        if moments.is_snapshot:
            self.changes = list(changes)
            unmerged, answered = self.world.saved_batches[moments.checkpoint, moments.island]
            self.unmerged, self.answered = copies_of(unmerged), dict(answered)
            self.protocol.restored(moments, snapshot)
            for sent, header in zip(in_flight, self.protocol.in_flight.values(), strict=True):
                contribution = msgspec.structs.replace(sent, transfer=header.transfer)
                self.sent[contribution.round] = contribution
                self.say(contribution)


class World(EventQueue):
    masks = (MODULUS - 1,)  # of each shard's bits

    def __init__(self, spec, seed=0, weather=None, merge_seconds=0.02):
        self.settings = ProtocolSettings(spec)
        self.random = random.Random(seed)
        self.weather = weather or Weather()
        self.merge_seconds, self.save_seconds = merge_seconds, 0.7
        self.poison_lasts = False
        self.held_out_losses = itertools.repeat(1.0)
        self.loss_of, self.interventions = lambda _island, _step: 1.0, Interventions()
        super().__init__()
        self.serial = itertools.count(1)
        self.checkpoints, self.island_saves, self.disk_error = {}, {}, None
        self.coordinator, self.epoch, self.shards = None, 0, [None] * len(self.masks)
        self.saved_rows = {}  # (checkpoint, fragment, shard) -> the rows
        self.islands, self.connections = {}, {}
        self.lives = []  # every island that there ever was
        self.events, self.end = [], None
        self.contributions, self.merged = {}, set()
        self.history = {}  # (fragment, version) -> the syncer's value
        self.leaseholders = {}  # position -> the open connection that it is leased to, unless it was recalled
        self.trained = Counter()
        self.batches, self.saved_batches = {}, {}  # in each contribution, and in each snapshot
        self.in_model = Counter()  # position -> the fragments that it was merged into
        self.evaluated = None
        self.answers = []  # to requests to leave
        self.evaluated_tokens = 0
        self._wakeups = 0
        self.start_syncer()

    def add_islands(self, *step_seconds, **settings):
        seconds = step_seconds or [1.0] * len(self.settings.islands)
        return [
            Island(self, name, each, **settings) for name, each in zip(self.settings.islands, seconds, strict=False)
        ]

    def run(self, until=None):
        horizon = until or self.now + 5000
        while (time := min(self.next_time, self._deadline())) <= horizon:
            self.now = max(self.now, time)
            if self.next_time == time:
                self.run_next()
            else:
                self.tell_syncer()
                self._wakeups += 1
                assert self._wakeups < 100_000, "the coordinator spins"
        self.now = until or self.now
        return self

    def _deadline(self):
        return self.coordinator.deadline if self.coordinator else math.inf

    def figures_of(self, island, step):
        return {"loss": self.loss_of(island, step)}

    def recorded(self, kind):
        return [event for event in self.events if event["event"] == kind]

    @property
    def model(self):
        return [
            sum(shard.rows(index).checksum for shard in self.shards) for index in range(self.settings.method.fragments)
        ]

    def saved_value(self, checkpoint, fragment):
        return sum(self.saved_rows[checkpoint, fragment, shard].checksum for shard in range(len(self.masks)))

    # The network

    def transmit(self, connection, direction, message):
        if not connection or not connection.open or self.random.random() < self.weather.drop:
            return
        if self.random.random() < self.weather.cut:
            stream = b"".join(to_chunks([message]))
            decoder = Decoder(m.ToSyncer if direction == "up" else m.ToIsland, Sizes(99, 24, 24, 24))
            assert decoder.feed(stream[: self.random.randrange(len(stream))]) == [], "a partial transfer came through"
            self.sever(connection)
            return
        for _ in range(1 + (self.random.random() < self.weather.duplicate)):
            arrival = self.now + connection.island.latency * self.random.uniform(0.8, 1.2)
            if self.random.random() < self.weather.reorder:
                arrival += self.random.expovariate(0.3)
            else:
                arrival = connection.last_arrival[direction] = max(arrival, connection.last_arrival[direction])
                arrival = self.behind_payloads(connection, direction, message, arrival)
            if direction == "up":
                self.at(arrival, self.reach_syncer, connection, message)
            else:
                self.at(arrival, self.reach_island, connection, message)

    def behind_payloads(self, connection, direction, message, header_arrival):
        arrival = header_arrival
        if getattr(message, "payload", None):
            start = max(arrival, connection.busy_until[direction])
            arrival = connection.busy_until[direction] = start + connection.island.payload_seconds
        late = connection.overtaken[direction] = [
            each for each in connection.overtaken[direction] if each[0] >= header_arrival
        ]
        arrival = max([arrival, *(time for time, earlier in late if not may_overtake(message, earlier))])
        late += [(arrival, message)] * (arrival > header_arrival)
        return arrival

    def sever(self, connection):
        if connection and connection.open:
            connection.open = False
            self.after(
                self.random.uniform(0.02, 0.5), self.tell, connection.syncer, act.Closed(connection.number, "closed")
            )
            self.after(self.random.uniform(0.1, 1), connection.island.connect)

    def heal(self):
        """A real stream delivers in order or breaks, so a lost message is always followed by a new connection."""
        self.weather = Weather()
        for connection in list(self.connections.values()):
            self.sever(connection)

    # The syncer

    def reach_syncer(self, connection, message):
        self.tell(connection.syncer, *as_received(connection.number, message))

    def reach_island(self, connection, message):
        connection.island.arrive(connection, message)

    def start_syncer(self):
        name, (state, revisions, _) = max(self.checkpoints.items(), default=(None, (CoordinatorState(), (), ())))
        state = self.interventions.applied_to(name, state)
        restored = RestoredState(
            name, state, revisions, self.optimizer_states(), self.interventions, self.evaluated_tokens
        )
        self.epoch += 1
        self.end, self._checked, self.leaseholders = None, {}, {}
        self.history = {key: value for key, value in self.history.items() if key[1] != m.INITIAL}
        self.coordinator = COORDINATORS[self.settings.method.name](
            self.settings, self.epoch, restored, self.now, BOUNDS, len(self.masks)
        )
        self.join_shards()

    def join_shards(self):
        self.shards = [self.shards[0] or SyncerShard(self.settings)]
        self.protocol = CoordinatorWithShard(self.coordinator, self.shards[0])

    def kill_syncer(self):
        self.shards = self.shards if self.shards[1:] else [None]
        self.coordinator = None
        for connection in self.connections.values():
            self.sever(connection)

    def kill_everything(self):
        self.kill_syncer()
        for island in self.islands.values():
            island.kill()

    def optimizer_states(self):
        newest = {island: name for name, (_, _, islands) in sorted(self.checkpoints.items()) for island in islands}
        return dict(sorted(newest.items(), key=lambda item: item[1]))

    def finish_checkpoint(self, syncer, action):
        if syncer is self.coordinator:
            if action.state and not self.disk_error:
                self.checkpoints[action.name] = action.state, action.revisions, action.islands
                for index, revision in enumerate(action.revisions):
                    assert self.saved_value(action.name, index) == revision.checksum, "shards saved different versions"
            self.tell_syncer(act.Checkpointed(self.disk_error, self.optimizer_states()))

    def tell(self, syncer, *events):
        if syncer is self.coordinator:
            self.tell_syncer(*events)

    def tell_syncer(self, *events):
        for action in self.protocol.handle(events, self.now):
            match action:
                case act.Send(number) | act.Disconnect(number) if number not in self.connections:
                    self.tell_shard(action)
                case act.Send(number, message):
                    self.follow_leases(number, message)
                    self.transmit(self.connections[number], "down", message)
                case act.Disconnect(number):
                    self.follow_leases(number, m.StandBy())
                    self.sever(self.connections[number])
                case MergeJob() | LoadJob() | SaveJob():
                    self.after(self.seconds_for(action), self.tell, self.coordinator, self.do(action, shard=0))
                case act.FinishCheckpoint():
                    self.after(self.save_seconds, self.finish_checkpoint, self.coordinator, action)
                case act.Record(event, fields):
                    self.events.append({"event": event, "time": self.now, **fields})
                case act.CountReplacement():
                    self.interventions = self.interventions.with_replacement()
                case act.NoteEvaluation(tokens):
                    self.evaluated_tokens = tokens
                case act.AnswerLeave():
                    self.answers.append(action)
                case act.RollBack(reason, good_tokens, frontier):
                    self.checkpoints = {
                        k: each for k, each in self.checkpoints.items() if each[0].tokens <= good_tokens
                    }
                    self.events.append({"event": "rollback", "time": self.now, "reason": reason})
                    target = max(self.checkpoints, default=None)
                    self.interventions = self.interventions.with_rollback(PastRollback(self.epoch, target, frontier))
                    self.check_syncer()
                    self.start_syncer()
                case act.NextEpoch(damage=damage):
                    assert not damage
                    self.start_syncer()
                case act.End():
                    self.end = action
        self.check_syncer()

    def seconds_for(self, job):
        return self.merge_seconds if isinstance(job, MergeJob) else 0.01

    def do(self, job, shard):
        """The outer optimizer's state is the version of its last step."""
        match job:
            case MergeJob():
                return JobDone(job, self.merge(job, shard))
            case LoadJob(fragment, _, saved, values):
                rows = self.saved_rows[saved.checkpoint, fragment, shard] if saved else HeldRows(pack(0), 0)
                value = unpack(rows.values if values is None else values)[0] & self.masks[shard]
                return JobDone(job, HeldRows(pack(value), value, rows.outer_state))
            case SaveJob(checkpoint, _, fragments):
                self.saved_rows |= {(checkpoint, index, shard): rows for index, rows in fragments.items()}
                return JobDone(job, None)

    def merge(self, job, shard):
        value, mask = unpack(job.old.values)[0], self.masks[shard]
        assert math.isclose(sum(job.weights), 1)
        changes = []
        for identity, anchor, change in map(unpack, job.contributions):
            _, header, poisoned, flipped = self.contributions[identity]
            assert (identity, shard, job.version.epoch) not in self.merged, "a contribution was merged twice"
            assert header.base.checksum & mask == value, "a contribution was merged against another version"
            assert flipped or anchor & mask == value, "a contribution was merged against other bits than it came from"
            assert not poisoned, "a bad contribution reached the model"
            self.merged.add((identity, shard, job.version.epoch))
            changes.append(change)
            self.in_model.update(itertools.chain(*self.batches[identity]) if shard == 0 else ())
        step = hash((tuple(changes), job.weights)) & mask
        return MergeResult(HeldRows(pack(value ^ step), value ^ step, job.version), pack(step), MergeSums())

    # Invariants

    def follow_leases(self, connection, message):
        match message:
            case m.Lease(spans=spans):
                for position in listed(spans):
                    holder = self.leaseholders.get(position, connection)
                    assert holder == connection or position in self.trained, f"{position} has two leaseholders"
                    self.leaseholders[position] = connection
            case m.Recall(spans=spans):
                for position in listed(spans):
                    if self.leaseholders.get(position) == connection:
                        del self.leaseholders[position]
            case m.StandBy():
                self.leaseholders = {key: holder for key, holder in self.leaseholders.items() if holder != connection}

    def check_the_budget_is_kept(self):
        """Every sequence of the budget has reached the model, and the run has counted little else."""
        seq_len, budget = self.settings.seq_len, self.settings.budget
        assert not set(range(-(-budget // seq_len))) - set(self.in_model), "data was skipped"
        a_step_each = seq_len * sum(island.batch_size for island in self.islands.values())
        assert budget <= self.coordinator.ledger.tokens <= budget + 2 * a_step_each

    def check_syncer(self):
        coordinator, fragments = self.coordinator, self.settings.method.fragments
        if coordinator.replication.fragments != self._checked:  # most turns change none
            for index, revision in coordinator.replication.fragments.items():
                assert self.history.setdefault((index, revision.version), revision.checksum) == revision.checksum
            self._checked = dict(coordinator.replication.fragments)
        assert len(coordinator.rounds._rounds) <= fragments + 1
        assert all(
            len(shard._received) <= 2 * (fragments + 1) * len(self.islands) for shard in filter(None, self.shards)
        )
        assert len(coordinator.membership.members) <= len(self.islands)

    def check_island(self, island):
        protocol = island.protocol
        is_started = protocol._started and protocol._epoch == self.epoch
        for index, revision in enumerate(protocol.anchors):
            # Until it is started, an island may hold its own seeded values.
            if revision and index not in island.flipped and (revision.version != m.INITIAL or is_started):
                assert island.anchors[index] == self.history[index, revision.version], (
                    "an anchor differs at its version"
                )
        assert len(protocol._requests) <= self.settings.method.fragments
        assert len(protocol.in_flight) <= self.settings.window
        assert protocol._unsynced_steps <= self.settings.max_unsynced_steps
