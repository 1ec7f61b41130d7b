"""Measuring a link by an echo. test_ssh.py has it with real hosts."""

import subprocess
from types import SimpleNamespace

import pytest

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh import links
from diloco_cli.plan.planner import Planner
from support.specs import make_spec

POOLS = (
    "+topology.pools={a: {accelerator: cpu-1, hosts: [one, two]}, b: {accelerator: cpu-1, hosts: [three], rtt_ms: 5}}"
)
JOB = "platform=ssh", "topology=fleet", POOLS, "train.min_step_seconds=0.1"


def started(*command):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_a_narrow_link_shows_its_rate(monkeypatch):
    """The host greets like a login script. Only the link takes time: 20 ms for each echo, and a second for 100 kB."""
    echo_seconds = []
    write_all = links._write_all

    def write_slowly(descriptor, payload):
        echo_seconds.append(0.02 + len(payload) / 1e5)
        write_all(descriptor, payload)

    monkeypatch.setattr(links, "_write_all", write_slowly)
    monkeypatch.setattr(links, "time", SimpleNamespace(monotonic=lambda: sum(echo_seconds)))
    link = links.measure("host", started("sh", "-c", "printf Welcome; exec cat"))
    assert (link.rtt_ms, link.gbps) == pytest.approx((20, 0.0008), rel=0.01)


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
