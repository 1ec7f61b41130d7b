"""Seeded timing traces through the ladder. A healthy step takes a second, with 10% of jitter."""

import random

import pytest

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue, Record
from diloco_cli.protocol.coordinator.data.leases import DataLeases
from diloco_cli.protocol.coordinator.data.ledger import DataLedger
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.stragglers import Escalation
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState
from support.specs import OWN_DEVICES, long_period_spec


class Fleet:
    def __init__(self, count, *overrides, seed=0, kinds=None):
        spec = long_period_spec(f"topology.count={count}", OWN_DEVICES, *overrides)
        settings, self.actions = ProtocolSettings(spec), ActionQueue()
        membership = Membership(settings, CoordinatorState(), 0)
        leases = DataLeases(settings, membership, DataLedger(settings, CoordinatorState()), usage_of=None)
        self.escalation, self.random, self.step = (
            Escalation(settings, membership, leases, self.actions, lambda _: False),
            random.Random(seed),
            0,
        )
        self.members, self.events = [], []
        for index, name in enumerate(settings.islands):
            hello = m.Hello(name, 1, 1, 8, 1, False, {}, (), kind=kinds[index] if kinds else "", hosts=("a", "b"))
            self.members.append(member := Member(hello, index, self.actions, 0, 0, 0, 0))
            membership.admit(member)
            membership.start(member)
            leases.join(member)
            self.escalation.admit(member)

    def run(self, steps, *slowdowns, timing=None, round_trip=0.05):
        """`slowdowns` and the rest are of the first islands. Returns the actions that these steps led to."""
        before = len(self.events)
        for _ in range(steps):
            self.step += 1
            for index, member in enumerate(self.members):
                seconds = self.random.gauss(1, 0.1) * dict(enumerate(slowdowns)).get(index, 1)
                self.escalation.link_timed(member, 0.05 if index else round_trip)
                report = m.Stepped(self.step, (), 0, seconds, timing=m.Timing() if index or not timing else timing)
                self.escalation.stepped(member, report, self.step)
            self.escalation.advance(self.step)
            self.events += (each.fields for each in self.actions if isinstance(each, Record))
            self.actions.clear()
        return [(event["island"], event["action"]) for event in self.events[before:]]


RULES = pytest.mark.parametrize("rule", ["failure.stragglers.rule=mad", "failure.stragglers.rule=sigma"])
REPORTED = [("island-0", "report")]


@RULES
@pytest.mark.parametrize("count", [1, 2, 3, 4, 16])
def test_an_island_that_becomes_half_as_slow_again_is_reported_within_20_steps(count, rule):
    for seed in range(10):
        fleet = Fleet(count, rule, seed=seed)
        assert fleet.run(40) == []
        assert fleet.run(20, 1.5) == REPORTED, seed


@pytest.mark.slow
@pytest.mark.parametrize(("count", "rule"), [(3, "sigma"), (4, "mad"), (16, "mad")])
def test_ten_thousand_healthy_steps_beside_a_declared_slower_pool_lead_to_nothing(count, rule):
    fleet = Fleet(count, f"failure.stragglers.rule={rule}", kinds=["old", *["new"] * (count - 1)])
    assert fleet.run(10_000, 3) == []
    assert fleet.run(20, 4.5) == REPORTED, "it is still held to its own baseline"


def test_one_that_is_slow_from_its_first_step_is_told_by_its_peers():
    assert Fleet(3).run(20, 1.5) == REPORTED


def test_two_stragglers_hide_each_other_from_the_mean_but_not_from_the_median():
    assert Fleet(5, "failure.stragglers.rule=sigma").run(30, 1.6, 4) == [("island-1", "report")]
    assert len(Fleet(5).run(30, 1.6, 4)) == 2


def test_a_pause_a_checkpoint_and_a_slowdown_of_everyone_are_no_straggling():
    fleet = Fleet(4)
    assert fleet.run(40) + fleet.run(1, 60) + fleet.run(70) == []
    assert fleet.run(30, 3, timing=m.Timing(is_disturbed=True)) + fleet.run(100, 2, 2, 2, 2) == []


def test_pauses_that_keep_coming_are():
    fleet = Fleet(4)
    assert [action for _ in range(3) for action in fleet.run(19) + fleet.run(1, 20)] == REPORTED


@pytest.mark.parametrize(
    ("slowdown", "symptoms", "cause", "host"),
    [
        (2, {"timing": m.Timing(compute=m.HostShare(2, 1))}, "device", 1),
        (2, {"timing": m.Timing(data=m.HostShare(1, 1), compute=m.HostShare(2, 0))}, "input", 1),
        (2, {"timing": m.Timing(stalled=m.HostShare(0.8, 0), compute=m.HostShare(2, 1))}, "contention", 0),
        (1, {"round_trip": 1}, "network", None),
    ],
)
def test_the_cause_and_the_host_are_named(slowdown, symptoms, cause, host):
    fleet = Fleet(3)
    assert fleet.run(40) + fleet.run(20, slowdown, **symptoms) == REPORTED
    assert (fleet.events[0]["cause"], fleet.events[0]["host"]) == (cause, host)


def test_recovery_needs_more_than_slipping_under_the_threshold():
    fleet = Fleet(4, "failure.stragglers.action=report")
    assert fleet.run(40) + fleet.run(20, 2) + fleet.run(300, 1.22) == REPORTED
    assert fleet.run(40) == [("island-0", "recover")]


@pytest.mark.parametrize(("slowdown", "expected"), [(2, []), (3, REPORTED)])
def test_on_shared_cores_half_a_core_is_no_evidence(slowdown, expected):
    fleet = Fleet(4, "train.min_step_seconds=0", "failure.stragglers.action=report")
    assert fleet.run(40) + fleet.run(100, slowdown) == expected
