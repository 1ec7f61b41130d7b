"""What an island tells the syncer about itself."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from diloco_cli.spec.hardware import Slice
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec, Mesh, Shape

_OWN_SETTINGS = {"compute_dtype", "remat", "attention", "max_logits"}


class Setup(msgspec.Struct, frozen=True):
    """What an island's bits depend on, beyond the run's shared settings."""

    accelerator: str
    mesh: dict[str, int]
    batch_size: int
    microbatches: int
    train: dict[str, int | str]

    @property
    def shape(self) -> Shape:
        """On one host."""
        return Shape(Slice.named(self.accelerator), 1, 1, Mesh(**self.mesh), self.batch_size, self.microbatches)


class Identity(NamedTuple):
    name: str
    incarnation: int
    batch_size: int
    devices: int
    extra: bool = False
    microbatches: int = 1
    kind: str = ""
    hosts: tuple[str, ...] = ()
    setup: str = ""

    @classmethod
    def of(cls, spec: RunSpec, island: IslandSpec, incarnation: int, hosts: Sequence[str] = ()) -> "Identity":
        shape, train = island.shape, spec.train.model_dump(include=_OWN_SETTINGS)
        setup = msgspec.json.encode(
            Setup(str(shape.slice), shape.mesh.sizes, shape.batch_size, shape.microbatches, train)
        ).decode()
        # A count of CPU devices says nothing of their speed, so those are alike only within a pool.
        place = (island.name if island.extra else island.pool) if shape.chip.platform == "cpu" else ""
        kind = f"{setup} {shape.hosts} {spec.train.min_step_seconds} {place}"
        return cls(
            island.name,
            incarnation,
            shape.batch_size,
            shape.devices,
            island.extra,
            shape.microbatches,
            kind,
            tuple(hosts),
            setup,
        )
