"""Tries each plug-in on small arrays, so that one that breaks a rule is refused before anything starts."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diloco_cli.algorithm.exactness import roundings
from diloco_cli.data.chat import marks
from diloco_cli.errors import InputError, collecting
from diloco_cli.plugins import Codec, MergeRule, Objective, RateSchedule, Terms
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import trained
from diloco_cli.train.batch import Batch

_BLOCKS = 8  # that a codec is tried on
_STEP_FIELDS = {
    "loss",
    "terms",
    "tokens",
    "step",
    "time",
    "event",
    "island",
    "lr",
    "seconds",
    "blocks",
    "stride",
    "descent",
}


class _Broken(Exception):
    """A plug-in has broken a rule, which the message names."""


def check_plugins(spec: RunSpec) -> None:
    """Builds and tries each of the run's plug-ins. Raises one InputError that names the rule each has broken."""
    jax.config.update("jax_platforms", "cpu")  # a launcher must leave the accelerators to the islands
    with collecting() as problems:
        for key, plugin in spec.plugins.items():
            with problems.noting():
                arguments = {"learning_rate": lambda _count: spec.optimizer.lr} if key == "optimizer" else {}
                try:
                    _CHECKS[key](spec.build(key, **arguments), spec)
                except _Broken as error:
                    raise InputError(f"{key}._target_={plugin.target} is refused: {error}") from None


@contextlib.contextmanager
def _rule(words: str) -> Iterator[Callable[[Any], None]]:
    """Tests the rule that `words` state. A false value for `demand`, or any error inside the context, breaks it."""

    def demand(holds: Any) -> None:
        if not holds:
            raise _Broken(f"{words}.")

    try:
        yield demand
    except _Broken:
        raise
    except Exception as error:  # the user's code can raise anything
        first_line = str(error).partition("\n")[0]
        raise _Broken(f"{words}. It raised {type(error).__name__}: {first_line}") from None


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.01, shape).astype(np.float32)


def _types_and_shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", tree)


def _check_optimizer(optimizer: optax.GradientTransformation, params: Any) -> None:
    """Checks the rules that inner and outer optimizers share, without computing anything."""
    with _rule("it must be an optax.GradientTransformation, whose state is made of arrays of numbers") as demand:
        state = jax.eval_shape(optimizer.init, params)
        demand(all(isinstance(leaf.dtype, np.dtype) for leaf in jax.tree.leaves(state)))
    with _rule(
        "update(gradients, state, params) must keep the shapes and types of the parameters and the state"
    ) as demand:
        updates_and_state = jax.eval_shape(optimizer.update, params, state, params)
        demand(_types_and_shapes(updates_and_state) == _types_and_shapes((params, state)))


def _check_inner(optimizer: optax.GradientTransformation, spec: RunSpec) -> None:
    params = {weight.name: jax.ShapeDtypeStruct(weight.shape, jnp.float32) for weight in trained(spec.weights())}
    _check_optimizer(optimizer, params)


def _check_outer(optimizer: optax.GradientTransformation, _spec: RunSpec) -> None:
    values = [_random(4, 16), _random(2, 32)]
    _check_optimizer(optimizer, values)
    with _rule("it must give a finite step for a gradient of zeros, which a fragment's padding has") as demand:
        zeros = jax.tree.map(np.zeros_like, values)
        step = jax.jit(optimizer.update)(zeros, optimizer.init(values), values)[0]
        demand(np.isfinite(optax.tree.sum(step)))


def _check_schedule(schedule: RateSchedule, _spec: RunSpec) -> None:
    shares = np.linspace(0, 1, 101).tolist()
    with _rule("a schedule must give a finite number from 0 up, for each share of the budget from 0 to 1") as demand:
        demand(all(0 <= float(schedule(share)) < math.inf for share in shares))
    with _rule("a schedule must depend on the share of the budget alone, since an island may restart") as demand:
        forwards = [float(schedule(share)) for share in shares]
        backwards = [float(schedule(share)) for share in reversed(shares)]
        demand(forwards == backwards[::-1])


def _check_merge(merge: MergeRule, spec: RunSpec) -> None:
    for count, is_embedding in [(1, True), (3, False)]:
        gradients_NRW = _random(count, 4, 16)
        weights_N = np.full(count, 1 / count, np.float32)
        gradients_NRW[:, 0] = 0
        with _rule("a merge must make float32 [R, W] of [N, R, W], in JAX and for any N from 1 up") as demand:
            jitted_merge = jax.jit(functools.partial(merge), static_argnums=2)
            merged_RW = jitted_merge(gradients_NRW, weights_N, is_embedding)
            demand(_types_and_shapes(merged_RW) == _types_and_shapes(gradients_NRW[0]))
        with _rule("a merge must stay finite for a row of zeros, which a fragment's padding has") as demand:
            demand(np.isfinite(merged_RW).all())
        with _rule("with topology.syncer_shards above 1, a merge must treat each row by itself") as demand:
            if spec.shards:
                last_rows_RW = merge(jnp.asarray(gradients_NRW[:, 2:]), jnp.asarray(weights_N), is_embedding)
                demand(np.allclose(last_rows_RW, merged_RW[2:], atol=1e-7))


def _check_codec(codec: Codec, _spec: RunSpec) -> None:
    with _rule(
        "a codec must have a `block`, and encode [B, block] values in JAX as a tuple of arrays [B, any]"
    ) as demand:
        # Each block is ten times as large as the one before, and the first is all zeros.
        scales_B1 = np.float32(10) ** np.arange(-4, _BLOCKS - 4, dtype=np.float32)[:, None]
        values_BK = _random(_BLOCKS, codec.block) * scales_B1
        values_BK[0] = 0
        parts = jax.jit(lambda values: codec.encode(values))(values_BK)
        demand(isinstance(parts, tuple) and parts)
        demand(all(part.ndim == 2 and len(part) == _BLOCKS for part in parts))
    with _rule("a codec must decode in JAX to finite float32 values [B, block], from a block of zeros too") as demand:
        parts = tuple(parts)  # in a run, `decode` gets a plain tuple even if `encode` gave a named one
        decoded_BK = jax.jit(lambda encoded: codec.decode(encoded))(parts)
        demand(_types_and_shapes(decoded_BK) == _types_and_shapes(values_BK))
        demand(np.isfinite(decoded_BK).all())
    with _rule("a codec must decode each block by itself, and alike each time") as demand:
        some_blocks = tuple(part[2:5] for part in parts)
        decoded_alone = jax.jit(lambda encoded: codec.decode(encoded))(some_blocks)
        demand(np.array_equal(decoded_alone, decoded_BK[2:5]))
    with _rule("a codec must decode exactly"):
        inexact = roundings(codec.decode, parts)
    if inexact:
        raise _Broken(
            f"a codec must decode exactly, but its {' and '.join(inexact)} can round, so that islands on different "
            "devices would drift apart. A small integer times a bfloat16 scale is exact."
        )


def _check_objective(objective: Objective, spec: RunSpec) -> None:
    # One pair and some padding, and a sequence that has nothing to train on.
    pair = [marks.FIRST | marks.UNTRAINED, 1, 2, marks.REJECTED | marks.UNTRAINED, 3, marks.PADDING, marks.PADDING]
    batch = Batch.of(jnp.array([pair, [marks.FIRST | marks.UNTRAINED] + [marks.PADDING] * 6]), segment_token=None)
    log_probs_BL = _random(2, 6) - 1
    reference_BL = 2 * log_probs_BL if spec.objective.reference else None

    def total(log_probs_BL: Any) -> tuple[Any, Terms]:
        terms = objective(batch, log_probs_BL, reference_BL)
        return jnp.where(terms.is_counted_BN, terms.losses_BN, 0).sum(), terms

    with _rule("an objective must return Terms, in JAX, whose arrays all have one shape [B, N]") as demand:
        gradient_BL, terms = jax.jit(jax.grad(total, has_aux=True))(log_probs_BL)
        (shape,) = {array.shape for array in jax.tree.leaves(terms)}
        demand(len(shape) == 2 and shape[0] == len(log_probs_BL))
    with _rule("an objective must have a finite gradient, also where a place holds no term") as demand:
        demand(np.isfinite(gradient_BL).all())
    with _rule("the name of an objective's metric must be none that a step has already") as demand:
        demand(_STEP_FIELDS.isdisjoint(terms.metrics))


_CHECKS: dict[str, Callable[[Any, RunSpec], None]] = {
    "optimizer": _check_inner,
    "optimizer.schedule": _check_schedule,
    "objective": _check_objective,
    "outer": _check_outer,
    "method.merge": _check_merge,
    "compression": _check_codec,
    "compression.download": _check_codec,
}
