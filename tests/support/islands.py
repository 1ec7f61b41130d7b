"""The parts of an island, in the test's own process."""

from diloco_cli.island.replica import Replica
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState


def make_train_state(spec):
    shape = spec.islands[0].shape
    return TrainState(spec, shape, build_mesh(shape))


def make_replica(spec):
    """With its trainer as an attribute."""
    train_state = make_train_state(spec)
    replica = Replica(spec, train_state, Hosts(train_state.shape.batch_size))
    replica.train_state = train_state
    return replica


def step(train_state, batch, rate):
    return train_state.step(batch.__getitem__, rate)
