"""When checkpoints are taken, and when one is complete. One is in progress at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from diloco_cli.protocol.actions import ActionQueue, Checkpointed, FinishCheckpoint, Stop
from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.messages import Revision, Save, Saved, SavedOptimizer
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard.messages import RowsSaved, SaveRows
from diloco_cli.protocol.state import CoordinatorState, RestoredState

_MAX_FAILURES = 3  # in a row
_RETRY_SECONDS = 10


class CheckpointPolicy:
    """When the next one is due, and what failures lead to. `method=data_parallel` follows it too."""

    def __init__(self, settings: ProtocolSettings, epoch: int, record: Callable[..., None]) -> None:
        self._settings = settings
        self._epoch = epoch
        self._record = record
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
        name = self.next_name
        self._serial = self._serial + 1
        self.due = math.inf
        is_milestone = self._milestones is not None and self._milestones_within(state.tokens) > self._milestones
        loss = self._eval_loss if self._settings.checkpoint.keep_best else None
        self._eval_loss = None
        return name, replace(state, eval_loss=loss, is_milestone=is_milestone)

    def succeeded(self, name: str, state: CoordinatorState, round: int) -> None:
        self.errors.clear()
        self._milestones = max(self._milestones or 0, self._milestones_within(state.tokens))
        self._record("checkpoint", name=name, round=round, tokens=state.tokens)

    def failed(self, name: str, error: str, now: float) -> None:
        self._first_failure = self._first_failure if self.errors else now
        self._last_failure = now
        self.errors.append(error)
        self._record("checkpoint_failed", name=name, error=error)

    def _milestones_within(self, tokens: int) -> int:
        every = self._settings.checkpoint.milestone_tokens
        return tokens // every if every else 0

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
    parts: list[tuple[int, ...]]  # the fragments in each
    ordered_parts: int = 0
    saved_parts: int = 0
    revisions: dict[int, Revision] = field(default_factory=dict)
    error: str | None = None  # of a shard
    islands: list[str] = field(default_factory=list)
    is_spoiled: bool = False
    is_finishing: bool = False

    @property
    def revisions_in_order(self) -> tuple[Revision, ...]:
        return tuple(revision for _, revision in sorted(self.revisions.items()))


class Checkpointing(CheckpointPolicy):
    """The shards save a few fragments at a time, each as it is when its turn comes. A snapshot's are of one moment."""

    def __init__(
        self,
        settings: ProtocolSettings,
        epoch: int,
        restored: RestoredState,
        replication: Replication,
        shards: Shards,
        fragments_per_part: int,
        actions: ActionQueue,
    ) -> None:
        super().__init__(settings, epoch, actions.record)
        self._replication = replication
        self._shards = shards
        self._fragments_per_part = fragments_per_part
        self._optimizer_states = dict(restored.optimizer_states)
        self._actions = actions
        self._saved_steps: dict[str, int] | None = restored.state.steps  # None once the schedule is this syncer's own
        self._current: _Saving | None = None
        self._milestones = self._milestones_within(restored.state.tokens)
        self.last_is_done = False
        self.was_spoiled = False  # the last one was a snapshot that an island did not complete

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

    def count_inherited_work(self, member: Member, step_seconds: float, now: float) -> None:
        """Brings the first checkpoint forward by the time for which an island has trained unsaved under other syncers.

        Otherwise syncers that each live for less than `checkpoint.every_seconds` would never save.
        """
        if self._saved_steps is None or not member.hello.tokens:
            return
        unsaved_seconds = (member.step - self._saved_steps.get(member.name, 0)) * step_seconds
        self.due = min(self.due, now + self._settings.checkpoint.every_seconds - unsaved_seconds)
        self._saved_steps = None

    def begin(self, state: CoordinatorState, members: list[Member], now: float, is_last: bool = False) -> None:
        """The islands of a snapshot have been told already, with the update that it follows."""
        self._saved_steps = None
        deadline = now + self._settings.failure.progress_seconds
        # In the order in which fragments will be merged, to stay ahead of the merges.
        order = [self._settings.fragment(state.rounds + ahead) for ahead in range(self._settings.method.fragments)]
        size = self._fragments_per_part
        parts = [tuple(order[start : start + size]) for start in range(0, len(order), size)]
        self._current = saving = _Saving(*self.take(state), is_last, set(members), deadline, parts)
        for _ in parts if state.snapshot else parts[:1]:
            self._order_next_part(saving)
        for member in members if state.snapshot is None else ():
            member.send(Save(saving.name))

    def part_saved(self, replies: list[RowsSaved]) -> None:
        saving = self._current
        assert saving is not None, "a save that nobody asked for"
        saving.saved_parts += 1
        saving.error = next(filter(None, (saving.error, *(each.error for each in replies))), None)
        if saving.ordered_parts < len(saving.parts) and not saving.error:
            self._order_next_part(saving)
        self._finish_if_complete()

    def _order_next_part(self, saving: _Saving) -> None:
        fragments = saving.parts[saving.ordered_parts]
        self._shards.order(SaveRows(saving.name, saving.ordered_parts, fragments))
        saving.revisions |= {index: self._replication.fragments[index] for index in fragments}
        saving.ordered_parts += 1

    def saved(self, member: Member, reply: Saved) -> None:
        saving = self._current
        if saving and saving.name == reply.checkpoint and member in saving.awaited:
            if reply.error is None:
                saving.awaited.remove(member)
                saving.islands.append(member.name)
                self._finish_if_complete()
            else:
                self._actions.record("warning", message=f"{member.name} could not save: {reply.error}")
                self.leave(member)

    def leave(self, member: Member) -> None:
        """A checkpoint can do without an island's optimizer state, but a snapshot is whole or nothing."""
        saving = self._current
        if saving and member in saving.awaited:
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
        saving = self._current
        self._current = None
        if saving is None:  # it was of the last epoch
            return
        error = saving.error or outcome.error
        if error:
            self.failed(saving.name, error, now)
        elif not saving.is_spoiled:
            self._optimizer_states = outcome.optimizer_states
            self._replication.checkpointed(saving.name, saving.revisions_in_order)
            self.succeeded(saving.name, saving.state, saving.state.rounds)
        self.last_is_done = bool(self.failure) if error else saving.is_last and not saving.is_spoiled
        self.was_spoiled = saving.is_spoiled
        self.schedule(now)
        if saving.is_spoiled and not error:
            self.due = now

    def _finish_if_complete(self) -> None:
        saving = self._current
        if saving and not saving.awaited and saving.saved_parts == saving.ordered_parts and not saving.is_finishing:
            saving.is_finishing = True
            state = None if saving.is_spoiled or saving.error else saving.state
            islands = tuple(sorted(saving.islands))
            self._actions.append(
                FinishCheckpoint(saving.name, state, islands, tuple(saving.parts), saving.revisions_in_order)
            )
