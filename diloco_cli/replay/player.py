"""Repeats a tape in one process, with the programs that islands and the syncer use, and without a clock.

Rounds are taken in order. Before each, its islands replay their journals up to the point at which they contributed.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from diloco_cli.algorithm.fragments import FragmentState, Values
from diloco_cli.algorithm.portions import Portion
from diloco_cli.data.eval_sets import EvalLoss, EvalSample
from diloco_cli.data.order import DataOrder
from diloco_cli.island.anchors import Anchors
from diloco_cli.machine import usable_cores
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.positions import listed
from diloco_cli.replay.lookahead import FragmentVersion, Lookahead, SaveId
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.saved_model import model_hash
from diloco_cli.store.history.tape import EndEntry, EpochEntry, Incarnation, IncarnationId, RoundEntry, Tape
from diloco_cli.syncer.merger import Merger, as_values, blank_state
from diloco_cli.train.compile_cache import Compiler, compiler, once
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState


class TruncatedTape(Exception):
    """The tape lacks something that the next round rests on."""


@dataclass
class _ReplayedIsland:
    anchors: Anchors
    position: int = 0  # how many entries of its journal have been replayed


class Replay:
    """Plays the syncer and every island of a tape, keeping only the arrays that a later round needs."""

    def __init__(self, tape: Tape, order: DataOrder, initial: Callable[[str], Values] | None) -> None:
        """`initial` reads a tensor of the model that the run began from. It is None if the run began from its seed."""
        self._tape = tape
        self._order = order
        self._initial = initial
        self._lookahead = Lookahead(tape)
        self._compilers: dict[str, Compiler] = {}  # shared by the islands that have the same programs
        self._islands: dict[IncarnationId, _ReplayedIsland] = {}
        # By incarnation, position in its journal and fragment.
        self._contributions: dict[tuple[IncarnationId, int, int], memoryview] = {}
        self._saves: dict[SaveId, dict[str, Any]] = {}

        # The first island supplies the initial model, and later evaluates.
        incarnation = next(iter(tape.incarnations.values()))
        anchors = self._build(incarnation)
        self._evaluator = anchors.state
        self._layout = anchors.layout
        self._payloads = anchors.payloads
        self._blank = blank_state(self._payloads.portion, incarnation.spec)
        self._versions: dict[FragmentVersion, FragmentState] = {}
        for fragment in range(self._layout.count):
            fetch_copy = anchors.copy(fragment)
            self._versions[fragment, m.INITIAL] = self._blank._replace(values=as_values(fetch_copy()))
        self._model = [state.values for state in self._versions.values()]  # the newest values of each fragment
        self.tokens = 0

    def rounds(self) -> Iterator[tuple[RoundEntry, int]]:
        """Replays the rounds, and yields each with the checksum that its result has in this replay."""
        epoch = None
        for line in self._tape.script:
            match line:
                case RunSpec():
                    merger = Merger(self._payloads, line, usable_cores())
                case EpochEntry():
                    self._begin_epoch(line)
                    epoch = line.epoch
                case RoundEntry(revision=revision) if revision.version.epoch != epoch:
                    raise TruncatedTape(f"the start of epoch {revision.version.epoch} is missing")
                case RoundEntry():
                    yield line, self._merge(line, merger)
                case EndEntry():
                    self._model = [
                        self._use((index, revision.version)).values for index, revision in enumerate(line.model)
                    ]
                    self.tokens = line.tokens

    @property
    def parameters(self) -> int:
        return sum(self._layout.parameters)

    def model_hash(self) -> str:
        return model_hash(self._layout.by_tensor(self._model))

    def held_out_loss(self, sample: EvalSample) -> EvalLoss:
        """Evaluates the global model as it is after the rounds so far."""
        whole = self._layout.assemble(self._model)
        like = self._evaluator.programs.params
        params = {name: jax.device_put(values, like[name].sharding) for name, values in whole.items()}
        batches = self._evaluator.held_out_losses(params, sample.tokens)
        return EvalLoss.of([loss for batch in batches for loss in batch], sample)

    # The syncer

    def _begin_epoch(self, epoch: EpochEntry) -> None:
        """Sets up the model that an epoch began with.

        Its values are the newest that there were, but a shard that was lost has the momentum of the newest checkpoint.
        """
        portions = [of_shard.portion for of_shard in self._payloads.by_shard(len(epoch.momenta))]
        states = {}
        for fragment, revision in enumerate(epoch.model):
            sources = [
                self._use((fragment, versions[fragment])) if fragment in versions else self._blank
                for versions in epoch.momenta
            ]
            values = self._use((fragment, revision.version)).values
            states[fragment, revision.version] = self._with_outer_state(values, portions, sources)
        self._versions |= {key: state for key, state in states.items() if self._lookahead.versions[key] > 0}
        self._model = [state.values for state in states.values()]

    def _with_outer_state(self, values: Values, portions: list[Portion], sources: list[FragmentState]) -> FragmentState:
        """Returns a state with these values, in which each shard's portion has the momentum and error of its source."""
        state = FragmentState(values, copy.copy(sources[0].momentum), copy.copy(sources[0].error))
        for portion, source in zip(portions[1:], sources[1:], strict=True):
            for place in self._payloads.portion.places(portion):
                state.momentum[place] = source.momentum[place]
                state.error[place] = source.error[place]
        return state

    def _merge(self, round: RoundEntry, merger: Merger) -> int:
        """Replays one round, and returns the checksum of its result."""
        fragment = round.fragment
        payloads = tuple(
            self._contribution((island, origin.incarnation), origin.entries, fragment) for island, origin in round.parts
        )
        output = merger.merge(self._use((fragment, round.base)), payloads, round.weights)
        version = (fragment, round.revision.version)
        if self._lookahead.versions[version]:
            self._versions[version] = output.state
        self._model[fragment] = output.state.values
        self.tokens = round.tokens
        return output.checksum

    def _use(self, key: FragmentVersion) -> FragmentState:
        """Returns a version of a fragment, and forgets it if this was its last use."""
        if key not in self._versions:
            _, version = key
            raise TruncatedTape(f"round {version.round} of epoch {version.epoch} is missing")
        self._lookahead.versions[key] -= 1
        return self._versions[key] if self._lookahead.versions[key] > 0 else self._versions.pop(key)

    # The islands

    def _contribution(self, name: IncarnationId, entries: int, fragment: int) -> memoryview:
        """Returns what an island contributed after so many `entries` of its journal, replaying them if need be."""
        key = (name, entries, fragment)
        if key not in self._contributions:
            self._advance(name, entries)
        uses = self._lookahead.contributions[name][entries]
        uses[fragment] -= 1
        return self._contributions[key] if uses[fragment] else self._contributions.pop(key)

    def _advance(self, name: IncarnationId, end: int) -> None:
        """Replays an island's journal up to position `end`, and keeps the contributions that rounds will ask for."""
        incarnation = self._tape.incarnations.get(name)
        if incarnation is None or end > len(incarnation.journal):
            island_name, _ = name
            raise TruncatedTape(f"part of the journal of {island_name} is missing")
        if name not in self._islands:
            self._islands[name] = _ReplayedIsland(self._build(incarnation))
        island = self._islands[name]

        for entry in incarnation.journal[island.position : end]:
            if (name, island.position) not in self._lookahead.overwritten_unseen:
                self._carry_out(name, island, entry)
            island.position += 1
            for fragment in self._lookahead.contributions[name].get(island.position, ()):
                fetch_contribution = island.anchors.contribution(fragment)
                self._contributions[name, island.position, fragment] = fetch_contribution().payload

        if island.position == self._lookahead.entries[name]:  # nothing more is needed of this island
            del self._islands[name]

    def _carry_out(self, name: IncarnationId, island: _ReplayedIsland, entry: m.Entry) -> None:
        """Does to an island's model what one entry of its journal says."""
        island_name, _ = name
        train_state = island.anchors.state
        match entry:
            case m.StepTaken(runs, rate, corruption):
                rows = self._order.rows(listed((first, first + count) for first, count in runs))
                batch = np.stack([row.tokens for row in rows])
                train_state.step(lambda index: batch[index], rate, len(rows), corruption)
            case m.Applied(fragment, version, kept, is_merged):
                payload = self._use((fragment, version)).values.data.cast("B")
                island.anchors.overwrite(fragment, is_exact=True, kept=kept, is_merged=is_merged, payload=payload)
            case m.Stored(checkpoint) if self._lookahead.saves[checkpoint, island_name]:
                arrays = train_state.snapshot(with_params=True).arrays
                self._saves[checkpoint, island_name] = jax.tree.map(np.array, arrays)
            case m.Restored(m.SavedOptimizer(checkpoint, source, is_snapshot)):
                saved = self._saved((checkpoint, source))
                abstract = train_state.abstract_snapshot(is_snapshot)
                placed = {key: jax.device_put(saved[key], like.sharding) for key, like in abstract.items()}
                train_state.adopt(placed, is_own=source == island_name)
            case m.WasReset():
                island.anchors.reset()

    def _saved(self, save: SaveId) -> dict[str, Any]:
        """Returns the arrays that an island saved in a checkpoint, replaying that island up to the save if need be."""
        if save not in self._lookahead.saved_at:
            checkpoint, island_name = save
            raise TruncatedTape(f"what {island_name} saved in checkpoint {checkpoint} is missing")
        if save not in self._saves:
            saver, position = self._lookahead.saved_at[save]
            self._advance(saver, position)
        self._lookahead.saves[save] -= 1
        return self._saves[save] if self._lookahead.saves[save] else self._saves.pop(save)

    def _build(self, incarnation: Incarnation) -> Anchors:
        """Returns the anchors and model of an incarnation, as they were when it started."""
        spec = incarnation.spec.with_values("train", **incarnation.setup.train)
        shape = incarnation.setup.shape
        mesh = build_mesh(shape)
        key = repr((incarnation.setup, spec.optimizer, spec.model, spec.chaos))
        if key not in self._compilers:
            self._compilers[key] = once(compiler(spec, shape, mesh))
        train_state = TrainState(spec, shape, mesh, self._initial, self._compilers[key])
        return Anchors(spec, train_state, Hosts(shape.batch_size))
