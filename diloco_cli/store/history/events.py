"""The record of a run: JSON Lines, one writer per file, in numbered segments."""

import heapq
import itertools
import operator
import re
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from diloco_cli.clock import now
from diloco_cli.errors import StorageError, warn
from diloco_cli.store.files.formats import VERSIONS, check_version, verified, with_checksum
from diloco_cli.store.files.location import Disk, Location
from diloco_cli.store.paths import location_of

Event = dict[str, Any]
SEGMENT_BYTES = 16 * 2**20
REMOTE_SEGMENT_BYTES = 2**18  # an object store is sent the whole segment each time that it grows
REMOTE_DELAY_SECONDS = 3.0
_FIRST_CHUNK_BYTES = 2**12
_CHUNK_BYTES = 2**19
_MAX_UNWRITTEN_BYTES = 16 * 2**20
_DECODER = msgspec.json.Decoder(Event)


class EventWriter:
    """Appends one process's events to its segments.

    On a disk each event is written as it is recorded, so a killed process loses none. Anywhere else a thread sends them
    every few seconds. While they cannot be written, they wait in memory.
    """

    def __init__(self, folder: Location | Path, writer: str, clock: Callable[[], float] = now) -> None:
        self._clock = clock
        folder = location_of(folder)
        self._folder = folder
        last_number = max(_segment_numbers(folder, writer), default=-1)
        numbers = itertools.count(last_number + 1)
        self._next_segments = (folder / _segment_name(writer, number) for number in numbers)
        self._is_remote = not isinstance(folder, Disk)
        self._unwritten = bytearray()
        self._recording = threading.Lock()
        self._flushing = threading.Lock()
        self._ended = threading.Event()
        self._failure: StorageError | None = None

        self._begin_segment()
        self.first_segment = int(self._segment.name.split(".")[-2])  # the number in WRITER.NUMBER.jsonl
        # The incarnation grows with each process that writes under this name, whatever the clocks say. The random
        # part keeps it unique on the tape of a run whose events were deleted.
        self.incarnation = (self.first_segment << 32) | secrets.randbits(32)
        if self._is_remote:
            threading.Thread(target=self._keep_flushing, name="events", daemon=True).start()

    def record(self, event: str, **fields: Any) -> None:
        """Records one event. A non-finite number is written as null, since JSON has none."""
        self.record_all([(event, fields)])

    def record_all(self, events: Iterable[tuple[str, dict[str, Any]]]) -> list[bytes]:
        """Records the events in one write, and returns their lines. It raises if too much could not be written."""
        with self._recording:
            lines = [_line(self._clock(), event, fields) for event, fields in events]
            self._unwritten += b"".join(lines)
        if not self._is_remote:
            self.flush()
        if self._failure and len(self._unwritten) > _MAX_UNWRITTEN_BYTES:
            raise self._failure
        return lines

    @property
    def unwritten_lines(self) -> int:
        with self._recording:
            return self._unwritten.count(b"\n")

    def flush(self) -> None:
        """Writes the lines that are waiting. If the store fails, they keep waiting, and nothing is raised."""
        limit = REMOTE_SEGMENT_BYTES if self._is_remote else SEGMENT_BYTES
        with self._flushing:
            try:
                while batch := self._whole_lines(limit):
                    if self._segment_size >= limit:
                        self._begin_segment()
                    self._segment.extend(self._segment_size, batch)
                    self._segment_size += len(batch)
                    with self._recording:
                        del self._unwritten[: len(batch)]
                    if len(batch) < limit:
                        break
                self._failure = None
            except StorageError as error:
                self._failure = error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self.flush()

    def _whole_lines(self, size: int) -> bytes:
        """Returns the first unwritten lines: just over `size` bytes of them, or all if there are no more."""
        with self._recording:
            newline = self._unwritten.find(b"\n", size)
            end = len(self._unwritten) if newline == -1 else newline + 1
            return bytes(self._unwritten[:end])

    def _begin_segment(self) -> None:
        header = _line(self._clock(), "segment", {"format": VERSIONS["events"]})
        # Another process of the same name may have taken a number meanwhile.
        self._segment = next(segment for segment in self._next_segments if segment.create(header))
        self._segment_size = len(header)

    def _keep_flushing(self) -> None:
        while not self._ended.wait(REMOTE_DELAY_SECONDS):
            self.flush()


class EventReader:
    """Follows a run, live or ended. However long the run is, only a little of each segment is in memory."""

    def __init__(self, folder: Location | Path, offsets: Mapping[str, int] | None = None) -> None:
        """Begins at the `offsets` that an earlier reader had reached, or else at the start."""
        self._folder = location_of(folder)
        self._tails = {name: _Tail(self._folder / name, offset) for name, offset in (offsets or {}).items()}

    @property
    def offsets(self) -> dict[str, int]:
        """The bytes read of each segment. They are right only once all that `read_new` gave has been taken."""
        return {name: tail.offset - len(tail.unfinished_line) for name, tail in self._tails.items()}

    def read_new(self, in_order_of_time: bool = True) -> Iterator[Event]:
        """Returns the events in the whole lines written since the last call. It skips damaged lines, and warns.

        Events that an error cuts off come with the next call.
        """
        streams = []
        for name, size in sorted(self._folder.entries().items()):
            if not name.endswith(".jsonl"):
                continue
            if name not in self._tails:
                self._tails[name] = _Tail(self._folder / name)
            tail = self._tails[name]
            if tail.waiting or size > tail.offset:
                streams.append(tail.up_to(size))
        if in_order_of_time:
            return heapq.merge(*streams, key=operator.itemgetter("time"))
        return itertools.chain(*streams)


class _Tail:
    """Reads one segment as it grows. `waiting` has the events that were read and have not been taken yet."""

    def __init__(self, segment: Location, offset: int = 0) -> None:
        self._segment = segment
        self.unfinished_line = b""
        self._damaged_lines = 0
        self._damaged_bytes = 0
        self.offset = offset
        self.waiting = deque[Event]()

    def up_to(self, size: int) -> Iterator[Event]:
        """Yields the new events in the segment's first `size` bytes.

        An event stays in `waiting` until the one after it is asked for, since a merge looks ahead and may be cut off.
        """
        while self.waiting or self._read(size):
            while self.waiting:
                yield self.waiting[0]
                self.waiting.popleft()
        self._warn_of_damage()

    def _warn_of_damage(self) -> None:
        lines = self._damaged_lines
        size = self._damaged_bytes
        if b"\0" in self.unfinished_line:  # a line that is merely still being written has no zeros in it
            lines += 1
            size += len(self.unfinished_line)
        if lines:
            noun = "lines" if lines > 1 else "line"
            warn(f"{self._segment} is damaged. Skipped: {lines:,} {noun} of {size:,} bytes.")

    def _read(self, size: int) -> bool:
        """Reads the next chunk, up to `size` at most, into `waiting`. Returns False if there was nothing to read."""
        # A merge opens every segment at once, and needs only the first event of those that lie ahead.
        chunk_bytes = _CHUNK_BYTES if self.offset else _FIRST_CHUNK_BYTES
        end = min(size, self.offset + chunk_bytes)
        if end <= self.offset:
            return False
        content = self._segment.read(self.offset, end)
        if not content:
            return False
        *lines, unfinished_line = (self.unfinished_line + content).split(b"\n")
        for line in lines:
            event = decode_line(line)
            if event is None:
                self._damaged_lines += 1
                self._damaged_bytes += len(line)
            elif event["event"] == "segment":
                check_version("events", event.get("format"), self._segment)
            else:
                self.waiting.append(event)
        self.offset += len(content)
        self.unfinished_line = unfinished_line
        return True


def time_of_newest_segment(folder: Location, writer: str) -> float:
    """Returns when that writer last began a segment, or zero if that is not known."""
    newest = folder / _segment_name(writer, max(_segment_numbers(folder, writer), default=0))
    beginning = newest.read(0, _FIRST_CHUNK_BYTES) or b""
    header = decode_line(beginning.partition(b"\n")[0])
    return header["time"] if header else 0.0


def _segment_name(writer: str, number: int) -> str:
    return f"{writer}.{number:06d}.jsonl"


def _segment_numbers(folder: Location, writer: str) -> list[int]:
    matches = (re.fullmatch(rf"{re.escape(writer)}\.(\d+)\.jsonl", name) for name in folder.entries())
    return [int(match[1]) for match in matches if match]


def decode_line(line: bytes) -> Event | None:
    """Returns the event in a line, or None if the line is damaged."""
    try:
        event = _DECODER.decode(verified(line))
    except ValueError:
        return None
    return event if "time" in event and "event" in event else None


def _line(when: float, event: str, fields: dict[str, Any]) -> bytes:
    return with_checksum(msgspec.json.encode({"time": when, "event": event, **fields})) + b"\n"
