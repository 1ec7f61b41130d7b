"""The tape: every decision of a run that depended on timing. It is stored as events are, in a folder of its own."""

from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.identity import Setup
from diloco_cli.spec.checks.validation import validate
from diloco_cli.spec.migrations import migrated
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import Event, EventReader, EventWriter
from diloco_cli.store.formats import VERSIONS, check_version

IncarnationId = tuple[str, int]  # an island's name, and the number of its incarnation


class EpochEntry(msgspec.Struct, frozen=True):
    """A syncer begins."""

    epoch: int
    momentum: dict[int, m.Version]  # by fragment: beside which version its checkpoint's was saved
    model: tuple[m.Revision, ...]


class RoundEntry(msgspec.Struct, frozen=True):
    fragment: int
    base: m.Version
    revision: m.Revision = msgspec.field(name="stamp")
    parts: tuple[tuple[str, m.Origin], ...]
    weights: tuple[float, ...]
    tokens: int


class EndEntry(msgspec.Struct, frozen=True):
    model: tuple[m.Revision, ...]
    tokens: int


@dataclass
class Incarnation:
    spec: RunSpec
    setup: Setup
    journal: list[m.Entry] = field(default_factory=list)  # up to its first gap


@dataclass
class Tape:
    specs: list[RunSpec] = field(default_factory=list)  # one for each syncer
    is_simulated: bool = False
    incarnations: dict[IncarnationId, Incarnation] = field(default_factory=dict)
    script: list[RunSpec | EpochEntry | RoundEntry | EndEntry] = field(default_factory=list)


def open_tape(run: RunDirectory, spec: RunSpec, is_simulated: bool = False) -> EventWriter:
    """Segments are numbered in the order in which they are begun, and so need no clock to be put in order."""
    writer = EventWriter(run.tape, "tape")
    writer.record("spec", format=VERSIONS["tape"], spec=spec.model_dump(mode="json"), simulated=is_simulated)
    return writer


def read_tape(run: RunDirectory) -> Tape:
    tape, journals = Tape(), defaultdict[IncarnationId, dict[int, m.Entry]](dict)
    try:
        for line in EventReader(run.tape).read_new(in_order_of_time=False):
            _add(tape, journals, line, run)
    except (msgspec.ValidationError, msgspec.DecodeError, KeyError, IndexError) as error:
        raise InputError(f"{run.tape} is damaged: {error!r}.") from None
    if not any(isinstance(each, EpochEntry) for each in tape.script):
        raise InputError(f"{run.tape} holds no tape. A run records one once its syncer has begun to train.")
    for name, incarnation in tape.incarnations.items():
        while len(incarnation.journal) in journals[name]:
            incarnation.journal.append(journals[name][len(incarnation.journal)])
    return tape


def _add(tape: Tape, journals: dict[IncarnationId, dict[int, m.Entry]], line: Event, run: RunDirectory) -> None:
    match line["event"]:
        case "spec":
            stored_format = check_version("tape", line["format"], run.tape)
            tape.specs.append(validate(migrated(line["spec"], stored_format), needed=()))
            tape.script.append(tape.specs[-1])
            tape.is_simulated = line["simulated"]
        case "life":
            incarnation = Incarnation(tape.specs[-1], msgspec.json.decode(line["setup"], type=Setup))
            tape.incarnations.setdefault((line["island"], line["life"]), incarnation)
        case "journal":
            entries = msgspec.convert(line["entries"], list[m.Entry])
            journals[line["island"], line["life"]] |= dict(enumerate(entries, line["first"]))
        case "epoch":
            tape.script.append(msgspec.convert(line, EpochEntry, str_keys=True))
        case "round":
            tape.script.append(msgspec.convert(line, RoundEntry))
        case "end":
            tape.script.append(msgspec.convert(line, EndEntry))
