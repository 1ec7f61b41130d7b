"""`just gpu` is run seldom and on paid time, so the parts that a CPU can stand in for are kept working here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("part", "finding"), [("experts", "off by at most"), ("anchors", "sparse: 0 of")])
def test_a_part_passes_on_the_cpu(part, finding):
    command = sys.executable, "-m", "benchmarks.gpu", part, "topology.pools.gpu.accelerator=cpu-1"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "XLA_FLAGS": ""}
    assert finding in subprocess.check_output(command, env=environment, text=True)
