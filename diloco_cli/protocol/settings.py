"""The settings of the protocol, which the syncer and every island derive alike from the spec."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.algorithm.lr_schedule import learning_rates
from diloco_cli.spec.run import RunSpec

REDIAL_SECONDS = 0.2  # between attempts to connect
LEAST_PING_SECONDS = 0.5  # between measurements of a link


class PayloadBounds(NamedTuple):
    """What the coordinator has to know of the sizes of payloads."""

    update_share: float  # the size of an update, as a share of the size of an exact copy
    copies_in_transit: int  # how many exact copies may be on their way over one link
    fragments_per_part: int  # how many fragments are saved together, as one part of a checkpoint

    @property
    def updates_worth_replaying(self) -> int:
        """The largest number of updates that together are smaller than an exact copy."""
        return math.ceil(1 / self.update_share) - 1


class ProtocolSettings:
    def __init__(self, spec: RunSpec) -> None:
        self.method = spec.method
        self.failure = spec.failure
        self.optimizer = spec.optimizer
        self.islands = tuple(island.name for island in spec.islands)  # those that the run starts with, and standbys
        self.active_slots = spec.active_slots  # how many of them train
        self.kept_progress = spec.kept_progress
        self.error_feedback = spec.compression.error_feedback
        self._spec = spec
        self.budget = spec.budget
        self.epoch_tokens = spec.data.epoch_tokens or math.inf  # the tokens in one pass over the data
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
        """The inner learning rate, as a function of the share of the budget that is used.

        It is built on first use, so that only islands import a plug-in's schedule.
        """
        return learning_rates(self._spec)

    @property
    def window(self) -> int:
        """The most rounds that may be in flight with the configured overlap."""
        return self.rounds_within(self.method.overlap_steps)

    def rounds_within(self, steps: int) -> int:
        """Returns the most rounds that may be in flight with an overlap of `steps`.

        That is at least one step's worth of rounds, but never so many that two would be of the same fragment.
        """
        rounds_per_step = ceil_div(self.method.fragments, self.method.period)
        return min(self.method.fragments, max(1, steps) * rounds_per_step)

    @property
    def max_unsynced_steps(self) -> int:
        """The most steps that an island may take without receiving an update."""
        return self.failure.max_unsynced_periods * self.method.period

    def fragment(self, round: int) -> int:
        """Returns the fragment that a round merges."""
        return round % self.method.fragments

    def due_step(self, round: int) -> int:
        """Returns the step after which every island contributes to a round, under a synchronous method."""
        return ceil_div((round + 1) * self.method.period, self.method.fragments)

    def landing_step(self, round: int) -> int:
        """Returns the step after which every island applies a round's update, under a synchronous method."""
        return self.due_step(round) + self.method.overlap_steps
