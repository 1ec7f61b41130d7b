"""The two state machines of each method that has a syncer."""

from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.participant.participant import Participant
from diloco_cli.protocol.synchronous import SynchronousCoordinator, SynchronousParticipant

COORDINATORS = {"decoupled": Coordinator, "streaming": SynchronousCoordinator, "diloco": SynchronousCoordinator}
PARTICIPANTS = {"decoupled": Participant, "streaming": SynchronousParticipant, "diloco": SynchronousParticipant}
