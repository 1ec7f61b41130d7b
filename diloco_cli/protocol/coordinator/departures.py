"""Islands that the user takes out of a live run.

Such an island stops stepping and gives its data back. It stays for one more round of each fragment, which merges what
it has left, and is then dismissed. The rounds keep their schedule, so no other island waits.
"""

from dataclasses import dataclass, field

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.data.leases import DataLeases
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.settings import ProtocolSettings

DISMISSAL = m.Exit(failed=False, reason="it has left the run")
_MOST_CYCLES = 3  # an island that keeps missing its rounds is let go, and others take its steps again


@dataclass
class _Departure:
    """An island that is on its way out."""

    last_round: int  # it is not waited for beyond this one
    requests: list[str] = field(default_factory=list)


@dataclass
class Departures:
    """Takes each request to leave from its arrival to its answer."""

    _settings: ProtocolSettings
    _membership: Membership
    _ledger: DataLedger
    _leases: DataLeases
    _rounds: Rounds
    _actions: act.ActionQueue

    def __post_init__(self) -> None:
        self._undecided: list[act.Leave] = []
        self._leaving: dict[str, _Departure] = {}
        self._gone: set[str] = set()

    def __contains__(self, island: str) -> bool:
        """Returns whether the island has left, or is leaving."""
        return island in self._gone or island in self._leaving

    def ask(self, request: act.Leave) -> None:
        if request.is_granted:  # by an earlier epoch
            self._gone.add(request.island)
            self._membership.awaited.discard(request.island)
        else:
            self._undecided.append(request)

    def decide(self) -> None:
        """Has each island that was asked to begin to leave, unless the rest would be no quorum."""
        for request in self._undecided:
            name = request.island
            refusal = None if name in self else self._objection(name)
            if refusal or name in self._gone:
                self._actions.append(act.AnswerLeave(request.id, refusal))
            else:
                self._begin(name).requests.append(request.id)
        self._undecided.clear()

    def _objection(self, name: str) -> str | None:
        """Returns why an island is needed. Those yet to connect may be dead, and count only for each other."""
        present = {member.name for member in self._membership.members.values()}
        if name not in present:
            present |= self._membership.awaited
        others = [other for other in present if other != name and other not in self]
        quorum = self._settings.failure.quorum
        if len(others) >= quorum:
            return None
        return f"the run has {len(others)} without it, and needs failure.quorum={quorum} islands"

    def _begin(self, name: str) -> _Departure:
        if name in self._leaving:
            return self._leaving[name]
        self._leaving[name] = _Departure(self._rounds.closed + _MOST_CYCLES * self._settings.method.fragments)
        self._membership.awaited.discard(name)
        member = self._membership.named(name)
        if member and member.training:
            self._membership.stop_stepping(member)
            self._actions.record("island_leaving", island=name)
        return self._leaving[name]

    def dismiss_finished(self) -> list[Member]:
        """Dismisses and returns the connected islands that have nothing more to give. The caller removes them."""
        finished = []
        for name, departure in self._leaving.items():
            member = self._membership.named(name)
            if member and self._is_finished(member, departure):
                member.send(DISMISSAL)
                finished.append(member)
        return finished

    def _is_finished(self, member: Member, departure: _Departure) -> bool:
        """Returns whether an island can go. If its last steps are merged, it also closes its account of data."""
        if not member.training:
            return True
        self._leases.recall_all(member)
        if not self._rounds.idle:
            return False
        if len(member.final_fragments) == self._settings.method.fragments:
            self._ledger.settle(member)
            return True
        return self._rounds.completed > departure.last_round

    def answer_finished(self) -> None:
        """Grants the requests of the islands that are no longer connected."""
        for name in [name for name in self._leaving if not self._membership.named(name)]:
            self._gone.add(name)
            self._actions.record("island_left", island=name, training=len(self._membership.training), is_retired=True)
            self._actions.extend(act.AnswerLeave(request, None) for request in self._leaving.pop(name).requests)
