"""Repeats a tape in one process, with the programs that islands and the syncer use, and without a clock.

Rounds are taken in order. Each has its islands go on through their journals as far as they had when they contributed.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from diloco_cli.algorithm.fragments import FragmentState, Values
from diloco_cli.data.eval_sets import EvalLoss, EvalSample
from diloco_cli.data.order import DataOrder
from diloco_cli.island.anchors import Anchors
from diloco_cli.machine import usable_cores
from diloco_cli.protocol import messages as m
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
    position: int = 0


class Replay:
    def __init__(self, tape: Tape, order: DataOrder, initial: Callable[[str], Values] | None) -> None:
        self._tape = tape
        self._order = order
        self._initial = initial
        self._lookahead = Lookahead(tape)
        self._compilers: dict[str, Compiler] = {}
        self._islands: dict[IncarnationId, _ReplayedIsland] = {}
        self._contributions: dict[tuple[IncarnationId, int, int], memoryview] = {}
        self._saves: dict[SaveId, dict[str, Any]] = {}
        incarnation = next(iter(tape.incarnations.values()))
        first = self._build(incarnation)
        self._evaluator = first.state
        self._layout = first.layout
        self._payloads = first.payloads
        self._blank = blank_state(self._payloads.portion, incarnation.spec)
        self._versions: dict[FragmentVersion, FragmentState] = {
            (fragment, m.INITIAL): self._blank._replace(values=as_values(first.copy(fragment)()))
            for fragment in range(self._layout.count)
        }
        self._model = [state.values for state in self._versions.values()]
        self.tokens = 0

    def rounds(self) -> Iterator[tuple[RoundEntry, int]]:
        """Each with the checksum that it has now."""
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
        whole = self._layout.assemble(self._model)
        like = self._evaluator.programs.params
        params = {name: jax.device_put(values, like[name].sharding) for name, values in whole.items()}
        batches = self._evaluator.held_out_losses(params, sample.tokens)
        return EvalLoss.of([loss for batch in batches for loss in batch], sample)

    # The syncer

    def _begin_epoch(self, epoch: EpochEntry) -> None:
        """It has the newest values that there are. A shard that was lost has the momentum of the newest checkpoint."""
        states = {}
        whole = self._payloads.portion
        portions = [each.portion for each in self._payloads.by_shard(len(epoch.momenta))]
        for fragment, revision in enumerate(epoch.model):
            first, *others = (
                self._use((fragment, each[fragment])) if fragment in each else self._blank for each in epoch.momenta
            )
            state = FragmentState(self._use((fragment, revision.version)).values, *map(copy.copy, first[1:]))
            for portion, other in zip(portions[1:], others, strict=True):
                for place in whole.places(portion):
                    state.momentum[place] = other.momentum[place]
                    state.error[place] = other.error[place]
            states[fragment, revision.version] = state
        self._versions |= {key: state for key, state in states.items() if self._lookahead.versions[key] > 0}
        self._model = [state.values for state in states.values()]

    def _merge(self, round: RoundEntry, merger: Merger) -> int:
        fragment = round.fragment
        payloads = tuple(self._contribution((name, at.incarnation), at.entries, fragment) for name, at in round.parts)
        state, _, checksum, _ = merger.merge(self._use((fragment, round.base)), payloads, round.weights)
        if self._lookahead.versions[key := (fragment, round.revision.version)]:
            self._versions[key] = state
        self._model[fragment] = state.values
        self.tokens = round.tokens
        return checksum

    def _use(self, version: FragmentVersion) -> FragmentState:
        if version not in self._versions:
            raise TruncatedTape(f"round {version[1].round} of epoch {version[1].epoch} is missing")
        self._lookahead.versions[version] -= 1
        return self._versions[version] if self._lookahead.versions[version] > 0 else self._versions.pop(version)

    # The islands

    def _contribution(self, name: IncarnationId, entries: int, fragment: int) -> memoryview:
        key = (name, entries, fragment)
        if key not in self._contributions:
            self._advance(name, entries)
        uses = self._lookahead.contributions[name][entries]
        uses[fragment] -= 1
        return self._contributions[key] if uses[fragment] else self._contributions.pop(key)

    def _advance(self, name: IncarnationId, end: int) -> None:
        if name not in self._tape.incarnations or end > len(self._tape.incarnations[name].journal):
            raise TruncatedTape(f"part of the journal of {name[0]} is missing")
        if name not in self._islands:
            self._islands[name] = _ReplayedIsland(self._build(self._tape.incarnations[name]))
        island = self._islands[name]
        for entry in self._tape.incarnations[name].journal[island.position : end]:
            if (name, island.position) not in self._lookahead.overwritten_unseen:
                self._carry_out(name, island, entry)
            island.position += 1
            for fragment in self._lookahead.contributions[name].get(island.position, ()):
                self._contributions[name, island.position, fragment], _ = island.anchors.contribution(fragment)()
        if island.position == self._lookahead.entries[name]:
            del self._islands[name]

    def _carry_out(self, name: IncarnationId, island: _ReplayedIsland, entry: m.Entry) -> None:
        train_state = island.anchors.state
        match entry:
            case m.StepTaken(runs, rate, corruption):
                rows = self._order.rows([first + offset for first, count in runs for offset in range(count)])
                train_state.step(np.stack([row.tokens for row in rows]).__getitem__, rate, len(rows), corruption)
            case m.Applied(fragment, version, kept, is_merged):
                values = self._use((fragment, version)).values
                island.anchors.overwrite(fragment, True, kept, is_merged, payload=values.data.cast("B"))
            case m.Stored(checkpoint) if self._lookahead.saves[checkpoint, name[0]]:
                self._saves[checkpoint, name[0]] = jax.tree.map(np.array, train_state.snapshot(with_params=True).arrays)
            case m.Restored(m.SavedOptimizer(checkpoint, source, is_snapshot)):
                saved = self._saved((checkpoint, source))
                like = train_state.abstract_snapshot(is_snapshot)
                placed = {key: jax.device_put(saved[key], each.sharding) for key, each in like.items()}
                train_state.adopt(placed, is_own=source == name[0])
            case m.WasReset():
                island.anchors.reset()

    def _saved(self, save: SaveId) -> dict[str, Any]:
        if save not in self._lookahead.saved_at:
            raise TruncatedTape(f"what {save[1]} saved in checkpoint {save[0]} is missing")
        if save not in self._saves:
            self._advance(*self._lookahead.saved_at[save])
        self._lookahead.saves[save] -= 1
        return self._saves[save] if self._lookahead.saves[save] else self._saves.pop(save)

    def _build(self, incarnation: Incarnation) -> Anchors:
        spec = incarnation.spec.with_values("train", **incarnation.setup.train)
        shape = incarnation.setup.shape
        mesh = build_mesh(shape)
        key = repr((incarnation.setup, spec.optimizer, spec.model, spec.chaos))
        shared = self._compilers.get(key) or self._compilers.setdefault(key, once(compiler(spec, shape, mesh)))
        return Anchors(spec, TrainState(spec, shape, mesh, self._initial, shared), Hosts(shape.batch_size))
