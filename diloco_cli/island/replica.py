"""Carries out the protocol's tasks on an island's parameters."""

from collections.abc import Callable

import msgspec
from jax.sharding import Mesh

from diloco_cli.island.anchors import Anchors
from diloco_cli.island.trainer import Trainer
from diloco_cli.spec.blueprint import Params
from diloco_cli.spec.run import RunSpec
from diloco_cli.sync import messages as m
from diloco_cli.sync.codecs import CODECS
from diloco_cli.sync.layout import Layout
from diloco_cli.sync.participant import Contribute, Overwrite, Upload


class Replica:
    def __init__(self, spec: RunSpec, batch_size: int, mesh: Mesh) -> None:
        self.trainer = Trainer(spec, batch_size, mesh)
        self.layout = Layout.of(self.trainer.blueprint.weights, spec.method.fragments)
        self.codec = CODECS[spec.compression.codec]
        self._anchors = Anchors(self.layout, self.codec, mesh, self.trainer.params)
        self.trainer.params = self._anchors.warm_up(self.trainer.params)

    def checksums(self) -> list[int]:
        return [self._anchors.checksum(fragment) for fragment in range(self.layout.count)]

    def contribute(self, task: Contribute) -> Callable[[], m.Contribution]:
        fetch = self._anchors.contribution(self.trainer.params, task.fragment)

        def complete() -> m.Contribution:
            payload, peak = fetch()
            return msgspec.structs.replace(task.header, payload=payload, peak=peak)

        return complete

    def upload(self, task: Upload) -> Callable[[], m.Copy]:
        fetch = self._anchors.copy(task.header.fragment)
        return lambda: msgspec.structs.replace(task.header, payload=fetch())

    def overwrite(self, task: Overwrite) -> bool:
        """Whether the anchor now has the bits that it should."""
        change = self._anchors.install if task.is_copy else self._anchors.apply
        self.trainer.params = change(self.trainer.params, task.fragment, task.payload)
        return self._anchors.checksum(task.fragment) == task.checksum

    def global_model(self) -> Params:
        return self._anchors.global_model(self.trainer.params)

    def reset(self) -> None:
        self.trainer.params = self.global_model()
        self.trainer.reset_optimizer()
