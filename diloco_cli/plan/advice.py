"""What is wrong with a pool's mesh."""

from collections.abc import Iterator, Sequence

from diloco_cli.plan import memory
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import Weight

_LARGE_TENSOR_BYTES = 256 * 2**20
_INNER_AXES = {
    "tensor": "Tensor parallelism",
    "context": "Context parallelism",
    "fsdp": "FSDP",
    "expert": "Expert parallelism",
}


def mesh_warnings(name: str, shape: Shape, weights: Sequence[Weight]) -> Iterator[str]:
    """Yields a warning for each way in which the mesh of the pool `name` wastes time or memory."""
    inner_axes = " x ".join(f"mesh.{axis}" for axis in shape.mesh.shown if axis != "data")
    for axis, label in _INNER_AXES.items():
        if shape.across_slices[axis] > 1 and shape.chip.platform != "cpu":
            yield (
                f"{label} leaves a slice in pool {name}: its collectives will cross the data-centre network in "
                f"every layer. Keep {inner_axes} within the {shape.slice.devices} devices of {shape.slice}."
            )

    for weight in weights:
        if weight.axes_on(shape.mesh.sizes) != weight.axes:
            yield f"mesh.tensor={shape.mesh.tensor} does not divide the vocabulary, so only FSDP splits {weight.name}."
    replicated = [weight for weight in weights if memory.shards(weight, shape) == 1 and shape.devices > 1]
    largest = max(replicated, key=lambda weight: weight.size, default=None)
    if largest and largest.bytes > _LARGE_TENSOR_BYTES:
        yield (
            f"{largest.name} ({largest.bytes / GIB:.1f} GiB) is replicated on every device of pool {name}. "
            "Use mesh.fsdp or mesh.tensor to split it."
        )
