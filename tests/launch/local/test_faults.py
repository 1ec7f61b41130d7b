"""Real processes, signals and connections. The tests wait for events; `just bench` measures the times."""

import json
import os
import signal
import time

import pytest

from diloco_cli.spec.faults import RunPosition, Schedule
from support.command import (
    ENDLESS,
    NIMBLE,
    QUICK,
    Background,
    diloco,
    events,
    eventually,
    merged_again,
    status,
    summary,
)
from support.s3 import free_ports
from support.specs import make_spec
from support.wandb_files import read_offline_run


@pytest.mark.slow
def test_an_island_promotes_a_syncer_without_the_supervisor_and_the_old_one_is_fenced_off(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, *NIMBLE, "failure.syncer=promote") as run:
        run.until("checkpoint")
        old = run.pid("syncer")
        run.process.send_signal(signal.SIGSTOP)
        os.kill(old, signal.SIGSTOP)
        claimed = run.until("syncer_started", epoch=2)
        run.until("syncer_promoted", pid=claimed["pid"])  # a hiccup may have had others promoted in vain
        merged_again(run, "island-0", "island-1")
        own_events = run.directory / "events/syncer.000000.jsonl"
        written = own_events.stat().st_size

        os.kill(old, signal.SIGCONT)
        eventually(lambda: old not in [process.pid for process in run.processes()], "the old syncer to exit")
        assert "superseded by epoch 2" in (run.directory / "logs/syncer.log").read_text()
        # It may have been frozen just after it had checked its lease, and then finishes that one turn of its loop.
        added = [json.loads(line)["event"] for line in own_events.read_bytes()[written:].splitlines()]
        assert added.count("round") <= 1
        assert not {"island_lost", "run_end"} & set(added)

        run.process.send_signal(signal.SIGCONT)
        os.kill(claimed["pid"], signal.SIGKILL)
        run.until("training_began", epoch=3)
        run.process.terminate()
        assert run.wait() == 143
        run.assert_nothing_is_left()
    assert len(events(run.directory, "island_started")) == 2
    assert events(run.directory, "checkpoint")[-1]["name"].startswith("00003-")


@pytest.mark.slow
def test_a_standby_takes_over_and_preemptions_do_not_use_up_the_restarts(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, *NIMBLE, "failure=spot", "failure.max_restarts=1") as run:
        run.until("island_standby", island="island-2")
        run.until("round")
        for number, restart_in in [
            (signal.SIGTERM, 0.2),
            (signal.SIGTERM, 0.2),
            (signal.SIGKILL, 0.2),
            (signal.SIGKILL, None),
        ]:
            injected = time.time()
            os.kill(run.pid("island-0"), number)
            assert run.until("process_exited", after=injected)["restart_in"] == restart_in
            if restart_in:
                run.until("island_standby", after=injected, island="island-0")
                merged_again(run, "island-1", "island-2")
        assert run.until("recovery")["by"] == "island-2"
        assert [island["state"] for island in status(run)["islands"]] == ["lost", "training", "training"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["island-1", "syncer"])
def test_what_stays_frozen_is_replaced(victim, tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, *NIMBLE, "failure.heartbeat_seconds=6") as run:
        run.until("round")
        frozen = run.pid(victim)
        os.kill(frozen, signal.SIGSTOP)
        run.until("process_stuck", process=victim)
        run.until("recovery", lost=victim)
        assert frozen not in [process.pid for process in run.processes()]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["island-1", "syncer"])
def test_strict_fails_at_the_first_fault_and_leaves_nothing_running(victim, tmp_path):
    chaos = f"chaos.faults=[{{kind:kill,target:{victim},at_step:20}}]"
    with Background.train(tmp_path / "run", *ENDLESS, "failure=strict", chaos, "wandb.mode=offline") as run:
        assert run.wait() == 1
        run.assert_nothing_is_left()
    assert summary(run.directory)["state"] == "failed"
    assert victim in summary(run.directory)["reason"]
    if victim != "syncer":
        assert len(events(run.directory, "checkpoint")) == 1
        assert read_offline_run(run.directory).exit_code == 1


@pytest.mark.slow
def test_snapshots_are_real_and_islands_reconnect_without_a_restart(tmp_path):
    faults = "[{kind:cut,target:island-0,at_step:30,seconds:1},{kind:mute,target:island-1,at_step:120,seconds:9}]"
    overrides = f"chaos.faults={faults}", "failure.heartbeat_seconds=5"
    with Background.train(tmp_path / "run", *ENDLESS, *NIMBLE, *overrides) as run:
        assert run.until("island_lost", island="island-0")["reason"] == "connection closed"
        run.until("recovery", lost="island-0")
        lost = run.until("island_lost", island="island-1")
        run.until("step", after=lost["time"], island="island-1")
        run.until("recovery", lost="island-1")
    assert len(events(run.directory, "island_started")) == 2


@pytest.mark.slow
def test_a_run_that_diverges_everywhere_fails_and_saves_nothing_bad(tmp_path):
    with Background.train(tmp_path / "run", *QUICK, "train.steps=100000", "optimizer.lr=1e30") as run:
        assert run.wait() == 1
        run.assert_nothing_is_left()
    assert "diverged" in summary(run.directory)["reason"]
    assert events(run.directory, "island_reset")
    assert events(run.directory, "checkpoint") == []


@pytest.mark.slow
def test_an_island_that_cannot_start_fails_the_run_with_its_error(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, XLA_FLAGS="--no_such_flag") as run:
        assert run.wait() == 1
        assert run.processes() == []
    assert "no_such_flag" in run.output


def test_a_storm_is_seeded_has_every_kind_and_strikes_every_15_seconds():
    def storm(seed):
        return list(
            Schedule(make_spec("chaos=storm", f"seed={seed}", "topology.count=2")).due(RunPosition(15_000, 0, 0))
        )

    assert storm(0) == storm(0) != storm(1)
    assert len(storm(0)) == pytest.approx(1000, rel=0.1)
    assert {injection.kind for injection in storm(0)[:6]} == {"kill", "preempt", "freeze", "slow", "cut", "mute"}
    assert {injection.target for injection in storm(0)} == {"island-0", "island-1", "syncer"}


@pytest.mark.parametrize("trigger", ["at_seconds:10", "at_step:100", "at_share:0.5"])
def test_a_fault_strikes_once_when_its_moment_comes(trigger):
    spec = make_spec(f"chaos.faults=[{{kind:freeze,target:island,{trigger}}}]", "topology.count=1")
    schedule, planned = Schedule(spec), spec.chaos.faults[0].model_dump()
    moments = RunPosition(9, 99, 0.4), RunPosition(10, 100, 0.5), RunPosition(99, 999, 0.9)
    assert [list(schedule.due(position)) for position in moments] == [[], [("freeze", "island-0", 0, 6, planned)], []]
    assert list(Schedule(spec, injected=[planned]).due(moments[-1])) == []


@pytest.mark.slow
def test_a_stop_between_two_syncers_still_saves_what_the_islands_hold(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, "failure.claim_seconds=3", "checkpoint.every_seconds=999") as run:
        run.until("round", where=lambda round: round["round"] > 30)
        os.kill(run.pid("syncer"), signal.SIGKILL)
        run.until("process_exited")
        run.process.terminate()
        assert (run.wait(), run.processes()) == (143, [])
    assert events(run.directory, "checkpoint")[-1]["round"] > 30


@pytest.mark.slow
def test_a_new_syncer_at_the_same_port_loses_no_island(tmp_path):
    place = "platform=manual", "network.host=127.0.0.1", f"network.port={free_ports(1)[0]}"
    listens_before_it_leads = "failure.claim_seconds=10"
    path = tmp_path / "run"
    assert diloco("train", *ENDLESS, *place, listens_before_it_leads, f"run.dir={path}").returncode == 0
    with (
        Background(path, "syncer", path) as old,
        Background(path, "island", path, "--name=island-0"),
        Background(path, "island", path, "--name=island-1"),
    ):
        merged_again(old, "island-0", "island-1")
        old.process.kill()
        with Background(path, "syncer", path) as new:
            began = new.until("training_began", epoch=2)
            new.until("round", after=began["time"] + 2, islands=["island-0", "island-1"])
            assert events(path, "island_lost") == []
