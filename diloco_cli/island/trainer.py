"""The model on an island's mesh: its train step and its held-out loss.

Shapes: M microbatches, B sequences in one, L sequence length, and X = L + 1 for inputs and targets together.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from diloco_cli.data.corpus import DOCUMENT_START, Tokens
from diloco_cli.island.mesh import sharding
from diloco_cli.island.optimizer import build_optimizer
from diloco_cli.spec.architecture import LogicalAxes
from diloco_cli.spec.blueprint import Blueprint, Params
from diloco_cli.spec.run import RunSpec


class Metrics(NamedTuple):
    loss: float
    gradient_norm: float


class Trainer:
    """Compiles ahead of time, so that a change of shape or sharding is an error and never a second compile."""

    def __init__(self, spec: RunSpec, batch_size: int, mesh: Mesh) -> None:
        self._mesh = mesh
        self.blueprint = Blueprint(spec.model.architecture(), spec.train.compute_dtype)
        self._optimizer = build_optimizer(spec.optimizer, self.blueprint.weights)
        self._batch_shape = (spec.train.microbatches, batch_size // spec.train.microbatches, spec.train.seq_len + 1)

        self.shardings = {weight.name: sharding(mesh, weight.axes) for weight in self.blueprint.weights}
        self.params: Params = jax.jit(self.blueprint.initialize, out_shardings=self.shardings)(spec.seed)
        state_shardings = jax.tree.map_with_path(
            self._like_its_weight, jax.eval_shape(self._optimizer.init, self.params)
        )
        self._fresh_state = jax.jit(self._optimizer.init, out_shardings=state_shardings)
        self.state = self._fresh_state(self.params)

        batch_MBX = jax.ShapeDtypeStruct(self._batch_shape, jnp.int32, sharding=sharding(mesh, (None, "batch")))
        batch_BX = jax.ShapeDtypeStruct(self._batch_shape[1:], jnp.int32, sharding=sharding(mesh, ("batch",)))
        outputs = self.shardings, state_shardings, sharding(mesh)
        step = jax.jit(self._take_step, donate_argnums=(0, 1), out_shardings=outputs)
        self._step = step.lower(self.params, self.state, batch_MBX, np.float32(0)).compile()
        self._losses = jax.jit(self._sequence_losses).lower(self.params, batch_BX).compile()

    def step(self, batch: Tokens, rate: float) -> Metrics:
        batch_MBX = batch.reshape(self._batch_shape)
        self.params, self.state, metrics = self._step(self.params, self.state, batch_MBX, np.float32(rate))
        return Metrics(*np.asarray(metrics).tolist())

    def reset_optimizer(self) -> None:
        self.state = self._fresh_state(self.params)

    def held_out_losses(self, params: Params, sample: Tokens) -> Iterator[list[float]]:
        """Each sequence's loss, a microbatch at a time."""
        size = self._batch_shape[1]
        for start in range(0, len(sample), size):
            batch_BX = sample[start : start + size]
            padded_BX = np.pad(batch_BX, ((0, size - len(batch_BX)), (0, 0)))
            yield np.asarray(self._losses(params, padded_BX))[: len(batch_BX)].tolist()

    def _like_its_weight(self, path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        """Moments are sharded as their weight is. Anything else, such as a count, is replicated."""
        name = getattr(path[-1], "key", None)
        is_moment = name in self.params and leaf.shape == self.params[name].shape
        return self.shardings[name] if name and is_moment else sharding(self._mesh)

    def _shard(self, x: Array, axes: LogicalAxes) -> Array:
        return jax.lax.with_sharding_constraint(x, sharding(self._mesh, axes))

    def _sequence_losses(self, params: Params, batch_BX: Array) -> Array:
        model = self.blueprint.bind(params)
        inputs_BL, targets_BL = batch_BX[:, :-1], batch_BX[:, 1:]
        hidden_BLD = model(inputs_BL, jnp.cumsum(inputs_BL == DOCUMENT_START, axis=1), self._shard)
        logits_TV = self._shard(model.logits(hidden_BLD.reshape(inputs_BL.size, -1)), ("batch", "vocab"))
        losses_T = optax.softmax_cross_entropy_with_integer_labels(logits_TV, targets_BL.reshape(-1))
        return losses_T.reshape(targets_BL.shape).mean(axis=1)

    def _loss_and_gradients(self, params: Params, batch_MBX: Array) -> tuple[Array, Params]:
        count = len(batch_MBX)
        share = jax.value_and_grad(lambda params, batch: self._sequence_losses(params, batch).mean() / count)
        if count == 1:
            return share(params, batch_MBX[0])

        def accumulate(total: tuple[Array, Params], batch_BX: Array) -> tuple[tuple[Array, Params], None]:
            return jax.tree.map(jnp.add, total, share(params, batch_BX)), None

        return jax.lax.scan(accumulate, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), batch_MBX)[0]

    def _take_step(
        self, params: Params, state: optax.OptState, batch_MBX: Array, rate: Array
    ) -> tuple[Params, optax.OptState, Array]:
        loss, gradients = self._loss_and_gradients(params, batch_MBX)
        updates, state = self._optimizer.update(gradients, state, params)
        params = jax.tree.map(lambda param, update: param + rate * update, params, updates)
        return params, state, jnp.stack([loss, optax.tree.norm(gradients)])
