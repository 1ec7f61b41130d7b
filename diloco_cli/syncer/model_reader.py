"""Reads the final model from the shards, a chunk at a time."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diloco_cli.algorithm.fragments import Values
from diloco_cli.protocol.actions import Received
from diloco_cli.protocol.shard.messages import ModelChunk, ReadModel
from diloco_cli.spec.topology import shard_name
from diloco_cli.syncer.link_watch import POLL_SECONDS
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.server import Server

_CHUNKS_AHEAD = 16  # how many chunks each shard is asked for before they are needed


class ModelReader:
    """Keeps a few requests open with each shard, so that their chunks arrive before they are needed."""

    def __init__(
        self,
        server: Server,
        inbox: Inbox[Any],
        connections: Sequence[int],
        timeout_seconds: float,
        show_life: Callable[[], None],
    ) -> None:
        """Sends the first requests. `connections` are by shard, and `show_life` is called during every wait."""
        self._server = server
        self._inbox = inbox
        self._connections = connections
        self._timeout_seconds = timeout_seconds
        self._show_life = show_life
        self._chunks = {connection: deque[bytes]() for connection in connections}
        for _ in range(_CHUNKS_AHEAD):
            for connection in connections:
                server.send(connection, ReadModel())

    def next_chunk(self, shard: int) -> Values:
        """Returns a shard's next chunk, and asks for another. Raises TimeoutError if it does not come in time."""
        connection = self._connections[shard]
        deadline = time.monotonic() + self._timeout_seconds
        while not self._chunks[connection]:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{shard_name(shard)} has not sent its rows within {self._timeout_seconds:g} s")
            self._show_life()
            for event in self._inbox.take(POLL_SECONDS):
                if isinstance(event, Received) and isinstance(event.message, ModelChunk):
                    self._chunks[event.connection].append(event.message.content)
        self._server.send(connection, ReadModel())
        return np.frombuffer(self._chunks[connection].popleft(), np.float32)
