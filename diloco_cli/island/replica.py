"""Carries out the protocol's tasks on an island's anchors."""

from collections.abc import Callable

import msgspec

from diloco_cli.algorithm.codecs import CODECS
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.island.anchors import Anchors
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.tasks import Contribute, Overwrite, Upload
from diloco_cli.protocol.settings import Rules
from diloco_cli.protocol.state import Place
from diloco_cli.spec.run import RunSpec
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.state import Trainer


class Replica:
    """Methods that return a function start the work; any thread may call the function later, for the result."""

    def __init__(self, spec: RunSpec, trainer: Trainer, hosts: Hosts) -> None:
        self.layout = Layout.of(trainer.programs.blueprint.weights, spec.method.fragments)
        self.codec = CODECS[spec.compression.codec]
        self.anchors = Anchors(self.layout, self.codec, trainer, hosts)
        # A cut holds the contributions that are in flight, so blocking methods remember the latest.
        self._remembered = Rules.of(spec).window if spec.method.blocking else 0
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

    def with_payloads(self, place: Place) -> Callable[[], Place]:
        senders = [self._sent[header.round] if header.steps else _constant(header) for header in place.in_flight]
        return lambda: msgspec.structs.replace(place, in_flight=tuple(complete() for complete in senders))

    def return_to(self, place: Place) -> None:
        self._sent = {contribution.round: _constant(contribution) for contribution in place.in_flight}


def _constant(contribution: m.Contribution) -> Callable[[], m.Contribution]:
    return lambda: contribution
