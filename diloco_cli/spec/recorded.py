"""What a launch finds out and records for the run's processes. None of it is a setting, and no override can set it.

Each record is a base class of the section in which `spec.yaml` stores it.
"""

from collections.abc import Iterator
from typing import Annotated

from diloco_cli.spec.keys import Added, Count, Fact, Natural, NonNegative, Not, Section, Share, Variable

BYTE_VOCABULARY = 257  # every byte, and the token that starts a document
EvalSets = tuple[tuple[str, Count], ...]  # in the order of the held-out sample: each set's name and its sequences


class Record(Section):
    """Marks keys as recorded. Only the fields of its direct subclasses count."""


class Parent(Section):
    """The checkpoint that a branch began from."""

    dir: str
    id: str | None  # its wandb.id, which tells it from a later run in the same place
    checkpoint: str
    tokens: Natural


class LaunchRecord(Record):
    parent: Annotated[Parent | None, Fact.NOT_REPORTED, Added(3, old_value=None)] = None
    shrunk: tuple[str, ...] = ()  # what a rehearsal has changed
    # The folders of the user's configs, where the modules of plug-ins are looked for last.
    plugin_paths: Annotated[
        tuple[str, ...], Fact.PER_ISLAND, Fact.NOT_TAPED, Fact.SAME_POINT, Fact.NOT_REPORTED, Added(2, ())
    ] = ()


class SourceRecord(Record):
    """The facts about `init.source` that `sample` and `export` need."""

    stop_tokens: tuple[Natural, ...] = ()
    context: Natural = 0
    opens_prompts: Annotated[bool, Added(2, old_value=True)] = True
    # The quantized formats over which the source, or a model that it comes from, was tuned.
    tuned_over: Annotated[tuple[str, ...], Fact.NOT_REPORTED, Added(3, old_value=())] = ()
    # Each name on the Hugging Face hub that it was read from, with its commit.
    commits: Annotated[tuple[tuple[str, str], ...], Fact.NOT_REPORTED, Fact.SAME_POINT, Added(3, old_value=())] = ()
    # With an adapter, this is the checksum of the frozen weights.
    checksum: Annotated[str | None, Fact.FIXED, Fact.SHARED, Fact.NOT_REPORTED, Added(2, old_value=None)] = None


class DataStart(Section):
    """Where a branch that has changed its data takes up each source. The last two have an entry for each source."""

    position: Natural  # its first in the order of sequences
    sequences: Natural  # of its budget, which its parent had used
    taken: tuple[Natural, ...]  # how many of the source's sequences its parent had taken
    shuffles: tuple[Natural, ...]  # what the source's shuffle adds to the seed


class DataRecord(Record):
    """Lets islands find the prepared tokens, and notice if they differ."""

    prepared: Annotated[tuple[str, ...], Fact.NOT_REPORTED] = ()
    eval_prepared: Annotated[tuple[str, ...], Fact.NOT_REPORTED, Added(2, ())] = ()
    eval_sets: Annotated[EvalSets, Fact.NOT_REPORTED, Added(2, ())] = ()
    fingerprint: Annotated[str | None, Fact.FIXED, Fact.SHARED, Fact.NOT_REPORTED] = None
    start_token: Annotated[Natural, Not(Fact.NOT_COMPILED), Fact.NOT_REPORTED] = BYTE_VOCABULARY - 1
    is_packed: Annotated[bool, Not(Fact.NOT_COMPILED), Fact.NOT_REPORTED, Added(2, False)] = False  # conversations
    epoch_tokens: Annotated[Count | None, Fact.NOT_REPORTED, Fact.NOT_TAPED, Added(2, None)] = None
    start: Annotated[DataStart | None, Fact.NOT_REPORTED, Added(3, None)] = None
    has_held_out_copies: Annotated[bool, Fact.NOT_REPORTED, Fact.NOT_TAPED, Added(3, False)] = False
    # The version of the rules by which text becomes tokens. A run goes on with those that it began with.
    encoder_version: Annotated[Count, Fact.NOT_REPORTED, Fact.NOT_TAPED, Fact.SAME_POINT, Added(3, old_value=1)] = 2

    @property
    def segment_token(self) -> int | None:
        """The token that attention does not look back past. Packed conversations carry marks instead."""
        return None if self.is_packed else self.start_token


class AdapterRecord(Record):
    # The tokens of the conversations that the base never learned. Their rows are trained beside the adapter.
    new_tokens: Annotated[tuple[Natural, ...], Fact.NOT_REPORTED, Fact.SAME_POINT, Added(3, old_value=())] = ()


class Continuation(Section):
    """The state of the learning rate when a resume changed the budget or the schedule. It goes on from there."""

    tokens: Count
    lr_share: NonNegative
    position: Share  # how much of the schedule had gone by


class ScheduleRecord(Record):
    continuation: Annotated[Continuation | None, Fact.NOT_COMPILED, Added(3, old_value=None)] = None


class WithheldEnvironment(Record):
    # A stored spec has only the names of `platform.env`, since the values may be secrets.
    withheld_env: Annotated[tuple[Variable, ...], Fact.SAME_POINT, Added(3, old_value=())] = ()


def is_recorded(section: type[Section], key: str) -> bool:
    """Returns whether a key of that kind of section is recorded, and so is no setting."""
    return any(issubclass(section, record) and key in record.model_fields for record in Record.__subclasses__())


def recorded_keys(spec: Section) -> Iterator[str]:
    """Yields the dotted name of each recorded key that the spec has."""
    for name, section in spec:
        for record in Record.__subclasses__():
            if isinstance(section, record):
                yield from (f"{name}.{key}" for key in record.model_fields)
