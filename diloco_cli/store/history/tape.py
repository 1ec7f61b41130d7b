"""The tape: every decision of a run that depended on timing. It is stored as events are, in a folder of its own."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.identity import Setup
from diloco_cli.spec.checks.validation import validate
from diloco_cli.spec.migrations import migrated
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.formats import VERSIONS, check_version
from diloco_cli.store.history.events import Event, EventReader, EventWriter, decode_line
from diloco_cli.store.personal import environment, trust

IncarnationId = tuple[str, int]  # an island's name, and the number of its incarnation
_UNNUMBERED = -1, -1  # the place of every line of format 1; those are in order as they stand
_MAX_HELD_BYTES = 2**16  # a longer line is a journal that an island has sent again, and would send once more


class EpochEntry(msgspec.Struct, frozen=True):
    """The state with which a syncer began its epoch."""

    epoch: int
    momenta: tuple[dict[int, m.Version], ...]  # by shard and fragment: the version that its momentum belongs to
    model: tuple[m.Revision, ...]


class RoundEntry(msgspec.Struct, frozen=True):
    """One merge: the contributions to it, their weights, and the revision that came of it."""

    fragment: int
    base: m.Version
    revision: m.Revision = msgspec.field(name="stamp")
    parts: tuple[tuple[str, m.Origin], ...]
    weights: tuple[float, ...]
    tokens: int


class EndEntry(msgspec.Struct, frozen=True):
    """The model and the count of tokens with which the run ended."""

    model: tuple[m.Revision, ...]
    tokens: int


@dataclass
class Incarnation:
    """One life of an island, from a start of its processes to their exit."""

    spec: RunSpec
    setup: Setup
    journal: list[m.Entry] = field(default_factory=list)  # up to its first gap


@dataclass
class Tape:
    """A tape as it was read. `script` has the syncers' entries in their order."""

    specs: list[RunSpec] = field(default_factory=list)  # one for each syncer
    is_simulated: bool = False
    incarnations: dict[IncarnationId, Incarnation] = field(default_factory=dict)
    script: list[RunSpec | EpochEntry | RoundEntry | EndEntry] = field(default_factory=list)


class TapeWriter(EventWriter):
    """Writes a syncer's lines of the tape.

    An object store gets lines seconds late. Islands hold them meanwhile, for the successor of a killed syncer.
    """

    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run.tape, "tape")
        self._count = 0
        self._handed_over: set[tuple[int, int]] = set()

    def write(self, lines: Iterable[tuple[str, dict[str, Any]]]) -> list[m.TapeLine]:
        """Numbers and records the lines, and returns those that islands should hold until they are stored."""
        stored = max(0, self._count - self.unwritten_lines)
        first = self._count
        # Segments are numbered in the order in which they are begun, and so need no clock to be put in order.
        numbered = [
            (event, {**fields, "line": (self.first_segment, number)})
            for number, (event, fields) in enumerate(lines, first)
        ]
        if not numbered:
            return []
        self._count += len(numbered)
        contents = self.record_all(numbered)

        if not self._is_remote:
            return []
        return [
            m.TapeLine(number, stored, content)
            for number, content in enumerate(contents, first)
            if len(content) < _MAX_HELD_BYTES
        ]

    def note(self, event: str, fields: dict[str, Any]) -> None:
        """Writes one line, where there are no islands to hold it."""
        self.write([(event, fields)])

    def take_over(self, held: m.TapeLine) -> None:
        """Records a line that an island has held for an earlier syncer, unless another island has handed it over."""
        line = decode_line(held.content.rstrip())
        if not line:
            return
        place = _place(line)
        if place not in self._handed_over:
            self._handed_over.add(place)
            event = line.pop("event")
            self.record(event, **line)


def open_tape(run: RunDirectory, spec: RunSpec, is_simulated: bool = False) -> TapeWriter:
    """Returns the writer for a new syncer, once its spec is on the tape."""
    fields = {
        "format": VERSIONS["tape"],
        "spec": environment.withheld(spec).model_dump(mode="json"),
        "simulated": is_simulated,
    }
    writer = TapeWriter(run)
    writer.note("spec", fields)
    writer.flush()
    return writer


def read_tape(run: RunDirectory) -> Tape:
    """Returns the run's tape without its damaged lines. A replay stops at the first round that rests on one."""
    tape = Tape()
    journals = defaultdict[IncarnationId, dict[int, m.Entry]](dict)
    lines = sorted(EventReader(run.tape).read_new(in_order_of_time=False), key=_place)
    try:
        for place, copies in itertools.groupby(lines, _place):
            # A line that was handed over may be there several times. Unnumbered lines only share their place.
            lines_at_place = list(copies)
            distinct_lines = lines_at_place if place == _UNNUMBERED else lines_at_place[:1]
            for line in distinct_lines:
                _add(tape, journals, line, run)
    except (msgspec.ValidationError, msgspec.DecodeError, KeyError, IndexError):
        raise InputError(f"{run.tape} is damaged, and lacks what a replay has to start from.") from None

    has_epoch = any(isinstance(entry, EpochEntry) for entry in tape.script)
    if not (tape.specs and tape.incarnations and has_epoch):
        raise InputError(f"{run.tape} holds no tape. A run records one once its syncer has begun to train.")

    for incarnation_id, incarnation in tape.incarnations.items():
        entries_by_index = journals[incarnation_id]
        while len(incarnation.journal) in entries_by_index:
            incarnation.journal.append(entries_by_index[len(incarnation.journal)])
    return tape


def _place(line: Event) -> tuple[int, int]:
    """Returns the line's place in the order of the tape: its writer's first segment, and its number there."""
    segment, number = line.get("line", _UNNUMBERED)
    return segment, number


def _add(tape: Tape, journals: dict[IncarnationId, dict[int, m.Entry]], line: Event, run: RunDirectory) -> None:
    """Adds a line to the tape. The entries of islands' journals go into `journals`, by their index."""
    match line["event"]:
        case "spec":
            stored_format = check_version("tape", line["format"], run.tape)
            config = migrated(line["spec"], stored_format)
            trust.require(trust.imported_code(config), run.tape)
            tape.specs.append(validate(config, needed=()))
            tape.script.append(tape.specs[-1])
            tape.is_simulated = line["simulated"]
        case "life":
            incarnation = Incarnation(tape.specs[-1], msgspec.json.decode(line["setup"], type=Setup))
            tape.incarnations.setdefault((line["island"], line["life"]), incarnation)
        case "journal":
            entries = msgspec.convert(line["entries"], list[m.Entry])
            journals[line["island"], line["life"]] |= dict(enumerate(entries, line["first"]))
        case "epoch":
            of_one_shard = {"momenta": [line["momentum"]]} if "momentum" in line else {}  # format 1
            tape.script.append(msgspec.convert(line | of_one_shard, EpochEntry, str_keys=True))
        case "round":
            tape.script.append(msgspec.convert(line, RoundEntry))
        case "end":
            tape.script.append(msgspec.convert(line, EndEntry))
