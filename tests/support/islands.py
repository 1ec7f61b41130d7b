"""The parts of an island, in the test's own process."""

from diloco_cli.island.anchors import Anchors
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState


def make_train_state(spec):
    shape = spec.islands[0].shape
    return TrainState(spec, shape, build_mesh(shape))


def make_anchors(spec):
    state = make_train_state(spec)
    return Anchors(spec, state, Hosts(state.shape.batch_size))


def step(train_state, batch, rate):
    return train_state.step(batch.__getitem__, rate)
