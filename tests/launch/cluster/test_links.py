"""Measuring a link by an echo. test_ssh.py has it with real hosts."""

import subprocess
import sys

import pytest

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh import links
from diloco_cli.plan.planner import Planner
from support.specs import make_spec

# It greets like a login script, and then echoes at most 100 kB a second.
NARROW_ECHO = """
import os, time
os.write(1, b"Welcome")
while received := os.read(0, 2**13):
    time.sleep(len(received) / 1e5)
    os.write(1, received)
"""
POOLS = (
    "+topology.pools={a: {accelerator: cpu-1, hosts: [one, two]}, b: {accelerator: cpu-1, hosts: [three], rtt_ms: 5}}"
)
JOB = "platform=ssh", "topology=fleet", POOLS, "train.min_step_seconds=0.1"


def started(*command):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_a_narrow_link_shows_its_rate(monkeypatch):
    monkeypatch.setattr(links, "_ENOUGH_SECONDS", 0.3)
    assert 0.0001 < links.measure("host", started(sys.executable, "-c", NARROW_ECHO)).gbps < 0.0009


def test_a_link_that_breaks_is_named():
    with pytest.raises(DilocoError, match="The link to host broke off"):
        links.measure("host", started("true"))


def test_the_period_waits_for_the_links_that_are_not_declared_and_then_suits_them(monkeypatch):
    found = {"one": links.Link(300, None), "two": links.Link(20, 0.05)}
    monkeypatch.setattr(links, "connect", lambda *_: None)
    monkeypatch.setattr(links, "measure", lambda host, _: found[host])
    spec = make_spec(*JOB)
    assert (spec.method.period, Planner(spec).spec.method.period) == ("auto", 1)
    measured = Planner(links.with_links_measured(spec)).spec
    assert [(pool.rtt_ms, pool.link_gbps) for pool in measured.pools.values()] == [(300, 0.1), (5, None)]
    assert measured.method.period == 7


@pytest.mark.parametrize("override", ["method.period=3", "platform.syncer_host=one", "platform.submit=false"])
def test_nothing_is_measured_that_would_not_help(override):
    assert make_spec(*JOB, override).pools_to_measure == []
