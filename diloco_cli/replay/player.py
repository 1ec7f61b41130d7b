"""Repeats a tape in one process, with the programs that islands and the syncer use, and without a clock.

Rounds are taken in order. Each has its islands go on through their journals as far as they had when they contributed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from diloco_cli.algorithm.fragments import Values
from diloco_cli.data.corpus import Tokens
from diloco_cli.data.order import Order
from diloco_cli.island.anchors import Anchors
from diloco_cli.island.replica import Replica
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Merge
from diloco_cli.replay.lookahead import Needs, SaveId, VersionId
from diloco_cli.spec.hardware import usable_cores
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import FragmentState, model_hash
from diloco_cli.store.tape import End, Epoch, Life, LifeId, Round, Tape
from diloco_cli.syncer.merger import OuterOptimizer, as_values
from diloco_cli.train.compile_cache import Lower, compiler
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import Trainer


class CutShort(Exception):
    """The tape lacks something that the next round rests on."""


@dataclass
class _Island:
    trainer: Trainer
    anchors: Anchors
    position: int = 0


class Replay:
    def __init__(self, tape: Tape, order: Order, initial: Callable[[str], Values] | None) -> None:
        self._tape, self._order, self._initial, self._needs = tape, order, initial, Needs(tape)
        self._programs: dict[str, dict[str, Compiled]] = {}
        self._islands: dict[LifeId, _Island] = {}
        self._contributions: dict[tuple[LifeId, int, int], memoryview] = {}
        self._saves: dict[SaveId, dict[str, Any]] = {}
        self._evaluator, replica = self._build(next(iter(tape.lives.values())))
        self._layout, self._codec = replica.layout, replica.codec
        zeros = np.zeros(self._layout.size, np.float32)
        self._blank = FragmentState(zeros, zeros, zeros)
        self._versions: dict[VersionId, FragmentState] = {
            (fragment, m.INITIAL): self._blank._replace(values=as_values(replica.anchors.copy(fragment)()))
            for fragment in range(self._layout.count)
        }
        self._model = [state.values for state in self._versions.values()]
        self.tokens = 0

    def rounds(self) -> Iterator[tuple[Round, int]]:
        """Each with the checksum that it has now."""
        for line in self._tape.script:
            match line:
                case RunSpec():
                    outer = OuterOptimizer(self._layout, line.method, self._codec, usable_cores())
                case Epoch():
                    self._begin_epoch(line)
                case Round():
                    yield line, self._merge(line, outer)
                case End():
                    self._model = [self._use((index, stamp.version)).values for index, stamp in enumerate(line.model)]
                    self.tokens = line.tokens

    @property
    def parameters(self) -> int:
        return sum(self._layout.parameters)

    def model_hash(self) -> str:
        return model_hash({each.name: self._layout.pieces(each, self._model) for each in self._layout.tensors})

    def held_out_loss(self, sample: Tokens) -> float:
        whole, like = self._layout.assemble(self._model), self._evaluator.programs.params
        params = {name: jax.device_put(values, like[name].sharding) for name, values in whole.items()}
        return sum(sum(batch) for batch in self._evaluator.held_out_losses(params, sample)) / len(sample)

    # The syncer

    def _begin_epoch(self, epoch: Epoch) -> None:
        """A new syncer has the newest values that there are, and the momentum of the newest checkpoint."""
        states = {}
        for fragment, stamp in enumerate(epoch.model):
            saved = self._use((fragment, epoch.momentum[fragment])) if fragment in epoch.momentum else self._blank
            states[fragment, stamp.version] = saved._replace(values=self._use((fragment, stamp.version)).values)
        self._versions |= {key: state for key, state in states.items() if self._needs.versions[key] > 0}
        self._model = [state.values for state in states.values()]

    def _merge(self, round: Round, outer: OuterOptimizer) -> int:
        fragment = round.fragment
        payloads = tuple(self._contribution((name, at.life), at.entries, fragment) for name, at in round.parts)
        values, outer.momentum[fragment], outer.error[fragment] = self._use((fragment, round.base))
        result = outer.step(Merge(fragment, values.data.cast("B"), payloads, round.weights))
        state = FragmentState(as_values(result.values), outer.momentum[fragment], outer.error[fragment])
        if self._needs.versions[key := (fragment, round.stamp.version)]:
            self._versions[key] = state
        self._model[fragment], self.tokens = state.values, round.tokens
        return result.checksum

    def _use(self, version: VersionId) -> FragmentState:
        if version not in self._versions:
            raise CutShort(f"round {version[1].round} of epoch {version[1].epoch} is missing")
        self._needs.versions[version] -= 1
        return self._versions[version] if self._needs.versions[version] > 0 else self._versions.pop(version)

    # The islands

    def _contribution(self, name: LifeId, entries: int, fragment: int) -> memoryview:
        if (key := (name, entries, fragment)) not in self._contributions:
            self._advance(name, entries)
        uses = self._needs.contributions[name][entries]
        uses[fragment] -= 1
        return self._contributions[key] if uses[fragment] else self._contributions.pop(key)

    def _advance(self, name: LifeId, end: int) -> None:
        if name not in self._tape.lives or end > len(self._tape.lives[name].journal):
            raise CutShort(f"part of the journal of {name[0]} is missing")
        if name not in self._islands:
            trainer, replica = self._build(self._tape.lives[name])
            self._islands[name] = _Island(trainer, replica.anchors)
        island = self._islands[name]
        for entry in self._tape.lives[name].journal[island.position : end]:
            if (name, island.position) not in self._needs.overwritten_unseen:
                self._carry_out(name, island, entry)
            island.position += 1
            for fragment in self._needs.contributions[name].get(island.position, ()):
                self._contributions[name, island.position, fragment], _ = island.anchors.contribution(fragment)()
        if island.position == self._needs.entries[name]:
            del self._islands[name]

    def _carry_out(self, name: LifeId, island: _Island, entry: m.Entry) -> None:
        trainer = island.trainer
        match entry:
            case m.Took(runs, rate):
                rows = self._order.rows([first + offset for first, count in runs for offset in range(count)])
                trainer.step(np.stack([row.tokens for row in rows]).__getitem__, rate, len(rows))
            case m.Applied(fragment, version):
                island.anchors.overwrite(fragment, True, payload=self._use((fragment, version)).values.data.cast("B"))
            case m.Stored(checkpoint) if self._needs.saves[checkpoint, name[0]]:
                self._saves[checkpoint, name[0]] = jax.tree.map(np.array, trainer.snapshot(with_params=True)[0])
            case m.Restored(moments):
                saved, like = self._saved((moments.checkpoint, moments.island)), trainer.template(moments.is_cut)
                trainer.adopt({key: jax.device_put(saved[key].copy(), each.sharding) for key, each in like.items()})
            case m.WasReset():
                island.anchors.reset()

    def _saved(self, save: SaveId) -> dict[str, Any]:
        if save not in self._needs.saved_at:
            raise CutShort(f"what {save[1]} saved in checkpoint {save[0]} is missing")
        if save not in self._saves:
            self._advance(*self._needs.saved_at[save])
        self._needs.saves[save] -= 1
        return self._saves[save] if self._needs.saves[save] else self._saves.pop(save)

    def _build(self, life: Life) -> tuple[Trainer, Replica]:
        spec, shape = life.spec.with_values("train", **life.setup.train), life.setup.shape
        mesh = build_mesh(shape)

        def compile_once(name: str, lower: Lower) -> dict[str, Compiled]:
            if (key := repr((name, life.setup, spec.optimizer, spec.model))) not in self._programs:
                self._programs[key] = compiler(spec, shape, mesh)(name, lower)
            return self._programs[key]

        trainer = Trainer(spec, shape, mesh, self._initial, compile_once)
        return trainer, Replica(spec, trainer, Hosts(shape.batch_size))
