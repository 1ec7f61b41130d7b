"""The settings of the protocol, which the syncer and every island derive alike from the spec."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from diloco_cli.spec.platforms import Distant, Local
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Failure, Method, Optimizer


@dataclass(frozen=True)
class ProtocolSettings:
    method: Method
    failure: Failure
    islands: tuple[str, ...]  # those that the run starts with, standbys included
    active_slots: int  # how many of them train
    budget: int
    seq_len: int
    block_size: int
    optimizer: Optimizer
    evaluations: int
    checkpoint_seconds: float
    queue_seconds: float  # that islands may take to be scheduled, at first or again
    share_cores: bool  # the islands compete for one machine's
    shared: Mapping[str, str]

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        on_cpus = all(pool.slice.chip.platform == "cpu" for pool in spec.pools.values())
        return cls(
            method=spec.method,
            failure=spec.failure,
            islands=tuple(island.name for island in spec.islands),
            active_slots=spec.active_slots,
            budget=spec.budget,
            seq_len=spec.train.seq_len,
            block_size=spec.data.block_size,
            optimizer=spec.optimizer,
            evaluations=spec.eval.count,
            checkpoint_seconds=spec.checkpoint.every_seconds,
            queue_seconds=spec.platform.queue_seconds if isinstance(spec.platform, Distant) else 0,
            share_cores=isinstance(spec.platform, Local) and on_cpus and not spec.train.min_step_seconds,
            shared=spec.shared_settings(),
        )

    @property
    def window(self) -> int:
        """Rounds in flight at most: those of max(1, tau) steps, and never two of one fragment."""
        method = self.method
        return min(method.fragments, max(1, method.overlap) * -(-method.fragments // method.period))

    @property
    def max_unsynced_steps(self) -> int:
        return self.failure.max_unsynced_periods * self.method.period

    def fragment(self, round: int) -> int:
        return round % self.method.fragments

    def due_step(self, round: int) -> int:
        """Under a synchronous method, the step after which every island contributes to a round."""
        return -(-(round + 1) * self.method.period // self.method.fragments)
