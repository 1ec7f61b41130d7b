"""Each host of an island moves its own rows: between its devices, the shards, its disk and the checkpoints."""

import contextlib
import functools
import itertools
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from diloco_cli.errors import DilocoError, warn
from diloco_cli.island.anchors import Anchors
from diloco_cli.island.saved_anchors import SavedAnchors
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.tasks import Overwrite
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.fragment_rows import SavedRows
from diloco_cli.train.multihost import on_all_hosts
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.host_links import HostLinks
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.pieces import cut
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import RateMeter

T = TypeVar("T")


class HostRows(contextlib.AbstractContextManager["HostRows"]):
    """Only the step thread calls these methods. The other hosts get their arguments as plain lists."""

    def __init__(
        self,
        island: str,
        anchors: Anchors,
        shards: int,
        dialling: Dialling,
        checkpoints: Checkpoints,
        folder: Path | None,
    ) -> None:
        self._anchors = anchors
        self.hosts = anchors.hosts
        self._dialling = dialling
        self._checkpoints = checkpoints
        self.payloads = own = anchors.own_payloads
        self._pieces = [each.portion & own.portion for each in anchors.payloads.by_shard(shards)]
        self.caller = Caller(tuple(own.portion.spans), island)
        self._saved = SavedAnchors(folder, own, Sizes.of(anchors.payloads))
        self._saved_records: list[int] = []  # by fragment: how many all hosts have alike
        self.inbox = Inbox[Any](Sizes.of(own).backlog)
        self.links = HostLinks(own, self.inbox)
        self._meters = defaultdict[int, RateMeter](RateMeter)  # by shard; they outlast connections
        self._unready = queue.SimpleQueue[Callable[[], None] | None]()
        self._others_unsent = 0  # at the last survey
        self._sender = self.inbox.start(self._send_once_ready)

    def __exit__(self, *_: object) -> None:
        self.links.close()
        self._unready.put(None)
        self._sender.join(self._dialling.heartbeat_seconds)

    @property
    def unsent(self) -> int:
        """How many payloads wait for a device or for room on a link, on the host that has most."""
        return max(self._own_unsent, self._others_unsent)

    @property
    def is_about_to_send(self) -> bool:
        """Whether one payload alone waits for a device. Its header will then soon take earlier messages along."""
        return self._unready.qsize() == 1

    @property
    def _own_unsent(self) -> int:
        return self._unready.qsize() + self.links.unsent

    @on_all_hosts
    def connect(self, number: int, targets: Sequence[Target], *, shared: Connection[Any] | None = None) -> None:
        """To the shards, for the island's connection of that number. It is `shared` with a single shard."""
        self.links.close()
        self.links = HostLinks(self.payloads, self.inbox)
        caller = replace(self.caller, connection=number)
        for shard, (piece, target) in enumerate(zip(self._pieces, msgspec.convert(targets, list[Target]), strict=True)):
            if shared:
                self.links.use(shard, piece, shared)
            elif piece.size:
                self.links.dial(shard, piece, self._dialling.for_piece(piece), target, caller, self._meters[shard])

    @on_all_hosts
    def survey(self, transfers: Sequence[int]) -> tuple[set[int], str | None]:
        """Those that every host has its rows of, and what has broken the link of any."""
        if not self.hosts.is_first:
            self.inbox.take(0)  # which raises what went wrong on a thread
        own = [each for each in transfers if self.links.has(each)], self.links.failure, self._own_unsent
        held, failures, unsent = zip(*self.hosts.exchange(own), strict=True)
        self._others_unsent = max(unsent[1:], default=0)
        return set(transfers).intersection(*held), next(filter(None, failures), None)

    @on_all_hosts
    def contribute(self, header: m.Contribution, *, announce: Callable[[m.Contribution], None] | None = None) -> None:
        """The header is announced once its peak is known."""
        header = _typed(header, m.Contribution)
        fetch = self._anchors.contribution(self._anchors.layout.fragment_of(header.round))
        self._send_when_ready(lambda: replace(header, **fetch()._asdict()), announce)

    @on_all_hosts
    def upload(self, header: m.Copy, *, announce: Callable[[m.Copy], None] | None = None) -> None:
        header = _typed(header, m.Copy)
        fetch = self._anchors.copy(header.fragment)
        self._send_when_ready(lambda: replace(header, payload=fetch()), announce)

    @on_all_hosts
    def resend(self, checkpoint: str, island: str, transfers: Sequence[int]) -> None:
        """The payloads that a snapshot had in flight, under new numbers."""
        for sent, transfer in zip(
            self._checkpoints.load_snapshot(checkpoint, island).in_flight, transfers, strict=True
        ):
            if m.has_payload(sent):
                self.links.send(cut(replace(sent, transfer=transfer), self._anchors.payloads, self.payloads.portion))

    @on_all_hosts
    def overwrite(self, task: Overwrite) -> Callable[[], int]:
        """As `Anchors.overwrite`, with the payload of the task's transfer."""
        task = _typed(task, Overwrite)
        fragment = task.fragment
        payload = self.links.take(task.transfer)
        checksum = self._anchors.overwrite(fragment, task.is_exact, task.kept, task.is_merged, payload=payload)
        update = None if task.is_exact else payload
        self._saved.note(fragment, task.revision, update, functools.partial(self._anchors.copy, fragment))
        return checksum

    @on_all_hosts
    def read_checkpoint(self, order: m.ReadCheckpoint) -> None:
        """If it fails, the transfer never completes, and the link supplies the fragment."""
        order = _typed(order, m.ReadCheckpoint)
        links = self.links

        def read() -> None:
            try:
                values = SavedRows(self._checkpoints, order.checkpoint, self.payloads.portion).read(
                    order.fragment, "values"
                )
            except DilocoError as error:
                return warn(f"Fragment {order.fragment} has to come from the syncer, not the checkpoint: {error}")
            assert values is not None
            links.put(order.transfer, order.fragment, values.data.cast("B"))
            return self.inbox.wake()

        self.inbox.start(read)

    @on_all_hosts
    def find_saved(self) -> tuple[m.Revision | None, ...]:
        """The newest revision of each fragment that all hosts can take up, by the same device programs."""
        own = list(map(self._saved.revisions, range(self._anchors.layout.count)))
        everyones = msgspec.convert(self.hosts.exchange(own), list[list[list[m.Revision]]])
        self._saved_records = [_common_length(chains) for chains in zip(*everyones, strict=True)]
        return tuple(chain[count - 1] if count else None for chain, count in zip(own, self._saved_records, strict=True))

    @on_all_hosts
    def reload(self, fragment: int) -> Callable[[], int]:
        """Takes up the revision that `find_saved` gave, and starts its checksum."""
        count = self._saved_records[fragment]
        for number, payload in enumerate(self._saved.read(fragment, count)):
            checksum = self._anchors.overwrite(fragment, is_exact=number == 0, payload=payload)
            checksum()  # or every record would wait in memory for the devices
        self._saved.continue_after(fragment, count)
        return checksum

    @on_all_hosts
    def discard_saved(self) -> None:
        self._saved.discard()

    def _send_when_ready(self, complete: Callable[[], Any], announce: Callable[[Any], None] | None) -> None:
        """Neither the caller nor other messages wait for a payload that is still on a device."""
        links = self.links

        def send() -> None:
            message = complete()
            links.send(message)
            if announce:
                announce(m.without_payload(message))

        self._unready.put(send)

    def _send_once_ready(self) -> None:
        for send in iter(self._unready.get, None):
            send()


def _common_length(chains: Sequence[Sequence[m.Revision]]) -> int:
    return len(list(itertools.takewhile(lambda each: len(set(each)) == 1, zip(*chains, strict=False))))


def _typed(argument: Any, kind: type[T]) -> T:
    return (
        argument if isinstance(argument, kind) else msgspec.msgpack.decode(msgspec.msgpack.encode(argument), type=kind)
    )
