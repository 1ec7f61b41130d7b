"""What is known of a model's weights without their values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from diloco_cli.spec import quantization
from diloco_cli.spec.architecture import MESH_AXES, Architecture, Described, LogicalAxes

Role = Literal["", "experts", "routers"]
REFERENCE_PREFIX = "reference."  # of the frozen copy of a weight that is trained

FLOAT32_BYTES = 4
VALUE_BYTES = {"float32": FLOAT32_BYTES, "bfloat16": 2, "uint8": 1, "int8": 1}


class Weight(NamedTuple):
    """The description of one of a model's arrays."""

    name: str
    shape: tuple[int, ...]
    axes: LogicalAxes
    is_frozen: bool = False  # it is never trained, sent or checkpointed
    dtype: str = "float32"
    quantized_as: str | None = None  # nf4 or int8, in place of `dtype`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return sum(array.size * VALUE_BYTES[array.dtype] for array in self.arrays())

    def arrays(self) -> list["Weight"]:
        """Describes the arrays that hold it: itself or, if it is quantized, its codes and then their scales."""
        if not self.quantized_as:
            return [self]
        *leading, width = self.shape
        dtype, values_per_code = quantization.CODES[self.quantized_as]
        axes = (*self.axes[:-1], "blocks" if self.axes[-1] == "embed" else None)
        codes = Weight(self.name, (*leading, width // values_per_code), axes, is_frozen=True, dtype=dtype)
        scales = codes._replace(
            name=self.name + quantization.SCALES_SUFFIX,
            shape=(*leading, width // quantization.block_size(width)),
            dtype=quantization.SCALE_DTYPE,
        )
        return [codes, scales]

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

        A vocabulary that the mesh does not divide, such as GPT-2's odd one, stays whole. So do a row's blocks.
        """

        def stays_whole(axis: str | None, size: int) -> bool:
            return axis in ("vocab", "blocks") and size % math.prod(mesh[name] for name in MESH_AXES[axis]) > 0

        return tuple(
            None if stays_whole(axis, size) else axis for axis, size in zip(self.axes, self.shape, strict=False)
        )


def arrays_of(weights: Iterable[Weight]) -> list[Weight]:
    return [array for weight in weights for array in weight.arrays()]


def trained(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if not weight.is_frozen]


def parameters_in(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


def weights_of(architecture: Architecture) -> Sequence[Weight]:
    """Returns a model's weights as its architecture lists them, or else by tracing the model."""
    if isinstance(architecture, Described):
        return sorted(Weight(*described) for described in architecture.weights())
    from diloco_cli.spec.traced_model import TracedModel  # JAX takes seconds to import

    return [Weight(*described) for described in TracedModel(architecture, "float32").weights]
