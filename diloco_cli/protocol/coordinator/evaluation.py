"""When the global model is evaluated, and by whom. The syncer never runs the model."""

from dataclasses import dataclass

from diloco_cli.protocol.actions import ActionQueue, NoteEvaluation
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.messages import Evaluate, Evaluated, Revision
from diloco_cli.protocol.settings import ProtocolSettings


def is_evaluation_due(last_tokens: int, tokens: int, count: int, budget: int) -> bool:
    """Evaluations are evenly spaced. The last of the `count` waits for the final model."""
    return last_tokens * count // budget < tokens * count // budget < count


@dataclass(frozen=True)
class _Pending:
    member: Member
    tokens: int
    final: bool


class Evaluations:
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
        """Returns whether it was asked for."""
        pending = self._pending
        if pending is None or pending.member is not member or result.ticket != self._ticket:
            return False
        self._pending = None
        self._last_tokens = pending.tokens
        self._actions.append(NoteEvaluation(pending.tokens))
        self._actions.record(
            "eval", loss=result.loss, sets=result.sets, tokens=pending.tokens, by=member.name, final=pending.final
        )
        if pending.final:
            self.final_loss = result.loss
        return True

    def begin(self, tokens: int) -> None:
        """Repeats the evaluations beyond this point, if the run has gone back to a checkpoint."""
        self._last_tokens = min(self._last_tokens, tokens)

    def advance(self, tokens: int, final_model: tuple[Revision, ...] | None) -> None:
        islands = self._membership.training
        spacing = self._settings.evaluations, self._settings.budget
        is_due = final_model is not None or is_evaluation_due(self._last_tokens, tokens, *spacing)
        if is_due and islands and self._pending is None and self.final_loss is None:
            member = islands[self._ticket % len(islands)]
            self._ticket += 1
            self._pending = _Pending(member, tokens, final=final_model is not None)
            member.send(Evaluate(self._ticket, final_model))
