"""A run's order of sequences, for an island that cannot read the tokens and gets its rows from the syncer.

A step must not wait for the syncer, so the island fetches all that it leases at once. It keeps nothing else, and
nothing on its disk.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import msgspec
import numpy as np
from backports import zstd

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.data.order import DataOrder, Example
from diloco_cli.protocol.positions import Positions
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import divisors

_TOKENS_IN_A_GROUP = 2**16  # so that a request takes only seconds on the slowest link
_MAX_HELD_TOKENS = 2**26
_REQUESTS_AT_ONCE = 4


class _Group(msgspec.Struct, frozen=True):
    """Consecutive rows, as they are sent."""

    tokens: bytes  # little-endian int32, compressed
    origins: list[tuple[str, int]]  # each row's source, and the passes over it before that row


def rows_in_a_group(spec: RunSpec) -> int:
    """Returns how many rows one request brings. It divides a block, so that a group is leased whole or not at all."""
    most = max(1, _TOKENS_IN_A_GROUP // spec.train.seq_len)
    return max(size for size in divisors(spec.data.block_size) if size <= most)


class GroupServer:
    """The syncer's end. It opens the tokens when it is first asked, since most runs never ask."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._size = rows_in_a_group(spec)

    def __call__(self, number: int) -> bytes:
        positions = range(number * self._size, (number + 1) * self._size)
        per_reader = ceil_div(self._size, self._order.readers)
        portions = [positions[start : start + per_reader] for start in range(0, self._size, per_reader)]
        with ThreadPoolExecutor(self._order.readers, "data") as threads:
            rows = [row for portion in threads.map(self._order.rows, portions) for row in portion]
        tokens = np.array([row.tokens for row in rows], "<i4").tobytes()
        return msgspec.msgpack.encode(_Group(zstd.compress(tokens), [(row.source, row.passes) for row in rows]))

    @functools.cached_property
    def _order(self) -> DataOrder:
        return DataOrder.of(self._spec)


class FetchedOrder:
    """The island's end. `fetch` brings what the `GroupServer` returns for a group's number."""

    readers = 1

    def __init__(self, spec: RunSpec, fetch: Callable[[int], bytes]) -> None:
        self._fetch = fetch
        self._size = rows_in_a_group(spec)
        self._length = spec.train.seq_len + 1
        self._most_groups = max(1, _MAX_HELD_TOKENS // (self._size * self._length))
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "fetch")
        self._urgent_threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "fetch")
        self._lock = threading.Lock()
        self._groups: dict[int, Future[list[Example]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for threads in (self._threads, self._urgent_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    def expect(self, leased: Positions) -> None:
        """Fetches the groups of the lowest leased positions, and forgets all others."""
        numbers = (
            number for start, stop in leased.spans for number in range(start // self._size, ceil_div(stop, self._size))
        )
        with self._lock:
            held_numbers = itertools.islice(numbers, self._most_groups)
            self._groups = {number: self._group(number, self._threads) for number in held_numbers}

    def rows(self, positions: Sequence[int]) -> list[Example]:
        """Returns these rows. Their groups go ahead of all that is only expected, which may take minutes to fetch."""
        with self._lock:
            for number in {position // self._size for position in positions}:
                if number in self._groups:
                    self._groups[number].cancel()  # this has no effect once the request is under way
                self._groups[number] = self._group(number, self._urgent_threads)
            groups = dict(self._groups)
        return [groups[position // self._size].result()[position % self._size] for position in positions]

    def _group(self, number: int, threads: ThreadPoolExecutor) -> Future[list[Example]]:
        """Returns the request for a group. It is made now if there is none, or the last has failed or was cancelled."""
        request = self._groups.get(number)
        if request is None or request.cancelled() or (request.done() and request.exception()):
            return threads.submit(self._fetched, number)
        return request

    def _fetched(self, number: int) -> list[Example]:
        group = msgspec.msgpack.decode(self._fetch(number), type=_Group)
        tokens = np.frombuffer(zstd.decompress(group.tokens), "<i4").reshape(self._size, self._length)
        return [Example(row, *origin) for row, origin in zip(tokens, group.origins, strict=True)]
