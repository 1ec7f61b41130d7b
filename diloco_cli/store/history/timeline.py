"""What each island did when, and so where the time went that is not goodput."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from diloco_cli.spec.run import RunSpec
from diloco_cli.store.history.events import Event
from diloco_cli.store.history.progress import Progress

_IDLE = "evaluating", "recovering", "down"
LOSSES = "not merged", "waiting", *_IDLE
_SHOWN_AS = {"lost": "down", "left": "", "done": ""}
_STEPPING = "training", "straggling"
_NOTHING = "", 0.0
_NOTABLE_GAP = 0.2  # of a step


@dataclass
class Timeline:
    """Its clock starts at the first event, and stands still between a run's end and its resume."""

    progress: Progress
    now: float = 0.0
    _origin: float | None = None
    _states: dict[str, tuple[str, float]] = field(default_factory=dict)  # each with its start
    _last_steps: dict[str, float] = field(default_factory=dict)
    _restarts: dict[str, float] = field(default_factory=dict)  # of islands that are down: when a process is started
    _idle_devices: dict[str, int] = field(default_factory=dict)
    _has_stepped: bool = False
    _stepping: float = 0.0  # device-seconds, as are the next two
    _idle: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_IDLE, 0.0))
    _idle_since_a_step: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        return cls(Progress.of(spec))

    def on_span(self, island: str, state: str, start: float, end: float) -> None:
        """For a subclass that draws them."""

    def on_gap(self, island: str, start: float, end: float) -> None:
        """A wait between two steps that is too short for an event of its own. It lies inside a span."""

    def add(self, event: Event) -> None:
        kind = event["event"]
        name = event.get("island", "")
        if kind == "launched" or self._origin is None:
            self._origin = event["time"] - self.now
            self._has_stepped = False
            self._restarts.clear()
        now = event["time"] - self._origin
        if now > self.now:
            for state, devices in self._idle_devices.items():
                self._note_idle(state, devices * (now - self.now))
            self.now = now
        self.progress.add(event)
        if kind == "step":
            self._add_step(name, event["seconds"])
        elif kind == "process_exited" and event["restart_in"] is not None:
            self._restarts[event["process"]] = self.now + event["restart_in"]
        elif kind in ("island_joined", "island_standby"):
            self._restarts.pop(name, None)
        if kind not in ("step", "round", "traffic") or self._restarts:
            self._follow_states()

    def close(self) -> None:
        for name in self._states:
            self._enter(name, "", self.now)

    def shares(self) -> dict[str, float]:
        """Of the allocated device time: the goodput, and each of `LOSSES`."""
        allocated = self.progress.allocated
        goodput = self.progress.goodput
        seconds = {"not merged": max(0.0, self._stepping - goodput * allocated), **self._idle}
        seconds["waiting"] = max(0.0, allocated - self._stepping - sum(self._idle.values()))
        # An island that is cut off steps beside the standby that has its slot, so the parts can exceed the whole.
        total = sum(seconds.values())
        scale = (1 - goodput) / total if total else 0.0
        return {"goodput": goodput} | {loss: seconds.get(loss, 0.0) * scale for loss in LOSSES}

    def summary(self) -> dict[str, Any]:
        shares = self.shares() if self.progress.allocated else {}
        return self.progress.summary() | {
            "time_lost": {each.replace(" ", "_"): shares.get(each, 0.0) for each in LOSSES}
        }

    def _note_idle(self, state: str, device_seconds: float) -> None:
        self._idle_since_a_step[state] = self._idle_since_a_step.get(state, 0.0) + device_seconds

    def _add_step(self, name: str, seconds: float) -> None:
        while self._idle_since_a_step:
            state, idle = self._idle_since_a_step.popitem()
            self._idle[state] += idle * self._has_stepped  # as with goodput, only between a launch's steps
        self._has_stepped, began, island = True, self.now - seconds, self.progress.islands[name]
        self._stepping += seconds * island.devices
        state, since = self._states.get(name, _NOTHING)
        if state == "down" and "down" in self._idle_devices:  # it is only cut off, and this step may yet be merged
            self._idle["down"] = max(0.0, self._idle["down"] - island.devices * (self.now - max(began, since)))
        if state not in _STEPPING:
            wanted = self._state_of(name)
            if wanted != state:
                self._enter(name, wanted, began)
                self._count_idle()
        elif began - (ended := self._last_steps.get(name, 0.0)) > _NOTABLE_GAP * seconds:
            self.on_gap(name, max(ended, since), began)
        self._last_steps[name] = self.now

    def _state_of(self, name: str) -> str:
        island = self.progress.islands[name]
        if island.state == "training":
            return "straggling" if island.straggling else "training"
        if island.state == "starting":
            return "recovering" if self._has_stepped and name in self._last_steps else "starting"
        if self.progress.end:
            return ""
        is_restarted = island.state == "lost" and self._restarts.get(name, self.now + 1) <= self.now
        return "recovering" if is_restarted else _SHOWN_AS.get(island.state, island.state)

    def _follow_states(self) -> None:
        for name, island in self.progress.islands.items():
            state, since = self._states.get(name, _NOTHING)
            wanted = self._state_of(name)
            if wanted == state:
                continue
            start = self._restarts.get(name, self.now) if wanted == "recovering" else self.now
            if wanted in ("down", "waiting") and state in _STEPPING:  # it is noticed late
                start = max(since, self._last_steps.get(name, 0.0))
                self._note_idle("down", island.devices * (self.now - start) * (wanted == "down"))
            self._enter(name, wanted, min(start, self.now))
        self._count_idle()

    def _enter(self, name: str, state: str, start: float) -> None:
        former, since = self._states.get(name, _NOTHING)
        if former and start > since:
            self.on_span(name, former, since, start)
        self._states[name] = state, max(since, start)

    def _count_idle(self) -> None:
        """An active slot that a standby has taken is not down, whatever became of the island that had it."""
        devices = Counter[str]()
        for name, island in self.progress.islands.items():
            devices[self._states.get(name, _NOTHING)[0]] += island.devices
        vacant = self.progress.devices - sum(each.devices for each in self.progress.islands.values() if each.is_active)
        recovering = min(vacant, devices["recovering"])
        idle = zip(_IDLE, (devices["evaluating"], recovering, vacant - recovering), strict=True)
        self._idle_devices = {state: count for state, count in idle if count > 0}
