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
_NO_STATE = "", 0.0  # the state, and its start, of an island that has had none yet
_NOTABLE_GAP = 0.2  # of a step


@dataclass
class Timeline:
    """Follows the state of each island, and adds up the device time that is spent in each state.

    Its clock starts at the first event, and stands still between a run's end and its resume.
    """

    progress: Progress
    now: float = 0.0
    _origin: float | None = None  # the time, in events, at which this clock shows zero
    _states: dict[str, tuple[str, float]] = field(default_factory=dict)  # by island: its state, and since when
    _last_steps: dict[str, float] = field(default_factory=dict)  # by island: when its last step ended
    _restarts: dict[str, float] = field(default_factory=dict)  # of islands that are down: when a process is started
    _idle_devices: dict[str, int] = field(default_factory=dict)  # by idle state: the devices that are in it
    _has_stepped: bool = False  # whether any island has, in this launch
    _stepping: float = 0.0  # device-seconds, as are the next two
    _idle: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_IDLE, 0.0))
    _idle_since_a_step: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        return cls(Progress.of(spec))

    def on_span(self, island: str, state: str, start: float, end: float) -> None:
        """Is called when an island's span of time in one state ends. A subclass that draws spans overrides it."""

    def on_gap(self, island: str, start: float, end: float) -> None:
        """Is called for a wait between two steps that is too short for an event of its own. It lies inside a span."""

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

        allocated_before = self.progress.allocated
        self.progress.add(event)
        if kind == "step":
            self._add_step(name, event["seconds"])
        elif self.progress.allocated < allocated_before:  # the user has gone back to an earlier checkpoint
            self._keep_share_of_totals(self.progress.allocated / allocated_before)
        elif kind == "process_exited" and event["restart_in"] is not None:
            self._restarts[event["process"]] = self.now + event["restart_in"]
        elif kind in ("island_joined", "island_standby"):
            self._restarts.pop(name, None)

        is_frequent = kind in ("step", "round", "traffic")
        if not is_frequent or self._restarts:
            self._follow_states()

    def close(self) -> None:
        """Ends the span that each island is in."""
        for name in self._states:
            self._enter(name, "", self.now)

    def shares(self) -> dict[str, float]:
        """Returns the shares of the allocated device time that are goodput and each of `LOSSES`."""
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
        time_lost = {loss.replace(" ", "_"): shares.get(loss, 0.0) for loss in LOSSES}
        return self.progress.summary() | {"time_lost": time_lost}

    def _keep_share_of_totals(self, share: float) -> None:
        self._stepping *= share
        self._idle = {state: share * device_seconds for state, device_seconds in self._idle.items()}

    def _note_idle(self, state: str, device_seconds: float) -> None:
        """Notes idle time, which counts only once another step follows it."""
        self._idle_since_a_step[state] = self._idle_since_a_step.get(state, 0.0) + device_seconds

    def _add_step(self, name: str, seconds: float) -> None:
        """Adds a step that took the island so many seconds, and has just ended."""
        while self._idle_since_a_step:
            idle_state, device_seconds = self._idle_since_a_step.popitem()
            if self._has_stepped:  # as with goodput, only the time between a launch's steps counts
                self._idle[idle_state] += device_seconds
        self._has_stepped = True

        island = self.progress.islands[name]
        began = self.now - seconds
        self._stepping += seconds * island.devices
        state, since = self._states.get(name, _NO_STATE)
        if state == "down" and "down" in self._idle_devices:  # it is only cut off, and this step may yet be merged
            seconds_counted_as_down = self.now - max(began, since)
            self._idle["down"] = max(0.0, self._idle["down"] - island.devices * seconds_counted_as_down)

        if state in _STEPPING:
            previous_end = self._last_steps.get(name, 0.0)
            if began - previous_end > _NOTABLE_GAP * seconds:
                self.on_gap(name, max(previous_end, since), began)
        else:
            new_state = self._state_of(name)
            if new_state != state:
                self._enter(name, new_state, began)
                self._count_idle()
        self._last_steps[name] = self.now

    def _state_of(self, name: str) -> str:
        """Returns the state in which the timeline should show the island at present, or "" for none."""
        island = self.progress.islands[name]
        if island.state == "training":
            return "straggling" if island.straggling else "training"
        if island.state == "starting":
            return "recovering" if self._has_stepped and name in self._last_steps else "starting"
        if self.progress.end:
            return ""
        is_restarted = name in self._restarts and self._restarts[name] <= self.now
        if island.state == "lost" and is_restarted:
            return "recovering"
        return _SHOWN_AS.get(island.state, island.state)

    def _follow_states(self) -> None:
        """Begins a new span for each island whose state has changed."""
        for name, island in self.progress.islands.items():
            state, since = self._states.get(name, _NO_STATE)
            new_state = self._state_of(name)
            if new_state == state:
                continue
            start = self._restarts.get(name, self.now) if new_state == "recovering" else self.now
            if new_state in ("down", "waiting") and state in _STEPPING:
                # These states are noticed late, and really began when the island's last step ended.
                start = max(since, self._last_steps.get(name, 0.0))
                down_seconds = self.now - start if new_state == "down" else 0.0
                self._note_idle("down", island.devices * down_seconds)
            self._enter(name, new_state, min(start, self.now))
        self._count_idle()

    def _enter(self, name: str, state: str, start: float) -> None:
        """Ends the island's span at `start`, and begins one in this state."""
        former, since = self._states.get(name, _NO_STATE)
        if former and start > since:
            self.on_span(name, former, since, start)
        self._states[name] = state, max(since, start)

    def _count_idle(self) -> None:
        """Counts the devices that are in each idle state at present.

        An active slot that a standby has taken is not down, whatever became of the island that had it.
        """
        devices_by_state = Counter[str]()
        for name, island in self.progress.islands.items():
            state, _ = self._states.get(name, _NO_STATE)
            devices_by_state[state] += island.devices

        active = sum(island.devices for island in self.progress.islands.values() if island.is_active)
        vacant = self.progress.devices - active
        recovering = min(vacant, devices_by_state["recovering"])
        idle = {"evaluating": devices_by_state["evaluating"], "recovering": recovering, "down": vacant - recovering}
        self._idle_devices = {state: count for state, count in idle.items() if count > 0}
