"""A shard holds its rows of every fragment, and does with them what the coordinator orders. It decides nothing.

Its rows outlast the coordinator and the other shards, so a new epoch only has to rebuild what was lost.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import RowsReceived, Send
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.shard.jobs import HeldRows, Job, JobDone, LoadJob, MergeJob, MergeResult, SaveJob

ShardOutput = sm.FromShard | Send | Job  # a message for the coordinator, one for an island, or work for the driver
_PayloadKey = tuple[int, int]  # an island's connection, and the number of a transfer on it
_ENDED_CONNECTIONS = 256  # so many of the latest are remembered


class _Fragment(NamedTuple):
    version: m.Version
    momentum: m.Version | None  # as in `RowsAdopted`
    rows: HeldRows


class SyncerShard:
    """A shard's state machine. It takes orders and payloads, and returns replies and jobs for its driver."""

    def __init__(self, settings: ProtocolSettings, index: int = 0, incarnation: int = 0, address: str = "") -> None:
        self._settings = settings
        self._index = index
        self._incarnation = incarnation
        self._address = address
        self._fragments: dict[int, _Fragment] = {}
        # Results of merges that await `Publish`. A coordinator may have published one, and died before it said so.
        self._unpublished: dict[int, _Fragment] = {}
        self._forget_epoch()

    def rows(self, fragment: int) -> HeldRows:
        return self._fragments[fragment].rows

    def connect(self) -> sm.ShardHello:
        """Starts a new epoch, and returns the hello for its coordinator. The results of earlier jobs are dropped."""
        self._forget_epoch()
        fragments = [*self._fragments.items(), *self._unpublished.items()]
        held = tuple((index, fragment.version) for index, fragment in fragments)
        return sm.ShardHello(
            m.PROTOCOL_VERSION, self._index, self._incarnation, self._address, self._settings.shared, held
        )

    def _forget_epoch(self) -> None:
        self._received: dict[_PayloadKey, m.Contribution | m.Copy] = {}
        self._ended_connections = deque[int](maxlen=_ENDED_CONNECTIONS)
        self._log = defaultdict[int, deque[tuple[m.Version, memoryview]]](deque)  # updates, by fragment
        self._newest_update: tuple[m.Version, memoryview] = m.INITIAL, m.NO_PAYLOAD
        self._jobs: set[Job] = set()
        self._next_merge: MergeJob | None = None
        self._saves = deque[SaveJob]()  # the first is under way, and the others wait

    def handle(self, event: sm.Order | RowsReceived | JobDone) -> list[ShardOutput]:
        """Takes one event, and returns what follows from it. A merge that had to wait is started once it may be."""
        outputs = self._take(event)
        if self._next_merge and not self._is_ahead_of_saving:
            outputs.append(self._next_merge)
            self._next_merge = None
        self._jobs.update(output for output in outputs if isinstance(output, Job))
        return outputs

    def _take(self, event: sm.Order | RowsReceived | JobDone) -> list[ShardOutput]:
        match event:
            case RowsReceived(connection) if connection in self._ended_connections:
                pass  # the rows were on their way when it ended, and no order will ask for them
            case RowsReceived(connection, message, peak):
                if isinstance(message, m.Contribution):
                    # The rounds of a cycle ago are over, even if no merge has come for them.
                    self._drop_contributions(message.round - self._settings.method.fragments, connection)
                self._received[connection, message.transfer] = message
                return [sm.RowsArrived(connection, message.transfer, peak)]
            case sm.Forward(connection, header):
                return [Send(connection, replace(header, payload=self._payload_of(header)))]
            case sm.MergeRound(version, contributions, weights):
                payloads = tuple(self._received[key].payload for key in contributions)
                old = self.rows(self._settings.fragment(version.round))
                self._next_merge = MergeJob(version, old, payloads, weights)
                self._drop_contributions(version.round)
                self._drop(lambda _, message: isinstance(message, m.Copy))
            case sm.Publish(logged):
                version, _ = self._newest_update
                index = self._settings.fragment(version.round)
                self._fragments[index] = self._unpublished.pop(index)
                self._log[index] = deque([*self._log[index], self._newest_update], maxlen=logged)
            case sm.Adopt():
                return [self._adopt(event)]
            case sm.Forget(connection):
                self._ended_connections.append(connection)
                self._drop(lambda key, _: key[0] == connection)
            case sm.SaveRows(checkpoint, part, fragments):
                self._saves.append(SaveJob(checkpoint, part, {index: self.rows(index) for index in fragments}))
                return [self._saves[0]] if len(self._saves) == 1 else []
            case JobDone(job) if job in self._jobs:
                self._jobs.remove(job)
                return self._finish(event)
        return []

    def _drop(self, is_useless: Callable[[_PayloadKey, m.Contribution | m.Copy], bool]) -> None:
        """Forgets the received payloads for which `is_useless` is true."""
        self._received = {key: message for key, message in self._received.items() if not is_useless(key, message)}

    def _drop_contributions(self, last_round: int, connection: int | None = None) -> None:
        """Forgets the contributions to `last_round` and earlier rounds, from one connection or else from all."""

        def is_useless(key: _PayloadKey, message: m.Contribution | m.Copy) -> bool:
            sender, _ = key
            is_old = isinstance(message, m.Contribution) and message.round <= last_round
            return is_old and connection in (None, sender)

        self._drop(is_useless)

    @property
    def _is_ahead_of_saving(self) -> bool:
        """Whether merges have to wait for a snapshot to be written, so that memory stays bounded.

        A save that waits its turn keeps alive the rows that merges have since replaced. Merges wait once those rows
        amount to a whole part, beyond the part that is being written.
        """
        outdated = 0
        for waiting in list(self._saves)[1:]:
            outdated += sum(rows is not self.rows(index) for index, rows in waiting.fragments.items())
        return outdated > 0 and outdated >= len(self._saves[0].fragments)

    def _payload_of(self, header: m.Update | m.Copy) -> memoryview:
        """Returns the shard's rows for a header: the newest update, the exact values, or an update from the log."""
        if isinstance(header, m.Update):
            _, update = self._newest_update
            return update
        if header.base is None:
            return self.rows(header.fragment).values
        updates_by_version = dict(self._log[header.fragment])
        return updates_by_version[header.revision.version]

    def _adopt(self, order: sm.Adopt) -> ShardOutput:
        """Keeps the ordered version of a fragment if the shard holds it, or else returns the job that loads it."""
        # Other versions and other islands' copies are dropped first, to make room for the load.
        by_version = {}
        for fragments in (self._fragments, self._unpublished):
            held = fragments.pop(order.fragment, None)
            if held:
                by_version[held.version] = held

        def is_unused_copy(key: _PayloadKey, message: m.Contribution | m.Copy) -> bool:
            return isinstance(message, m.Copy) and message.fragment == order.fragment and key != order.donor

        self._drop(is_unused_copy)

        if order.is_held:
            return self._adopted(order.fragment, by_version[order.version])
        values = self._received[order.donor].payload if order.donor else None
        return LoadJob(order.fragment, order.version, order.saved, values)

    def _adopted(self, index: int, fragment: _Fragment) -> sm.RowsAdopted:
        """Makes these the fragment's current rows, and returns the reply that says so."""
        self._fragments[index] = fragment
        return sm.RowsAdopted(index, fragment.rows.checksum, fragment.momentum)

    def _finish(self, done: JobDone) -> list[ShardOutput]:
        """Takes a job's result, and returns the reply to the coordinator. After a save, it also starts the next one."""
        match done.job, done.result:
            case MergeJob(version), MergeResult(rows, update, sums):
                self._unpublished[self._settings.fragment(version.round)] = _Fragment(version, version, rows)
                self._newest_update = version, update
                return [sm.RowsMerged(rows.checksum, sums)]
            case LoadJob(index, version, saved), HeldRows() as rows:
                momentum = saved.version if saved else None
                return [self._adopted(index, _Fragment(version, momentum, rows))]
            case LoadJob(index), str(damage):
                return [sm.RowsAdopted(index, checksum=0, momentum=None, damage=damage)]
            case SaveJob(), (str() | None) as error:
                self._saves.popleft()
                reply = sm.RowsSaved(error)
                return [reply, self._saves[0]] if self._saves else [reply]
        raise AssertionError(f"{done.result} is no result of a {type(done.job).__name__}")
