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
    """Holds the decision to end the epoch, and carries it out once the merges and saves under way are done."""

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
        self.stop: act.Stop | None = None  # the first reason to stop, which later ones do not replace
        self.rollback: act.RollBack | None = None
        self.is_over = False
        self._asked_to_stop = -math.inf  # when the stop was asked for; long ago if it has to happen at once

    @property
    def is_decided(self) -> bool:
        return bool(self.stop or self.rollback or self._shards.next_epoch)

    def ask_to_stop(self, stop: act.Stop, now: float) -> None:
        """Stops the run, though perhaps after a delay that gives it a better last checkpoint."""
        if not self.stop:
            self.stop = stop
            self._asked_to_stop = now

    def stop_at_once(self, stop: act.Stop) -> None:
        self.stop = self.stop or stop

    @property
    def stops_at(self) -> float:
        """The time at which a stop takes effect.

        It is in the past, unless a stop was asked for and is being delayed.
        """
        return self._asked_to_stop + self._stop_delay()

    @property
    def trains_until(self) -> float:
        """The time at which this epoch's training ends, which is infinite until an end is decided."""
        if self.rollback or self._shards.next_epoch:
            return -math.inf
        return self.stops_at if self.stop else math.inf

    def advance(self, now: float) -> float:
        """Takes the next step towards the end, once training is over. Returns the time at which there is more to do."""
        successor = self.rollback or self._shards.next_epoch
        if successor:
            self._give_way(successor)
        elif self.stop:
            return self._wind_down(self.stop, now)
        return math.inf

    def _stop_delay(self) -> float:
        """Returns how long the run goes on after a request to stop, for the sake of a better last checkpoint."""
        if self._admission.started:
            return 0
        # Islands that outlived the last syncer hold more than any checkpoint does.
        if self._admission.has_survivors:
            return self._settings.failure.outage_seconds
        return self._settings.failure.claim_seconds if self._epoch > 1 else 0

    def _give_way(self, successor: act.RollBack | act.NextEpoch) -> None:
        """Closes every connection and hands over to the next epoch, unless the run has failed.

        After a rollback, it is the next epoch that tells each island to start over, whenever that island connects.
        """
        if self.stop and self.stop.state == "failed":
            self._end(self.stop, has_model=False)
            return
        # If the shards have ended the epoch, nothing is waited for: a lost shard never answers.
        if self._shards.next_epoch or self._is_idle:
            self.is_over = True
            for connection in [*self._membership.members, *self._shards.connected]:
                self._actions.append(act.Disconnect(connection))
            self._actions.append(successor)

    @property
    def _is_idle(self) -> bool:
        """Whether no merge and no checkpoint is under way."""
        return self._rounds.idle and self._checkpoints.idle

    def _wind_down(self, stop: act.Stop, now: float) -> float:
        """Saves the last checkpoint if one is wanted, and then ends the run. Returns when to retry a failed save."""
        if not self._is_idle:
            return math.inf
        if stop.save and self._admission.started and not self._checkpoints.last_is_done:
            if self._checkpoints.errors and now < self._checkpoints.due:
                return self._checkpoints.due
            self._save_last(now)
            return math.inf
        self._end(self._checkpoints.outcome_of(stop), has_model=self._replication.complete)
        return math.inf

    def _save_last(self, now: float) -> None:
        for member in self._membership.training:
            member.send(m.Drain())
        self._checkpoints.begin(self._state(), self._membership.training, now, is_last=True)

    def _end(self, stop: act.Stop, has_model: bool) -> None:
        """Dismisses the islands and ends the run. The shards stay, since the driver has yet to read their model."""
        self.is_over = True
        if has_model:
            self._actions.tape("end", model=self._replication.revisions, tokens=self._ledger.tokens)
        for member in self._membership.members.values():
            member.send(m.Exit(failed=False, reason=f"the run {stop.state}: {stop.reason}"))
            self._actions.append(act.Disconnect(member.connection))
        self._actions.append(act.End(stop.state, stop.reason, good_tokens=stop.good_tokens))
