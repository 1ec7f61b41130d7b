"""What can keep a run from training, and for how long that is waited out."""

import math
from dataclasses import dataclass

from diloco_cli.protocol.coordinator.global_model.replication import Replication
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.membership import Membership
from diloco_cli.protocol.coordinator.rounds import Rounds
from diloco_cli.protocol.settings import ProtocolSettings


@dataclass
class OutageWatch:
    _settings: ProtocolSettings
    _membership: Membership
    _shards: Shards
    _replication: Replication
    _rounds: Rounds
    deadline: float = math.inf  # when the present outage has lasted too long

    def check(self, now: float) -> str | None:
        """Returns the reason to fail the run, once it has been unable to train for too long."""
        outage = self._outage()
        if outage is None:
            self.deadline = math.inf
            return None
        description, timeout = outage
        self.deadline = min(self.deadline, now + timeout)
        if now < self.deadline:
            return None
        self.deadline = math.inf
        return f"{description} for {timeout:g} s"

    def _outage(self) -> tuple[str, float] | None:
        """Returns what keeps the run from training, with the seconds for which that may last, or else None."""
        failure = self._settings.failure
        if not self._shards.is_complete:
            timeout = max(failure.outage_seconds, failure.startup_seconds) + self._settings.queue_seconds
            return f"{', '.join(self._shards.missing)} did not connect", timeout
        if self._replication.is_stranded:
            return "no island had an intact model", failure.outage_seconds
        needed = 1 if self._rounds.draining else failure.quorum
        if len(self._membership.members) + len(self._membership.awaited) < needed:
            # Islands that a scheduler has taken back may all be in its queue again.
            timeout = failure.outage_seconds + self._settings.queue_seconds
            return f"fewer than {needed} islands were connected", timeout
        return None
