"""An island's or a shard's end: keeps a connection to the current coordinator open, from threads of its own."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from diloco_cli.errors import DilocoError
from diloco_cli.protocol.messages import Message, ToIsland
from diloco_cli.transport.call import RETRY_SECONDS, Call, Dialling, Target
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import RateMeter

_SUCCESSOR_POLL_SECONDS = 0.5


class Opened(Struct, frozen=True):
    number: int
    connection: Connection[Any]
    target: Target


class Arrived(Struct, frozen=True):
    number: int  # of its connection
    message: Any


class Dropped(Struct, frozen=True):
    reason: str


LinkEvent = Opened | Arrived | Dropped


class NoSyncer(DilocoError):
    """A process has waited for one for as long as it may."""


class Outage:
    """For how long a process has had no connection to the coordinator. It begins without one."""

    def __init__(self, name: str, first_timeout: float, later_timeout: float) -> None:
        self._name = name
        self._timeout = first_timeout
        self._later_timeout = later_timeout
        self._since = time.monotonic()
        self._reason = "no syncer holds the leader lease"

    @property
    def is_ongoing(self) -> bool:
        return self._since < math.inf

    def follow(self, event: object) -> None:
        match event:
            case Opened():
                self._since, self._timeout = math.inf, self._later_timeout
            case Dropped(reason):
                self._since = min(self._since, time.monotonic())
                self._reason = reason

    def check(self) -> None:
        if time.monotonic() - self._since >= self._timeout:
            raise NoSyncer(f"{self._name} could not reach a syncer for {self._timeout:g} s: {self._reason}.")


class Link(contextlib.AbstractContextManager["Link"]):
    """Its events go into `inbox`, with any error of its threads. A loop may put events of its own there too."""

    def __init__(
        self,
        find_syncer: Callable[[], Target | None],
        dialling: Dialling,
        sizes: Sizes,
        caller: Caller | None = None,
        accepted: Any = ToIsland,
        inbox: Inbox[Any] | None = None,
    ) -> None:
        self._find_syncer = find_syncer
        self._dialling = dialling
        self._sizes = sizes
        self._caller = caller or Caller()
        self._accepted = accepted
        self.inbox = inbox or Inbox[Any](sizes.backlog)
        self._meter = RateMeter()  # it outlasts a connection, so that a new syncer learns at once who is well connected
        self._closing = threading.Event()
        self._current: Call | None = None
        self._threads = list(map(self.inbox.start, (self._stay_connected, self._follow_successors)))

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.inbox.close()
        if self._current:
            self._current.cancel()
        for thread in self._threads:
            thread.join(self._dialling.heartbeat_seconds)

    def _stay_connected(self) -> None:
        for number in itertools.count():
            target = self._find_syncer()
            if target:
                self.inbox.put(Dropped(self._carry(number, target)))
            if self._closing.wait(RETRY_SECONDS):
                return

    def _follow_successors(self) -> None:
        """A frozen syncer keeps its connections open. Once it has a successor, they are not worth waiting on."""
        while not self._closing.wait(_SUCCESSOR_POLL_SECONDS):
            current = self._current
            if current and self._find_syncer() not in (None, current.target):
                current.cancel()

    def _carry(self, number: int, target: Target) -> str:
        def deliver(message: Message) -> None:
            self.inbox.put(Arrived(number, message), self._sizes.weight(message))

        connection = Connection(self._accepted, self._sizes, self._dialling.heartbeat_seconds, self._meter, deliver)
        self._current = Call(self._dialling, target, self._caller, connection, self.inbox.start)
        if self._closing.is_set():
            self._current.cancel()
        return self._current.run(accepted=lambda: self.inbox.put(Opened(number, connection, target)))
