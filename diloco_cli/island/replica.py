"""Carries out the protocol's tasks on an island's parameters."""

from collections.abc import Callable
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh

from diloco_cli.island.anchors import Anchors
from diloco_cli.island.trainer import Trainer
from diloco_cli.spec.blueprint import Params
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import Arrays
from diloco_cli.sync import messages as m
from diloco_cli.sync.codecs import CODECS
from diloco_cli.sync.layout import Layout
from diloco_cli.sync.memory import Place
from diloco_cli.sync.rules import Rules
from diloco_cli.sync.tasks import Contribute, Overwrite, Upload


class Replica:
    """Methods that return a function start the work; any thread may call the function later, for the result."""

    def __init__(self, spec: RunSpec, batch_size: int, mesh: Mesh) -> None:
        self.trainer = Trainer(spec, batch_size, mesh)
        self.layout = Layout.of(self.trainer.blueprint.weights, spec.method.fragments)
        self.codec = CODECS[spec.compression.codec]
        self._anchors = Anchors(self.layout, self.codec, mesh, self.trainer.params)
        self.trainer.params = self._anchors.warm_up(self.trainer.params)
        # A cut holds the contributions that are in flight, so blocking methods remember the latest.
        self._remembered = Rules.of(spec).window if spec.method.blocking else 0
        self._sent: dict[int, Callable[[], m.Contribution]] = {}

    def checksums(self) -> list[int]:
        return [self._anchors.checksum(fragment) for fragment in range(self.layout.count)]

    def contribute(self, task: Contribute) -> Callable[[], m.Contribution]:
        fetch = self._anchors.contribution(self.trainer.params, task.fragment)

        def complete() -> m.Contribution:
            payload, peak = fetch()
            return msgspec.structs.replace(task.header, payload=payload, peak=peak)

        self._sent[task.header.round] = complete
        self._sent = {r: each for r, each in self._sent.items() if 0 <= task.header.round - r <= self._remembered}
        return complete

    def upload(self, task: Upload) -> Callable[[], m.Copy]:
        fetch = self._anchors.copy(task.header.fragment)
        return lambda: msgspec.structs.replace(task.header, payload=fetch())

    def overwrite(self, task: Overwrite) -> bool:
        """Whether the anchor now has the bits that it should."""
        change = self._anchors.install if task.is_exact else self._anchors.apply
        self.trainer.params = change(self.trainer.params, task.fragment, task.payload)
        return self.holds(task.fragment, task.checksum)

    def holds(self, fragment: int, checksum: int) -> bool:
        return self._anchors.checksum(fragment) == checksum

    def global_model(self) -> Params:
        return self._anchors.global_model(self.trainer.params)

    def reset(self) -> None:
        self.trainer.params = self.global_model()
        self.trainer.reset_optimizer()

    def snapshot(self, place: Place | None) -> Callable[[], Arrays]:
        """The moments and, for a cut, everything else. Copied on the devices: the next step donates the originals."""
        live = _numbered("moments", self.trainer.state) | (_numbered("params", self.trainer.params) if place else {})
        copies = jax.device_put(live, may_alias=False)
        in_flight = [self._sent[header.round] for header in (place.in_flight if place else ()) if header.steps]

        def fetch() -> Arrays:
            arrays = jax.device_get(copies)
            if place:
                arrays["place"] = np.frombuffer(msgspec.json.encode(place), np.uint8)
            for contribution in (complete() for complete in in_flight):
                arrays[f"payload_{contribution.round}"] = np.frombuffer(contribution.payload, np.uint8)
            return arrays

        return fetch

    def restore_moments(self, arrays: Arrays) -> None:
        self.trainer.state = _restored("moments", self.trainer.state, arrays)

    def restore_cut(self, arrays: Arrays) -> tuple[Place, list[m.Contribution]]:
        """Also returns the contributions that were in flight."""
        self.restore_moments(arrays)
        self.trainer.params = _restored("params", self.trainer.params, arrays)
        place = msgspec.json.decode(arrays["place"].data, type=Place)
        in_flight = [
            msgspec.structs.replace(header, payload=arrays[f"payload_{header.round}"].data) if header.steps else header
            for header in place.in_flight
        ]
        self._sent = {contribution.round: _constant(contribution) for contribution in in_flight}
        return place, in_flight


def _constant(contribution: m.Contribution) -> Callable[[], m.Contribution]:
    return lambda: contribution


def _numbered(kind: str, tree: Any) -> dict[str, jax.Array]:
    return {f"{kind}_{index}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def _restored(kind: str, like: Any, arrays: Arrays) -> Any:
    """Whole arrays were saved, so any mesh can take them."""
    leaves = [
        jax.device_put(arrays[key], leaf.sharding, may_alias=False) for key, leaf in _numbered(kind, like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
