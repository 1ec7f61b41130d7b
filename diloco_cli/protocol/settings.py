"""The settings of the protocol, which the syncer and every island derive alike from the spec."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from diloco_cli.algorithm.lr_schedule import learning_rates
from diloco_cli.spec.run import RunSpec


class PayloadBounds(NamedTuple):
    """What the coordinator has to know of the sizes of payloads."""

    update_share: float  # an update's size, in exact copies
    copies_in_transit: int  # on one link
    fragments_per_part: int  # of a checkpoint

    @property
    def updates_worth_replaying(self) -> int:
        """The most that are together smaller than an exact copy."""
        return math.ceil(1 / self.update_share) - 1


class ProtocolSettings:
    def __init__(self, spec: RunSpec) -> None:
        self.method = spec.method
        self.failure = spec.failure
        self.optimizer = spec.optimizer
        self.islands = tuple(island.name for island in spec.islands)  # that the run starts with, standbys included
        self.active_slots = spec.active_slots  # how many of them train
        self.kept_progress = spec.kept_progress
        self._spec = spec
        self.budget = spec.budget
        self.epoch_tokens = spec.data.epoch_tokens or math.inf  # of one pass over the data
        self.starts_from_seed = not spec.init.source
        self.seq_len = spec.train.seq_len
        self.block_size = spec.data.block_size
        self.evaluations = spec.eval.count
        self.checkpoint = spec.checkpoint
        # How long islands may take to be scheduled, at first or again.
        self.queue_seconds = spec.platform.queue_seconds
        on_cpus = all(pool.slice.chip.platform == "cpu" for pool in spec.pools.values())
        self.share_cores = spec.platform.starts_local_processes and on_cpus and not spec.train.min_step_seconds
        self.shared = spec.shared_settings()

    @functools.cached_property
    def learning_rate(self) -> Callable[[float], float]:
        """Only an island asks, so only there is a plug-in imported."""
        return learning_rates(self._spec)

    @property
    def window(self) -> int:
        return self.rounds_within(self.method.overlap_steps)

    def rounds_within(self, steps: int) -> int:
        """Rounds in flight at most, with that overlap: those of one step or more, and never two of one fragment."""
        method = self.method
        return min(method.fragments, max(1, steps) * -(-method.fragments // method.period))

    @property
    def max_unsynced_steps(self) -> int:
        return self.failure.max_unsynced_periods * self.method.period

    def fragment(self, round: int) -> int:
        return round % self.method.fragments

    def due_step(self, round: int) -> int:
        """Under a synchronous method, the step after which every island contributes to a round."""
        return -(-(round + 1) * self.method.period // self.method.fragments)
