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
from diloco_cli.protocol.settings import REDIAL_SECONDS
from diloco_cli.transport.call import Call, Dialling, Target
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import RateMeter

_SUCCESSOR_POLL_SECONDS = 0.5


class Opened(Struct, frozen=True):
    """The coordinator has accepted a new connection. Connections are numbered upwards."""

    number: int
    connection: Connection[Any]
    target: Target


class Arrived(Struct, frozen=True):
    """A message has come from the coordinator."""

    number: int  # of its connection
    message: Any


class Dropped(Struct, frozen=True):
    """A connection has ended, or an attempt to make one has failed."""

    reason: str


LinkEvent = Opened | Arrived | Dropped


class NoSyncer(DilocoError):
    """A process has waited for a syncer for as long as it may."""


class Outage:
    """Tracks how long a process has been without a connection to the coordinator. It begins without one."""

    def __init__(self, name: str, first_timeout: float, later_timeout: float) -> None:
        self._name = name
        self._timeout = first_timeout
        self._later_timeout = later_timeout
        self._since = time.monotonic()  # infinite while there is a connection
        self._reason = "no syncer holds the leader lease"

    @property
    def is_ongoing(self) -> bool:
        return self._since < math.inf

    def follow(self, event: object) -> None:
        """Takes any event of a loop, and notes it if it opens or drops the connection."""
        match event:
            case Opened():
                self._since = math.inf
                self._timeout = self._later_timeout
            case Dropped(reason):
                self._since = min(self._since, time.monotonic())
                self._reason = reason

    def check(self) -> None:
        """Raises `NoSyncer` if the outage has lasted for too long."""
        if time.monotonic() - self._since >= self._timeout:
            raise NoSyncer(f"{self._name} could not reach a syncer for {self._timeout:g} s: {self._reason}.")


class Link(contextlib.AbstractContextManager["Link"]):
    """Connects to whichever coordinator `find_syncer` names, and again whenever the connection ends.

    Its events go into `inbox`, as does any error of its threads. A loop may put events of its own there too.
    """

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
        # The meter outlasts a connection, so that a new syncer learns at once who is well connected.
        self._meter = RateMeter()
        self._closing = threading.Event()
        self._current: Call | None = None
        self._threads = [self.inbox.start(self._stay_connected), self.inbox.start(self._follow_successors)]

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
                reason = self._carry(number, target)
                self.inbox.put(Dropped(reason))
            if self._closing.wait(REDIAL_SECONDS):
                return

    def _follow_successors(self) -> None:
        """Cancels the connection once its syncer has a successor, since a frozen syncer would keep it open."""
        while not self._closing.wait(_SUCCESSOR_POLL_SECONDS):
            current = self._current
            if current and self._find_syncer() not in (None, current.target):
                current.cancel()

    def _carry(self, number: int, target: Target) -> str:
        """Makes one connection and carries it until it ends. Returns why it ended."""

        def deliver(message: Message) -> None:
            self.inbox.put(Arrived(number, message), self._sizes.weight(message))

        connection = Connection(self._accepted, self._sizes, self._dialling.heartbeat_seconds, self._meter, deliver)
        self._current = Call(self._dialling, target, self._caller, connection, self.inbox.start)
        if self._closing.is_set():
            self._current.cancel()
        return self._current.run(accepted=lambda: self.inbox.put(Opened(number, connection, target)))
