"""The syncer as an island's first host sees it: one stream of whole messages, whatever ways their rows take."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from diloco_cli.algorithm.portions import Portion
from diloco_cli.errors import DilocoError
from diloco_cli.island.host_rows import HostRows
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.ordering import DeliveryQueue
from diloco_cli.spec.run import RunSpec
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.client import Arrived, Dropped, Link, LinkEvent, Opened
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.sizes import Sizes

_SURVEY_SECONDS = 1  # how often the hosts' links are looked at while no payload is awaited
_FOLLOWER_POLL_SECONDS = 0.01  # another host cannot wake this one when its rows arrive


class SyncerLink(contextlib.AbstractContextManager["SyncerLink"]):
    """Holds each header from the coordinator back until its rows have reached every host of the island."""

    def __init__(
        self,
        spec: RunSpec,
        rows: HostRows,
        dialling: Dialling,
        find_syncer: Callable[[], Target | None],
        shard_dials: Sequence[str],
    ) -> None:
        """`shard_dials` are dialled in place of the addresses that the shards advertise."""
        self._rows = rows
        self._shard_dials = shard_dials
        self._outage_seconds = spec.failure.outage_seconds
        self._is_shared = not spec.shards  # the connection to the coordinator also carries this host's rows
        host_payloads = rows.payloads
        if self._is_shared:
            sizes = Sizes.of(host_payloads)
        else:
            no_rows = Portion(host_payloads.portion.layout, ())
            sizes = Sizes.of(host_payloads.on(no_rows))
        self.connection = Connection[Any].none(sizes)
        self._number = -1
        self._target = Target(0, "", "")
        self._survey_due = 0.0
        self._failing_since = math.inf
        self._forget_connection()
        self._link = Link(find_syncer, dialling.for_piece(host_payloads.portion), sizes, rows.caller, inbox=rows.inbox)

    def __exit__(self, *_: object) -> None:
        self._link.__exit__()

    def poll(self, timeout: float) -> Iterator[LinkEvent]:
        """Waits up to `timeout` seconds for news, and returns the events that are ready.

        The wait happens in this call, but the events come lazily: each must be dealt with before the next is taken.
        """
        awaits_other_hosts = self._rows.hosts.count > 1 and (self._reading or any(self._headers))
        if awaits_other_hosts:
            timeout = min(timeout, _FOLLOWER_POLL_SECONDS)
        return self._sort_out(self._link.inbox.take(timeout))

    def contribute(self, header: m.Contribution) -> None:
        self._rows.contribute(header, announce=self._announce)

    def upload(self, header: m.Copy) -> None:
        self._rows.upload(header, announce=self._announce)

    def resend(self, saved: m.SavedOptimizer, in_flight: Sequence[m.Contribution]) -> None:
        """Sends the rows and the headers of the contributions that a snapshot had in flight."""
        self._rows.resend(saved.checkpoint, saved.island, [contribution.transfer for contribution in in_flight])
        for contribution in in_flight:
            went_with_rows = self._is_shared and m.has_payload(contribution)
            if not went_with_rows:
                self.connection.send(m.without_payload(contribution))

    def read_checkpoint(self, order: m.ReadCheckpoint) -> None:
        """Has the hosts read a fragment from a checkpoint. It arrives as a `Copy` once they all have."""
        self._rows.read_checkpoint(order)
        self._reading.append(m.Copy(order.fragment, order.revision, transfer=order.transfer))

    @property
    def _announce(self) -> Callable[[m.Message], None] | None:
        """The function that sends a header to the coordinator, or None where the rows take their header along."""
        return None if self._is_shared else self.connection.send

    def _forget_connection(self) -> None:
        self._headers = DeliveryQueue[Any]()  # messages that wait for their rows, or behind one that does
        self._reading: list[m.Copy] = []  # copies that the hosts are reading from a checkpoint
        self._is_routed = False  # whether the hosts have been connected to the shards

    def _sort_out(self, events: list[LinkEvent]) -> Iterator[LinkEvent]:
        """Deals with routes and queues the other messages. Yields those that are whole, and changes of connection."""
        for event in events:
            match event:
                case Arrived(_, m.Route(number, addresses)):
                    self._connect_hosts(number, addresses)
                case Arrived(_, m.Update() | m.Copy() as message) if m.has_payload(message):
                    if self._is_shared:
                        self._rows.links.receive(0, message)
                    self._headers.add(m.without_payload(message))
                case Arrived(_, message):
                    self._headers.add(message)
                    if isinstance(message, m.Start | m.StandBy):  # what is still being read has come by the link
                        self._reading = []
                case Opened() | Dropped():
                    yield from self._release()
                    self._forget_connection()
                    if isinstance(event, Opened):
                        self._number = event.number
                        self.connection = event.connection
                        self._target = event.target
                    yield event
        yield from self._release()

    def _connect_hosts(self, number: int, addresses: Sequence[str]) -> None:
        """Has every host connect to the shards.

        The targets keep the coordinator's name, since shards have its certificate. A shard holds no lease of its own.
        """
        dials = self._shard_dials or addresses
        targets = [replace(self._target, first_epoch=0, dial=dial or self._target.dial) for dial in dials]
        self._rows.connect(number, targets, shared=self.connection if self._is_shared else None)
        self._is_routed = True

    def _release(self) -> Iterator[Arrived]:
        """Yields the waiting messages whose rows have reached every host, as far as their order allows."""
        awaited = [message.transfer for message in (*self._headers, *self._reading) if m.has_payload(message)]
        is_survey_due = bool(awaited) or time.monotonic() >= self._survey_due
        complete = self._survey(awaited) if is_survey_due else set()

        read_copies = [copy for copy in self._reading if copy.transfer in complete]
        self._reading = [copy for copy in self._reading if copy.transfer not in complete]
        released = self._headers.release(lambda header: not m.has_payload(header) or header.transfer in complete)
        for message in (*read_copies, *released):
            yield Arrived(self._number, message)

    def _survey(self, awaited: list[int]) -> set[int]:
        """Returns those of the awaited transfers that have reached every host.

        A broken link of any host ends the connection, and the next one begins afresh. If the links keep breaking for
        `failure.outage_seconds`, this raises.
        """
        if not self._is_routed:
            return set()
        complete, failure = self._rows.survey(awaited)
        now = time.monotonic()
        self._survey_due = now + _SURVEY_SECONDS
        if failure:
            self._failing_since = min(self._failing_since, now)
            if now - self._failing_since >= self._outage_seconds:
                raise DilocoError(f"A shard has been out of reach for {self._outage_seconds:g} s: {failure}.")
            self.connection.fail(failure)
        elif complete:
            self._failing_since = math.inf
        return complete
