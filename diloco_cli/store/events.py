"""The record of a run: JSON Lines, one writer per file, in numbered segments."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.store.formats import VERSIONS, check_version

Event = dict[str, Any]

SEGMENT_BYTES = 16 * 2**20


class EventWriter(contextlib.AbstractContextManager["EventWriter"]):
    """Each event reaches the operating system as it is recorded, so a killed process loses none."""

    def __init__(self, directory: Path, writer: str) -> None:
        self._paths = (directory / f"{writer}.{number:06d}.jsonl" for number in itertools.count())
        self._file = self._next_segment()

    def record(self, event: str, **fields: Any) -> None:
        """A non-finite number is written as null, since JSON has none."""
        if self._file.tell() >= SEGMENT_BYTES:
            self._file.close()
            self._file = self._next_segment()
        self._file.write(_line(event, fields))

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _next_segment(self) -> BinaryIO:
        while True:
            with contextlib.suppress(FileExistsError):
                file = next(self._paths).open("xb", buffering=0)
                file.write(_line("segment", {"format": VERSIONS["events"]}))
                return file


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
