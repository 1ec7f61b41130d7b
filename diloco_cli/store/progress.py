"""The state of a run, as it follows from its events. The display, W&B and the summary all read this."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import Event, EventReader

_RECENT_STEPS = 50


@dataclass
class IslandProgress:
    devices: int
    state: str = "starting"
    step: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    kept_seconds: float = 0.0
    recent: deque[Event] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))

    @property
    def loss(self) -> float | None:
        """The mean over recent steps."""
        losses = [step["loss"] for step in self.recent]
        return sum(losses) / len(losses) if losses and None not in losses else None

    @property
    def tokens_per_second(self) -> float:
        if not self.recent or self.state in ("lost", "done"):
            return 0.0
        first, last = self.recent[0], self.recent[-1]
        return sum(step["tokens"] for step in self.recent) / (last["time"] - first["time"] + first["seconds"])


class Progress:
    def __init__(self, spec: RunSpec) -> None:
        self.budget = spec.budget
        self.islands = {island.name: IslandProgress(island.devices) for island in spec.islands}
        self.tokens = 0
        self.rounds = 0
        self.contributions = 0
        self.eval_loss: float | None = None
        self.end: Event = {}
        self._first_step: float | None = None
        self._last_step = 0.0

    def add(self, event: Event) -> None:
        match event["event"]:
            case "step":
                island = self._island(event["island"])
                island.step = event["step"]
                island.recent.append(event)
                island.state = "lost" if island.state == "lost" else "training"
                self.tokens += event["tokens"]
                self._first_step = self._first_step or event["time"] - event["seconds"]
                self._last_step = event["time"]
            case "round":
                self.rounds += 1
                self.contributions += len(event["islands"])
                for name, seconds in zip(event["islands"], event["kept_seconds"], strict=True):
                    self._island(name).kept_seconds += seconds
            case "traffic":
                self._island(event["island"]).bytes_up += event["bytes_up"]
                self._island(event["island"]).bytes_down += event["bytes_down"]
            case "island_joined":
                island = self._island(event["island"])
                island.state, island.devices = "training", event["devices"]
            case "island_lost":
                self._island(event["island"]).state = "lost"
            case "waiting" | "evaluating" as state if self._island(event["island"]).state != "lost":
                self._island(event["island"]).state = state
            case "eval":
                self.eval_loss = event["loss"]
            case "run_end":
                self.end = self.end | event
                for island in self.islands.values():
                    island.state = "lost" if island.state == "lost" else "done"

    @property
    def training_seconds(self) -> float:
        """From the first step of any island to the last."""
        return self._last_step - self._first_step if self._first_step else 0.0

    @property
    def tokens_per_second(self) -> float:
        return sum(island.tokens_per_second for island in self.islands.values())

    @property
    def bytes_up(self) -> int:
        return sum(island.bytes_up for island in self.islands.values())

    @property
    def bytes_down(self) -> int:
        return sum(island.bytes_down for island in self.islands.values())

    @property
    def islands_per_round(self) -> float:
        return self.contributions / self.rounds if self.rounds else 0.0

    @property
    def goodput(self) -> float:
        allocated = self.training_seconds * sum(island.devices for island in self.islands.values())
        kept = sum(island.kept_seconds * island.devices for island in self.islands.values())
        return min(1.0, kept / allocated) if allocated else 0.0

    def summary(self) -> dict[str, Any]:
        from_end = ("state", "reason", "parameters", "model_hash", "repeated_tokens")
        return {key: self.end.get(key) for key in from_end} | {
            "tokens": self.tokens,
            "eval_loss": self.eval_loss,
            "goodput": self.goodput,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "rounds": self.rounds,
            "islands_per_round": self.islands_per_round,
            "training_seconds": self.training_seconds,
        }

    def _island(self, name: str) -> IslandProgress:
        if name not in self.islands:
            self.islands[name] = IslandProgress(devices=0)
        return self.islands[name]


def summarize(run: RunDirectory, spec: RunSpec) -> dict[str, Any]:
    """Writes summary.json from the events of a run that has ended."""
    progress = Progress(spec)
    for event in EventReader(run.events).read_new():
        progress.add(event)
    run.write_summary(summary := progress.summary())
    return summary
