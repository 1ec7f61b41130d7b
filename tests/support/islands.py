"""The parts of an island, in the test's own process."""

import functools

import jax

from diloco_cli.island.anchors import Anchors
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState
from diloco_cli.train.step import StepPrograms
from support.specs import make_spec


def compile_when_called(_name, lower):
    """Most tests call only some of the programs."""

    def lazily(lowered):
        compiled = functools.cache(lowered.compile)
        return lambda *arguments: compiled()(*arguments)

    return {name: lazily(lowered) for name, lowered in lower()}


def make_train_state(spec, compiler=compile_when_called):
    shape = spec.islands[0].shape
    return TrainState(spec, shape, build_mesh(shape), compiler=compiler)


def make_anchors(spec, compiler=compile_when_called):
    state = make_train_state(spec, compiler)
    return Anchors(spec, state, Hosts(state.shape.batch_size))


def step(train_state, batch, rate):
    return train_state.step(batch.__getitem__, rate)


def figures(metrics):
    return metrics["loss"], metrics["gradient_norm"], metrics.get("untrained_tokens", 0)


def step_programs(*overrides):
    spec = make_spec(*overrides)
    return StepPrograms(spec, shape := spec.islands[0].shape, build_mesh(shape), "plain")


@functools.cache
def seeded_params(*overrides):
    return jax.device_get(jax.jit(step_programs(*overrides).abstract_model.initialize)(0))


def loss_and_gradients(programs, params, batch):
    gradients, metrics = jax.device_get(jax.jit(programs.differentiate)(params, {}, batch))
    return metrics["loss"], gradients
