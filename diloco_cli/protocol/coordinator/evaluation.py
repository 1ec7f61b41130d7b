"""When the global model is evaluated, and by whom. The syncer never runs the model."""

from dataclasses import dataclass

from diloco_cli.protocol.actions import ActionQueue, NoteEvaluation
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.messages import Evaluate, Evaluated, Revision
from diloco_cli.protocol.settings import ProtocolSettings


def is_evaluation_due(last_tokens: int, tokens: int, count: int, budget: int) -> bool:
    """Returns whether the run has passed one of `count` evenly spaced marks since `last_tokens`.

    The last mark does not count, since that evaluation waits for the final model.
    """
    marks_before = last_tokens * count // budget
    marks_now = tokens * count // budget
    return marks_before < marks_now < count


@dataclass(frozen=True)
class _Pending:
    """An evaluation that an island has been asked for."""

    member: Member
    tokens: int
    final: bool


class Evaluations:
    """Asks the training islands in turn for evaluations, one at a time."""

    def __init__(
        self, settings: ProtocolSettings, membership: Membership, evaluated_tokens: int, actions: ActionQueue
    ) -> None:
        """`evaluated_tokens` is how far the run was when an earlier syncer last had it evaluated."""
        self._settings = settings
        self._membership = membership
        self._actions = actions
        self._pending: _Pending | None = None
        self._ticket = 0
        self._last_tokens = evaluated_tokens
        self.final_loss: float | None = None

    def leave(self, member: Member) -> None:
        if self._pending and self._pending.member is member:
            self._pending = None

    def accept(self, member: Member, result: Evaluated) -> bool:
        """Records a result if it answers the pending evaluation, and returns whether it does."""
        pending = self._pending
        if pending is None or pending.member is not member or result.ticket != self._ticket:
            return False
        self._pending = None
        self._last_tokens = pending.tokens
        self._actions.append(NoteEvaluation(pending.tokens))
        figures = {"loss": result.loss, "sets": result.sets, "metrics": result.metrics, "scores": result.scores}
        self._actions.record("eval", **figures, tokens=pending.tokens, by=member.name, final=pending.final)
        if pending.final:
            self.final_loss = result.loss
        return True

    def begin(self, tokens: int) -> None:
        """Notes where the epoch begins. If the run has gone back to a checkpoint, later evaluations are repeated."""
        self._last_tokens = min(self._last_tokens, tokens)

    def advance(self, tokens: int, final_model: tuple[Revision, ...] | None) -> None:
        """Asks for an evaluation if one is due. `final_model` is given once the global model will not change again."""
        islands = self._membership.stepping
        if not islands or self._pending is not None or self.final_loss is not None:
            return
        is_final = final_model is not None
        if is_final or is_evaluation_due(self._last_tokens, tokens, self._settings.evaluations, self._settings.budget):
            member = islands[self._ticket % len(islands)]
            self._ticket += 1
            self._pending = _Pending(member, tokens, is_final)
            member.send(Evaluate(self._ticket, final_model))
