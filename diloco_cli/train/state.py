"""The model and its optimizer on an island's mesh. Every host of the island makes the same calls."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from diloco_cli.data.eval_sets import Sums, by_row
from diloco_cli.data.splits import Tokens
from diloco_cli.errors import DilocoError
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.faults import Corruption
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import REFERENCE_PREFIX
from diloco_cli.store.checkpointing.checkpoints import PARAMETER_PREFIX, Checkpoints
from diloco_cli.train import allocator
from diloco_cli.train.compile_cache import Compiler, compile_afresh
from diloco_cli.train.corruption import as_argument
from diloco_cli.train.kernels.choice import attention_for
from diloco_cli.train.metrics import Fields, MetricReader
from diloco_cli.train.optimizer import Hyperparameters
from diloco_cli.train.sharding import on_host
from diloco_cli.train.spill import Spill
from diloco_cli.train.step import CompiledStep, Measured, StepPrograms

BatchRows = Callable[[NDArray[np.intp]], Tokens]  # returns the sequences at these places in a batch


class StateCopy(NamedTuple):
    """A copy of the training state, which another thread can save while steps go on."""

    arrays: dict[str, Array]
    are_finite: list[Array]
    reading: contextlib.AbstractContextManager[None]  # is entered while the arrays are read

    def save(self, checkpoints: Checkpoints, checkpoint: str, island: str) -> None:
        if not all(self.are_finite):
            raise DilocoError("its state is not finite")
        try:
            with self.reading:
                checkpoints.save(checkpoint, island, self.arrays)
        finally:
            self.arrays.clear()  # an error's traceback would keep the copies in memory
            allocator.trim()


class TrainState:
    """Holds the parameters and the optimizer's state, and takes steps.

    It compiles ahead of time, so that a change of shape or sharding is an error and never a second compile.
    """

    def __init__(
        self,
        spec: RunSpec,
        shape: Shape,
        mesh: Mesh,
        initial: Callable[[str], NDArray[Any]] | None = None,
        compiler: Compiler = compile_afresh,
    ) -> None:
        """Starts from the weights that `initial` returns by name, or else from the seed.

        An adapter needs `initial` for its frozen base, and itself always starts from the seed.
        """
        self.mesh = mesh
        self.shape = shape
        self.compiler = compiler
        self._optimizer_settings = spec.optimizer
        self.programs = StepPrograms(spec, shape, mesh, attention_for(spec, shape, mesh.local_devices[0]))
        self._run = CompiledStep(**compiler("step", self.programs.lower))

        self.frozen = _loaded(initial, self.programs.frozen) if initial else {}
        if initial and not spec.has_adapter:
            self.params = _loaded(initial, self.programs.params)
        else:
            self.params = self._run.initialize(np.int32(spec.seed))
        self.optimizer_state = self._run.fresh_state(self.params)
        # By kind: arrays that a caller keeps beside the parameters. They are saved and reset with the optimizer.
        self.companions: dict[str, Params] = {}
        self._metrics = MetricReader()

    def replica(self) -> Self:
        """Returns a state with a copy of the parameters and a fresh optimizer.

        Programs and frozen weights are shared.
        """
        replica = copy.copy(self)
        replica.params = self.copy_params()
        replica._metrics = MetricReader()
        replica.companions = {}
        replica.reset_optimizer()
        return replica

    def zeros(self) -> Params:
        """Returns zeros that are shaped and sharded like the parameters."""
        return {name: jnp.zeros(like.shape, device=like.sharding) for name, like in self.programs.params.items()}

    @property
    def working_bytes(self) -> int:
        """The bytes that a step needs on each device, beside the model and the optimizer's state."""
        return cast(Any, self._run.step.memory_analysis()).temp_size_in_bytes

    def step(
        self, batch: BatchRows, rate: float, sequences: int | None = None, corruption: Corruption | None = None
    ) -> Fields:
        """Takes a step, and returns its metrics by name.

        With fewer `sequences` than a batch has, the microbatches that are left out repeat the first, and are not used.
        """
        sequences = sequences or self.shape.batch_size
        batch_MBX = _own_part(self.programs.batch_MBX, lambda places: batch(places % sequences))
        hyperparameters = Hyperparameters.of(self._optimizer_settings, rate)
        fault = as_argument(corruption) if self.programs.is_corruptible else None
        if self._run.update:
            gradients, metrics = self._measure(batch_MBX, count=sequences // batch_MBX.shape[1])
            self.params, self.optimizer_state, movement = self._run.update(
                self.params, self.optimizer_state, gradients, hyperparameters, fault
            )
        else:
            self.params, self.optimizer_state, movement, metrics = self._run.step(
                self.params, self.optimizer_state, self.frozen, batch_MBX, hyperparameters, fault
            )
        # A stride is measured in learning rates, so a step at a rate of zero has none.
        return self._metrics.read(metrics, movement if hyperparameters.rate else {})

    def _measure(self, batch_MBX: Array | Tokens, count: int) -> Measured:
        """Queues the first `count` microbatches without waiting for any, and returns their gradients and metrics."""
        if self.shape.chip.platform == "tpu":
            # A TPU may make room for new gradients when a program is queued, while the last update still has its own.
            jax.block_until_ready(self.params)
        measured = self._run.nothing_measured() if self._run.nothing_measured else None
        for index in range(count):
            measured = self._run.step(measured, self.params, self.frozen, batch_MBX, np.int32(count), np.int32(index))
        assert measured is not None
        return measured

    def reset_optimizer(self) -> None:
        self._metrics.forget_update()
        self.optimizer_state = None  # to make room
        self.optimizer_state = self._run.fresh_state(self.params)
        self.companions = {kind: self.zeros() for kind in self.companions}

    def held_out_losses(self, params: Params, sample: Tokens) -> Iterator[list[Sums]]:
        """Yields the sums of the sample's sequences, a microbatch at a time."""
        size = self.programs.batch_BX.shape[0]
        for start in range(0, len(sample), size):
            sequences = sample[start : start + size]
            padded = np.pad(sequences, ((0, size - len(sequences)), (0, 0)))
            batch_BX = _own_part(self.programs.batch_BX, padded.__getitem__)
            yield by_row(self._run.losses(params, self.frozen, batch_BX))[: len(sequences)]

    def copy_params(self) -> Params:
        return self._run.copy_params(self.params)

    def snapshot(self, with_params: bool, spill_folder: Path | None = None) -> StateCopy:
        """Starts copying the state to the host's memory, since the next update donates the originals.

        On a CPU a large copy goes to a file, in `spill_folder` or else among the system's temporary files.
        """
        originals = _by_name(self.params if with_params else {}, self.optimizer_state, self.companions)
        are_params_finite, is_state_finite = self._run.are_finite(self.params, self.optimizer_state)
        are_finite = [is_state_finite, are_params_finite] if with_params else [is_state_finite]
        if self.shape.chip.spills(sum(array.nbytes for array in originals.values())):
            spill = Spill(originals, spill_folder)
            return StateCopy(spill.arrays, are_finite, spill.reading())
        return StateCopy(on_host(originals), are_finite, contextlib.nullcontext())

    def abstract_snapshot(self, with_params: bool) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes and shardings to restore a snapshot into. It may have been taken on any mesh."""
        companions = dict.fromkeys(self.companions, self.programs.params)
        return _by_name(self.programs.params if with_params else {}, self.programs.state, companions)

    def adopt(self, snapshot: dict[str, Array], is_own: bool = True) -> None:
        """Takes over a restored snapshot. Its companions are taken only if it is this island's own."""
        if self.shape.chip.platform == "cpu":
            # Arrays that were read share NumPy's memory. The step could not donate them, and would hold two sets.
            for name in snapshot:
                allocator.trim()
                snapshot[name] = _copy_of(snapshot[name])
        state_names = _by_name(params={}, state=self.programs.state, companions={})
        state_leaves = [snapshot[name] for name in state_names]
        self.optimizer_state = jax.tree.unflatten(jax.tree.structure(self.programs.state), state_leaves)
        self.params = {name: snapshot.get(PARAMETER_PREFIX + name, held) for name, held in self.params.items()}
        if is_own:
            for kind in self.companions:
                self.companions[kind] = {name: snapshot[f"{kind}.{name}"] for name in self.params}


def _by_name(params: Mapping[str, Any], state: Any, companions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns all the arrays in one flat dict, under the names that they have in a checkpoint."""
    named = {f"moments_{index}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}
    for kind, arrays in companions.items():
        named |= {f"{kind}.{name}": array for name, array in arrays.items()}
    return named | {PARAMETER_PREFIX + name: param for name, param in params.items()}


def _copy_of(array: Array) -> Array:
    shards = [jax.device_put(shard.data, may_alias=False).block_until_ready() for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _loaded(initial: Callable[[str], NDArray[Any]], described: Mapping[str, Any]) -> Params:
    """Reads each of the described weights, and puts it on the devices."""
    return {name: _own_shards(initial(name.removeprefix(REFERENCE_PREFIX)), like) for name, like in described.items()}


def _own_shards(whole: NDArray[Any], like: Any) -> Any:
    """Returns an array that is sharded as `like` says, by putting this host's shards of `whole` on its devices.

    The shards are copies, since the step donates them. A list for `like` describes a stacked weight layer by layer.
    """
    if isinstance(like, list):
        return list(map(_own_shards, whole, like))
    shards = [
        jax.device_put(whole[index], device, may_alias=False).block_until_ready()
        for device, index in like.sharding.addressable_devices_indices_map(like.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def _own_part(like: jax.ShapeDtypeStruct, batch: BatchRows) -> Array | Tokens:
    """Returns the whole batch as one array. This host reads only the rows that its devices hold, each of them once."""
    places = np.arange(np.prod(like.shape[:-1])).reshape(like.shape[:-1])
    if like.sharding.is_fully_addressable:  # a program takes NumPy's arrays faster than they can be put on a device
        return batch(places.ravel()).reshape(like.shape)
    index_by_device: Mapping[Any, Any] = like.sharding.addressable_devices_indices_map(like.shape)
    own_places = np.unique([places[index[:-1]] for index in index_by_device.values()])
    rows = batch(own_places)
    shards = [rows[np.searchsorted(own_places, places[index[:-1]])] for index in index_by_device.values()]
    return jax.make_array_from_single_device_arrays(
        like.shape, like.sharding, jax.device_put(shards, list(index_by_device))
    )
