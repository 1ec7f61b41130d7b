"""What the coordinator's and a shard's loops both do for their connections, beside the protocol."""

import math

from diloco_cli.protocol.settings import LEAST_PING_SECONDS
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.transport.server import Server

POLL_SECONDS = 0.1  # how soon a request to stop is noticed
_MAX_PINGS_PER_SECOND = 16  # over all connections
_POLLS_PER_TRAFFIC_EVENT = 20


class LinkWatch:
    """Times the links, and records their traffic."""

    def __init__(self, server: Server, run: RunDirectory, events: EventWriter) -> None:
        self._server = server
        self._events = events
        self._traffic_seconds = _POLLS_PER_TRAFFIC_EVENT * run.path.poll_seconds
        self._ping_due = -math.inf
        self._traffic_due = -math.inf

    def tick(self, now: float) -> None:
        """Pings every connection and records the traffic, if either is due."""
        if now >= self._ping_due:
            connections = self._server.ping()
            self._ping_due = now + max(LEAST_PING_SECONDS, connections / _MAX_PINGS_PER_SECOND)
        if now >= self._traffic_due:
            self._traffic_due = now + self._traffic_seconds
            self.record_traffic()

    def record_traffic(self) -> None:
        for traffic in self._server.new_traffic():
            self._events.record("traffic", **traffic._asdict())
