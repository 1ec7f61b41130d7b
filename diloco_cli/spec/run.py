"""The spec of a whole run, and what follows from it."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field

from diloco_cli.spec import sections

BYTE_VOCABULARY = 257  # every byte, and the token that starts a document

_SHARED = (
    "seed",
    "model.",
    "method.",
    "compression.",
    "optimizer.",
    "train.tokens",
    "train.seq_len",
    "data.fingerprint",
    "data.held_out",
    "data.block_size",
)


@dataclass(frozen=True)
class IslandSpec:
    name: str
    mesh: sections.Mesh
    batch_size: int
    extra: bool = False  # added to the live run by `diloco join`

    @property
    def devices(self) -> int:
        return self.mesh.fixed_devices


class RunSpec(sections.Section):
    seed: Annotated[sections.Integer, Field(ge=0, lt=2**31)]
    run: sections.Run
    train: sections.Train
    eval: sections.Eval
    checkpoint: sections.Checkpoint
    network: sections.Network
    wandb: sections.Wandb
    model: sections.Model
    mesh: sections.Mesh
    topology: sections.Topology
    method: sections.Method
    compression: sections.Compression
    failure: sections.Failure
    chaos: sections.Chaos
    data: sections.Data
    optimizer: sections.Optimizer
    platform: sections.Platform

    @property
    def island_devices(self) -> int:
        return self.topology.devices or self.mesh.fixed_devices

    @property
    def islands(self) -> tuple[IslandSpec, ...]:
        """The islands that the run starts with, in merge order. The last `failure.standby` of them stand by."""
        mesh = self.mesh.filled(self.island_devices)
        names = (f"island-{index}" for index in range(self.topology.count + self.failure.standby))
        return tuple(IslandSpec(name, mesh, self.train.batch_size) for name in names)

    def joiner(self, name: str) -> IslandSpec:
        return IslandSpec(name, self.mesh.filled(self.island_devices), self.train.batch_size, extra=True)

    @property
    def budget(self) -> int:
        """Tokens to train on, summed over islands."""
        if self.train.steps is not None:
            training = self.islands[: self.topology.count]
            return self.train.steps * self.train.seq_len * sum(island.batch_size for island in training)
        assert self.train.tokens is not None, "validation demands one of the two"
        return self.train.tokens

    def flattened(self) -> dict[str, Any]:
        """Every value, by its dotted key."""
        values = self.model_dump(mode="json")
        seed = {"seed": values.pop("seed")}
        return seed | {f"{name}.{key}": value for name, section in values.items() for key, value in section.items()}

    def shared_settings(self) -> dict[str, str]:
        """The keys on which the syncer and every island must agree."""
        values = self.flattened() | {"train.tokens": self.budget}
        return {key: str(value) for key, value in values.items() if key.startswith(_SHARED)}

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
