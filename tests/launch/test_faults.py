"""Real processes, signals and connections. The tests wait for events; `just bench` measures the times."""

import json
import os
import signal
import struct
import time

import grpc
import pytest

from diloco_cli.launch.faults import Moment, Schedule
from diloco_cli.transport import channel
from support.command import ENDLESS, QUICK, Background, diloco, events, eventually, summary
from support.specs import make_spec
from support.wandb_files import read_offline_run

NIMBLE = "checkpoint.every_seconds=1", "failure.claim_seconds=3", "failure.max_unsynced_periods=1000"


def status(run):
    return json.loads(diloco("status", run.directory, "--json").stdout)


def merged_again(run, *names):
    return run.until("round", after=time.time(), where=lambda event: set(names) <= set(event["islands"]))


def steps_of(run, name):
    return [event["step"] for event in events(run.directory, "step") if event["island"] == name]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """One run that goes through fault after fault. Each test leaves it healthy."""
    with Background.train(tmp_path_factory.mktemp("faults") / "run", *ENDLESS, *NIMBLE) as run:
        run.until("checkpoint")
        yield run
        stopped = diloco("stop", run.directory)
        assert (stopped.returncode, run.wait(), run.processes()) == (0, 0, [])
        assert status(run)["state"] == summary(run.directory)["state"] == "stopped"
        assert len(list(run.directory.glob("checkpoints/*"))) == 3
        assert events(run.directory, "anchor_mismatch") == []


def test_status_names_every_process(live):
    merged_again(live, "island-0", "island-1")
    report = status(live)
    assert (report["state"], report["syncer"]["pid"]) == ("running", live.pid("syncer"))
    for island in report["islands"][:2]:
        assert island["pids"] == [live.pid(island["name"])]
        assert island["step"] > 0
    assert "island-1" in diloco("status", live.directory).stdout


def test_a_killed_island_comes_back_with_its_moments_while_the_other_trains_on(live):
    survivor, victim, struck = live.pid("island-0"), live.pid("island-1"), time.time()
    os.kill(victim, signal.SIGKILL)
    live.until("round", after=struck, islands=["island-0"])
    recovery = live.until("recovery", after=struck, lost="island-1")
    assert list(recovery["phases"]) == ["detect", "schedule", "start", "restore", "first_merge"]
    assert live.until("island_restored", after=struck)["moments"] == "island-1"
    assert live.pid("island-0") == survivor
    assert live.pid("island-1") != victim


def test_a_killed_syncer_is_replaced_and_no_island_restarts_or_rolls_back(live):
    islands, epoch, struck = [live.pid(f"island-{i}") for i in (0, 1)], status(live)["syncer"]["epoch"], time.time()
    os.kill(live.pid("syncer"), signal.SIGKILL)
    assert live.until("training_began", after=struck)["source"] == "islands"
    live.until("recovery", after=struck, lost="syncer")
    merged_again(live, "island-0", "island-1")
    assert status(live)["syncer"]["epoch"] == epoch + 1
    assert [live.pid(f"island-{i}") for i in (0, 1)] == islands
    assert (steps := steps_of(live, "island-0")) == list(range(1, len(steps) + 1))


def test_a_joined_island_is_merged_at_its_own_weight_and_leaves_cleanly(live):
    with Background(live.directory, "join", live.directory, "train.batch_size=8") as joiner:
        round = merged_again(live, "island-0", "island-2")
        weight, steps = (dict(zip(round["islands"], round[key], strict=True)) for key in ("weights", "steps"))
        assert weight["island-2"] / weight["island-0"] == pytest.approx(4 * steps["island-2"] / steps["island-0"])
        joiner.process.terminate()
        assert (joiner.wait(), joiner.processes()) == (143, [])
    live.until("island_left", island="island-2")
    assert "island-2" not in [event["island"] for event in events(live.directory, "island_lost")]


def test_strangers_are_refused_while_training_goes_on(live):
    address = events(live.directory, "syncer_started")[-1]["address"]
    token = (live.directory / "secrets/token").read_text()

    def knock(chunk, *metadata):
        with grpc.insecure_channel(address, channel.options(10)) as opened:
            call = opened.stream_stream(channel.PATH)(iter([chunk]), metadata=metadata)
            return call.code() if call.exception() else list(call)

    assert address.startswith("127.0.0.1:")
    assert knock(b"") == knock(b"", (channel.TOKEN_KEY, "guess")) == grpc.StatusCode.UNAUTHENTICATED
    for garbage in (struct.pack("<I", 2**32 - 1), struct.pack("<I", 3) + b"\xc1\xc1\xc1"):
        assert knock(garbage, (channel.TOKEN_KEY, token)) == []

    # An island of another spec, with the right token.
    (live.directory / "joins").mkdir(exist_ok=True)
    spec = (live.directory / "spec.yaml").read_text()
    (live.directory / "joins/island-40.yaml").write_text(spec.replace("outer_lr: 0.7", "outer_lr: 0.5"))
    stranger = diloco("island", live.directory, "--name=island-40", JAX_COMPILATION_CACHE_DIR=compile_cache())
    assert stranger.returncode == 1
    assert "method.outer_lr=0.5, but the run has method.outer_lr=0.7" in stranger.stderr
    merged_again(live, "island-0", "island-1")

    public = [path for path in live.directory.glob("*") if path.is_file()] + list(live.directory.glob("[el]*/*"))
    assert not any(token.encode() in path.read_bytes() for path in public)
    assert not any(token in " ".join(process.cmdline()) for process in live.processes())
    assert (live.directory / "secrets/token").stat().st_mode & 0o077 == 0


def compile_cache():
    return f"{os.environ['XDG_CACHE_HOME']}/diloco/jax"


def test_a_live_run_cannot_be_resumed_or_changed_by_joining(live):
    assert "is live" in diloco("resume", live.directory).stderr
    assert "not an island's own setting" in diloco("join", live.directory, "optimizer.lr=1").stderr


@pytest.mark.slow
def test_an_island_promotes_a_syncer_without_the_supervisor_and_the_old_one_is_fenced_off(tmp_path):
    with Background.train(tmp_path / "run", *ENDLESS, *NIMBLE, "failure.syncer=promote") as run:
        run.until("checkpoint")
        old = run.pid("syncer")
        run.process.send_signal(signal.SIGSTOP)
        os.kill(old, signal.SIGSTOP)
        claimed = run.until("syncer_started", epoch=2)
        assert run.until("syncer_promoted")["pid"] == claimed["pid"]
        merged_again(run, "island-0", "island-1")
        written = (run.directory / "events/syncer.000000.jsonl").read_bytes()

        os.kill(old, signal.SIGCONT)
        eventually(lambda: old not in [process.pid for process in run.processes()], "the old syncer to exit")
        assert "superseded by epoch 2" in (run.directory / "logs/syncer.log").read_text()
        assert (run.directory / "events/syncer.000000.jsonl").read_bytes() == written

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
            struck = time.time()
            os.kill(run.pid("island-0"), number)
            assert run.until("process_exited", after=struck)["restart_in"] == restart_in
            if restart_in:
                run.until("island_standby", after=struck, island="island-0")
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


@pytest.mark.parametrize("victim", ["island-1", pytest.param("syncer", marks=pytest.mark.slow)])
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
def test_cuts_are_real_and_islands_reconnect_without_a_restart(tmp_path):
    faults = "[{kind:cut,target:island-0,at_step:30,seconds:1},{kind:mute,target:island-1,at_step:150,seconds:9}]"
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
        return list(Schedule(make_spec("chaos=storm").chaos, seed, ["island-0", "island-1"]).due(Moment(15_000, 0, 0)))

    assert storm(0) == storm(0) != storm(1)
    assert len(storm(0)) == pytest.approx(1000, rel=0.1)
    assert {strike.kind for strike in storm(0)[:6]} == {"kill", "preempt", "freeze", "slow", "cut", "mute"}
    assert {strike.target for strike in storm(0)} == {"island-0", "island-1", "syncer"}


@pytest.mark.parametrize("trigger", ["at_seconds:10", "at_step:100", "at_share:0.5"])
def test_a_fault_strikes_once_when_its_moment_comes(trigger):
    schedule = Schedule(make_spec(f"chaos.faults=[{{kind:freeze,target:island,{trigger}}}]").chaos, 0, ["island-0"])
    moments = Moment(9, 99, 0.4), Moment(10, 100, 0.5), Moment(99, 999, 0.9)
    assert [list(schedule.due(moment)) for moment in moments] == [[], [("freeze", "island-0", 6)], []]
