"""A syncer and two islands on three machines, of which only the syncer's has the run and its data."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import time

import pytest

from diloco_cli.cli.config.overrides import quoted
from support.command import AWKWARD, DILOCO, ENDLESS, NIMBLE, QUICK, Background, diloco, events, merged_again, summary
from support.corpora import DOCUMENTS, saved
from support.machines import Machine

pytestmark = pytest.mark.cluster
HUB = "10.7.0.1"


def test_they_train_over_tls_and_outlast_a_link_that_goes_down(namespace, tmp_path):
    private = tmp_path / "hub"
    path, text = private / AWKWARD, saved(private, "".join(DOCUMENTS))
    data = "data=text", f"data.paths={text}", f"data.cache={private}/tokens"
    settings = f"run.dir={quoted(str(path))}", f"run.name={quoted(AWKWARD)}", f"network.advertise={HUB}"
    result = diloco("train", "platform=manual", *ENDLESS, *NIMBLE, "failure.heartbeat_seconds=4", *data, *settings)
    syncer_command, *_, island_command = map(shlex.split, re.findall("^  diloco (.*)", result.stdout, re.MULTILINE))
    (tmp_path / "secrets").mkdir()
    for name in ("token", "certificate.pem"):
        shutil.copy(path / "secrets" / name, tmp_path / "secrets")

    with contextlib.ExitStack() as stack:
        hub, *others = (stack.enter_context(Machine(hidden)) for hidden in (None, private, private))
        hub.ip("link add switch type bridge", f"addr add {HUB}/24 dev switch", "link set switch up")
        islands = []
        for number, machine in enumerate(others):
            hub.ip(
                f"link add to{number} type veth peer wire netns {machine.holder.pid}",
                f"link set to{number} master switch up",
            )
            machine.ip(f"addr add 10.7.0.{number + 2}/24 dev wire", "link set wire up")
            own = f"--name=island-{number}", f"--secrets={tmp_path}/secrets", f"--scratch={tmp_path}/scratch-{number}"
            islands.append(stack.enter_context(Background(path, *island_command, *own, prefix=machine.prefix)))
        run = stack.enter_context(Background(path, *syncer_command, prefix=hub.prefix))

        merged_again(run, "island-0", "island-1")
        run.until("checkpoint")
        hub.ip("link set to1 down")
        lost = run.until("island_lost", island="island-1")["time"]
        run.until("round", after=lost, islands=["island-0"])
        stranger = [*others[0].prefix, DILOCO, *island_command, f"--secrets={tmp_path}/secrets"]
        refusal = subprocess.run(stranger, env=os.environ | {"DILOCO_TOKEN": "guess"}, capture_output=True, text=True)
        assert (refusal.returncode, "token is missing or wrong" in refusal.stderr) == (1, True)
        mended = time.time()
        hub.ip("link set to1 up")
        run.until("recovery", lost="island-1")
        assert diloco("stop", path).returncode == 0
        assert [each.wait() for each in (run, *islands)] == [0, 0, 0]

    steps = [step for step in events(path, "step") if step["island"] == "island-1"]
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1)), "no event is lost or repeated"
    assert steps[0]["time"] < lost < mended < steps[-1]["time"]
    stepped = sum(step["tokens"] for step in events(path, "step"))
    assert summary(path)["tokens"] + summary(path)["repeated_tokens"] == stepped  # the cut has cost island-1 steps
    assert len(events(path, "island_started")) == 2
    assert list(tmp_path.glob("scratch-*/**/*.tokens")) == []
    assert list(tmp_path.glob("scratch-1/*/island-1"))


def test_a_shard_on_a_machine_of_its_own_needs_the_token_and_serves_over_tls(namespace, tmp_path):
    path, settings = tmp_path / "run", ("topology.count=1", "topology.syncer_shards=2", f"network.advertise={HUB}")
    result = diloco("train", "platform=manual", *QUICK, "train.steps=20", f"run.dir={path}", *settings)
    syncer, near, far, island, _ = map(shlex.split, re.findall("^  diloco (.*)", result.stdout, re.MULTILINE))
    with Machine() as hub, Machine() as other, contextlib.ExitStack() as stack:
        hub.ip(
            f"link add wire type veth peer wire netns {other.holder.pid}",
            f"addr add {HUB}/24 dev wire",
            "link set wire up",
        )
        other.ip("addr add 10.7.0.2/24 dev wire", "link set wire up")
        run = stack.enter_context(Background(path, *syncer, prefix=hub.prefix))
        with Background(path, *far, prefix=other.prefix, DILOCO_TOKEN="guess") as stranger:
            assert (stranger.wait(), "token is missing or wrong" in stranger.output) == (1, True)
        places = ([*near, f"--advertise={HUB}"], hub), (far, other), (island, other)
        started = [
            stack.enter_context(Background(path, *command, prefix=machine.prefix)) for command, machine in places
        ]
        assert [each.wait() for each in (run, *started)] == [0] * 4
    assert {each["address"] for each in events(path, "shard_started")} == {f"{HUB}:7448", "10.7.0.2:7449"}
    assert summary(path)["model_hash"]
