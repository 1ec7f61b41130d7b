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
    bytes_per_second: float  # of that link, each way
    stream_bytes_per_second: float  # that its data streams can move at its round trip
    round_trip: float
    copy_seconds: float  # for the whole model, beside the rounds
    replay_share: float = math.inf  # seconds of replaying updates for each second that it was away

    def catch_up_seconds(self, away_seconds: float, is_in_place: bool) -> float:
        return (
            min(self.copy_seconds, self.replay_share * away_seconds)
            if is_in_place and away_seconds
            else self.copy_seconds
        )


@dataclass(frozen=True)
class Scenario:
    spec: RunSpec
    units: tuple[IslandHardware, ...]  # the active slots, then the standbys
    sizes: Sizes
    merge_seconds: float
    round_seconds: float  # the least time between two rounds that the links and the syncer can carry
    exposed_seconds: float  # that each step waits for the network
    restart_seconds: float
    restart_in_place_seconds: float
    reconfigure_seconds: float

    @property
    def active(self) -> tuple[IslandHardware, ...]:
        return self.units[: self.spec.active_slots]

    @property
    def restarts(self) -> bool:
        return self.spec.simulate.recovery == "restart"

    @property
    def horizon(self) -> float | None:
        hours = self.spec.simulate.hours
        return hours and 3600 * hours


class Outcome(msgspec.Struct, frozen=True):
    goodput: float
    uptime: float  # share of the time in which some island steps
    islands_per_round: float | None
    bytes_up: int
    bytes_down: int
    interruptions: int
    seconds: float  # that were simulated
    seconds_to_finish: float | None  # at the rate of those; None if the run fails
    failure: str | None = None
    kept_share: float | None = None  # only the protocol's level of detail knows it


class SimulationResult(Outcome, frozen=True, kw_only=True):
    chips: int
    islands: int
    detail: str
    elastic_data_parallel: Outcome
    data_parallel: Outcome
    tape: str | None  # the directory that holds it
