import functools
import os
from unittest import mock

from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.cli.config.merging import merging_once

# The smallest model that still has both kinds of layer, and splits over two devices each way.
MICRO = (
    "model.width=32",
    "model.mlp_width=64",
    "model.head_size=16",
    "model.query_scalar=16",
    "model.window=8",
    "model.scan=true",
    "train.batch_size=4",
    "train.seq_len=32",
    "eval.tokens=1024",
)
LONG_PERIOD = "method.period=24"  # that of a long run; `auto` gives a test's short one a period of 1
OWN_DEVICES = "train.min_step_seconds=0.01"  # paced islands are not taken to compete for cores
_MERGED = {}


def compose_afresh(*overrides):
    """As the command composes it, for the tests of configs."""
    with mock.patch.dict(os.environ, XLA_FLAGS=""):
        return compose_spec(overrides)


@functools.cache
def make_spec(*overrides):
    """The same spec by a shortcut, for the tests that only need one."""
    with merging_once(_MERGED):
        return compose_afresh(*overrides)


def long_period_spec(*overrides):
    """For the tests of what happens within a cycle of many rounds."""
    return make_spec(*overrides) if "method=data_parallel" in overrides else make_spec(LONG_PERIOD, *overrides)
