"""The record of a run: JSON Lines, one writer per file, in numbered segments."""

import contextlib
import itertools
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from diloco_cli.errors import InputError, StorageError
from diloco_cli.store.formats import VERSIONS, check_version

Event = dict[str, Any]

SEGMENT_BYTES = 16 * 2**20


class EventWriter(contextlib.AbstractContextManager["EventWriter"]):
    """Each event reaches the operating system as it is recorded, so a killed process loses none.

    While the disk is full they wait in memory, up to a segment's worth.
    """

    def __init__(self, directory: Path, writer: str) -> None:
        self._directory = directory
        self._paths = (directory / f"{writer}.{number:06d}.jsonl" for number in itertools.count())
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._file = self._next_segment()

    def record(self, event: str, **fields: Any) -> None:
        """A non-finite number is written as null, since JSON has none."""
        with self._lock:
            if self._file.tell() >= SEGMENT_BYTES and not self._unwritten:
                self._file.close()
                self._file = self._next_segment()
            self._unwritten += _line(event, fields)
            self._flush()

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._flush()

    def _flush(self) -> None:
        try:
            del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            if len(self._unwritten) > SEGMENT_BYTES:
                raise StorageError(self._directory, error) from None

    def _next_segment(self) -> BinaryIO:
        self._unwritten += _line("segment", {"format": VERSIONS["events"]})
        try:
            self._directory.mkdir(exist_ok=True)
            while True:
                with contextlib.suppress(FileExistsError):
                    return next(self._paths).open("xb", buffering=0)
        except OSError as error:
            raise StorageError(self._directory, error) from None


class EventReader:
    """Follows a run, live or ended."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._offsets: dict[Path, int] = {}

    def read_new(self) -> list[Event]:
        """The whole lines written since the last call, in order of time."""
        events = [event for path in sorted(self._directory.glob("*.jsonl")) for event in self._read(path)]
        return sorted(events, key=lambda event: event["time"])

    def _read(self, path: Path) -> list[Event]:
        offset = self._offsets.get(path, 0)
        if path.stat().st_size == offset:
            return []
        with path.open("rb") as file:
            file.seek(offset)
            whole, newline, _unfinished = file.read().rpartition(b"\n")
        self._offsets[path] = offset + len(whole) + len(newline)
        try:
            events = msgspec.json.Decoder(Event).decode_lines(whole)
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is damaged after byte {offset}: {error}") from None
        if offset == 0 and events:
            check_version("events", events.pop(0).get("format"), path)
        return events


def _line(event: str, fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode({"time": time.time(), "event": event, **fields}) + b"\n"
