"""Each host of an island moves its own rows: between its devices, the shards, its disk and the checkpoints."""

import contextlib
import functools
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
    """One host's side of all that an island does with payloads.

    Only the step thread calls these methods. The other hosts get a call's arguments as plain lists, which is why some
    methods convert them back to their types.
    """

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
        self.payloads = anchors.own_payloads
        portion = self.payloads.portion
        # By shard: the rows that both the shard and this host hold.
        self._pieces = [shard.portion & portion for shard in anchors.payloads.by_shard(shards)]
        self.caller = Caller(tuple(portion.spans), island)
        self._saved = SavedAnchors(folder, self.payloads, Sizes.of(anchors.payloads))
        self._saved_records: list[int] = []  # by fragment: how many saved records all hosts have alike
        self.inbox = Inbox[Any](Sizes.of(self.payloads).backlog)
        self.links = HostLinks(self.payloads, self.inbox)
        self._meters = defaultdict[int, RateMeter](RateMeter)  # by shard; they outlast connections
        # The sends whose payloads may still be on a device. None ends the thread that carries them out.
        self._unready = queue.SimpleQueue[Callable[[], None] | None]()
        self._others_unsent = 0  # the most that any other host had unsent at the last survey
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
        """Links this host to the shards that hold its rows, for the island's connection of that number.

        If the syncer has a single shard, the first host is given the connection to the coordinator as `shared`, and
        uses that in place of dialling.
        """
        self.links.close()
        self.links = HostLinks(self.payloads, self.inbox)
        caller = replace(self.caller, connection=number)
        targets = msgspec.convert(targets, list[Target])
        for shard, (piece, target) in enumerate(zip(self._pieces, targets, strict=True)):
            if shared:
                self.links.use(shard, piece, shared)
            elif piece.size:
                self.links.dial(shard, piece, self._dialling.for_piece(piece), target, caller, self._meters[shard])

    @on_all_hosts
    def survey(self, transfers: Sequence[int]) -> tuple[set[int], str | None]:
        """Returns the transfers whose rows have reached every host, and what has broken any host's link, or None."""
        if not self.hosts.is_first:
            self.inbox.take(0)  # raises whatever went wrong on a thread
        arrived_here = [transfer for transfer in transfers if self.links.has(transfer)]
        reports = self.hosts.exchange((arrived_here, self.links.failure, self._own_unsent))
        arrived_by_host, failures, unsent_by_host = zip(*reports, strict=True)

        self._others_unsent = max(unsent_by_host[1:], default=0)
        arrived_everywhere = set(transfers).intersection(*arrived_by_host)
        first_failure = next(filter(None, failures), None)
        return arrived_everywhere, first_failure

    @on_all_hosts
    def contribute(self, header: m.Contribution, *, announce: Callable[[m.Contribution], None] | None = None) -> None:
        """Sends this host's rows of the outer gradient. `announce` gets the header once its peak is known."""
        header = _typed(header, m.Contribution)
        fetch = self._anchors.contribution(self._anchors.layout.fragment_of(header.round))
        self._send_when_ready(lambda: replace(header, **fetch()._asdict()), announce)

    @on_all_hosts
    def upload(self, header: m.Copy, *, announce: Callable[[m.Copy], None] | None = None) -> None:
        """Sends this host's rows of the anchor. `announce` gets the header once they are on their way."""
        header = _typed(header, m.Copy)
        fetch = self._anchors.copy(header.fragment)
        self._send_when_ready(lambda: replace(header, payload=fetch()), announce)

    @on_all_hosts
    def resend(self, checkpoint: str, island: str, transfers: Sequence[int]) -> None:
        """Sends this host's rows of the payloads that a snapshot had in flight, under new transfer numbers."""
        in_flight = self._checkpoints.load_snapshot(checkpoint, island).in_flight
        for contribution, transfer in zip(in_flight, transfers, strict=True):
            if m.has_payload(contribution):
                renumbered = replace(contribution, transfer=transfer)
                self.links.send(cut(renumbered, self._anchors.payloads, self.payloads.portion))

    @on_all_hosts
    def overwrite(self, task: Overwrite) -> Callable[[], int]:
        """Calls `Anchors.overwrite` with the payload of the task's transfer, and saves the change to the disk."""
        task = _typed(task, Overwrite)
        fragment = task.fragment
        payload = self.links.take(task.transfer)
        checksum = self._anchors.overwrite(fragment, task.is_exact, task.kept, task.is_merged, payload=payload)
        update = None if task.is_exact else payload
        self._saved.note(fragment, task.revision, update, functools.partial(self._anchors.copy, fragment))
        return checksum

    @on_all_hosts
    def read_checkpoint(self, order: m.ReadCheckpoint) -> None:
        """Starts a thread that reads this host's rows of a fragment from a checkpoint, as if they were a transfer.

        If the read fails, that transfer never completes, and the link supplies the fragment.
        """
        order = _typed(order, m.ReadCheckpoint)
        links = self.links

        def read() -> None:
            try:
                saved_rows = SavedRows(self._checkpoints, order.checkpoint, self.payloads.portion)
                values = saved_rows.read(order.fragment, "values")
            except DilocoError as error:
                warn(f"Fragment {order.fragment} has to come from the syncer, not the checkpoint: {error}")
                return
            assert values is not None
            links.put(order.transfer, order.fragment, values.data.cast("B"))
            self.inbox.wake()

        self.inbox.start(read)

    @on_all_hosts
    def find_saved(self) -> tuple[m.Revision | None, ...]:
        """Returns the newest revision of each fragment that all hosts can take up from their disks, or None.

        The hosts must run the same device programs, so their files have to lead there through the same revisions.
        """
        chains = [self._saved.revisions(fragment) for fragment in range(self._anchors.layout.count)]
        chains_by_host = msgspec.convert(self.hosts.exchange(chains), list[list[list[m.Revision]]])
        chains_by_fragment = zip(*chains_by_host, strict=True)
        self._saved_records = [_common_length(of_fragment) for of_fragment in chains_by_fragment]
        return tuple(
            chain[count - 1] if count else None for chain, count in zip(chains, self._saved_records, strict=True)
        )

    @on_all_hosts
    def reload(self, fragment: int) -> Callable[[], int]:
        """Takes up the revision that `find_saved` gave, and starts its checksum."""
        count = self._saved_records[fragment]
        for number, payload in enumerate(self._saved.read(fragment, count)):
            checksum = self._anchors.overwrite(fragment, is_exact=number == 0, payload=payload)
            checksum()  # waits for the devices, so that the records do not pile up in memory
        self._saved.continue_after(fragment, count)
        return checksum

    @on_all_hosts
    def discard_saved(self) -> None:
        self._saved.discard()

    def _send_when_ready(self, complete: Callable[[], Any], announce: Callable[[Any], None] | None) -> None:
        """Has the sending thread call `complete` for a message with its payload, send it, and announce its header.

        That way, neither the caller nor other messages wait for a payload that is still on a device.
        """
        links = self.links

        def send() -> None:
            message = complete()
            links.send(message)
            if announce:
                announce(m.without_payload(message))

        self._unready.put(send)

    def _send_once_ready(self) -> None:
        """Runs on the sending thread, and carries out the queued sends in order."""
        for send in iter(self._unready.get, None):
            send()


def _common_length(chains: Sequence[Sequence[m.Revision]]) -> int:
    """Returns the length of the prefix that all the chains share."""
    length = 0
    for revisions in zip(*chains, strict=False):
        if len(set(revisions)) != 1:
            break
        length += 1
    return length


def _typed(argument: Any, kind: type[T]) -> T:
    """Returns an argument as a `kind`. On any host but the first, it has arrived as plain lists."""
    if isinstance(argument, kind):
        return argument
    return msgspec.msgpack.decode(msgspec.msgpack.encode(argument), type=kind)
