"""Runs a sequence of layers over stacked weights, where each stack has a slice for only some of the layers.

Both ways return the last state, and the outputs of the layers that have one, stacked.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

State = TypeVar("State")


class Stage(NamedTuple):
    names: tuple[str, ...]  # of the stacks from which it takes the next slice
    forward: Callable[[Any, dict[str, Array]], tuple[Any, Any]]


def unrolled(stages: Sequence[Stage], state: State, stacked: Mapping[str, Array]) -> tuple[State, Any]:
    # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
    slices, outputs = {name: iter(jnp.unstack(stack)) for name, stack in stacked.items()}, []
    for stage in stages:
        state, output = stage.forward(state, {name: next(slices[name]) for name in stage.names})
        outputs.append(output)
    return state, _joined(outputs, jnp.stack)


def scanned(stages: Sequence[Stage], state: State, stacked: Mapping[str, Array]) -> tuple[State, Any]:
    """A loop for each pattern that repeats. Five local layers and a global one, eight times, compile as two layers."""
    left, outputs = dict(stacked), []
    while stages:
        unit, repeats = _repeating_start(stages)
        stages, parts = stages[len(unit) * repeats :], {}
        for name, count in Counter(name for stage in unit for name in stage.names).items():
            parts[name] = left[name]
            if count * repeats < len(left[name]):
                parts[name], left[name] = jnp.split(left[name], [count * repeats])
        if len(unit) == 1:
            state, output = jax.lax.scan(unit[0].forward, state, parts)
        else:
            by_repeat = {name: each.reshape(repeats, -1, *each.shape[1:]) for name, each in parts.items()}
            state, output = jax.lax.scan(functools.partial(scanned, unit), state, by_repeat)
            output = jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), output)
        outputs.append(output)
    return state, _joined(outputs, jnp.concatenate)


def _repeating_start(stages: Sequence[Stage]) -> tuple[Sequence[Stage], int]:
    """The shortest pattern that covers most of them by repeating, and how often it does."""

    def repeats(length: int) -> int:
        return next(n for n in range(1, len(stages) + 1) if stages[n * length :][:length] != stages[:length])

    repeating = (length for length in range(1, len(stages)) if repeats(length) > 1)
    length = max(repeating, key=lambda length: length * repeats(length), default=1)
    return stages[:length], repeats(length)


def _joined(outputs: Sequence[Any], join: Callable[[Sequence[Array]], Array]) -> Any:
    present = [each for each in outputs if each is not None]
    return jax.tree.map(lambda *parts: join(parts), *present) if present else None
