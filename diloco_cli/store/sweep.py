"""A sweep's directory: which run holds which point."""

import contextlib
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.spec.dotted_keys import flatten, leaves
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.migrations import FORMER_DEFAULTS, SPEC_FORMAT, migrated
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import SWEEP_INDEX, RunDirectory
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import absolute, is_url
from diloco_cli.store.paths import location_of
from diloco_cli.store.personal import environment


class Entry(msgspec.Struct):
    """One point of a sweep, as the index stores it."""

    directory: str  # relative to the sweep's if it is inside, so that the sweep can be moved
    overrides: tuple[str, ...]
    settings: dict[str, Any]  # all the settings, so that an edited config file makes new points
    outdated: tuple[str, ...] = ()  # keys that an earlier version lacked or had another default for
    superseded: bool = False  # its run no longer shows what these settings give, so they have a new point


class _Index(msgspec.Struct):
    group: str  # in W&B
    points: list[Entry]


class SweepDirectory:
    """The index of a sweep's points. Changes to it stay in memory until `save` is called."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.csv"
        self.logs = path / "logs"
        self._file = location_of(path) / SWEEP_INDEX
        self._taken = set[int]()  # the numbers of the points that `place` has given out
        empty_index = {"format": SPEC_FORMAT, "group": f"{path.resolve().name}-{secrets.token_hex(2)}", "points": []}
        document: dict[str, Any] = read_document(self._file, "sweep", keep_format=True) or empty_index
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
        """Makes `place` pass over that point from here on. The point's run stays where it is."""
        self._index.points[number] = msgspec.structs.replace(self._index.points[number], superseded=True)

    def place(
        self, spec: RunSpec, overrides: list[str], named: Collection[str], directory: Callable[[int], str]
    ) -> tuple[int, RunDirectory]:
        """Returns the number and the run of the spec's point: those that it had before, or else new ones.

        Equal specs get one point each, in turn. A default that has changed makes no new point, but a key that the
        command has `named` is not a default. `directory` gives the directory of a new point from its number.
        """
        settings = spec.flattened(Fact.SAME_POINT)
        _hide_environment(settings)
        free_keys = list(spec.keys_with(Fact.SAME_POINT))
        for number, entry in enumerate(self._index.points):
            if number not in self._taken and _is_same_point(entry, settings, free_keys, named):
                self._taken.add(number)
                return number, self._run(entry)
        return self._add_point(settings, overrides, directory)

    def _add_point(
        self, settings: dict[str, Any], overrides: list[str], directory: Callable[[int], str]
    ) -> tuple[int, RunDirectory]:
        points = self._index.points
        number = len(points)
        folder = absolute(directory(number)).removeprefix(absolute(str(self.path)) + "/")
        occupant = next((point for point in points if point.directory == folder), None)
        if occupant:
            raise InputError(
                f"{folder} is the directory of another point ({' '.join(occupant.overrides)}). "
                "Put ${hydra.job.num} in hydra.sweep.subdir, or use another directory."
            )

        entry = Entry(folder, tuple(overrides), settings)
        run = self._run(entry)
        run.check_unused()
        self._taken.add(number)
        points.append(entry)
        return number, run

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Forgets the points that were placed inside the block, if the block raises an InputError."""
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


def _is_same_point(entry: Entry, settings: dict[str, Any], free_keys: list[str], named: Collection[str]) -> bool:
    """Says whether the entry has these settings, but for `free_keys` and its outdated keys that are not `named`."""
    if entry.superseded:
        return False
    # Naming a group names its option, and none of the option's other keys.
    named_prefixes = tuple(f"{key}." if "." in key else f"{key}.name." for key in named)
    outdated_defaults = [key for key in entry.outdated if not f"{key}.".startswith(named_prefixes)]
    ignored = dict.fromkeys(free_keys + outdated_defaults)  # on both sides, these keys become None
    return (leaves(entry.settings) | ignored) == (leaves(settings) | ignored)


def _hide_environment(settings: dict[str, Any]) -> None:
    """Replaces the values of platform.env, which may be secrets, with their digests."""
    if "platform.env" in settings:
        settings["platform.env"] = environment.digests(settings["platform.env"])


def _bring_up_to_date(point: Entry, stored_format: int) -> None:
    """Migrates a point's settings, and notes the keys that were added, or given another default, since then."""
    if stored_format < 3:
        _hide_environment(point.settings)
    stored = leaves(point.settings)
    point.settings = flatten(migrated(_nested(point.settings), stored_format))
    added_keys = sorted(leaves(point.settings).keys() - stored.keys())
    keys_at_former_default = [
        key for until_format, key, value in FORMER_DEFAULTS if stored_format < until_format and stored.get(key) == value
    ]
    point.outdated += (*added_keys, *keys_at_former_default)


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Turns keys of the form `section.name` back into sections."""
    config: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if name:
            config[section] = config.get(section, {}) | {name: value}
        else:
            config[section] = value
    return config
