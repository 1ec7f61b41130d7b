"""A sweep's directory: which run holds which point."""

import contextlib
import posixpath
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.migrations import SPEC_FORMAT, migrated
from diloco_cli.spec.run import RunSpec, flatten
from diloco_cli.store.directory import SWEEP_INDEX, RunDirectory
from diloco_cli.store.formats import read_document, write_document
from diloco_cli.store.location import Location, absolute


class Entry(msgspec.Struct):
    directory: str  # relative to the sweep's if it is inside, so that the sweep can be moved
    overrides: tuple[str, ...]
    settings: dict[str, Any]  # all of them, so that an edited config file makes new points


class _Index(msgspec.Struct):
    group: str  # in W&B
    points: list[Entry]


class SweepDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.results, self.logs = path, path / "results.csv", path / "logs"
        self._file, self._taken = Location.of(path) / SWEEP_INDEX, set[int]()
        new = {"format": SPEC_FORMAT, "group": f"{path.resolve().name}-{secrets.token_hex(2)}", "points": []}
        document: dict[str, Any] = read_document(self._file, "sweep", keep_format=True) or new
        try:
            self._index = msgspec.convert(document, _Index)
        except msgspec.ValidationError as error:
            raise InputError(f"{self._file} is damaged: {error}.") from None
        for point in self._index.points:
            point.settings = flatten(migrated(_nested(point.settings), document["format"]))

    @property
    def group(self) -> str:
        return self._index.group

    @property
    def runs(self) -> list[RunDirectory]:
        return list(map(self._run, self._index.points))

    def place(self, spec: RunSpec, overrides: list[str], directory: Callable[[int], str]) -> tuple[int, RunDirectory]:
        """The number and the run of a point: those it had before, or new ones. Equal specs are told apart by turn."""
        settings, points, taken = spec.flattened(Fact.SAME_POINT), self._index.points, self._taken
        ignored = dict.fromkeys(spec.keys_with(Fact.SAME_POINT))  # which a migration may have added
        same = (number for number, each in enumerate(points) if each.settings | ignored == settings | ignored)
        if known := [number for number in same if number not in taken]:
            taken.add(known[0])
            return known[0], self._run(points[known[0]])
        place = absolute(directory(len(points))).removeprefix(absolute(str(self.path)) + "/")
        if other := next((each for each in points if each.directory == place), None):
            raise InputError(
                f"{place} is the directory of another point ({' '.join(other.overrides)}). "
                "Put ${hydra.job.num} in hydra.sweep.subdir, or use another directory."
            )
        (run := self._run(entry := Entry(place, tuple(overrides), settings))).check_unused()
        taken.add(len(points))
        points.append(entry)
        return len(points) - 1, run

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """After an error, the points that were placed inside are forgotten."""
        points, taken = list(self._index.points), set(self._taken)
        try:
            yield
        except InputError:
            self._index.points, self._taken = points, taken
            raise

    def save(self) -> None:
        write_document(self._file, "sweep", msgspec.to_builtins(self._index))

    def _run(self, entry: Entry) -> RunDirectory:
        return RunDirectory(entry.directory if "://" in entry.directory else posixpath.join(self.path, entry.directory))


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config[section] = config.get(section, {}) | {name: value} if name else value
    return config
