"""How an epoch ends: with the run, after a last checkpoint, or by giving way to the next epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.admission import Admission
from diloco_cli.protocol.coordinator.checkpointing import Checkpointing
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.membership import Membership
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState


@dataclass
class Ending:
    _settings: ProtocolSettings
    _epoch: int
    _membership: Membership
    _ledger: DataLedger
    _shards: Shards
    _replication: Replication
    _rounds: Rounds
    _checkpoints: Checkpointing
    _admission: Admission
    _state: Callable[[], CoordinatorState]
    _actions: act.ActionQueue

    def __post_init__(self) -> None:
        self.stop: act.Stop | None = None  # the first reason stands
        self.rollback: act.RollBack | None = None
        self.is_over = False
        self._asked_to_stop = -math.inf

    @property
    def is_decided(self) -> bool:
        return bool(self.stop or self.rollback or self._shards.next_epoch)

    def ask_to_stop(self, stop: act.Stop, now: float) -> None:
        if not self.stop:
            self.stop = stop
            self._asked_to_stop = now

    def stop_at_once(self, stop: act.Stop) -> None:
        self.stop = self.stop or stop

    @property
    def stops_at(self) -> float:
        """In the past, unless a stop was asked for and there is reason to delay it."""
        return self._asked_to_stop + self._stop_delay()

    @property
    def trains_until(self) -> float:
        if self.rollback or self._shards.next_epoch:
            return -math.inf
        return self.stops_at if self.stop else math.inf

    def advance(self, now: float) -> float:
        """Once training is over. Returns when it next has something to do."""
        successor = self.rollback or self._shards.next_epoch
        if successor:
            self._give_way(successor)
        elif self.stop:
            return self._wind_down(self.stop, now)
        return math.inf

    def _stop_delay(self) -> float:
        """How long the run goes on after a request to stop, for the sake of a better last checkpoint."""
        if self._admission.started:
            return 0
        # Islands that outlived the last syncer hold more than any checkpoint does.
        if self._admission.has_survivors:
            return self._settings.failure.outage_seconds
        return self._settings.failure.claim_seconds if self._epoch > 1 else 0

    def _give_way(self, successor: act.RollBack | act.NextEpoch) -> None:
        """After a rollback, the next epoch tells each island to start over, whenever that island connects."""
        if self.stop and self.stop.state == "failed":
            self._end(self.stop, has_model=False)
        elif self._shards.next_epoch or (self._rounds.idle and self._checkpoints.idle):  # a lost shard never answers
            self.is_over = True
            self._actions += [*map(act.Disconnect, [*self._membership.members, *self._shards.connected]), successor]

    def _wind_down(self, stop: act.Stop, now: float) -> float:
        if not (self._rounds.idle and self._checkpoints.idle):
            return math.inf
        if stop.save and self._admission.started and not self._checkpoints.last_is_done:
            if self._checkpoints.errors and now < self._checkpoints.due:
                return self._checkpoints.due
            self._save_last(now)
            return math.inf
        self._end(self._checkpoints.outcome_of(stop), self._replication.complete)
        return math.inf

    def _save_last(self, now: float) -> None:
        for member in self._membership.training:
            member.send(m.Drain())
        self._checkpoints.begin(self._state(), self._membership.training, now, is_last=True)

    def _end(self, stop: act.Stop, has_model: bool) -> None:
        """The shards stay, since the driver has yet to read the model from them."""
        self.is_over = True
        if has_model:
            self._actions.tape("end", model=self._replication.revisions, tokens=self._ledger.tokens)
        for member in self._membership.members.values():
            member.send(m.Exit(failed=False, reason=f"the run {stop.state}: {stop.reason}"))
            self._actions.append(act.Disconnect(member.connection))
        self._actions.append(act.End(stop.state, stop.reason, good_tokens=stop.good_tokens))
