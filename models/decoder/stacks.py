"""Runs a sequence of layers over stacked weights, where each stack has a slice for only some of the layers.

Both ways return the last state, and the outputs of the layers that have one, stacked.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

State = TypeVar("State")
Stacks = dict[str, Array]
Remat = Callable[[Callable[..., Any]], Callable[..., Any]]


class Stage(NamedTuple):
    names: tuple[str, ...]  # of the stacks from which it takes the next slice
    forward: Callable[[Any, dict[str, Array]], tuple[Any, Any]]


def unrolled(stages: Sequence[Stage], remat: Remat, state: State, stacked: Stacks) -> tuple[State, Any]:
    layers = {stage: remat(stage.forward) for stage in set(stages)}
    # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
    slices = {name: iter(jnp.unstack(stack)) for name, stack in stacked.items()}
    outputs = []
    for stage in stages:
        state, output = layers[stage](state, {name: next(slices[name]) for name in stage.names})
        outputs.append(output)
    return state, _joined(outputs, jnp.stack)


def scanned(
    stages: Sequence[Stage], remat: Remat, state: State, stacked: Stacks, trained: Collection[str]
) -> tuple[State, Any]:
    """Makes a loop of each pattern that repeats.

    Five local layers and a global one, eight times, compile as two layers. Every loop reads the whole stacks by index,
    because cutting them up for the loops would copy all the weights, and again all their gradients. Only the
    gradients of the `trained` stacks are quick to take.
    """
    if len(set(stages)) == 1:
        return jax.lax.scan(remat(stages[0].forward), state, {name: stacked[name] for name in stages[0].names})

    first_handles = {name: stacked[name] for name in trained}
    values = jax.lax.stop_gradient(first_handles)

    def layer(stage: Stage, carried: tuple[State, Stacks], rows: Mapping[str, Array]) -> tuple[Any, Any]:
        state = carried[0]
        handles = dict(carried[1])
        weights = {}
        for name in stage.names:
            if name in trained:
                handles[name], weights[name] = _read(values[name], handles[name], rows[name])
            else:  # a handle that is not differentiated would be kept, whole, by every layer
                weights[name] = stacked[name][rows[name]]
        state, output = stage.forward(state, weights)
        return (state, handles), output

    layers = {stage: remat(functools.partial(layer, stage)) for stage in set(stages)}
    (state, _), outputs = _in_loops(stages, layers, (state, first_handles), dict.fromkeys(stacked, 0))
    return state, outputs


def _in_loops(
    stages: Sequence[Stage], layers: Mapping[Stage, Callable[..., Any]], carried: Any, first_rows: Mapping[str, Any]
) -> tuple[Any, Any]:
    """`first_rows` says where in each stack these stages begin."""

    def once(unit: Sequence[Stage], start: Mapping[str, Any], carried: Any, turn: Array) -> tuple[Any, Any]:
        if len(unit) == 1:
            carried, output = layers[unit[0]](carried, _rows_after(unit, turn, start))
            return carried, _joined([output], jnp.stack)
        # The GPU compiler would gather the next turn's weights ahead, and then lose count of an outer loop's turns,
        # so that the host had to. It cannot if the turn seems to depend on the state.
        state, handles = carried
        state, turn = jax.lax.optimization_barrier((state, turn))
        return _in_loops(unit, layers, (state, handles), _rows_after(unit, turn, start))

    outputs = []
    while stages:
        unit, repeats = _repeating_start(stages)
        carried, output = jax.lax.scan(functools.partial(once, unit, first_rows), carried, jnp.arange(repeats))
        outputs.append(jax.tree.map(lambda by_turn: jax.lax.collapse(by_turn, 0, 2), output))
        stages = stages[len(unit) * repeats :]
        first_rows = _rows_after(unit, repeats, first_rows)
    return carried, _joined(outputs, jnp.concatenate)


def _rows_after(unit: Sequence[Stage], turns: int | Array, start: Mapping[str, Any]) -> dict[str, Any]:
    taken = Counter(name for stage in unit for name in stage.names)
    return {name: row + turns * taken[name] for name, row in start.items()}


@jax.custom_vjp
def _read(values: Array, handle: Array, row: Array) -> tuple[Array, Array]:
    """Returns the handle, and a row of the values. Each row must be read only once.

    The handle is the same stack, and is passed from layer to layer only to be differentiated. The backward pass then
    carries one array of gradients through all the loops, and each layer writes its own row in place.
    """
    return handle, values[row]


def _write_gradient(row: Array, gradients: tuple[Array, Array]) -> tuple[None, Array, None]:
    of_stack, of_row = gradients
    return None, jax.lax.dynamic_update_index_in_dim(of_stack, of_row, row, axis=0), None


_read.defvjp(lambda values, handle, row: ((handle, values[row]), row), _write_gradient)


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
