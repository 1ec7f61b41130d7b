"""A sweep's directory: which run holds which point."""

import contextlib
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.migrations import FORMER_DEFAULTS, SPEC_FORMAT, migrated
from diloco_cli.spec.run import RunSpec, flatten, leaves
from diloco_cli.store.directory import SWEEP_INDEX, RunDirectory
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import absolute, is_url
from diloco_cli.store.paths import location_of
from diloco_cli.store.personal import environment


class Entry(msgspec.Struct):
    directory: str  # relative to the sweep's if it is inside, so that the sweep can be moved
    overrides: tuple[str, ...]
    settings: dict[str, Any]  # all of them, so that an edited config file makes new points
    outdated: tuple[str, ...] = ()  # keys that an earlier version lacked or had another default for
    superseded: bool = False  # its run no longer shows what these settings give, so they have a new point


class _Index(msgspec.Struct):
    group: str  # in W&B
    points: list[Entry]


class SweepDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.csv"
        self.logs = path / "logs"
        self._file = location_of(path) / SWEEP_INDEX
        self._taken = set[int]()
        new = {"format": SPEC_FORMAT, "group": f"{path.resolve().name}-{secrets.token_hex(2)}", "points": []}
        document: dict[str, Any] = read_document(self._file, "sweep", keep_format=True) or new
        try:
            self._index = msgspec.convert(document, _Index)
        except msgspec.ValidationError as error:
            raise InputError(f"{self._file} is damaged: {error}.") from None
        for point in self._index.points:
            _bring_up_to_date(point, document["format"])

    @property
    def group(self) -> str:
        return self._index.group

    @property
    def runs(self) -> list[RunDirectory]:
        return list(map(self._run, self._index.points))

    def supersede(self, number: int) -> None:
        """From now on `place` passes over that point. Its run stays where it is."""
        self._index.points[number] = msgspec.structs.replace(self._index.points[number], superseded=True)

    def place(
        self, spec: RunSpec, overrides: list[str], named: Collection[str], directory: Callable[[int], str]
    ) -> tuple[int, RunDirectory]:
        """The number and the run of a point: those it had before, or new ones. Equal specs are told apart by turn.

        A default that has changed makes no new point. The keys that the command has `named` are no defaults.
        """
        settings = spec.flattened(Fact.SAME_POINT)
        points = self._index.points
        taken = self._taken
        _hide_environment(settings)
        anywhere = list(spec.keys_with(Fact.SAME_POINT))
        chosen = tuple(f"{key}." for key in named if "." in key)

        def is_same(entry: Entry) -> bool:
            ignored = dict.fromkeys(anywhere + [key for key in entry.outdated if not f"{key}.".startswith(chosen)])
            return not entry.superseded and leaves(entry.settings) | ignored == leaves(settings) | ignored

        known = [number for number, each in enumerate(points) if is_same(each) and number not in taken]
        if known:
            taken.add(known[0])
            return known[0], self._run(points[known[0]])
        place = absolute(directory(len(points))).removeprefix(absolute(str(self.path)) + "/")
        other = next((each for each in points if each.directory == place), None)
        if other:
            raise InputError(
                f"{place} is the directory of another point ({' '.join(other.overrides)}). "
                "Put ${hydra.job.num} in hydra.sweep.subdir, or use another directory."
            )
        entry = Entry(place, tuple(overrides), settings)
        run = self._run(entry)
        run.check_unused()
        taken.add(len(points))
        points.append(entry)
        return len(points) - 1, run

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """After an error, the points that were placed inside are forgotten."""
        points = list(self._index.points)
        taken = set(self._taken)
        try:
            yield
        except InputError:
            self._index.points = points
            self._taken = taken
            raise

    def save(self) -> None:
        write_document(self._file, "sweep", msgspec.to_builtins(self._index))

    def _run(self, entry: Entry) -> RunDirectory:
        return RunDirectory(entry.directory if is_url(entry.directory) else posixpath.join(self.path, entry.directory))


def _hide_environment(settings: dict[str, Any]) -> None:
    if "platform.env" in settings:
        settings["platform.env"] = environment.digests(settings["platform.env"])


def _bring_up_to_date(point: Entry, stored_format: int) -> None:
    if stored_format < 3:
        _hide_environment(point.settings)
    stored = leaves(point.settings)
    point.settings = flatten(migrated(_nested(point.settings), stored_format))
    former = [key for until, key, value in FORMER_DEFAULTS if stored_format < until and stored.get(key) == value]
    point.outdated += (*sorted(leaves(point.settings).keys() - stored.keys()), *former)


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config[section] = config.get(section, {}) | {name: value} if name else value
    return config
