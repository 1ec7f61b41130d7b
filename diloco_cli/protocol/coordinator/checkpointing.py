"""When checkpoints are taken, and when one is complete. One is in progress at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from diloco_cli.protocol.actions import ActionQueue, BeginCheckpoint, Checkpointed, FinishCheckpoint, Stop
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.messages import Copy, Save, Saved, SavedOptimizer
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState

_MAX_FAILURES = 3  # in a row
_RETRY_SECONDS = 10


class CheckpointPolicy:
    """When the next one is due, and what failures lead to. `method=data_parallel` follows it too."""

    def __init__(self, settings: ProtocolSettings, epoch: int, record: Callable[..., None]) -> None:
        self._settings, self._epoch, self._record = settings, epoch, record
        self._serial = 1
        self.due = math.inf
        self.errors: list[str] = []  # since the last success
        self._first_failure = self._last_failure = 0.0
        self._milestones: int | None = None  # that have been passed and saved
        self._eval_loss: float | None = None

    @property
    def next_name(self) -> str:
        """Names sort by age."""
        return f"{self._epoch:05d}-{self._serial:07d}"

    @property
    def failure(self) -> str | None:
        """A full disk may be cleared, so storage gets as long as any other outage."""
        has_lasted = self._last_failure - self._first_failure >= self._settings.failure.outage_seconds
        is_hopeless = has_lasted and len(self.errors) >= _MAX_FAILURES
        return f"checkpoints cannot be saved: {self.errors[-1]}" if is_hopeless else None

    def schedule(self, now: float) -> None:
        every_seconds = self._settings.checkpoint.every_seconds
        self.due = now + (min(_RETRY_SECONDS, self._settings.failure.outage_seconds) if self.errors else every_seconds)

    def evaluated(self, loss: float) -> None:
        self._eval_loss = loss if math.isfinite(loss) else None

    def is_due(self, now: float, tokens: int) -> bool:
        """Milestones and evaluations bring it forward."""
        self._milestones = self._milestones_within(tokens) if self._milestones is None else self._milestones
        may_be_best = self._eval_loss is not None and self._settings.checkpoint.keep_best
        is_wanted = may_be_best or self._milestones_within(tokens) > self._milestones
        return now >= self.due or bool(is_wanted and self.due < math.inf and not self.errors)

    def take(self, state: CoordinatorState) -> tuple[str, CoordinatorState]:
        """The next one's name, and the state with what its retention depends on."""
        name, self._serial, self.due = self.next_name, self._serial + 1, math.inf
        is_milestone = self._milestones is not None and self._milestones_within(state.tokens) > self._milestones
        loss, self._eval_loss = self._eval_loss if self._settings.checkpoint.keep_best else None, None
        return name, replace(state, eval_loss=loss, is_milestone=is_milestone)

    def succeeded(self, name: str, state: CoordinatorState, round: int) -> None:
        self.errors.clear()
        self._milestones = self._milestones_within(state.tokens)
        self._record("checkpoint", name=name, round=round, tokens=state.tokens)

    def failed(self, name: str, error: str, now: float) -> None:
        self._first_failure, self._last_failure = self._first_failure if self.errors else now, now
        self.errors.append(error)
        self._record("checkpoint_failed", name=name, error=error)

    def _milestones_within(self, tokens: int) -> int:
        return tokens // every if (every := self._settings.checkpoint.milestone_tokens) else 0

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
        super().__init__(settings, epoch, actions.record)
        self._optimizer_states, self._actions = dict(saved), actions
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
        self._current = _Saving(*self.take(state), is_last, set(members), deadline)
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
        if outcome.error:
            self.failed(saving.name, outcome.error, now)
        elif not saving.is_spoiled:
            self._optimizer_states = outcome.optimizer_states
            self.succeeded(saving.name, saving.state, saving.state.rounds)
        self.last_is_done = bool(self.failure) if outcome.error else saving.is_last and not saving.is_spoiled
        self.schedule(now)

    def _finish_if_complete(self) -> None:
        if (saving := self._current) and not saving.awaited and not saving.is_finishing:
            saving.is_finishing = True
            state = None if saving.is_spoiled else saving.state
            self._actions.append(FinishCheckpoint(saving.name, state, tuple(sorted(saving.islands))))
