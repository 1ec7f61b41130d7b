"""Runs a sequence of layers over stacked weights, where each stack has a slice for only some of the layers.

Both `unrolled` and `scanned` return the last state, and the outputs of the layers that have one, stacked.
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
    """One layer of the sequence. `forward` takes the state and its slices, and returns a new state and an output."""

    names: tuple[str, ...]  # of the stacks from which it takes the next slice
    forward: Callable[[Any, dict[str, Array]], tuple[Any, Any]]


def unrolled(stages: Sequence[Stage], remat: Remat, state: State, stacked: Stacks) -> tuple[State, Any]:
    """Runs the stages one after another, with no loop in the compiled program."""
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
    """Runs the stages with a loop for each pattern that repeats.

    Five local layers and a global one, eight times, compile as two layers. Every loop reads the whole stacks by index,
    because cutting them up for the loops would copy all the weights, and again all their gradients. Only the gradients
    of the `trained` stacks are quick to take.
    """
    if len(set(stages)) == 1:
        return jax.lax.scan(remat(stages[0].forward), state, {name: stacked[name] for name in stages[0].names})

    # A trained stack is read from `values`, and gets its gradient through its handle, as `_read` explains.
    first_handles = {name: stacked[name] for name in trained}
    values = jax.lax.stop_gradient(first_handles)

    def layer(stage: Stage, carried: tuple[State, Stacks], rows: Mapping[str, Array]) -> tuple[Any, Any]:
        state, handles = carried
        handles = dict(handles)  # a copy, which is changed below
        weights = {}
        for name in stage.names:
            if name in trained:
                handles[name], weights[name] = _read(values[name], handles[name], rows[name])
            else:  # a handle that is not differentiated would be kept, whole, by every layer
                weights[name] = stacked[name][rows[name]]
        state, output = stage.forward(state, weights)
        return (state, handles), output

    layers = {stage: remat(functools.partial(layer, stage)) for stage in set(stages)}
    first_rows = dict.fromkeys(stacked, 0)
    (state, _), outputs = _in_loops(stages, layers, (state, first_handles), first_rows)
    return state, outputs


def _in_loops(
    stages: Sequence[Stage], layers: Mapping[Stage, Callable[..., Any]], carried: Any, first_rows: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Scans over each repeating unit of stages in turn. A unit of several stages is itself run by inner loops.

    `carried` is the state and the handles. `first_rows` says where in each stack these stages begin.
    """

    def run_unit(unit: Sequence[Stage], start: Mapping[str, Any], carried: Any, turn: Array) -> tuple[Any, Any]:
        if len(unit) == 1:
            carried, output = layers[unit[0]](carried, _rows_after(unit, turn, start))
            return carried, _joined([output], jnp.stack)
        # The GPU compiler would gather the next turn's weights ahead, and then lose count of an outer loop's turns,
        # so that the host had to count them. The barrier prevents that: the turn seems to depend on the state.
        state, handles = carried
        state, turn = jax.lax.optimization_barrier((state, turn))
        return _in_loops(unit, layers, (state, handles), _rows_after(unit, turn, start))

    outputs = []
    while stages:
        unit, repeats = _repeating_start(stages)
        carried, output = jax.lax.scan(functools.partial(run_unit, unit, first_rows), carried, jnp.arange(repeats))
        # The first two axes, of turns and of the unit's layers, become one axis of layers.
        outputs.append(jax.tree.map(lambda by_turn: jax.lax.collapse(by_turn, 0, 2), output))
        stages = stages[len(unit) * repeats :]
        first_rows = _rows_after(unit, repeats, first_rows)
    return carried, _joined(outputs, jnp.concatenate)


def _rows_after(unit: Sequence[Stage], turns: int | Array, start: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the row that each stack has reached, from `start`, after so many turns of the unit."""
    rows_per_turn = Counter(name for stage in unit for name in stage.names)
    return {name: row + turns * rows_per_turn[name] for name, row in start.items()}


@jax.custom_vjp
def _read(values: Array, handle: Array, row: Array) -> tuple[Array, Array]:
    """Returns the handle, and a row of the values. Each row must be read only once.

    The handle is the same stack, and is passed from layer to layer only to be differentiated. The backward pass then
    carries one array of gradients through all the loops, and each layer writes its own row in place.
    """
    return handle, values[row]


def _read_forward(values: Array, handle: Array, row: Array) -> tuple[tuple[Array, Array], Array]:
    return (handle, values[row]), row


def _read_backward(row: Array, gradients: tuple[Array, Array]) -> tuple[None, Array, None]:
    """Writes the row's gradient into the gradient of the handle. The values and the row's number get none."""
    stack_gradient, row_gradient = gradients
    return None, jax.lax.dynamic_update_index_in_dim(stack_gradient, row_gradient, row, axis=0), None


_read.defvjp(_read_forward, _read_backward)


def _repeating_start(stages: Sequence[Stage]) -> tuple[Sequence[Stage], int]:
    """Returns the shortest unit at the start that covers the most stages by repeating, and how often it repeats.

    If nothing repeats, that is the first stage, once.
    """

    def repeats(length: int) -> int:
        unit = stages[:length]
        count = 1
        while stages[count * length : (count + 1) * length] == unit:
            count += 1
        return count

    repeating_lengths = [length for length in range(1, len(stages)) if repeats(length) > 1]
    best_length = max(repeating_lengths, key=lambda length: length * repeats(length), default=1)
    return stages[:best_length], repeats(best_length)


def _joined(outputs: Sequence[Any], join: Callable[[Sequence[Array]], Array]) -> Any:
    """Joins the outputs that are not None, leaf by leaf. Returns None if there are none."""
    present = [output for output in outputs if output is not None]
    return jax.tree.map(lambda *leaves: join(leaves), *present) if present else None
