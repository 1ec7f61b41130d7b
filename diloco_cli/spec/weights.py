"""What is known of a model's weights without their values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from diloco_cli.spec.architecture import MESH_AXES, Architecture, Described, LogicalAxes

Role = Literal["", "experts", "routers"]


class Weight(NamedTuple):
    """The description of one of a model's arrays."""

    name: str
    shape: tuple[int, ...]
    axes: LogicalAxes
    is_frozen: bool = False  # it is never trained, sent or checkpointed
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * (2 if self.dtype == "bfloat16" else 4)

    @property
    def is_embedding(self) -> bool:
        return "vocab" in self.axes or "positions" in self.axes

    @property
    def role(self) -> Role:
        """The weight's part in a mixture of experts, or "" if it has none."""
        if "experts" in self.axes:
            return "experts"
        return "routers" if "routes" in self.axes else ""

    @property
    def is_stacked(self) -> bool:
        """Whether it holds many layers' weights along its first axis."""
        return self.axes[:1] == ("layers",)

    @property
    def is_matrix(self) -> bool:
        return sum(axis != "layers" for axis in self.axes) >= 2

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether it is a matrix between two hidden layers, and so no embedding or head."""
        return self.is_matrix and not self.is_embedding

    def axes_on(self, mesh: Mapping[str, int]) -> LogicalAxes:
        """Returns the logical axes to shard by on a mesh of these sizes.

        A vocabulary that the mesh does not divide, such as GPT-2's odd one, stays whole.
        """
        vocab_shards = math.prod(mesh[mesh_axis] for mesh_axis in MESH_AXES["vocab"])
        sizes = dict(zip(self.axes, self.shape, strict=False))
        return tuple(None if axis == "vocab" and sizes[axis] % vocab_shards else axis for axis in self.axes)


def trained(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if not weight.is_frozen]


def weights_of(architecture: Architecture) -> Sequence[Weight]:
    """Returns a model's weights as its architecture lists them, or else by tracing the model."""
    if isinstance(architecture, Described):
        return sorted(Weight(*described) for described in architecture.weights())
    from diloco_cli.spec.traced_model import TracedModel  # JAX takes seconds to import

    return [Weight(*described) for described in TracedModel(architecture, "float32").weights]
