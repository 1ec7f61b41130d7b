"""One run, operated and struck while it trains."""

import contextlib
import json
import os
import signal
import struct
import time

import grpc
import psutil
import pytest

from diloco_cli.transport import channel
from support.command import (
    ENDLESS,
    NIMBLE,
    TIMEOUT,
    Background,
    diloco,
    events,
    eventually,
    in_process,
    merged_again,
    status,
    summary,
)
from support.leaving import assert_left_without_loss_or_pause

pytestmark = pytest.mark.slow


def steps_of(run, name):
    return [event["step"] for event in events(run.directory, "step") if event["island"] == name]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """One run that goes through fault after fault. Each test but the last two leaves it healthy."""
    job = *ENDLESS, *NIMBLE, "train.min_step_seconds=0.2"  # every step is replayed at the end
    with Background.train(tmp_path_factory.mktemp("faults") / "run", *job) as run:
        run.until("checkpoint")
        yield run


def test_status_names_every_process(live):
    merged_again(live, "island-0", "island-1")
    report = status(live)
    assert (report["state"], report["syncer"]["pid"]) == ("running", live.pid("syncer"))
    for island in report["islands"][:2]:
        assert island["pids"] == [live.pid(island["name"])]
        assert island["step"] > 0
    assert "island-1" in diloco("status", live.directory).stdout


def test_a_killed_island_comes_back_with_saved_optimizer_state_while_the_other_trains_on(live):
    survivor, victim, injected = live.pid("island-0"), live.pid("island-1"), time.time()
    os.kill(victim, signal.SIGKILL)
    live.until("round", after=injected, islands=["island-0"])
    recovery = live.until("recovery", after=injected, lost="island-1")
    assert list(recovery["phases"]) == ["detect", "schedule", "start", "restore", "first_merge"]
    assert live.until("island_restored", after=injected)["checkpoint"]
    assert live.pid("island-0") == survivor
    assert live.pid("island-1") != victim


def test_a_killed_syncer_is_replaced_and_no_island_restarts_or_rolls_back(live):
    islands, epoch, injected = [live.pid(f"island-{i}") for i in (0, 1)], status(live)["syncer"]["epoch"], time.time()
    os.kill(live.pid("syncer"), signal.SIGKILL)
    assert live.until("training_began", after=injected)["source"] == "islands"
    live.until("recovery", after=injected, lost="syncer")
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
            call = opened.stream_stream(channel.PATH)(iter([chunk]), metadata=metadata, timeout=TIMEOUT)
            with contextlib.suppress(grpc.RpcError):
                list(call)  # the syncer's pings, until it ends the call
            return call.code()

    assert address.startswith("127.0.0.1:")
    assert knock(b"") == knock(b"", (channel.TOKEN_KEY, "guess")) == grpc.StatusCode.UNAUTHENTICATED
    for garbage in (struct.pack("<I", 2**32 - 1), struct.pack("<I", 3) + b"\xc1\xc1\xc1"):
        assert knock(garbage, (channel.TOKEN_KEY, token)) == grpc.StatusCode.OK

    # An island of another spec, with the right token.
    (live.directory / "joins").mkdir(exist_ok=True)
    spec = (live.directory / "spec.yaml").read_text()
    assert "grace: 0.8" in spec
    (live.directory / "joins/island-40.yaml").write_text(spec.replace("grace: 0.8", "grace: 0.5"))
    stranger = diloco("island", live.directory, "--name=island-40")
    assert stranger.returncode == 1
    assert "method.grace=0.5, but the run has method.grace=0.8" in stranger.stderr
    merged_again(live, "island-0", "island-1")

    public = [path for path in live.directory.glob("*") if path.is_file()] + list(live.directory.glob("[el]*/*"))
    assert not any(token.encode() in path.read_bytes() for path in public)
    assert not any(token in " ".join(process.cmdline()) for process in live.processes())
    assert (live.directory / "secrets/token").stat().st_mode & 0o077 == 0


def test_a_live_run_cannot_be_resumed_or_changed_by_joining(live):
    assert "is live" in diloco("resume", live.directory).stderr
    assert "not an island's own setting" in diloco("join", live.directory, "optimizer.lr=1").stderr


def test_the_doctor_times_the_link_to_its_syncer(live):
    address = events(live.directory, "syncer_started")[-1]["address"]
    result = diloco("doctor", "--quick", f"--syncer={address}", f"--secrets={live.directory}/secrets", "--json")
    link = {
        each["measure"]: each["value"] for each in json.loads(result.stdout)["readings"] if each["subject"] == "link"
    }
    assert (sorted(link), min(link.values()) > 0) == (["down", "round trip", "streams", "up"], True)
    assert events(live.directory, "traffic")[-1]["round_trip_seconds"] > 0


def test_an_island_leaves_with_its_last_steps_merged_and_the_last_one_may_not(live):
    merged_again(live, "island-0", "island-1")
    assert "is not an island of this run" in in_process("leave", live.directory, "island-7").stderr
    assert in_process("leave", live.directory, "island-1").stdout.endswith("has left, and its devices are free.\n")
    assert_left_without_loss_or_pause(events(live.directory), "island-1")
    eventually(lambda: not psutil.pid_exists(live.pid("island-1")), "its process to end")
    refused = in_process("leave", live.directory, "island-0")
    assert (refused.returncode, "needs failure.quorum=1" in refused.stderr) == (2, True)

    injected = time.time()
    os.kill(live.pid("syncer"), signal.SIGKILL)  # a new one has the supervisor start whatever is down
    live.until("recovery", after=injected, lost="syncer")
    report = status(live)
    assert (report["active_slots"], report["islands"][1]["state"]) == (1, "left")
    assert not [process for process in live.processes() if "island-1" in " ".join(process.cmdline())]


def test_it_stops_and_all_that_it_went_through_is_replayed_bit_for_bit(live):
    stopped = diloco("stop", live.directory)
    assert (stopped.returncode, live.wait(), live.processes()) == (0, 0, [])
    assert status(live)["state"] == summary(live.directory)["state"] == "stopped"
    assert len(list(live.directory.glob("checkpoints/*"))) == min(3, len(events(live.directory, "checkpoint")))
    assert events(live.directory, "anchor_mismatch") == []
    result = diloco("replay", live.directory)
    assert "every checksum agrees" in result.stdout, result.stdout + result.stderr
    assert summary(live.directory / "replay")["model_hash"] == summary(live.directory)["model_hash"]
