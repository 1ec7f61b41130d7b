"""One process of a data-parallel baseline that all-reduces bf16 gradients. Process 0 prints each step's time.

On a CPU, XLA sums the gradients of `method=data_parallel` in float32 whatever the compute type. This takes the same
model, loss and optimizer, and sends all gradients as one bf16 buffer, which is the kindest form for a long link.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diloco_cli.train.optimizer import Hyperparameters, build_optimizer
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.step import StepPrograms
from support.specs import make_spec


def train(rank, steps, spec):
    jax.distributed.initialize("127.0.0.1:7000", spec.topology.count, rank)
    shape, everyone = spec.islands[0].shape, Mesh(np.array(jax.devices()), "data")
    mesh = build_mesh(shape, jax.local_devices())
    programs = StepPrograms(spec, shape, mesh, "plain")
    optimizer, params = (
        build_optimizer(
            spec,
            programs.abstract_model.weights,
            mesh,
            shape.compute_dtype,
            Hyperparameters.of(spec.optimizer, spec.optimizer.lr),
        ),
        programs.abstract_model.initialize(0),
    )
    state, (_, unravel) = optimizer.init(params), ravel_pytree(params)

    @jax.jit
    def gradients(params, batch):
        return ravel_pytree(programs.differentiate(params, {}, batch, len(batch))[0])[0].astype(jnp.bfloat16)[None]

    @jax.jit
    @jax.shard_map(mesh=everyone, in_specs=PartitionSpec("data"), out_specs=PartitionSpec(), check_vma=False)
    def all_reduce(own):
        """A reduce-scatter and an all-gather of the bits, since XLA would widen any collective of bf16 to float32."""
        parts = jax.lax.all_to_all(own.view(jnp.uint16).reshape(everyone.size, -1), "data", 0, 0)
        total = parts.view(jnp.bfloat16).sum(axis=0)
        return jax.lax.all_gather(total.view(jnp.uint16), "data").reshape(own.shape).view(jnp.bfloat16)

    @jax.jit
    def update(params, state, total):
        updates, state = optimizer.update(unravel(total[0].astype(jnp.float32) / everyone.size), state, params)
        return jax.tree.map(jnp.add, params, updates), state

    for batch in np.random.default_rng(rank).integers(0, 256, (steps, *programs.batch_MBX.shape), np.int32):
        began, own = time.monotonic(), gradients(params, batch)
        rows = (everyone.size, own.shape[1]), NamedSharding(everyone, PartitionSpec("data")), [own]
        total = all_reduce(jax.make_array_from_single_device_arrays(*rows)).addressable_data(0)
        params, state = jax.block_until_ready(update(params, state, total))
        time.sleep(max(0, began + spec.train.min_step_seconds - time.monotonic()))
        if rank == 0:
            print("step", time.time(), flush=True)


if __name__ == "__main__":
    train(int(sys.argv[1]), int(sys.argv[2]), make_spec(*sys.argv[3:]))
