"""A digest is what follows from a run's events up to some point. With one, a reader need only read the rest."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from diloco_cli.errors import StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.formats import VERSIONS, read_if_intact, write_document
from diloco_cli.store.history.events import Event, EventReader
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.history.timeline import Timeline

EVENTS_PER_DIGEST = 20_000  # so many take a fraction of a second to read

State = TypeVar("State")


class DigestedEvents(Generic[State]):
    """A state that follows from a run's events, and starts from the stored digest if there is a usable one.

    The caller adds each new event to `state`. Any reader may write the digest, since all would write the same.
    """

    def __init__(self, run: RunDirectory, name: str, fresh: State) -> None:
        self._file = run.digests / f"{name}.json"
        self.state = fresh
        self._undigested = 0
        offsets: dict[str, int] = {}
        digest = read_if_intact(self._file, "digest", keep_format=True)
        if digest and digest["format"] == VERSIONS["digest"]:
            sizes = run.events.entries()
            are_events_still_there = all(
                sizes.get(segment, 0) >= offset for segment, offset in digest["offsets"].items()
            )
            if are_events_still_there:
                self.state = msgspec.convert(digest["state"], type(fresh))
                offsets = digest["offsets"]
        self._reader = EventReader(run.events, offsets)

    def read_new(self) -> Iterator[Event]:
        """Yields the events that `state` lacks. Afterwards it writes the digest, if enough events have come."""
        for event in self._reader.read_new():
            self._undigested += 1
            yield event
        if self._undigested >= EVENTS_PER_DIGEST:
            fields = {"offsets": self._reader.offsets, "state": msgspec.to_builtins(self.state)}
            self._undigested = 0
            with contextlib.suppress(StorageError):  # the run may be someone else's
                write_document(self._file, "digest", fields)


class RunFollower(DigestedEvents[Timeline]):
    """Keeps a run's progress and timeline up to date."""

    def __init__(self, run: RunDirectory, spec: RunSpec, catches_up: bool = True) -> None:
        """Begins with all that the run has recorded so far. Without `catches_up`, it begins at the digest."""
        super().__init__(run, "progress", Timeline.of(spec))
        self.timeline = self.state
        self.progress = self.state.progress
        self.progress.budget = spec.budget  # a resume may have changed it since the digest was written
        if catches_up:
            self.catch_up()

    def follow(self) -> Iterator[Event]:
        """Yields each new event, once it has been added to the timeline."""
        for event in self.read_new():
            self.timeline.add(event)
            yield event

    def catch_up(self) -> None:
        for event in self.read_new():
            self.timeline.add(event)


def read_progress(run: RunDirectory, spec: RunSpec) -> Progress:
    return RunFollower(run, spec).progress
