"""Every key of `failure` has an effect: a scene comes out one way by default, and another way with the key changed."""

import math
import subprocess
import tempfile
from pathlib import Path

import pytest

from diloco_cli.launch.cluster.scheduler import Role
from diloco_cli.launch.local.process_pool import ProcessPool
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.worker.processes import Child
from diloco_cli.worker.rendezvous import Rendezvous
from support.command import events
from support.specs import OWN_DEVICES, long_period_spec
from support.world import Island, World

SEEN_ONLY_IN_A_REAL_RUN = {"stragglers.check_at_start"}  # by launch/test_stragglers.py


def fleet(overrides, steps=1000, count=2, present=None):
    world = World(long_period_spec(f"train.steps={steps}", "train.batch_size=2", f"topology.count={count}", *overrides))
    return world, world.add_islands(*[1] * (present or len(world.settings.islands)), jitter=0)


def when(world, event, **fields):
    return next((round(each["time"]) for each in world.recorded(event) if fields.items() <= each.items()), None)


def after_a_kill(*overrides):
    """The run's state, or how many islands the rounds then have."""
    world, (victim, *_) = fleet(overrides)
    world.at(20, victim.kill)
    rounds = [round for round in world.run(until=40).recorded("round") if round["time"] > 30]
    return world.end.state if world.end else max((len(round["islands"]) for round in rounds), default=0)


def rollbacks(*overrides):
    world, _ = fleet(overrides, steps=200)
    world.loss_of = lambda _, step: 3 if step.progress > 0.5 else 1
    return len(world.run().recorded("rollback"))


def one_never_starts(*overrides):
    """When the other begins, and when the run gives up on it."""
    world, (island,) = fleet(overrides, present=1)
    island.step_seconds = 50
    return when(world.run(until=901), "training_began"), when(world, "island_lost")


def lost_at(attribute, value):
    def scene(*overrides):
        world, (victim, _) = fleet(overrides)
        world.at(10, setattr, victim, attribute, value)
        return round(when(world.run(until=320), "island_lost"), -1)

    return scene


def ends_after_all_are_killed(*overrides):
    world, _ = fleet(overrides)
    world.at(10, lambda: [island.kill() for island in world.islands.values()])
    return bool(world.run(until=100).end)


def a_new_syncer_begins_without_the_missing(*overrides):
    world, (victim, _) = fleet(overrides)
    world.run(until=30).kill_syncer()
    victim.kill()
    world.start_syncer()
    return when(world.run(until=60), "training_began", epoch=2)


def steps_without_a_syncer(*overrides):
    world, (island, _) = fleet(overrides)
    world.run(until=10).kill_syncer()
    world.run(until=300)
    return island.protocol._unsynced_steps


def is_a_usual_contribution_refused(*overrides):
    return bool(fleet(overrides)[0].run(until=10).recorded("island_lost"))


def refusals_before_dismissal(*overrides):
    world, (sick, _) = fleet(overrides)
    world.poison_lasts = sick.poisoned = True
    return len(world.run(until=60).recorded("island_lost"))


def steps_at_a_lowered_rate(*overrides):
    world, _ = fleet(overrides, present=1)
    world.run(until=40)
    newcomer = Island(world, "island-1")
    world.run(until=60)
    return sum(step.warmup_factor < 1 for step in newcomer.trace)


def restart_after_a_crash(*overrides):
    with tempfile.TemporaryDirectory() as scratch, subprocess.Popen(["false"]) as crashed:
        run = RunDirectory(scratch)
        with EventWriter(run.events, "test") as writer, ProcessPool(run, long_period_spec(*overrides), writer) as pool:
            (log := Path(scratch, "log")).touch()
            role = pool.add("island-0", spawn=None)
            role.has_worked = role.is_working = True
            pool.plan_restart(role, Child(role.name, None, crashed, log, 0))
        return events(Path(scratch))[0]["restart_in"]


def is_the_syncer_restarted(*overrides):
    return Role(long_period_spec(*overrides)).is_restarted


def hosts_that_go_on_after_a_minute(*overrides):
    spec = long_period_spec("topology.hosts=2", *overrides)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Rendezvous(RunDirectory(scratch), spec, spec.islands[0], 0) as rendezvous,
    ):
        return rendezvous._group([0], waited=60)


def reported(*step_seconds):
    def scene(*overrides):
        world, islands = fleet((OWN_DEVICES, *overrides), count=len(step_seconds))
        for island, seconds in zip(islands, step_seconds, strict=True):
            island.step_seconds = seconds
        latest = {event["island"]: event["action"] for event in world.run(until=70).recorded("straggler")}
        return sum(action != "recover" for action in latest.values())

    return scene


def highest_level(*overrides):
    world, (slow, _) = fleet(overrides)
    slow.step_seconds = 3
    return world.run(until=150).recorded("straggler")[-1]["action"]


def replacements(*overrides):
    world, (slow, _) = fleet(("failure.stragglers.escalate_seconds=1", *overrides))
    slow.step_seconds = 3
    for second in range(10, 200, 10):
        if not world.run(until=second).islands[slow.name].alive:
            Island(world, slow.name, 3)
    return sum(event["action"] == "replace" for event in world.recorded("straggler"))


EFFECTS = {
    "on_fault=stop": (after_a_kill, 1, "failed"),
    "quorum=2": (after_a_kill, 1, 0),
    "standby=1": (after_a_kill, 1, 2),
    "syncer=stop": (is_the_syncer_restarted, True, False),
    "max_restarts=0": (restart_after_a_crash, 0.2, None),
    "backoff_seconds=7": (restart_after_a_crash, 0.2, 7),
    "shrink_seconds=50": (hosts_that_go_on_after_a_minute, [], [0]),
    "startup_seconds=100": (one_never_starts, (30, 900), (30, 100)),
    "gather_seconds=3": (one_never_starts, (30, 900), (3, 900)),
    "heartbeat_seconds=50": (lost_at("frozen_until", math.inf), 30, 60),
    "progress_seconds=50": (lost_at("stuck", True), 310, 60),
    "claim_seconds=20": (a_new_syncer_begins_without_the_missing, 45, 53),
    "outage_seconds=50": (ends_after_all_are_killed, False, True),
    "max_unsynced_periods=2": (steps_without_a_syncer, 240, 48),
    "max_update_ratio=0.01": (is_a_usual_contribution_refused, False, True),
    "max_resets=1": (refusals_before_dismissal, 4, 2),
    "max_loss_rise=3": (rollbacks, 3, 0),
    "max_rollbacks=1": (rollbacks, 3, 1),
    "warmup_steps=3": (steps_at_a_lowered_rate, 8, 3),
    "stragglers.action=report": (highest_level, "exclude", "report"),
    "stragglers.rule=sigma": (reported(1.6, 3, 1, 1, 1), 2, 1),
    "stragglers.deviations=20": (reported(2, 0.9, 1, 1.1), 1, 0),
    "stragglers.slowdown=3": (reported(2, 1, 1), 1, 0),
    "stragglers.escalate_seconds=45": (highest_level, "exclude", "reassign"),
    "stragglers.cooldown_seconds=0": (replacements, 1, 3),
    "stragglers.max_replacements=0": (replacements, 1, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", EFFECTS)
def test_a_key_has_its_effect(change):
    scene, by_default, changed = EFFECTS[change]
    assert (scene(), scene(f"failure.{change}")) == (by_default, changed)


def test_no_key_is_left_out():
    failure = long_period_spec().failure.model_dump()
    keys = {f"stragglers.{key}" for key in failure.pop("stragglers")} | failure.keys()
    assert keys == {change.partition("=")[0] for change in EFFECTS} | SEEN_ONLY_IN_A_REAL_RUN
