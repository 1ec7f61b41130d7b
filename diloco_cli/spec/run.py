"""The spec of a whole run, and what follows from it."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field

from diloco_cli.spec import sections

BYTE_VOCABULARY = 257  # every byte, and the token that starts a document


@dataclass(frozen=True)
class IslandSpec:
    name: str
    mesh: sections.Mesh
    batch_size: int

    @property
    def devices(self) -> int:
        return self.mesh.fixed_devices


class RunSpec(sections.Section):
    seed: Annotated[sections.Integer, Field(ge=0, lt=2**31)]
    run: sections.Run
    train: sections.Train
    eval: sections.Eval
    wandb: sections.Wandb
    model: sections.Model
    mesh: sections.Mesh
    topology: sections.Topology
    method: sections.Method
    compression: sections.Compression
    failure: sections.Failure
    data: sections.Data
    optimizer: sections.Optimizer
    platform: sections.Platform

    @property
    def island_devices(self) -> int:
        return self.topology.devices or self.mesh.fixed_devices

    @property
    def islands(self) -> tuple[IslandSpec, ...]:
        """The islands that the run starts with, in merge order."""
        mesh = self.mesh.filled(self.island_devices)
        names = (f"island-{index}" for index in range(self.topology.count))
        return tuple(IslandSpec(name, mesh, self.train.batch_size) for name in names)

    @property
    def budget(self) -> int:
        """Tokens to train on, summed over islands."""
        if self.train.steps is not None:
            return self.train.steps * self.train.seq_len * sum(island.batch_size for island in self.islands)
        assert self.train.tokens is not None, "validation demands one of the two"
        return self.train.tokens

    def shared_settings(self) -> dict[str, str]:
        """The keys on which the syncer and every island must agree."""
        shared = self.model_dump(mode="json", include={"model", "method", "compression", "optimizer"})
        settings = {f"{name}.{key}": value for name, keys in shared.items() for key, value in keys.items()}
        settings |= {
            "seed": self.seed,
            "train.tokens": self.budget,
            "train.seq_len": self.train.seq_len,
            "data.fingerprint": self.data.fingerprint,
            "data.held_out": self.data.held_out,
            "data.block_size": self.data.block_size,
        }
        return {key: str(value) for key, value in settings.items()}

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
