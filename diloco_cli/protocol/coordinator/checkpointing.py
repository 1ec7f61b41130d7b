"""When checkpoints are taken, and when one is complete. One is in progress at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from diloco_cli.protocol.actions import ActionQueue, BeginCheckpoint, Checkpointed, FinishCheckpoint, Stop
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.messages import Copy, Save, Saved, SavedOptimizer
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState

_MAX_FAILURES = 3  # in a row; one alone may be a passing fault of the storage


class CheckpointPolicy:
    """When the next one is due, and what failures lead to. `method=data_parallel` follows it too."""

    def __init__(self, every_seconds: float, epoch: int, record: Callable[..., None]) -> None:
        self._every_seconds, self._epoch, self._record = every_seconds, epoch, record
        self._serial = 1
        self.due = math.inf
        self.errors: list[str] = []  # since the last success

    @property
    def next_name(self) -> str:
        """Names sort by age."""
        return f"{self._epoch:05d}-{self._serial:07d}"

    @property
    def failure(self) -> str | None:
        return f"checkpoints cannot be saved: {self.errors[-1]}" if len(self.errors) >= _MAX_FAILURES else None

    def schedule(self, now: float) -> None:
        self.due = now + self._every_seconds

    def take_name(self) -> str:
        name, self._serial, self.due = self.next_name, self._serial + 1, math.inf
        return name

    def failed(self, name: str, error: str) -> None:
        self.errors.append(error)
        self._record("checkpoint_failed", name=name, error=error)

    def outcome_of(self, stop: Stop) -> Stop:
        """How a run ends, once its last checkpoint has been tried."""
        if self.errors and stop.state != "failed":
            return Stop("failed", f"the last checkpoint could not be saved: {self.errors[-1]}")
        return stop


@dataclass
class _Saving:
    name: str
    state: CoordinatorState
    is_last: bool
    awaited: set[Member]
    deadline: float
    islands: list[str] = field(default_factory=list)
    is_spoiled: bool = False
    is_finishing: bool = False


class Checkpointing(CheckpointPolicy):
    def __init__(self, settings: ProtocolSettings, epoch: int, saved: dict[str, str], actions: ActionQueue) -> None:
        super().__init__(settings.checkpoint_seconds, epoch, actions.record)
        self._settings, self._optimizer_states, self._actions = settings, dict(saved), actions
        self._current: _Saving | None = None
        self.last_is_done = False

    @property
    def idle(self) -> bool:
        return self._current is None

    @property
    def last_is_begun(self) -> bool:
        return self.last_is_done or bool(self._current and self._current.is_last)

    def optimizer_state_for(self, island: str) -> SavedOptimizer | None:
        """The island's own newest, else the newest of any."""
        source = island if island in self._optimizer_states else next(reversed(self._optimizer_states), None)
        return SavedOptimizer(self._optimizer_states[source], source) if source else None

    def begin(
        self,
        state: CoordinatorState,
        members: list[Member],
        now: float,
        is_last: bool = False,
        pinned: tuple[Copy, ...] | None = None,
    ) -> None:
        """The islands of a snapshot have been told already, with the update that it follows."""
        deadline = now + self._settings.failure.progress_seconds
        self._current = _Saving(self.take_name(), state, is_last, set(members), deadline)
        self._actions.append(BeginCheckpoint(self._current.name, state.rounds, pinned))
        for member in members if state.snapshot is None else ():
            member.send(Save(self._current.name))
        self._finish_if_complete()

    def saved(self, member: Member, reply: Saved) -> None:
        if (saving := self._current) and saving.name == reply.checkpoint and member in saving.awaited:
            if reply.error is None:
                saving.awaited.remove(member)
                saving.islands.append(member.name)
                self._finish_if_complete()
            else:
                self._actions.record("warning", message=f"{member.name} could not save: {reply.error}")
                self.leave(member)

    def leave(self, member: Member) -> None:
        """A checkpoint can do without an island's optimizer state, but a snapshot is whole or nothing."""
        if (saving := self._current) and member in saving.awaited:
            saving.awaited.remove(member)
            saving.is_spoiled |= saving.state.snapshot is not None
            self._finish_if_complete()

    @property
    def deadline(self) -> float:
        return self._current.deadline if self._current and self._current.awaited else math.inf

    def check_deadline(self, now: float) -> None:
        if self._current and now >= self.deadline:
            late = Saved(self._current.name, f"it took over {self._settings.failure.progress_seconds:g} s")
            for member in sorted(self._current.awaited, key=lambda each: each.rank):
                self.saved(member, late)

    def finished(self, outcome: Checkpointed, now: float) -> None:
        saving, self._current = self._current, None
        assert saving is not None, "a checkpoint that nobody asked for"
        self.schedule(now)
        self.last_is_done = saving.is_last and not saving.is_spoiled
        if outcome.error:
            self.failed(saving.name, outcome.error)
        elif not saving.is_spoiled:
            self.errors.clear()
            self._optimizer_states = outcome.optimizer_states
            state = saving.state
            self._actions.record("checkpoint", name=saving.name, round=state.rounds, tokens=state.tokens)

    def _finish_if_complete(self) -> None:
        if (saving := self._current) and not saving.awaited and not saving.is_finishing:
            saving.is_finishing = True
            state = None if saving.is_spoiled else saving.state
            self._actions.append(FinishCheckpoint(saving.name, state, tuple(sorted(saving.islands))))
