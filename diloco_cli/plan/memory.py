"""An estimate of one device's memory, from the model's weights and the island's shape."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from diloco_cli.machine import Card, usable_memory, visible_gpus
from diloco_cli.plan.gpu_memory import GpuStep
from diloco_cli.spec.algorithm import Muon
from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.hardware import GIB, RESIDENT_ANCHORS
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Mesh, Shape
from diloco_cli.spec.weights import FLOAT32_BYTES, VALUE_BYTES, Weight, arrays_of, parameters_in, trained

_PROCESS_BYTES = 450 * 10**6
_ACCELERATOR_PROCESS_BYTES = 4 * 10**9  # an allowance for the runtime and the compiler on the host, not a measurement
SYNCER_PROCESS_BYTES = 600 * 10**6

# Fitted to the TPU compiler's figures, which `just tpu` sets beside the estimate. They also serve CPUs.
_LAYER_COPIES = 2.6  # of each projection's result that a layer's backward pass holds
_SCORE_COPIES = 1.5  # of the attention scores, where no kernel avoids them
_PROJECTED_SHARE = 2 / 3  # of a layer's rows that belong to projections out of the model's width


class DeviceMemory(NamedTuple):
    """The bytes that one device needs, by kind."""

    parameters: int  # with an adapter, also its frozen base; or the copy that is the objective's reference
    optimizer: int
    anchors: int
    checkpoint: int  # on a CPU, the copy that is saved while steps go on; an accelerator's is on its host
    gradients: int
    activations: int
    logits: int  # one chunk, with the gathered embedding table and its gradient
    exchange: int  # what moving a fragment between steps needs, beyond the step's working memory
    runtime: int  # on a CPU, the process itself: Python, JAX and the compiler


def shards(weight: Weight, shape: Shape) -> int:
    """Returns the number of pieces that an island's mesh splits a weight into."""
    sizes = shape.mesh.sizes
    return math.prod(sizes[axis] for logical in weight.axes_on(sizes) for axis in MESH_AXES.get(logical or "", ()))


def estimate(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> DeviceMemory:
    """Estimates what one device of an island of this shape holds at its peak."""
    is_on_cpu = shape.chip.platform == "cpu"
    optimizer = _optimizer(spec, shape, weights)
    snapshot = _snapshot(spec, shape, weights)
    is_snapshot_in_memory = is_on_cpu and not shape.chip.spills(snapshot * shape.devices)

    gradient_sets = 2 if shape.microbatches > 1 else 1  # the sum over microbatches is a second set
    gradients = _held(shape, trained(weights)) * gradient_sets
    if shape.chip.platform == "gpu":
        step = GpuStep(spec, shape, weights)
        activations = step.activations
        logits = step.logits
    else:
        # These compilers cast all weights ahead of the layers.
        plain = [weight for weight in [*weights, *spec.reference_weights()] if not weight.quantized_as]
        cast = [weight._replace(dtype=shape.compute_dtype) for weight in plain if weight.dtype != shape.compute_dtype]
        gradients += _held(shape, cast)
        activations = _activations(spec, shape, weights)
        logits = _logits(spec, shape, weights)

    fragments = spec.method.fragments
    anchor_bytes = _anchored(spec, weights)
    resident_fragments = min(RESIDENT_ANCHORS, fragments) if shape.offload_anchors else fragments
    exchange = 4 * anchor_bytes // fragments // shape.mesh.column_shards
    return DeviceMemory(
        parameters=_held(shape, [*weights, *spec.reference_weights()]),
        optimizer=optimizer,
        anchors=anchor_bytes * resident_fragments // fragments // shape.devices,
        checkpoint=snapshot if is_snapshot_in_memory else 0,
        gradients=gradients,
        activations=activations,
        logits=logits,
        exchange=max(0, exchange - gradients - activations - logits),
        runtime=_PROCESS_BYTES * shape.hosts // shape.devices if is_on_cpu else 0,
    )


def host_bytes(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Returns what each host holds for its accelerators: a checkpoint's copy, and any offloaded anchors."""
    if shape.chip.platform == "cpu":
        return 0
    anchors = _anchored(spec, weights) // shape.hosts if shape.offload_anchors else 0
    return _snapshot(spec, shape, weights) * shape.devices_per_host + anchors


def host_process_bytes(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Returns the memory that an island's process needs on each host. On a CPU, that includes its devices'."""
    if shape.chip.platform == "cpu":
        return sum(estimate(spec, shape, weights)) * shape.devices_per_host
    return _ACCELERATOR_PROCESS_BYTES + host_bytes(spec, shape, weights)


def initial_model_bytes(spec: RunSpec, weights: Sequence[Weight]) -> int:
    """Returns the bytes of `init.source` that a new island has to fetch: an adapter's base, or a reference."""
    if not spec.keeps_initial_model:
        return 0
    kept = [weight for weight in weights if weight.is_frozen or not spec.has_adapter]
    return sum(array.bytes for array in arrays_of(kept))


def saved_anchor_bytes(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Returns the most that each host keeps in `checkpoint.anchors_dir`: a copy, and updates of up to as many bytes."""
    return 2 * _anchored(spec, weights) // shape.hosts


def island_checkpoint_bytes(spec: RunSpec, with_parameters: bool) -> int:
    """Returns the bytes of one island's optimizer state in a checkpoint, with or without its trained parameters."""
    weights = spec.weights()
    unsharded = dataclasses.replace(spec.islands[0].shape, mesh=Mesh.of())
    parameter_bytes = _held(unsharded, trained(weights)) if with_parameters else 0
    return _optimizer(spec, unsharded, weights) + parameter_bytes


def _held(shape: Shape, weights: Iterable[Weight]) -> int:
    """Returns the bytes of one device's shards of these weights."""
    return sum(array.bytes // shards(array, shape) for array in arrays_of(weights))


def _optimizer(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Returns one device's bytes of the optimizer's state, and of what error feedback keeps beside it."""
    trainable = trained(weights)
    parameter_bytes = _held(shape, trainable)
    moment_bytes = 2 * parameter_bytes
    if isinstance(spec.optimizer, Muon):  # it keeps only one moment for the matrices that it orthogonalizes
        moment_bytes -= _held(shape, [weight for weight in trainable if weight.is_hidden_matrix])
    if spec.optimizer.state_dtype == "bfloat16":
        moment_bytes //= 2
    if not spec.compression.error_feedback:
        return moment_bytes
    companions = 2 if spec.method.is_synchronous else 1  # the error, and under a synchronous method what was sent
    return moment_bytes + companions * parameter_bytes


def _snapshot(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Returns one device's bytes of the copy that a checkpoint is written from."""
    parameters = _held(shape, trained(weights)) if spec.method.is_synchronous else 0
    return _optimizer(spec, shape, weights) + parameters


def _anchored(spec: RunSpec, weights: Sequence[Weight]) -> int:
    """Returns the bytes of all of an island's anchors."""
    return sum(weight.bytes for weight in trained(weights)) if spec.method.has_syncer else 0


def shard_bytes(spec: RunSpec, exact: int, update: int, shards: int, log_share: float = 1) -> int:
    """Returns the memory of one of the syncer's shards. `exact` and `update` are the bytes of one fragment's payloads.

    It holds the model with its momentum and rounding error, the update log, and the open rounds. The log is at its
    longest, a `log_share` of 1, when an island has been away for long.
    """
    fragments = spec.method.fragments
    state = 3 * exact * (fragments + 1)
    logged_per_fragment = int(min(exact - 1, log_share * exact) // update)
    payloads = update * (logged_per_fragment * fragments + 2 * spec.active_slots)
    return SYNCER_PROCESS_BYTES + (state + payloads) // shards


def syncer_bytes(spec: RunSpec, exact: int, update: int) -> int:
    """Returns the memory of all the syncer's processes together, while no island is away."""
    shards = spec.topology.syncer_shards
    per_shard = shard_bytes(spec, exact, update, shards, spec.checkpoint.update_log)
    separate_coordinator = SYNCER_PROCESS_BYTES if spec.shards else 0
    return shards * per_shard + separate_coordinator


def uncompressed_syncer_bytes(spec: RunSpec, weights: Sequence[Weight]) -> int:
    """Returns an upper bound on `syncer_bytes`. It takes payloads to be uncompressed, and so needs no JAX."""
    if not spec.method.has_syncer:
        return 0
    fragment = sum(weight.bytes for weight in trained(weights)) // spec.method.fragments
    update_log = int(spec.checkpoint.update_log * fragment * spec.method.fragments)
    return syncer_bytes(spec, exact=fragment, update=fragment or 1) + update_log


def may_overflow_this_machine(spec: RunSpec) -> bool:
    """Returns whether the islands on CPUs may not fit in this machine's memory. It is quicker than a whole plan."""
    weights = spec.weights()
    syncer = uncompressed_syncer_bytes(spec, weights)
    on_cpu = {island.shape for island in spec.islands if island.shape.chip.platform == "cpu"}
    return any(sum(estimate(spec, shape, weights)) > capacity(spec, shape, syncer) for shape in on_cpu)


def capacity(spec: RunSpec, shape: Shape, syncer: int) -> int:
    """Returns the bytes that one device may use.

    Islands on this machine's CPU share its memory with each other and with the syncer, which takes `syncer` bytes.
    """
    memory_gib = shape.chip.memory_gib
    if memory_gib is None:
        islands = sum(shape.chip in (island.shape.chip, spec.computing(island.shape).chip) for island in spec.islands)
        return max(0, usable_memory() - syncer) // islands // shape.devices
    return int(memory_gib * GIB * shape.chip.usable_share) // shape.chip.devices // sharing(spec, shape)


def islands_on_a_device(spec: RunSpec) -> int:
    """Returns how many islands one accelerator holds at once. With platform=virtual, that is all of them."""
    is_on_cpu = spec.computing(spec.islands[0].shape).chip.platform == "cpu"
    return len(spec.islands) if spec.platform.is_virtual and not is_on_cpu else 1


def sharing(spec: RunSpec, shape: Shape) -> int:
    """Returns how many of the run's islands take turns on each chip.

    Only platform=local shares GPUs. On a machine that has none, the plan takes the worst case: only enough for one.
    Where this machine could not start them, the islands of a pool with a region are machines of their own.
    """
    if shape.chip.platform != "gpu" or not spec.platform.starts_local_processes:
        return 1
    cards = cards_for(shape)
    on_gpus = [island for island in spec.islands if island.shape.chip.platform == "gpu"]
    could_start_here = all(island.shape.devices <= len(visible_gpus()) for island in on_gpus)
    gpu_shapes = [island.shape for island in on_gpus if could_start_here or not spec.pools[island.pool].region]
    if not any(here.chip == shape.chip for here in gpu_shapes):
        return 1
    rivals = [rival for rival in gpu_shapes if not cards or set(cards) & set(cards_for(rival))]  # this island included
    return math.ceil(sum(rival.devices for rival in rivals) / max(len(cards), shape.devices))


def cards_for(shape: Shape) -> Sequence[Card]:
    """Returns this machine's GPUs that are like the island's chip or, if those are too few, all of them."""
    alike = [card for card in visible_gpus() if shape.chip.matches(card)]
    return alike if len(alike) >= shape.devices_per_host else visible_gpus()


def _activations(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Estimates the activations on a TPU or a CPU: one layer's backward pass, and what all the layers keep."""
    architecture = spec.model.architecture()
    tensor = shape.mesh.tensor
    length = spec.train.seq_len
    attention = architecture.attention_layers()
    width = architecture.axis_sizes().get("embed", 1)
    layers = max(1, len(attention))
    matrices = [weight for weight in weights if weight.is_hidden_matrix]
    rows = sum(map(spec.active_size, matrices)) / width / layers  # of one layer's matrices, at the model's width
    column = shape.tokens_per_device(length) * VALUE_BYTES[shape.compute_dtype]  # one value for each token

    working = _LAYER_COPIES * column * (rows / tensor + 4 * width)
    mixing_values, gathered_experts = _mixing(spec, shape, weights, width)
    working += _LAYER_COPIES * column * mixing_values
    kernel = attention_kernels.choose(spec, shape)
    if kernel != "splash":
        heads = max((layer.heads for layer in attention), default=0) / tensor / shape.mesh.context
        bytes_per_query_and_key = FLOAT32_BYTES * heads * _SCORE_COPIES
        queries = min(length, attention_kernels.query_block(shape.chip.platform)) if kernel == "blockwise" else length
        working += shape.sequences_per_device * queries * length * bytes_per_query_and_key

    kept_by_a_layer = {
        "none": working,
        "projections": column * (_PROJECTED_SHARE * rows + 4 * width) / tensor,
        "full": column * width / tensor,
    }
    return int(working + gathered_experts + layers * kept_by_a_layer[shape.remat])


def _mixing(spec: RunSpec, shape: Shape, weights: Sequence[Weight], width: int) -> tuple[float, float]:
    """Returns what experts add to a layer: values for each token, and the bytes of gathered weights and gradients.

    A device has room for all the choices of the tokens that it pools, since all of them might go to its experts.
    """
    experts = [weight for weight in weights if weight.role == "experts"]
    mesh = shape.mesh
    if not experts:
        return 0, 0
    experts_per_token = getattr(spec.model.architecture(), "experts_per_token", 1)
    layers = experts[0].shape[0]
    rows = sum(map(spec.active_size, experts)) / width / layers / mesh.tensor
    gathered_values = parameters_in(experts) / layers / mesh.expert / mesh.tensor
    values_per_token = (mesh.expert - 1) * rows + mesh.expert * 2 * experts_per_token * width
    return values_per_token, gathered_values * (FLOAT32_BYTES + VALUE_BYTES[shape.compute_dtype])


def _logits(spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> int:
    """Estimates the loss on a TPU or a CPU: a chunk of logits and the gathered table, each with its gradient."""
    positions = math.ceil(spec.train.seq_len / shape.mesh.context / spec.loss_chunks(shape))
    logit_count = shape.sequences_per_device * positions * spec.model.architecture().vocab_size
    table_values = max((weight.size for weight in weights if weight.is_embedding), default=0)
    gradient_value_bytes = 0 if spec.has_adapter else FLOAT32_BYTES
    logits = 2 * FLOAT32_BYTES * logit_count
    table = (gradient_value_bytes + VALUE_BYTES[shape.compute_dtype]) * table_values
    return (logits + table) // shape.mesh.tensor
