"""What an island tells the syncer about itself."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from diloco_cli.protocol.messages import Hello
from diloco_cli.spec.hardware import Gpu, Slice
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec, Mesh, Shape

_OF_THE_SHAPE = "compute_dtype", "remat", "max_logits"  # keys of `train` for which its pool may have another value


class Setup(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an island's bits depend on, beyond the run's shared settings."""

    accelerator: str
    mesh: dict[str, int]
    batch_size: int
    microbatches: int
    train: dict[str, bool | int | str]
    gpu: dict[str, float] | None = None  # if the catalogue does not describe it

    @property
    def shape(self) -> Shape:
        """On one host."""
        chips = Slice.named(self.accelerator, Gpu(**self.gpu) if self.gpu else None)
        own: dict[str, Any] = {key: self.train[key] for key in _OF_THE_SHAPE}
        return Shape(chips, 1, 1, Mesh(**self.mesh), self.batch_size, self.microbatches, **own, offload_anchors=False)


def identity(
    spec: RunSpec, island: IslandSpec, incarnation: int, hosts: Sequence[str] = (), payload_bytes: int = 0
) -> Hello:
    """The part of its `Hello` that is the same on every connection."""
    shape = island.shape
    train = spec.train
    own = {*train.keys_with(Fact.PER_ISLAND)} - {*train.keys_with(Fact.NOT_COMPILED), *Setup.__struct_fields__}
    sizes = (shape.mesh.shown, shape.batch_size, shape.microbatches)
    gpu = spec.pools[island.pool].gpu
    settings = train.model_dump(include=own) | {key: getattr(shape, key) for key in _OF_THE_SHAPE}
    setup = Setup(str(shape.slice), *sizes, settings, gpu.model_dump() if gpu else None)
    encoded = msgspec.json.encode(setup).decode()
    # A count of CPU devices says nothing of their speed, so those are alike only within a pool.
    place = (island.name if island.extra else island.pool) if shape.chip.platform == "cpu" else ""
    kind = f"{encoded} {shape.hosts} {train.min_step_seconds} {place}"
    hello = Hello(island.name, incarnation, 0, shape.batch_size, shape.devices, island.extra, settings={}, anchors=())
    upload = 8e-9 * payload_bytes / (spec.link_of(island.pool).island_gbps or math.inf)
    return replace(
        hello, declared_upload=upload, microbatches=shape.microbatches, kind=kind, hosts=tuple(hosts), setup=encoded
    )
