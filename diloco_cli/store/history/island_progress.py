"""The state of one island, as it follows from a run's events."""

from dataclasses import dataclass, field

from diloco_cli.store.history.events import Event

_RECENT_STEPS = 50
_STEPS_IN_A_LOSS = 5  # a mean over more would lag far behind a loss that is falling
_ACTIVE = ("training", "evaluating", "waiting")
_GONE = ("lost", "left", "done")
STATES = ("starting", "standby", *_ACTIVE, *_GONE)


@dataclass
class IslandProgress:
    """What a run's events say about one island."""

    state: str = "starting"
    pids: list[int] = field(default_factory=list)
    devices: int = 0
    extra: bool = False
    straggling: str | None = None  # the cause
    faulty: str | None = None  # why it was last found to compute wrong numbers
    times_faulty: int = 0
    times_lost: int = 0
    is_retired: bool = False  # it has left on `diloco leave`, and nothing brings it back in this launch
    step: int = 0
    peak: float | None = None  # the tokens per second at the peak of its chips
    bytes_up: int = 0
    bytes_down: int = 0
    link_gbps: float | None = None
    round_trip_seconds: float | None = None
    last_sign: float = 0.0  # when it last recorded anything itself, or came to the end of its start-up
    ready: float = -1.0  # when it last took an active slot, or began to stand by
    recent: list[Event] = field(default_factory=list)  # its last steps

    @property
    def is_active(self) -> bool:
        return self.state in _ACTIVE

    @property
    def is_gone(self) -> bool:
        return self.state in _GONE

    @property
    def loss(self) -> float | None:
        return self.recent_mean("loss", _STEPS_IN_A_LOSS)

    def recent_mean(self, metric: str, steps: int = _RECENT_STEPS) -> float | None:
        """Returns the mean over the last steps, or None if there are none, or one lacks it or was not finite."""
        values = [step.get(metric) for step in self.recent[-steps:]]
        known = [value for value in values if value is not None]
        return sum(known) / len(known) if known and len(known) == len(values) else None

    @property
    def tokens_per_second(self) -> float:
        if not (self.recent and self.is_active):
            return 0.0
        first = self.recent[0]
        last = self.recent[-1]
        seconds = last["time"] - first["time"] + first["seconds"]  # a step's time is that of its end
        return sum(step["tokens"] for step in self.recent) / seconds

    def add(self, event: Event) -> None:
        """Takes an event about this island, other than a step."""
        kind = event["event"]
        match kind:
            case "traffic":
                self.bytes_up += event["bytes_up"]
                self.bytes_down += event["bytes_down"]
                self.link_gbps = event.get("gbps") or self.link_gbps
                self.round_trip_seconds = event.get("round_trip_seconds") or self.round_trip_seconds
            case "island_started":
                self.pids = event["pids"]
                self.peak = event.get("peak")
                self.last_sign = event["time"]
                if event["time"] > self.ready:  # an island's events may be stored later than the syncer's
                    self.state = "starting"
                self.straggling = None
                self.recent.clear()
            case "island_joined":
                self.state = "training"
                self.devices = event["devices"]
                self.extra = event["extra"]
                self.last_sign = self.ready = event["time"]
            case "island_standby":
                self.state = "standby"
                self.last_sign = self.ready = event["time"]
            case "straggler":
                self.straggling = None if event["action"] in ("recover", "replace") else event["cause"]
            case "faulty_island":
                self.faulty = event["reason"]
                self.times_faulty += 1
            case "island_left":
                self.state = "left"
                self.last_sign = event["time"]
            case "island_lost":
                self.state = "lost"
                self.times_lost += 1
            case "island_refused" if self.state == "starting":
                self.mark_gone("lost")
            case "waiting" | "evaluating":
                self.last_sign = event["time"]
                if self.is_active:
                    self.state = kind

    def add_step(self, event: Event) -> None:
        self.step = event["step"]
        self.last_sign = event["time"]
        if self.is_active:
            self.state = "training"
        self.recent.append(event)
        del self.recent[:-_RECENT_STEPS]

    def mark_gone(self, state: str) -> None:
        """Notes that its processes have ended. If it was gone already, it keeps the state that says how."""
        if not self.is_gone:
            self.state = state
        self.pids = []

    def carried_over(self, state: str) -> "IslandProgress":
        """Returns its progress at a new launch, in which only its running totals remain."""
        totals = "step", "bytes_up", "bytes_down", "times_faulty", "times_lost"
        return IslandProgress(state, **{total: getattr(self, total) for total in totals})
