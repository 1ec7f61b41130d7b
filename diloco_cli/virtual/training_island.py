"""A simulated island with a real model. Only a step takes virtual time."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import EvalLoss, EvalSample
from diloco_cli.data.order import DataOrder
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.island.anchors import Anchors
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant import tasks
from diloco_cli.protocol.participant.participant import Step
from diloco_cli.protocol.state import IslandSnapshot
from diloco_cli.simulate.island import SimulatedIsland, StepOutcome
from diloco_cli.simulate.syncer import Note
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.verification import verify_folder
from diloco_cli.store.directory import RunDirectory
from diloco_cli.train.compile_cache import compiler, once
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState
from diloco_cli.weights.initial import InitialModel


class SharedParts:
    """What all islands share: data, checkpoints, threads, and for each shape its programs and first weights."""

    def __init__(self, run: RunDirectory, spec: RunSpec) -> None:
        self._run = run
        self._spec = spec
        self.checkpoints = Checkpoints(run.checkpoints)
        self.order = DataOrder(Corpus(spec.data, spec.train.seq_len), spec.seed)
        self.held_out = EvalSample(run.read_held_out(), spec.data.eval_sets)
        self.starting_state = functools.cache(self._starting_state)
        # Steps run beside the protocol's work. A small one does not fill a CPU, and an accelerator's memory is scarce.
        self.step_threads = ThreadPoolExecutor(2 if jax.default_backend() == "cpu" else 1, "step")

    def _starting_state(self, shape: Shape) -> TrainState:
        spec = self._spec
        mesh = build_mesh(shape)
        initial = InitialModel(self._run.initial_model, self._spec)
        read = initial.read if spec.init.source and initial.is_staged else None
        return TrainState(spec, shape, mesh, read, once(compiler(spec, shape, mesh)))


class TrainingIsland(SimulatedIsland):
    def __init__(self, shared: SharedParts, record: Note, *parts: Any) -> None:
        self._shared = shared
        self._checkpoints = shared.checkpoints
        self._record = record
        self._sent: dict[int, m.Contribution] = {}  # by fragment, for a snapshot
        super().__init__(*parts)

    def _build_model(self) -> list[int]:
        self._state = self._shared.starting_state(self._shape).replica()
        self._anchors = Anchors(self._spec, self._state, Hosts(self._shape.batch_size))
        return list(map(self._anchors.checksum, range(self._anchors.layout.count)))

    def _inherit(self, predecessor: "TrainingIsland") -> tuple[m.Revision | None, ...]:
        self._inherited = {
            index: predecessor._anchors.copy(index) for index in range(len(predecessor.protocol.anchors))
        }
        return super()._inherit(predecessor)

    def _start(self, step: Step) -> StepOutcome:
        batch = np.stack([row.tokens for row in self._shared.order.rows(step.positions)])
        arguments = batch.__getitem__, step.rate, len(batch), step.corruption
        stepping = self._shared.step_threads.submit(self._state.step, *arguments)
        outcome = super()._start(step)
        blocks = sorted({position // self._spec.data.block_size for position in step.positions})
        return lambda: outcome() | {"lr": step.rate, "blocks": blocks} | stepping.result()

    def _do(self, task: tasks.Task) -> None:
        anchors = self._anchors
        name = self.hardware.island.name
        match task:
            case m.Contribution(round, steps=steps) if steps:
                fragment = anchors.layout.fragment_of(round)
                task = self._sent[fragment] = replace(task, **anchors.contribution(fragment)()._asdict())
            case m.Copy(fragment):
                task = replace(task, payload=anchors.copy(fragment)())
            case tasks.Overwrite(fragment, payload, is_exact, revision, kept, is_merged):
                if anchors.overwrite(fragment, is_exact, kept, is_merged, payload=payload)() != revision.checksum:
                    self._carry_out(self.protocol.invalidate(fragment))
            case m.Reload(fragment, revision):
                self._do(tasks.Overwrite(fragment, self._inherited.pop(fragment)(), True, revision, kept=0))
            case tasks.Store(checkpoint, snapshot):
                task = m.Saved(checkpoint, self._store(checkpoint, snapshot))
            case tasks.Restore(m.SavedOptimizer() as saved):
                task = task if self._restore(saved) else tasks.Restore(None)
            case m.Evaluate(ticket):
                batches = self._state.held_out_losses(anchors.global_model(), self._shared.held_out.tokens)
                task = m.Evaluated(ticket, *EvalLoss.of([x for each in batches for x in each], self._shared.held_out))
            case m.Reset():
                anchors.reset()
                self._record("island_reset", {"island": name})
        super()._do(task)

    def _store(self, checkpoint: str, snapshot: IslandSnapshot | None) -> str | None:
        """Returns what went wrong."""
        name = self.hardware.island.name
        copy = self._state.snapshot(with_params=snapshot is not None)
        try:
            copy.save(self._checkpoints, checkpoint, name)
            if snapshot:
                whole = (
                    h if h.payload or not h.steps else self._sent[self._anchors.layout.fragment_of(h.round)]
                    for h in snapshot.in_flight
                )
                self._checkpoints.save_snapshot(checkpoint, name, replace(snapshot, in_flight=tuple(whole)))
        except DilocoError as error:
            return str(error)
        return None

    def _restore(self, saved: m.SavedOptimizer) -> bool:
        """Only a snapshot cannot do with a fresh optimizer."""
        name = self.hardware.island.name
        like = self._state.abstract_snapshot(saved.is_snapshot)
        try:
            verify_folder(self._checkpoints, saved.checkpoint, saved.island)
            arrays = self._checkpoints.load(saved.checkpoint, saved.island, like)
        except InputError as error:
            if saved.is_snapshot:
                raise
            self._record("island_restored", {"island": name, "moments": None, "reason": str(error)})
            return False
        self._state.adopt(dict(arrays), is_own=saved.island == name)
        self._record("island_restored", {"island": name, "moments": saved.island, "checkpoint": saved.checkpoint})
        return True

    def _snapshot_in(self, saved: m.SavedOptimizer) -> IslandSnapshot:
        return self._checkpoints.load_snapshot(saved.checkpoint, saved.island)
