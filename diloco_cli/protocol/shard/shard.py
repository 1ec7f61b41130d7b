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


class _Fragment(NamedTuple):
    version: m.Version
    momentum: m.Version | None  # as in `RowsAdopted`
    rows: HeldRows


class SyncerShard:
    def __init__(self, settings: ProtocolSettings, index: int = 0, incarnation: int = 0, address: str = "") -> None:
        self._settings = settings
        self._identity = (m.PROTOCOL_VERSION, index, incarnation, address)
        self._fragments: dict[int, _Fragment] = {}
        # Merged, and maybe published by a coordinator that died before it could say so.
        self._unpublished: dict[int, _Fragment] = {}
        self._forget_epoch()

    def rows(self, fragment: int) -> HeldRows:
        return self._fragments[fragment].rows

    def connect(self) -> sm.ShardHello:
        """For each epoch. The results of earlier jobs are dropped."""
        self._forget_epoch()
        held = tuple((index, each.version) for index, each in (*self._fragments.items(), *self._unpublished.items()))
        return sm.ShardHello(*self._identity, self._settings.shared, held)

    def _forget_epoch(self) -> None:
        self._received: dict[tuple[int, int], m.Contribution | m.Copy] = {}  # by connection and transfer
        self._log = defaultdict[int, deque[tuple[m.Version, memoryview]]](deque)  # updates, by fragment
        self._newest_update: tuple[m.Version, memoryview] = m.INITIAL, m.NO_PAYLOAD
        self._jobs: set[Job] = set()
        self._next_merge: MergeJob | None = None
        self._saves = deque[SaveJob]()  # of which the first is under way

    def handle(self, event: sm.Order | RowsReceived | JobDone) -> list[ShardOutput]:
        outputs = self._take(event)
        if self._next_merge and not self._is_ahead_of_saving:
            outputs.append(self._next_merge)
            self._next_merge = None
        self._jobs.update(each for each in outputs if isinstance(each, Job))
        return outputs

    def _take(self, event: sm.Order | RowsReceived | JobDone) -> list[ShardOutput]:
        match event:
            case RowsReceived(connection, message, peak):
                if isinstance(message, m.Contribution):  # even if no merge has come, those a cycle older are over
                    self._drop_contributions(message.round - self._settings.method.fragments, of=connection)
                self._received[connection, message.transfer] = message
                return [sm.RowsArrived(connection, message.transfer, peak)]
            case sm.Forward(connection, header):
                return [Send(connection, replace(header, payload=self._payload_of(header)))]
            case sm.MergeRound(version, contributions, weights):
                payloads = tuple(self._received[each].payload for each in contributions)
                old = self.rows(self._settings.fragment(version.round))
                self._next_merge = MergeJob(version, old, payloads, weights)
                self._drop_contributions(version.round)
                self._drop(lambda _, each: isinstance(each, m.Copy))
            case sm.Publish(logged):
                index = self._settings.fragment(self._newest_update[0].round)
                self._fragments[index] = self._unpublished.pop(index)
                self._log[index] = deque([*self._log[index], self._newest_update], maxlen=logged)
            case sm.Adopt():
                return [self._adopt(event)]
            case sm.Forget(connection):
                self._drop(lambda key, _: key[0] == connection)
            case sm.SaveRows(checkpoint, part, fragments):
                self._saves.append(SaveJob(checkpoint, part, {index: self.rows(index) for index in fragments}))
                return [self._saves[0]] if len(self._saves) == 1 else []
            case JobDone(job) if job in self._jobs:
                self._jobs.remove(job)
                return self._finish(event)
        return []

    def _drop(self, is_useless: Callable[[tuple[int, int], m.Contribution | m.Copy], bool]) -> None:
        self._received = {key: each for key, each in self._received.items() if not is_useless(key, each)}

    def _drop_contributions(self, up_to: int, of: int | None = None) -> None:
        """To that round and earlier ones, of one connection or of all."""
        self._drop(lambda key, each: isinstance(each, m.Contribution) and each.round <= up_to and of in (None, key[0]))

    @property
    def _is_ahead_of_saving(self) -> bool:
        """Merges wait while a snapshot alone keeps a whole part's arrays alive, beyond the part that is written."""
        waiting = (each for job in list(self._saves)[1:] for each in job.fragments.items())
        outdated = sum(rows is not self.rows(index) for index, rows in waiting)
        return bool(outdated) and outdated >= len(self._saves[0].fragments)

    def _payload_of(self, header: m.Update | m.Copy) -> memoryview:
        if isinstance(header, m.Update):
            return self._newest_update[1]
        if header.base is None:
            return self.rows(header.fragment).values
        return dict(self._log[header.fragment])[header.revision.version]

    def _adopt(self, order: sm.Adopt) -> ShardOutput:
        """What it cannot use goes first, to make room."""
        held = filter(None, (each.pop(order.fragment, None) for each in (self._fragments, self._unpublished)))
        by_version = {each.version: each for each in held}
        self._drop(
            lambda key, each: isinstance(each, m.Copy) and each.fragment == order.fragment and key != order.donor
        )
        if order.is_held:
            return self._adopted(order.fragment, by_version[order.version])
        values = self._received[order.donor].payload if order.donor else None
        return LoadJob(order.fragment, order.version, order.saved, values)

    def _adopted(self, index: int, fragment: _Fragment) -> sm.RowsAdopted:
        self._fragments[index] = fragment
        return sm.RowsAdopted(index, fragment.rows.checksum, fragment.momentum)

    def _finish(self, done: JobDone) -> list[ShardOutput]:
        match done.job, done.result:
            case MergeJob(version), MergeResult(rows, update, sums):
                self._unpublished[self._settings.fragment(version.round)] = _Fragment(version, version, rows)
                self._newest_update = version, update
                return [sm.RowsMerged(rows.checksum, sums)]
            case LoadJob(index, version, saved), HeldRows() as rows:
                return [self._adopted(index, _Fragment(version, saved.version if saved else None, rows))]
            case LoadJob(index), str(damage):
                return [sm.RowsAdopted(index, 0, None, damage)]
            case SaveJob(), (str() | None) as error:
                self._saves.popleft()
                return [sm.RowsSaved(error), *list(self._saves)[:1]]
        raise AssertionError(f"{done.result} is no result of a {type(done.job).__name__}")
