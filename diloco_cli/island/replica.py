"""Carries out the protocol's tasks on an island's anchors."""

from collections.abc import Callable

import msgspec

from diloco_cli.algorithm.codecs import CODECS
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.island.anchors import Anchors
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.tasks import Contribute, Overwrite, Upload
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import IslandSnapshot
from diloco_cli.spec.run import RunSpec
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.state import TrainState


class Replica:
    """Methods that return a function start the work; any thread may call the function later, for the result."""

    def __init__(self, spec: RunSpec, train_state: TrainState, hosts: Hosts) -> None:
        self.layout = Layout.of(train_state.programs.abstract_model.weights, spec.method.fragments)
        self.codec = CODECS[spec.compression.codec]
        self.anchors = Anchors(self.layout, self.codec, train_state, hosts)
        # A snapshot holds the contributions that are in flight, so synchronous methods remember the latest.
        self._remembered = ProtocolSettings.of(spec).window if spec.method.is_synchronous else 0
        self._sent: dict[int, Callable[[], m.Contribution]] = {}

    def checksums(self) -> list[int]:
        return [self.anchors.checksum(fragment) for fragment in range(self.layout.count)]

    def contribute(self, task: Contribute) -> Callable[[], m.Contribution]:
        fetch = self.anchors.contribution(task.fragment)

        def complete() -> m.Contribution:
            payload, peak = fetch()
            return msgspec.structs.replace(task.header, payload=payload, peak=peak)

        self._sent[task.header.round] = complete
        self._sent = {r: each for r, each in self._sent.items() if 0 <= task.header.round - r <= self._remembered}
        return complete

    def upload(self, task: Upload) -> Callable[[], m.Copy]:
        fetch = self.anchors.copy(task.header.fragment)
        return lambda: msgspec.structs.replace(task.header, payload=fetch())

    def overwrite(self, task: Overwrite) -> bool:
        """Whether the anchor now has the bits that it should."""
        return self.anchors.overwrite(task.fragment, task.is_exact, payload=task.payload) == task.checksum

    def holds(self, fragment: int, checksum: int) -> bool:
        return self.anchors.checksum(fragment) == checksum

    def with_payloads(self, snapshot: IslandSnapshot) -> Callable[[], IslandSnapshot]:
        senders = [self._sent[header.round] if header.steps else _constant(header) for header in snapshot.in_flight]
        return lambda: msgspec.structs.replace(snapshot, in_flight=tuple(complete() for complete in senders))

    def return_to(self, snapshot: IslandSnapshot) -> None:
        self._sent = {contribution.round: _constant(contribution) for contribution in snapshot.in_flight}


def _constant(contribution: m.Contribution) -> Callable[[], m.Contribution]:
    return lambda: contribution
