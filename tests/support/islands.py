"""The parts of an island, in the test's own process."""

from diloco_cli.island.replica import Replica
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import Trainer


def make_trainer(spec):
    shape = spec.islands[0].shape
    return Trainer(spec, shape, build_mesh(shape))


def make_replica(spec):
    """With its trainer as an attribute."""
    trainer = make_trainer(spec)
    replica = Replica(spec, trainer, Hosts(trainer.shape.batch_size))
    replica.trainer = trainer
    return replica


def step(trainer, batch, rate):
    return trainer.step(batch.__getitem__, rate)
