"""What an island tells the syncer about itself."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from diloco_cli.protocol.messages import Hello
from diloco_cli.spec.hardware import GIGABIT_BYTES, Gpu, Slice
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec, Mesh, Shape

_SHAPE_KEYS = "compute_dtype", "remat", "max_logits"  # keys of `train` that an island's pool may override


class Setup(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an island's bits depend on, beyond the run's shared settings."""

    accelerator: str
    mesh: dict[str, int]
    batch_size: int
    microbatches: int
    train: dict[str, bool | int | str]
    gpu: dict[str, float] | None = None  # the GPU's figures, if the catalogue does not describe it

    @property
    def shape(self) -> Shape:
        """The shape in which a replay runs the island: on its one host, and with the anchors on the devices."""
        train_settings: dict[str, Any] = {key: self.train[key] for key in _SHAPE_KEYS}
        return Shape(
            slice=Slice.named(self.accelerator, Gpu(**self.gpu) if self.gpu else None),
            slices=1,
            hosts=1,
            mesh=Mesh(**self.mesh),
            batch_size=self.batch_size,
            microbatches=self.microbatches,
            offload_anchors=False,
            **train_settings,
        )


def identity(
    spec: RunSpec, island: IslandSpec, incarnation: int, hosts: Sequence[str] = (), payload_bytes: int = 0
) -> Hello:
    """Returns the part of an island's `Hello` that is the same on every connection."""
    shape = island.shape
    setup = msgspec.json.encode(_setup_of(spec, island)).decode()
    # A count of CPU devices says nothing of their speed, so CPU islands are alike only within a pool.
    place = ""
    if shape.chip.platform == "cpu":
        place = island.name if island.extra else island.pool
    link_gbps = spec.link_of(island.pool).island_gbps or math.inf
    return Hello(
        island=island.name,
        incarnation=incarnation,
        attempt=0,
        batch_size=shape.batch_size,
        devices=shape.devices,
        extra=island.extra,
        settings={},
        anchors=(),
        microbatches=shape.microbatches,
        kind=f"{setup} {shape.hosts} {spec.train.min_step_seconds} {place}",
        hosts=tuple(hosts),
        setup=setup,
        declared_upload=payload_bytes / (link_gbps * GIGABIT_BYTES),
    )


def _setup_of(spec: RunSpec, island: IslandSpec) -> Setup:
    shape = island.shape
    train = spec.train
    # The keys of `train` that may differ between islands and affect their programs, and have no field of their own.
    keys = {*train.keys_with(Fact.PER_ISLAND)} - {*train.keys_with(Fact.NOT_COMPILED), *Setup.__struct_fields__}
    gpu = spec.pools[island.pool].gpu
    return Setup(
        accelerator=str(shape.slice),
        mesh=shape.mesh.shown,
        batch_size=shape.batch_size,
        microbatches=shape.microbatches,
        train=train.model_dump(include=keys) | {key: getattr(shape, key) for key in _SHAPE_KEYS},
        gpu=gpu.model_dump() if gpu else None,
    )
