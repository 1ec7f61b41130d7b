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
from diloco_cli.errors import InputError, collecting
from diloco_cli.plugins import Codec, MergeRule, RateSchedule
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import trained

_BLOCKS = 8


class _Broken(Exception):
    """Names the rule."""


def check_plugins(spec: RunSpec) -> None:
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
    """Gives a function that demands something. Any error inside breaks the rule too."""

    def demand(holds: Any) -> None:
        if not holds:
            raise _Broken(f"{words}.")

    try:
        yield demand
    except _Broken:
        raise
    except Exception as error:  # the user's code can raise anything
        raise _Broken(f"{words}. It raised {type(error).__name__}: {str(error).partition(chr(10))[0]}") from None


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.01, shape).astype(np.float32)


def _described(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", tree)


def _check_optimizer(optimizer: optax.GradientTransformation, params: Any) -> None:
    with _rule("it must be an optax.GradientTransformation, whose state is made of arrays of numbers") as demand:
        state = jax.eval_shape(optimizer.init, params)
        demand(all(isinstance(leaf.dtype, np.dtype) for leaf in jax.tree.leaves(state)))
    with _rule(
        "update(gradients, state, params) must keep the shapes and types of the parameters and the state"
    ) as demand:
        demand(_described(jax.eval_shape(optimizer.update, params, state, params)) == _described((params, state)))


def _check_inner(optimizer: optax.GradientTransformation, spec: RunSpec) -> None:
    params = {each.name: jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in trained(spec.weights())}
    _check_optimizer(optimizer, params)


def _check_outer(optimizer: optax.GradientTransformation, _spec: RunSpec) -> None:
    values = [_random(4, 16), _random(2, 32)]
    _check_optimizer(optimizer, values)
    with _rule("it must give a finite step for a gradient of zeros, which a fragment's padding has") as demand:
        zeros = jax.tree.map(np.zeros_like, values)
        demand(np.isfinite(optax.tree.sum(jax.jit(optimizer.update)(zeros, optimizer.init(values), values)[0])))


def _check_schedule(schedule: RateSchedule, _spec: RunSpec) -> None:
    shares = np.linspace(0, 1, 101).tolist()
    with _rule("a schedule must give a finite number from 0 up, for each share of the budget from 0 to 1") as demand:
        demand(all(0 <= float(schedule(share)) < math.inf for share in shares))
    with _rule("a schedule must depend on the share of the budget alone, since an island may restart") as demand:
        demand([float(schedule(each)) for each in shares] == [float(schedule(each)) for each in shares[::-1]][::-1])


def _check_merge(merge: MergeRule, spec: RunSpec) -> None:
    for count, is_embedding in (1, True), (3, False):
        gradients_NRW = _random(count, 4, 16)
        weights_N = np.full(count, 1 / count, np.float32)
        gradients_NRW[:, 0] = 0
        with _rule("a merge must make float32 [R, W] of [N, R, W], in JAX and for any N from 1 up") as demand:
            merged = jax.jit(functools.partial(merge), static_argnums=2)(gradients_NRW, weights_N, is_embedding)
            demand(_described(merged) == _described(gradients_NRW[0]))
        with _rule("a merge must stay finite for a row of zeros, which a fragment's padding has") as demand:
            demand(np.isfinite(merged).all())
        with _rule("with topology.syncer_shards above 1, a merge must treat each row by itself") as demand:
            if spec.shards:
                demand(
                    np.allclose(
                        merge(jnp.asarray(gradients_NRW[:, 2:]), jnp.asarray(weights_N), is_embedding),
                        merged[2:],
                        atol=1e-7,
                    )
                )


def _check_codec(codec: Codec, _spec: RunSpec) -> None:
    with _rule(
        "a codec must have a `block`, and encode [B, block] values in JAX as a tuple of arrays [B, any]"
    ) as demand:
        values_BK = (
            _random(_BLOCKS, codec.block) * np.float32(10) ** np.arange(-4, _BLOCKS - 4, dtype=np.float32)[:, None]
        )
        values_BK[0] = 0
        parts = jax.jit(lambda values: codec.encode(values))(values_BK)
        demand(isinstance(parts, tuple) and parts and all(each.ndim == 2 and len(each) == _BLOCKS for each in parts))
    with _rule("a codec must decode in JAX to finite float32 values [B, block], from a block of zeros too") as demand:
        decoded = jax.jit(lambda each: codec.decode(each))(parts := tuple(parts))
        demand(_described(decoded) == _described(values_BK) and np.isfinite(decoded).all())
    with _rule("a codec must decode each block by itself, and alike each time") as demand:
        demand(
            np.array_equal(jax.jit(lambda each: codec.decode(each))(tuple(each[2:5] for each in parts)), decoded[2:5])
        )
    with _rule("a codec must decode exactly"):
        inexact = roundings(codec.decode, parts)
    if inexact:
        raise _Broken(
            f"a codec must decode exactly, but its {' and '.join(inexact)} can round, so that islands on different "
            "devices would drift apart. A small integer times a bfloat16 scale is exact."
        )


_CHECKS: dict[str, Callable[[Any, RunSpec], None]] = {
    "optimizer": _check_inner,
    "optimizer.schedule": _check_schedule,
    "outer": _check_outer,
    "method.merge": _check_merge,
    "compression": _check_codec,
    "compression.download": _check_codec,
}
