"""An estimate of one device's memory, from the model's weights and the island's shape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from diloco_cli.machine import usable_memory
from diloco_cli.spec import attention_kernels
from diloco_cli.spec.algorithm import Muon
from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.platforms import Local
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import Weight, trained

_PROCESS_BYTES = 450 * 10**6
SYNCER_PROCESS_BYTES = 600 * 10**6

# Fitted to the TPU compiler's figures, which `just tpu` sets beside the estimate.
_LAYER_COPIES = 2.6  # of each projection's result that a layer's backward pass holds
_SCORE_COPIES = 1.5  # of the attention scores, where no kernel avoids them
_PROJECTED_SHARE = 2 / 3  # of a layer's rows that belong to projections out of the model's width


class DeviceMemory(NamedTuple):
    """In bytes."""

    parameters: int  # with an adapter, also its frozen base
    optimizer: int
    anchors: int
    checkpoint: int  # the copy that is saved while steps go on
    gradients: int
    activations: int
    logits: int  # one chunk, with the gathered embedding table and its gradient
    exchange: int  # what moving a fragment between steps needs, beyond the step's working memory
    runtime: int  # on a CPU, the process itself: Python, JAX and the compiler

    @property
    def beside_programs(self) -> int:
        return self.anchors + self.checkpoint

    @property
    def of_the_step(self) -> int:
        return self.parameters + self.optimizer + self.gradients + self.activations + self.logits


def shards(weight: Weight, shape: Shape) -> int:
    sizes = shape.mesh.sizes
    return math.prod(sizes[axis] for logical in weight.axes_on(sizes) for axis in MESH_AXES.get(logical or "", ()))


def estimate(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> DeviceMemory:
    held = {weight: weight.bytes // shards(weight, shape) for weight in weights}
    trainable = trained(weights)
    parameters, total = sum(held[weight] for weight in trainable), sum(each.bytes for each in trainable)
    one_moment = [w for w in trainable if isinstance(spec.optimizer, Muon) and w.is_matrix and not w.is_embedding]
    optimizer = 2 * parameters - sum(held[weight] for weight in one_moment)
    optimizer //= 2 if spec.optimizer.state_dtype == "bfloat16" else 1
    optimizer += parameters * (1 + spec.method.is_synchronous) * bool(spec.compression.error_feedback)
    # A sum over microbatches is a second set, and the compiler casts all weights ahead of the layers.
    cast = (_value_bytes(spec) * w.size // shards(w, shape) for w in weights if w.dtype != spec.train.compute_dtype)
    gradients = parameters * min(2, shape.microbatches) + sum(cast)
    activations, logits = _activations(spec, shape, weights), _logits(spec, shape, weights)
    anchored = total if spec.method.has_syncer else 0
    exchange = 4 * anchored // spec.method.fragments // shape.mesh.fsdp
    snapshot = optimizer + (parameters if spec.method.is_synchronous else 0)
    return DeviceMemory(
        parameters=sum(held.values()),
        optimizer=optimizer,
        anchors=anchored // shape.devices,
        checkpoint=0 if shape.chip.spills(snapshot * shape.devices) else snapshot,
        gradients=gradients,
        activations=activations,
        logits=logits,
        exchange=max(0, exchange - gradients - activations - logits),
        runtime=_PROCESS_BYTES * shape.hosts // shape.devices if shape.chip.platform == "cpu" else 0,
    )


def shard_bytes(spec: RunSpec, exact: int, update: int, shards: int, log_share: float = 1) -> int:
    """From the bytes of one fragment: the model, momentum and rounding error; the update log; and open rounds.

    The log is at its longest, a share of 1, when an island has been away for long.
    """
    count, logged = spec.method.fragments, int(min(exact - 1, log_share * exact) // update)
    payloads = update * (logged * count + 2 * spec.active_slots)
    return SYNCER_PROCESS_BYTES + (3 * exact * (count + 1) + payloads) // shards


def syncer_bytes(spec: RunSpec, exact: int, update: int) -> int:
    """While no island is away."""
    shards = spec.topology.syncer_shards
    of_shard = shard_bytes(spec, exact, update, shards, spec.checkpoint.update_log)
    return shards * of_shard + SYNCER_PROCESS_BYTES * bool(spec.shards)


def may_overflow_this_machine(spec: RunSpec) -> bool:
    """Quicker than a whole plan, since it needs no JAX. It takes payloads to be uncompressed."""
    weights = spec.weights()
    fragment = sum(weight.bytes for weight in trained(weights)) // spec.method.fragments
    syncer = syncer_bytes(spec, fragment, fragment or 1) + int(
        spec.checkpoint.update_log * fragment * spec.method.fragments
    )
    syncer *= spec.method.has_syncer
    on_cpu = {island.shape for island in spec.islands if island.shape.chip.platform == "cpu"}
    return any(sum(estimate(spec, shape, weights)) > capacity(spec, shape, syncer) for shape in on_cpu)


def capacity(spec: RunSpec, shape: Shape, syncer: int) -> int:
    """What one device may use. Islands on this machine's CPU share its memory with each other and the syncer."""
    if (memory_gib := shape.chip.memory_gib) is None:
        islands = sum(island.shape.chip == shape.chip for island in spec.islands)
        return max(0, usable_memory() - syncer) // islands // shape.devices
    return int(memory_gib * GIB * shape.chip.usable_share) // shape.chip.devices // sharing(spec, shape)


def sharing(spec: RunSpec, shape: Shape) -> int:
    """Islands to a chip. On one machine's GPUs the plan takes the worst case: that it has only enough for one."""
    if shape.chip.platform != "gpu" or not isinstance(spec.platform, Local):
        return 1
    return sum(island.shape.chip.platform == "gpu" for island in spec.islands)


def _value_bytes(spec: RunSpec) -> int:
    return 2 if spec.train.compute_dtype == "bfloat16" else 4


def _activations(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    architecture, tensor, length = spec.model.architecture(), shape.mesh.tensor, spec.train.seq_len
    attention, width = architecture.attention_layers(), architecture.axis_sizes().get("embed", 1)
    layers = max(1, len(attention))
    rows = sum(spec.active_size(each) for each in weights if each.is_matrix and not each.is_embedding) / width / layers
    column = shape.sequences_per_device * length * _value_bytes(spec)

    working = _LAYER_COPIES * column * (rows / tensor + 4 * width)
    mixing, gathered = _mixing(spec, shape, weights, width)
    working += _LAYER_COPIES * column * mixing
    if (kernel := attention_kernels.choose(spec, shape.chip)) != "splash":
        heads = max((layer.heads for layer in attention), default=0) / tensor
        per_pair = 2 if kernel == "cudnn" else 4 * heads * _SCORE_COPIES  # only a mask, or scores
        queries = min(length, attention_kernels.QUERY_BLOCK) if kernel == "blockwise" else length
        working += shape.sequences_per_device * queries * length * per_pair
    kept = {
        "none": working,
        "projections": column * (_PROJECTED_SHARE * rows + 3 * width) / tensor,
        "full": column * width / tensor,
    }
    return int(working + gathered + layers * kept[spec.train.remat])


def _mixing(spec: RunSpec, shape: Shape, weights: Sequence[Weight], width: int) -> tuple[float, float]:
    """Of a layer with experts: more values for each token, and the bytes of its gathered experts and their gradients.

    A device has room for all the choices of the tokens that it pools, since all of them might go to its experts.
    """
    experts, mesh = [weight for weight in weights if weight.role == "experts"], shape.mesh
    if not experts:
        return 0, 0
    chosen, layers = getattr(spec.model.architecture(), "experts_per_token", 1), experts[0].shape[0]
    rows = sum(map(spec.active_size, experts)) / width / layers / mesh.tensor
    size = sum(weight.size for weight in experts) / layers / mesh.expert / mesh.tensor
    return (mesh.expert - 1) * rows + mesh.expert * 2 * chosen * width, size * (4 + _value_bytes(spec))


def _logits(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    positions = -(-spec.train.seq_len // spec.loss_chunks(shape))
    logits = shape.sequences_per_device * positions * spec.model.architecture().vocab_size
    table = max((weight.size for weight in weights if weight.is_embedding), default=0)
    gradient = 0 if spec.has_adapter else 4
    return (2 * 4 * logits + (gradient + _value_bytes(spec)) * table) // shape.mesh.tensor
