"""What it costs to average LoRA's two factors, and not their product. Four islands take turns in one process."""

import statistics

import jax
import numpy as np

from benchmarks.continued import TEXT
from diloco_cli.algorithm.lr_schedule import learning_rates
from diloco_cli.algorithm.merge import mean, radial_directional_average
from diloco_cli.data.order import DataOrder
from diloco_cli.store.directory import RunDirectory
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState
from diloco_cli.weights.initial import InitialModel
from support.command import train

ISLANDS, PERIOD, ROUNDS, SEEDS = 4, 24, 6, (0, 1, 2)
ALONE = "method=data_parallel", "topology.count=1", "wandb.mode=disabled", "eval.count=1"
MERGES = {"mean": mean, "rda": radial_directional_average, "exact": mean}


def product(params, factors):
    return np.einsum("lri,lro->lio", params[factors.a.name], params[factors.b.name])


def tune(run, spec, state, merge, seed):
    """Returns the held-out loss, and each round's error in the products as a share of the round's change to them.

    The exact merge adds that error to the base, which real islands would then have to be sent.
    """
    order, size = DataOrder.of(spec.model_copy(update={"seed": seed})), state.shape.batch_size
    lora, base, errors = spec.adapter, InitialModel(run.initial_model, spec), []
    frozen = {name: np.array(base.read(name)) for name in base.weights}
    anchor = jax.device_get(jax.jit(state.programs.abstract_model.initialize)(seed))
    state.reset_optimizer()
    optimizers = [jax.tree.map(np.array, state.optimizer_state) for _ in range(ISLANDS)]

    def placed(values, like):
        return jax.tree.map(lambda each, to: jax.device_put(np.array(each), to.sharding), values, like)

    for number in range(ROUNDS):
        state.frozen, ends = placed(frozen, state.programs.frozen), []
        for island in range(ISLANDS):
            state.params = placed(anchor, state.programs.params)
            state.optimizer_state = placed(optimizers[island], state.programs.state)
            for step in range(number * PERIOD, (number + 1) * PERIOD):
                rows = order.rows(range(first := (step * ISLANDS + island) * size, first + size))
                rate = learning_rates(spec)((step + 1) / ROUNDS / PERIOD)
                state.step(np.stack([row.tokens for row in rows]).__getitem__, rate)
            ends.append(jax.tree.map(np.array, state.params))
            optimizers[island] = jax.tree.map(np.array, state.optimizer_state)
        before, weights, squares = anchor, np.full(ISLANDS, 1 / ISLANDS), np.zeros(2)
        anchor = {n: v - MERGES[merge](np.stack([v - end[n] for end in ends]), weights) for n, v in before.items()}
        for each in lora.factors(spec.model.architecture()):
            exact = np.mean([product(end, each) for end in ends], axis=0)
            error = exact - product(anchor, each)
            squares += np.sum(error**2), np.sum((exact - product(before, each)) ** 2)
            if merge == "exact":
                frozen[each.base.name] += lora.scale * (error.swapaxes(1, 2) if each.takes_input_last else error)
        errors.append(np.sqrt(squares[0] / squares[1]))
    state.frozen = placed(frozen, state.programs.frozen)
    losses = state.held_out_losses(placed(anchor, state.programs.params), run.read_held_out())
    return statistics.fmean(sums["loss"] / sums["terms"] for batch in losses for sums in batch), errors


def measure(scratch):
    train(scratch / "base", *ALONE, "train.tokens=6e5")
    job = f"init.source={scratch / 'base'}", "data=text", *TEXT, "adapter=lora", "model.scan=true", "optimizer.lr=0.01"
    start = train(scratch / "start", *ALONE, *job, "train.steps=1", "optimizer.final_lr_share=0")["eval_loss"]
    yield f"the tiny model, trained on Python's source, has a loss of {start:.3f} on the dictionary"
    spec = (run := RunDirectory(scratch / "start")).read_spec()
    state = TrainState(spec, shape := spec.islands[0].shape, build_mesh(shape))
    for merge in MERGES:
        losses, errors = zip(*(tune(run, spec, state, merge, seed) for seed in SEEDS), strict=True)
        told = f"; its products are {np.mean(errors):.0%} of a round's change from the exact ones" * (merge != "exact")
        yield f"{merge}: loss {np.mean(losses):.4f} ({', '.join(f'{each:.4f}' for each in losses)}){told}"
