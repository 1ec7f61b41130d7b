"""Real islands that are made slow, and islands that differ by design."""

import os
import signal
import threading

import pytest

from support.command import QUICK, Background, diloco, events, merged_again, summary

ANY_TOPOLOGY = tuple(each for each in QUICK if not each.startswith(("topology.", "method.")))


@pytest.mark.slow
def test_each_cause_is_named_and_a_lasting_straggler_is_replaced(tmp_path):
    """The first two end with their island's replacement. Contention comes from the test itself."""
    lasting = "seconds:9999,at_step"
    faults = f"{{kind:slow_input,target:island-0,{lasting}:30}},{{kind:slow_compute,target:island-1,{lasting}:150}}"
    faults += f",{{kind:slow_link,target:island-2,{lasting}:270}}"
    escalation = (
        "failure.stragglers.escalate_seconds=1",
        "failure.stragglers.cooldown_seconds=0",
        "failure.max_restarts=0",
    )
    job = *ANY_TOPOLOGY, "train.steps=1000000", "train.min_step_seconds=0.1", "checkpoint.every_seconds=999"
    job += ("method.overlap=2",)  # rounds that follow a slow link leave its island in the run
    with Background.train(tmp_path / "run", *job, *escalation, f"chaos.faults=[{faults}]") as run:
        for island, kind, cause in [(0, "input", "input"), (1, "compute", "device"), (2, "link", "network")]:
            injected = run.until("chaos", kind=f"slow_{kind}")["time"]
            assert run.until("straggler", after=injected, island=f"island-{island}", action="replace")["cause"] == cause
        merged_again(run, "island-0", "island-1")
        steady, calm = run.pid("island-3"), threading.Event()

        def stutter():
            while not calm.wait(0.05):
                os.kill(steady, signal.SIGSTOP)
                calm.wait(0.25)
                os.kill(steady, signal.SIGCONT)

        (thread := threading.Thread(target=stutter)).start()
        try:
            run.until("straggler", island="island-3", cause="contention")
        finally:
            calm.set()
            thread.join()
    rungs = [event["action"] for event in events(run.directory, "straggler") if event["island"] == "island-1"]
    assert "report exclude reassign replace" in " ".join(rungs)
    assert "island-0 straggles" in run.output
    assert "likely the input pipeline" in run.output


@pytest.mark.slow
def test_one_device_trains_beside_fsdp_and_tensor_parallelism_at_another_batch_size_and_is_replayed(tmp_path):
    pools = "{one:{count:1,accelerator:cpu-1},four:{count:1,accelerator:cpu-4,mesh:{fsdp:2,tensor:2},batch_size:12}}"
    job = *ANY_TOPOLOGY, "topology=fleet", f"topology.pools={pools}", "train.steps=80", "train.min_step_seconds=0.05"
    job += "failure.quorum=2", "failure.max_unsynced_periods=2"  # the budget cannot be spent while rounds are held up
    with Background.train(tmp_path / "run", *job, "failure.stragglers.check_at_start=true") as run:
        assert run.wait() == 0, run.output
    both = [round for round in events(run.directory, "round") if len(round["islands"]) == 2]
    assert len(both) > 24
    for round in both:
        weights = [(steps * batch * 32) ** 2 / steps for steps, batch in zip(round["steps"], (4, 12), strict=True)]
        assert round["weights"] == pytest.approx([weight / sum(weights) for weight in weights])
    assert summary(run.directory)["eval_loss"] < 3.3
    assert sorted(len(event["readings"]) for event in events(run.directory, "doctor")) == [2, 8]
    assert diloco("replay", run.directory).returncode == 0
    assert summary(run.directory / "replay")["model_hash"] == summary(run.directory)["model_hash"]
