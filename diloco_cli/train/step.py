"""The programs that train a model on a mesh. Lowering them allocates nothing, so a dry run can do it too.

Shapes: M microbatches, B sequences in one, L sequence length, and X = L + 1 for inputs and targets together.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered

from diloco_cli.data.chat import marks
from diloco_cli.spec.abstract_model import AbstractModel, Params
from diloco_cli.spec.architecture import Routing
from diloco_cli.spec.attention_kernels import Kernel
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import Weight, trained
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.loss import sequence_losses
from diloco_cli.train.optimizer import build_optimizer
from diloco_cli.train.sharding import abstract, sharding

_CPU_OPTIONS: dict[str, dict[str, Any]] = {
    "step": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},  # a fifth less memory, and as fast
    "initialize": {"xla_backend_optimization_level": 1},  # it runs once, and compiles in half the time
}

Measured = tuple[Array, Routing | None]  # the loss
DeviceMetrics = tuple[Array, Routing | None]  # the loss, the gradient's norm and the count of untrained tokens


class CompiledStep(NamedTuple):
    step: Compiled
    initialize: Compiled
    fresh_state: Compiled
    losses: Compiled
    copy_params: Compiled
    copy_state: Compiled
    # On a GPU, `step` ends with the gradients and this applies them. The host then has the metrics while the device
    # is still busy, and has queued the exchange and the next step by the time that it is free.
    update: Compiled | None = None


class StepPrograms:
    """`params`, `frozen`, `state` and the batches describe the programs' arguments, and hold no values."""

    def __init__(self, spec: RunSpec, shape: Shape, mesh: Mesh, kernel: Kernel) -> None:
        self.abstract_model = AbstractModel(spec.model.architecture(), spec.train.compute_dtype, spec.adapter)
        self._backend = MeshBackend(mesh, spec.train.remat, kernel)
        self._optimizer = functools.partial(build_optimizer, spec, trained(weights := self.abstract_model.weights))
        self._chunks, self._segment_token = spec.loss_chunks(shape), spec.data.segment_token
        self._everywhere = sharding(mesh)
        self._updates_apart = shape.chip.platform == "gpu"

        def described(weight: Weight) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding(mesh, weight.axes_on(mesh.shape)))

        def by_layer(weight: Weight) -> Any:
            if spec.model.settings.get("scan", True) or not weight.is_stacked:
                return described(weight)
            return [described(weight._replace(shape=weight.shape[1:], axes=weight.axes[1:]))] * weight.shape[0]

        self.params = {weight.name: described(weight) for weight in trained(weights)}
        self.frozen = {weight.name: by_layer(weight) for weight in weights if weight.is_frozen}
        state = jax.eval_shape(self._optimizer().init, self.params)
        self.state = abstract(state, jax.tree.map_with_path(self._like_its_weight, state))
        MBX = (shape.microbatches, shape.batch_size // shape.microbatches, spec.train.seq_len + 1)
        self.batch_MBX = jax.ShapeDtypeStruct(MBX, jnp.int32, sharding=sharding(mesh, (None, "batch")))
        self.batch_BX = jax.ShapeDtypeStruct(MBX[1:], jnp.int32, sharding=sharding(mesh, ("batch",)))

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """Each field of `CompiledStep`. The step comes first, since it takes longest to compile."""
        everywhere, tuning = self._everywhere, _CPU_OPTIONS if self._backend.is_on_cpu else {}
        params, state = jax.tree.map(lambda leaf: leaf.sharding, (self.params, self.state))
        scalars = jnp.int32, jnp.int32, jnp.float32
        seed, count, rate = (jax.ShapeDtypeStruct((), dtype, sharding=everywhere) for dtype in scalars)

        def lowered(
            name: str, function: Any, arguments: tuple[Any, ...], results: Any, **how: Any
        ) -> tuple[str, Lowered]:
            program = jax.jit(function, out_shardings=results, compiler_options=tuning.get(name), **how)
            return name, program.lower(*arguments)

        if self._updates_apart:
            yield lowered(
                "step", self.differentiate, (self.params, self.frozen, self.batch_MBX, count), (params, everywhere)
            )
            arguments = self.params, self.state, self.params, rate
            yield lowered("update", self._update, arguments, (params, state), donate_argnums=(0, 1))
        else:
            whole = self.params, self.state, self.frozen, self.batch_MBX, rate, count
            yield lowered("step", self._take_step, whole, (params, state, everywhere), donate_argnums=(0, 1))
        yield lowered("initialize", self.abstract_model.initialize, (seed,), params)
        yield lowered("fresh_state", self._optimizer().init, (self.params,), state, keep_unused=True)
        yield lowered("losses", self._sequence_losses, (self.params, self.frozen, self.batch_BX), everywhere)
        yield lowered("copy_params", _checked_copy, (self.params,), (params, everywhere))
        yield lowered("copy_state", _checked_copy, (self.state,), (state, everywhere))

    def differentiate(
        self, params: Params, frozen: Params, batch_MBX: Array, count: Array
    ) -> tuple[Params, DeviceMetrics]:
        """Of the mean loss over the trained tokens of the first `count` microbatches."""
        (loss, routing), gradients = self._measure_and_differentiate(params, frozen, batch_MBX, count)
        return gradients, (jnp.stack([loss, optax.tree.norm(gradients), _untrained_tokens(batch_MBX, count)]), routing)

    def _measure_and_differentiate(
        self, params: Params, frozen: Params, batch_MBX: Array, count: Array
    ) -> tuple[Measured, Params]:
        """The gradients are also of the balance loss, which each microbatch has for itself."""
        used = 1 if len(batch_MBX) == 1 else count
        trained_microbatches = used - _untrained_tokens(batch_MBX, used) / batch_MBX[0, :, 1:].size

        @functools.partial(jax.grad, has_aux=True)
        def share(params: Params, batch_BX: Array) -> tuple[Array, Measured]:
            losses_B, routing = self._losses_and_routing(params, frozen, batch_BX)
            loss, routing = losses_B.mean() / trained_microbatches, jax.tree.map(lambda each: each / used, routing)
            return loss + routing.loss if routing else loss, (loss, routing)

        if len(batch_MBX) == 1:
            return share(params, batch_MBX[0])[::-1]

        def accumulate(index: Array, total: tuple[Params, Measured]) -> tuple[Params, Measured]:
            return jax.tree.map(jnp.add, total, share(params, jnp.asarray(batch_MBX)[index]))

        share = jax.jit(share)  # so that it is traced once
        zeros = optax.tree.zeros_like(jax.eval_shape(share, params, batch_MBX[0]))
        return jax.lax.fori_loop(0, used, accumulate, zeros)[::-1]

    def _like_its_weight(self, path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        """Optimizer state is sharded like its weight. Anything else, such as a count, is replicated."""
        weight = self.params.get(getattr(path[-1], "key", ""))
        return weight.sharding if weight and leaf.shape == weight.shape else self._everywhere

    def _sequence_losses(self, params: Params, frozen: Params, batch_BX: Array) -> Array:
        return self._losses_and_routing(params, frozen, batch_BX)[0]

    def _losses_and_routing(self, params: Params, frozen: Params, batch_BX: Array) -> tuple[Array, Routing | None]:
        model = self.abstract_model.bind(params | frozen)
        return sequence_losses(model, self._backend, batch_BX, self._segment_token, self._chunks)

    def _take_step(
        self, params: Params, state: optax.OptState, frozen: Params, batch_MBX: Array, rate: Array, count: Array
    ) -> tuple[Params, optax.OptState, DeviceMetrics]:
        gradients, metrics = self.differentiate(params, frozen, batch_MBX, count)
        return *self._update(params, state, gradients, rate), metrics

    def _update(
        self, params: Params, state: optax.OptState, gradients: Params, rate: Array
    ) -> tuple[Params, optax.OptState]:
        updates, state = self._optimizer(rate).update(gradients, state, params)
        return optax.apply_updates(params, updates), state


def _untrained_tokens(batch_MBX: Array, count: Array | int) -> Array:
    by_microbatch_M = jnp.sum(~marks.is_trained(batch_MBX[..., 1:]), axis=(1, 2))
    return jnp.sum(by_microbatch_M, where=jnp.arange(len(batch_MBX)) < count)


def _checked_copy(tree: Any) -> tuple[Any, Array]:
    """Also whether all of it is finite. A sum shows that, and is quicker to compile than a test of each value."""
    return jax.tree.map(jnp.copy, tree), jnp.isfinite(optax.tree.sum(tree))
