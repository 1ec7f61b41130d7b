"""An island's side of the protocol.

At each step boundary the driver passes on what has arrived, calls `answer`, and carries out the tasks in
order. It then steps, unless there is an `obstacle`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from diloco_cli.sync import messages as m
from diloco_cli.sync.leases import Cursor
from diloco_cli.sync.rules import Rules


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
    """Send `header` with the anchor."""

    header: m.Copy


@dataclass(frozen=True)
class Overwrite:
    """Move the anchor by an update, or replace it by a copy, and write it over the parameters.

    If its checksum is then not `checksum`, call `distrust`.
    """

    fragment: int
    payload: memoryview
    is_copy: bool
    checksum: int


Task = Say | Contribute | Upload | Overwrite | m.Evaluate | m.Reset | m.Exit


class Step(NamedTuple):
    positions: list[int]  # in the run's order of sequences
    progress: float  # share of the budget used once this step is done


class _Work(NamedTuple):
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Participant:
    def __init__(self, rules: Rules, name: str, life: int, batch_size: int, devices: int, checksums: list[int]) -> None:
        self._rules = rules
        self._name, self._life, self._batch_size, self._devices = name, life, batch_size, devices
        self.anchors: list[m.Stamp | None] = [m.Stamp(m.INITIAL, checksum) for checksum in checksums]
        self.step = 0
        self._work = _Work()
        self._work_at_update = [_Work()] * len(checksums)
        self._seconds_at_answer = [0.0] * len(checksums)
        self._unsynced_steps = 0
        self._cursor = Cursor(rules.block_size)
        self._usage = m.Usage(0, 0, 0)
        self._stopped = False
        self._epoch = 0
        self._connection = -1
        self._forget_connection()

    def connect(self, connection: int) -> m.Hello:
        """Connections are numbered upwards. Whatever still arrives on an earlier one is dropped."""
        self._connection = connection
        self._forget_connection()
        anchors, settings = tuple(self.anchors), dict(self._rules.settings)
        return m.Hello(
            self._name, self._life, connection, self.step, self._batch_size, self._devices, anchors, settings
        )

    def _forget_connection(self) -> None:
        self._welcomed = self._started = False
        self._requests: dict[int, m.Request] = {}  # by fragment
        self._next_round = 0
        self._in_flight: dict[int, m.Update | None] = {}  # blocking rounds answered, with any update held back
        self._evaluation: m.Evaluate | None = None

    def receive(self, connection: int, message: m.ToIsland) -> list[Task]:
        if connection != self._connection:
            return []
        if isinstance(message, m.Welcome):
            self._welcomed = message.epoch >= self._epoch
            self._epoch = max(self._epoch, message.epoch)
        # An island that is refused gets an Exit and no Welcome.
        if not (self._welcomed or (isinstance(message, m.Exit) and not self._epoch)):
            return []
        match message:
            case m.Fetch(fragment) if stamp := self.anchors[fragment]:
                return [Upload(m.Copy(fragment, stamp))]
            case m.Copy():
                return [*self._install(message), Say(m.Copied(message.fragment))]
            case m.Start() if not self._started:
                self._start(message)
            case m.Lease() if self._started:
                self._cursor.extend(message)
            case m.Request(round):
                self._requests[self._rules.fragment(round)] = message
            case m.Update(round) if round in self._in_flight:
                self._in_flight[round] = message
            case m.Update():
                return self._apply(message)
            case m.Evaluate():
                self._evaluation = message
            case m.Drain():
                self._stopped = True
            case m.Reset():
                self._work_at_update = [self._work] * len(self.anchors)
                self._forget_connection()
                return [message]
            case m.Exit():
                return [message]
        return []

    def distrust(self, fragment: int) -> list[Task]:
        self.anchors[fragment] = None
        return [Say(m.Mismatch(fragment))]

    def answer(self, unsent: int) -> list[Task]:
        """What is due at this boundary, given how many earlier contributions the link has yet to send."""
        if not self._started:
            return []
        tasks = self._follow_timetable() if self._rules.method.blocking else self._answer_requests(unsent)
        if self._evaluation and self._evaluation.anchors in (None, tuple(self.anchors)) and all(self.anchors):
            tasks.append(self._evaluation)
            self._evaluation = None
        return tasks

    def obstacle(self) -> str | None:
        """What the island has to wait for before its next step."""
        if self._stopped:
            return "the last rounds"
        if not self._started and (self._rules.method.blocking or not self._work.steps):
            return "the syncer to start it"
        if (round := self._due_update()) is not None:
            return f"the update of round {round}"
        if self._unsynced_steps >= self._rules.max_unsynced_steps:
            return f"an update, after {self._unsynced_steps} steps without one"
        if self._cursor.available < self._batch_size:
            return "a lease on more data"
        return None

    def begin_step(self) -> Step:
        progress = min(1.0, self._usage.at(self.step + 1) / self._rules.budget)
        return Step(self._cursor.take(self._batch_size), progress)

    def end_step(self, seconds: float) -> list[Task]:
        work = self._work
        self._work = _Work(work.steps + 1, work.tokens + self._batch_size * self._rules.seq_len, work.seconds + seconds)
        self.step += 1
        self._unsynced_steps += 1
        report = m.Stepped(self.step, self._work.tokens, self._cursor.used, seconds)
        return [Say(report)] if self._started else []

    def _start(self, start: m.Start) -> None:
        self._started = True
        self._unsynced_steps = 0
        self._cursor = Cursor(self._rules.block_size, start.blocks)
        self._next_round = start.round
        self.step = max(self.step, start.step)
        self._usage = start.usage

    def _answer_requests(self, unsent: int) -> list[Task]:
        """A link that is behind skips rounds, or every later answer would be late too."""
        room = self._rules.method.fragments - unsent if unsent <= self._rules.window else 0
        tasks: list[Task] = []
        for request in sorted(self._requests.values(), key=lambda each: each.round):
            fragment = self._rules.fragment(request.round)
            stamp = self.anchors[fragment]
            has_steps = self._work.steps > self._work_at_update[fragment].steps
            if stamp == request.base and (has_steps or self._stopped) and len(tasks) < room:
                del self._requests[fragment]
                tasks.append(self._contribute(request.round))
        return tasks

    def _follow_timetable(self) -> list[Task]:
        """Contributes to and applies rounds at exactly their steps, or as they come once the budget is used."""
        tasks: list[Task] = []
        while True:
            self._stopped |= self._usage.at(self.step) >= self._rules.budget
            if len(self._in_flight) < self._rules.window and self._is_due(self._next_round):
                self._in_flight[self._next_round] = None
                tasks.append(self._contribute(self._next_round))
                self._next_round += 1
            elif (round := self._due_update()) is not None and (update := self._in_flight[round]):
                del self._in_flight[round]
                tasks += self._apply(update)
            else:
                return tasks

    def _is_due(self, round: int) -> bool:
        """A round whose update would land on or after the last step is left for the final cycle."""
        due = self._rules.due_step(round)
        lands_in_time = self._usage.at(due + self._rules.method.overlap) < self._rules.budget
        return self._stopped or (self.step >= due and lands_in_time)

    def _due_update(self) -> int | None:
        if (round := next(iter(self._in_flight), None)) is None:
            return None
        is_due = self._stopped or self.step >= self._rules.due_step(round) + self._rules.method.overlap
        return round if is_due else None

    def _contribute(self, round: int) -> Task:
        fragment = self._rules.fragment(round)
        stamp, now, then = self.anchors[fragment], self._work, self._work_at_update[fragment]
        if stamp is None or now.steps == then.steps:
            return Say(m.Contribution(round, self.step, self._stopped))
        self._seconds_at_answer[fragment] = now.seconds
        work = now.steps - then.steps, now.tokens - then.tokens, now.seconds - then.seconds
        return Contribute(fragment, m.Contribution(round, self.step, self._stopped, stamp, *work))

    def _apply(self, update: m.Update) -> list[Task]:
        fragment = self._rules.fragment(update.round)
        if (request := self._requests.get(fragment)) and request.round <= update.round:
            del self._requests[fragment]
        self._unsynced_steps = 0
        self._usage = update.usage
        held = self.anchors[fragment]
        if update.stamp is None or held is None or held.version > update.base.version:
            return []
        if held != update.base:
            return self.distrust(fragment)
        self.anchors[fragment] = update.stamp
        # The overlap steps after a merged contribution are overwritten by design, and still count as goodput.
        seconds = self._seconds_at_answer[fragment] if update.merged else self._work.seconds
        self._work_at_update[fragment] = self._work._replace(seconds=seconds)
        return [Overwrite(fragment, update.payload, is_copy=False, checksum=update.stamp.checksum)]

    def _install(self, copy: m.Copy) -> list[Task]:
        held = self.anchors[copy.fragment]
        if held and (held == copy.stamp or held.version > copy.stamp.version):
            return []
        self.anchors[copy.fragment] = copy.stamp
        self._work_at_update[copy.fragment] = self._work
        return [Overwrite(copy.fragment, copy.payload, is_copy=True, checksum=copy.stamp.checksum)]
