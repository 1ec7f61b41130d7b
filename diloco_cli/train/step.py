"""The programs that train a model on a mesh. Lowering them allocates nothing, so a dry run can do it too.

Shapes: M microbatches, B sequences in one, L sequence length, and X = L + 1 for inputs and targets together.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered

from diloco_cli.spec.abstract_model import AbstractModel, Params
from diloco_cli.spec.architecture import LanguageModel
from diloco_cli.spec.faults import corrupts_steps
from diloco_cli.spec.kernels.attention_kernels import Kernel
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import Weight, arrays_of, trained
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.batch import Batch
from diloco_cli.train.corruption import corrupted
from diloco_cli.train.log_prob_loss import objective_of
from diloco_cli.train.next_token import NextTokenLoss
from diloco_cli.train.objective import Metrics
from diloco_cli.train.optimizer import Hyperparameters, build_optimizer
from diloco_cli.train.sharding import abstract, sharding

_CPU_OPTIONS: dict[str, dict[str, Any]] = {
    "step": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},  # a fifth less memory, and as fast
    "initialize": {"xla_backend_optimization_level": 1},  # it runs once, and compiles in half the time
}

Measured = tuple[Params, Metrics]  # the gradients come first


class CompiledStep(NamedTuple):
    """The compiled programs of a `TrainState`."""

    step: Compiled
    initialize: Compiled
    fresh_state: Compiled
    losses: Compiled
    copy_params: Compiled
    are_finite: Compiled
    # On a CPU with one microbatch, `step` is the whole step and `update` is None. Otherwise `step` adds one
    # microbatch's gradients to the sum, and `update` applies the sum. The host then queues the microbatches, so that no
    # device asks it how many there are. It has the metrics while the devices are still busy, and a checkpoint's copy
    # has the whole backward pass in which to leave them.
    update: Compiled | None = None
    nothing_measured: Compiled | None = None  # the sum before the first of several microbatches


class StepPrograms:
    """Defines and lowers the programs of a `CompiledStep`.

    `params`, `frozen`, `state` and the batches describe the programs' arguments, and hold no values.
    """

    def __init__(self, spec: RunSpec, shape: Shape, mesh: Mesh, kernel: Kernel) -> None:
        self.abstract_model = AbstractModel(spec.model.architecture(), shape.compute_dtype, spec.adapter)
        weights = self.abstract_model.weights
        self._backend = MeshBackend(mesh, shape.remat, kernel, shape.chip)
        self.objective = objective_of(spec, NextTokenLoss(self._backend, spec.loss_chunks(shape)))
        self._has_reference = spec.objective.reference
        self.unpack = functools.partial(Batch.of, segment_token=spec.data.segment_token)
        self._optimizer = functools.partial(build_optimizer, spec, trained(weights), mesh, shape.compute_dtype)
        self._everywhere = sharding(mesh)
        self._updates_apart = shape.chip.platform != "cpu" or shape.microbatches > 1
        # Other objectives may have gradients that vanish for most batches, so that sound steps would look faulty.
        self._measures_movement = spec.method.has_syncer and spec.objective.name == "next_token"
        self.is_corruptible = corrupts_steps(spec.chaos)

        def described(weight: Weight) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding(mesh, weight.axes_on(mesh.shape)))

        def by_layer(weight: Weight) -> Any:
            """Describes a frozen weight. If the layers are unrolled, a stacked one becomes a list of its layers."""
            if spec.model.settings.get("scan", True) or not weight.is_stacked:
                return described(weight)
            layer = weight._replace(shape=weight.shape[1:], axes=weight.axes[1:])
            return [described(layer)] * weight.shape[0]

        self.params = {weight.name: described(weight) for weight in trained(weights)}
        self.frozen = {array.name: by_layer(array) for array in arrays_of(spec.frozen_weights())}
        self._fresh_state = self._optimizer(Hyperparameters.of(spec.optimizer, rate=0)).init
        state = jax.eval_shape(self._fresh_state, self.params)
        self.state = abstract(state, jax.tree.map_with_path(self._like_its_weight, state))
        MBX = (shape.microbatches, shape.batch_size // shape.microbatches, spec.train.seq_len + 1)
        self.batch_MBX = jax.ShapeDtypeStruct(MBX, jnp.int32, sharding=sharding(mesh, (None, "sequences")))
        self.batch_BX = jax.ShapeDtypeStruct(MBX[1:], jnp.int32, sharding=sharding(mesh, ("sequences",)))

        self._param_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.params)
        self._state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.state)
        self._integer = jax.ShapeDtypeStruct((), jnp.int32, sharding=self._everywhere)
        number = jax.ShapeDtypeStruct((), jnp.float32, sharding=self._everywhere)
        self._hyperparameters = Hyperparameters(number, number, number)
        corruption = jax.ShapeDtypeStruct((2,), jnp.float32, sharding=self._everywhere)
        self._corruption = corruption if self.is_corruptible else None

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """Yields each field of `CompiledStep`. The step comes first, since it takes longest to compile."""
        if self._updates_apart:
            yield from self._lower_step_in_parts()
        else:
            yield self._lower_whole_step()
        params = self.params
        yield self._lowered("initialize", self.abstract_model.initialize, (self._integer,), self._param_shardings)
        yield self._lowered("fresh_state", self._fresh_state, (params,), self._state_shardings, keep_unused=True)
        yield self._lowered("losses", self._sequence_losses, (params, self.frozen, self.batch_BX), self._everywhere)
        yield self._lowered("copy_params", functools.partial(jax.tree.map, jnp.copy), (params,), self._param_shardings)
        yield self._lowered("are_finite", _are_finite, (params, self.state), self._everywhere)

    def _lower_whole_step(self) -> tuple[str, Lowered]:
        arguments = self.params, self.state, self.frozen, self.batch_MBX, self._hyperparameters, self._corruption
        results = self._param_shardings, self._state_shardings, self._everywhere, self._everywhere
        return self._lowered("step", self._take_step, arguments, results, donate_argnums=(0, 1))

    def _lower_step_in_parts(self) -> Iterator[tuple[str, Lowered]]:
        """Yields the programs that add a microbatch to the sum, apply the sum, and start a sum of several."""
        inputs = self.params, self.frozen, self.batch_MBX, self._integer, self._integer
        differentiate = jax.jit(self.differentiate)  # so that it is traced once
        earlier_sum = None
        if self.batch_MBX.shape[0] > 1:
            _, metrics = differentiate.eval_shape(*inputs)
            earlier_sum = self.params, abstract(metrics, jax.tree.map(lambda _: self._everywhere, metrics))
        sum_shardings = self._param_shardings, self._everywhere
        add = functools.partial(_add_microbatch, differentiate)
        yield self._lowered("step", add, (earlier_sum, *inputs), sum_shardings, donate_argnums=0)

        gradients = self.params
        arguments = self.params, self.state, gradients, self._hyperparameters, self._corruption
        results = self._param_shardings, self._state_shardings, self._everywhere
        yield self._lowered("update", self._update, arguments, results, donate_argnums=(0, 1))

        if earlier_sum:
            yield self._lowered("nothing_measured", lambda: optax.tree.zeros_like(earlier_sum), (), sum_shardings)

    def _lowered(
        self, name: str, function: Any, arguments: tuple[Any, ...], result_shardings: Any, **jit_options: Any
    ) -> tuple[str, Lowered]:
        compiler_options = _CPU_OPTIONS.get(name) if self._backend.is_on_cpu else None
        program = jax.jit(function, out_shardings=result_shardings, compiler_options=compiler_options, **jit_options)
        return name, program.lower(*arguments)

    def differentiate(
        self, params: Params, frozen: Params, batch_MBX: Array, count: Array | int = 1, index: Array | int = 0
    ) -> Measured:
        """Returns the gradients and metrics of microbatch `index`, as its part of a step on the first `count`.

        The gradients include those of the balance loss, which each microbatch has for itself.
        """
        terms_M = jax.vmap(lambda batch_BX: self.objective.count_terms(self.unpack(batch_BX)))(batch_MBX)
        weight = 1 / jnp.sum(terms_M, where=jnp.arange(len(batch_MBX)) < count)
        batch = self.unpack(jnp.asarray(batch_MBX)[index])

        def minimized(params: Params) -> tuple[Array, Metrics]:
            model = self.abstract_model.bind(params | frozen)
            loss = self.objective.total(model, batch, weight, self._reference(frozen))
            metrics = {"loss": loss.value, **loss.metrics}
            if loss.routing is None:
                return loss.value, metrics
            metrics["balance_loss"] = loss.routing.balance / count
            metrics["expert_load"] = loss.routing.load_YN / count
            return loss.value + loss.routing.loss / count, metrics

        gradients, metrics = jax.grad(minimized, has_aux=True)(params)
        return _with_norm(gradients, metrics)

    def _like_its_weight(self, path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        """Returns the sharding of a leaf of the optimizer's state: its weight's, or replicated if it has no weight."""
        weight = self.params.get(getattr(path[-1], "key", ""))
        return weight.sharding if weight and leaf.shape == weight.shape else self._everywhere

    def _sequence_losses(self, params: Params, frozen: Params, batch_BX: Array) -> Metrics:
        model = self.abstract_model.bind(params | frozen)
        return self.objective.by_sequence(model, self.unpack(batch_BX), self._reference(frozen))

    def _reference(self, frozen: Params) -> LanguageModel | None:
        return self.abstract_model.bind_reference(frozen) if self._has_reference else None

    def _take_step(
        self,
        params: Params,
        state: optax.OptState,
        frozen: Params,
        batch_MBX: Array,
        hyperparameters: Hyperparameters,
        corruption: Array | None,
    ) -> tuple[Params, optax.OptState, Metrics, Metrics]:
        """Returns the new parameters and state, the metrics of the update, and those of the gradients."""
        gradients, metrics = self.differentiate(params, frozen, batch_MBX)
        return *self._update(params, state, gradients, hyperparameters, corruption), metrics

    def _update(
        self,
        params: Params,
        state: optax.OptState,
        gradients: Params,
        hyperparameters: Hyperparameters,
        corruption: Array | None,
    ) -> tuple[Params, optax.OptState, Metrics]:
        """Applies the gradients. Returns the new parameters and state, and the metrics of the update."""
        changes, state = self._optimizer(hyperparameters).update(gradients, state, params)
        if corruption is not None:
            changes = corrupted(changes, corruption)
        movement = _movement(changes, gradients, hyperparameters.rate) if self._measures_movement else {}
        return optax.apply_updates(params, changes), state, movement


def _movement(changes: Params, gradients: Params, rate: Array) -> Metrics:
    """Returns a step's stride and descent, by which the syncer tells that an island is faulty.

    The stride is the root mean square of the changes, in learning rates. The descent is the share of the parameters
    that move against their gradient, less the share that move with it.
    """
    count = float(optax.tree.size(changes))
    stride = optax.tree.norm(changes) / rate / count**0.5
    agreement = jax.tree.map(lambda change, gradient: jnp.sign(change) * jnp.sign(gradient), changes, gradients)
    return {"stride": stride, "descent": -optax.tree.sum(agreement) / count}


def _with_norm(gradients: Params, metrics: Metrics) -> Measured:
    """Adds the gradients' norm to the metrics. It is the one metric that is not a sum over microbatches."""
    return gradients, metrics | {"gradient_norm": optax.tree.norm(gradients)}


def _add_microbatch(
    differentiate: Callable[..., Measured],
    earlier: Measured | None,
    params: Params,
    frozen: Params,
    batch_MBX: Array,
    count: Array,
    index: Array,
) -> Measured:
    """Adds one microbatch's gradients and metrics to the `earlier` sum, which is None if the step has only one."""
    measured = differentiate(params, frozen, batch_MBX, count, index)
    if earlier is None:
        return measured
    gradients, metrics = jax.tree.map(jnp.add, earlier, measured)
    return _with_norm(gradients, metrics)


def _are_finite(params: Params, state: optax.OptState) -> tuple[Array, Array]:
    """Returns whether the parameters are finite, and whether the optimizer's state is.

    A sum shows it, and is quicker to compile than a test of each value.
    """
    return jnp.isfinite(optax.tree.sum(params)), jnp.isfinite(optax.tree.sum(state))
