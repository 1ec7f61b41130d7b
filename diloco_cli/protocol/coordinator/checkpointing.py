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

_MAX_FAILURES = 3  # failures in a row, after which the run may be given up
_RETRY_SECONDS = 10


class CheckpointPolicy:
    """Decides when the next checkpoint is due, and what failures lead to. `method=data_parallel` uses it too."""

    def __init__(self, settings: ProtocolSettings, epoch: int, record: Callable[..., None]) -> None:
        self._settings = settings
        self._epoch = epoch
        self._record = record
        self._serial = 1
        self.due = math.inf
        self.errors: list[str] = []  # since the last success
        self._first_failure = 0.0
        self._last_failure = 0.0
        self._milestones: int | None = None  # how many have been passed and saved
        self._eval_loss: float | None = None

    @property
    def next_name(self) -> str:
        """The name of the next checkpoint. Names sort by age."""
        return f"{self._epoch:05d}-{self._serial:07d}"

    @property
    def failure(self) -> str | None:
        """The reason to fail the run, once saving has failed often enough and for long enough.

        A full disk may be cleared, so storage gets as long to recover as any other outage.
        """
        has_lasted = self._last_failure - self._first_failure >= self._settings.failure.outage_seconds
        is_hopeless = has_lasted and len(self.errors) >= _MAX_FAILURES
        return f"checkpoints cannot be saved: {self.errors[-1]}" if is_hopeless else None

    def schedule(self, now: float) -> None:
        """Sets when the next checkpoint is due, which is soon if the last one failed."""
        if self.errors:
            self.due = now + min(_RETRY_SECONDS, self._settings.failure.outage_seconds)
        else:
            self.due = now + self._settings.checkpoint.every_seconds

    def evaluated(self, loss: float) -> None:
        """Notes a held-out loss, which the next checkpoint is labelled with."""
        self._eval_loss = loss if math.isfinite(loss) else None

    def is_due(self, now: float, tokens: int) -> bool:
        """Returns whether to take a checkpoint now. A milestone or an evaluation brings the next one forward."""
        if self._milestones is None:
            self._milestones = self._milestones_within(tokens)
        may_be_best = self._eval_loss is not None and self._settings.checkpoint.keep_best > 0
        has_passed_milestone = self._milestones_within(tokens) > self._milestones
        may_come_early = self.due < math.inf and not self.errors  # one is scheduled, and is not a retry
        return now >= self.due or ((may_be_best or has_passed_milestone) and may_come_early)

    def take(self, state: CoordinatorState) -> tuple[str, CoordinatorState]:
        """Begins the next checkpoint.

        Returns its name, and the state with the labels that decide whether it is kept.
        """
        name = self.next_name
        self._serial += 1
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
        if not self.errors:
            self._first_failure = now
        self._last_failure = now
        self.errors.append(error)
        self._record("checkpoint_failed", name=name, error=error)

    def _milestones_within(self, tokens: int) -> int:
        every = self._settings.checkpoint.milestone_tokens
        return tokens // every if every else 0

    def outcome_of(self, stop: Stop) -> Stop:
        """Returns how the run ends, once its last checkpoint has been tried. The run fails if that was not saved."""
        if self.errors and stop.state != "failed":
            return Stop("failed", f"the last checkpoint could not be saved: {self.errors[-1]}")
        return stop


@dataclass
class _Saving:
    """The checkpoint that is in progress."""

    name: str
    state: CoordinatorState
    is_last: bool
    awaited: set[Member]  # the islands that have yet to save
    deadline: float  # for those islands
    parts: list[tuple[int, ...]]  # the fragments in each part
    ordered_parts: int = 0
    saved_parts: int = 0
    revisions: dict[int, Revision] = field(default_factory=dict)
    error: str | None = None  # the first that a shard has reported
    islands: list[str] = field(default_factory=list)  # those that have saved
    is_spoiled: bool = False  # it is a snapshot, and lacks an island's part
    is_finishing: bool = False

    @property
    def revisions_in_order(self) -> tuple[Revision, ...]:
        return tuple(revision for _, revision in sorted(self.revisions.items()))


class Checkpointing(CheckpointPolicy):
    """Has the islands and the shards save their parts of a checkpoint, and finishes it once all have answered.

    The shards save a few fragments at a time, each as it is when its turn comes. For a snapshot, they save all
    fragments as they are at one moment.
    """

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
        # Each island's step in the restored checkpoint, until `count_inherited_work` or `begin` has made the schedule
        # this syncer's own.
        self._saved_steps: dict[str, int] | None = restored.state.steps
        self._current: _Saving | None = None
        self._milestones = self._milestones_within(restored.state.tokens)
        self.last_is_done = False  # the run's last checkpoint is saved, or saving has been given up
        self.was_spoiled = False  # the latest checkpoint was a snapshot that an island did not complete

    @property
    def idle(self) -> bool:
        return self._current is None

    @property
    def last_is_begun(self) -> bool:
        return self.last_is_done or bool(self._current and self._current.is_last)

    def optimizer_state_for(self, island: str) -> SavedOptimizer | None:
        """Returns the island's own newest saved optimizer state, or else the newest of any island."""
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
        """Begins a checkpoint of `state`, in which the `members` save their optimizer states."""
        self._saved_steps = None
        name, state = self.take(state)
        deadline = now + self._settings.failure.progress_seconds
        saving = _Saving(name, state, is_last, set(members), deadline, self._parts_from(state.rounds))
        self._current = saving
        if state.snapshot:
            # The islands have been told already, with the update that the snapshot follows.
            for _ in saving.parts:
                self._order_next_part(saving)
        else:
            self._order_next_part(saving)
            for member in members:
                member.send(Save(name))

    def _parts_from(self, next_round: int) -> list[tuple[int, ...]]:
        """Groups the fragments into parts, in the order in which they will be merged, to stay ahead of the merges."""
        order = [self._settings.fragment(next_round + ahead) for ahead in range(self._settings.method.fragments)]
        size = self._fragments_per_part
        return [tuple(order[start : start + size]) for start in range(0, len(order), size)]

    def part_saved(self, replies: list[RowsSaved]) -> None:
        """Takes every shard's reply for one part, and orders the next part unless a shard has failed."""
        saving = self._current
        assert saving is not None, "a save that nobody asked for"
        saving.saved_parts += 1
        if not saving.error:
            saving.error = next((reply.error for reply in replies if reply.error), None)
        if saving.ordered_parts < len(saving.parts) and not saving.error:
            self._order_next_part(saving)
        self._finish_if_complete()

    def _order_next_part(self, saving: _Saving) -> None:
        fragments = saving.parts[saving.ordered_parts]
        self._shards.order(SaveRows(saving.name, saving.ordered_parts, fragments))
        saving.revisions |= {index: self._replication.fragments[index] for index in fragments}
        saving.ordered_parts += 1

    def saved(self, member: Member, reply: Saved) -> None:
        """Takes an island's reply, if the checkpoint in progress is waiting for it."""
        saving = self._current
        if saving is None or saving.name != reply.checkpoint or member not in saving.awaited:
            return
        if reply.error is None:
            saving.awaited.remove(member)
            saving.islands.append(member.name)
            self._finish_if_complete()
        else:
            self._actions.record("warning", message=f"{member.name} could not save: {reply.error}")
            self.leave(member)

    def leave(self, member: Member) -> None:
        """Stops waiting for an island. A checkpoint can do without its optimizer state, but a snapshot is spoiled."""
        saving = self._current
        if saving and member in saving.awaited:
            saving.awaited.remove(member)
            if saving.state.snapshot:
                saving.is_spoiled = True
            self._finish_if_complete()

    @property
    def deadline(self) -> float:
        return self._current.deadline if self._current and self._current.awaited else math.inf

    def check_deadline(self, now: float) -> None:
        """Treats the islands that have not saved in time as if their saves had failed."""
        if self._current and now >= self.deadline:
            late = Saved(self._current.name, f"it took over {self._settings.failure.progress_seconds:g} s")
            for member in sorted(self._current.awaited, key=lambda member: member.rank):
                self.saved(member, late)

    def finished(self, outcome: Checkpointed, now: float) -> None:
        """Takes the driver's answer to `FinishCheckpoint`, and schedules the next checkpoint."""
        saving = self._current
        self._current = None
        if saving is None:  # the answer is for a checkpoint of the previous epoch
            return

        error = saving.error or outcome.error
        if error:
            self.failed(saving.name, error, now)
            self.last_is_done = bool(self.failure)
            self.schedule(now)
        elif saving.is_spoiled:
            self.last_is_done = False
            self.due = now
        else:
            self._optimizer_states = outcome.optimizer_states
            self._replication.checkpointed(saving.name, saving.revisions_in_order)
            self.succeeded(saving.name, saving.state, saving.state.rounds)
            self.last_is_done = saving.is_last
            self.schedule(now)
        self.was_spoiled = saving.is_spoiled

    def _finish_if_complete(self) -> None:
        """Has the driver publish or discard the checkpoint, once no island or shard owes a reply."""
        saving = self._current
        if saving is None or saving.is_finishing:
            return
        if saving.awaited or saving.saved_parts != saving.ordered_parts:
            return
        saving.is_finishing = True
        state = None if saving.is_spoiled or saving.error else saving.state
        islands = tuple(sorted(saving.islands))
        self._actions.append(
            FinishCheckpoint(saving.name, state, islands, tuple(saving.parts), saving.revisions_in_order)
        )
