"""What is simulated, and what comes of it."""

import math
from dataclasses import dataclass

import msgspec

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.transport.sizes import Sizes


@dataclass(frozen=True)
class IslandHardware:
    """The hardware of one island."""

    island: IslandSpec
    chips: float
    slices: int
    step_seconds: float
    step_tokens: int
    link: str  # shared by the islands that name it
    bytes_per_second: float  # the rate of that link, each way
    stream_bytes_per_second: float  # the most that its data streams can move, given its round trip
    round_trip: float
    copy_seconds: float  # the time to download the whole model, while rounds go on
    replay_share: float = math.inf  # seconds of replaying updates for each second that it was away

    def catch_up_seconds(self, away_seconds: float, is_in_place: bool) -> float:
        """Returns how long a restarted island takes to get the model. On the same hosts, it may replay updates."""
        if is_in_place and away_seconds:
            return min(self.copy_seconds, self.replay_share * away_seconds)
        return self.copy_seconds


@dataclass(frozen=True)
class Scenario:
    """A run's spec, with the hardware and the times that the planner has estimated for it."""

    spec: RunSpec
    units: tuple[IslandHardware, ...]  # the active slots, then the standbys
    sizes: Sizes
    merge_seconds: float
    round_seconds: float  # the least time between two rounds that the links and the syncer can carry
    exposed_seconds: float  # the time for which each step waits for the network
    restart_seconds: float
    restart_in_place_seconds: float
    reconfigure_seconds: float

    @property
    def active(self) -> tuple[IslandHardware, ...]:
        """The hardware of the islands that train from the start, without the standbys."""
        return self.units[: self.spec.active_slots]

    @property
    def restarts(self) -> bool:
        """Whether an incident restarts an island, which loses its unmerged work, rather than only pausing it."""
        return self.spec.simulate.recovery == "restart"

    @property
    def horizon(self) -> float | None:
        """The seconds to simulate, or None to simulate until the budget is used."""
        hours = self.spec.simulate.hours
        return hours and 3600 * hours


class Outcome(msgspec.Struct, frozen=True):
    """The totals of one simulation."""

    goodput: float
    uptime: float  # share of the time in which some island steps
    islands_per_round: float | None
    bytes_up: int
    bytes_down: int
    interruptions: int
    seconds: float  # the time that was simulated
    seconds_to_finish: float | None  # extrapolated from the simulated time; None if the run fails
    failure: str | None = None
    kept_share: float | None = None  # only the protocol's level of detail knows it


class SimulationResult(Outcome, frozen=True, kw_only=True):
    """The result of `diloco simulate`: the run's outcome, and those of data-parallel training on the same chips."""

    chips: int
    islands: int
    detail: str
    elastic_data_parallel: Outcome
    data_parallel: Outcome
    tape: str | None  # the directory that holds the tape, if one was written
