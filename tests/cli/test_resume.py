"""`diloco resume`, and what the disk can do to checkpoints."""

import shutil
import subprocess
import sys

import pytest

from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.verification import damage_to_anything
from support.command import DILOCO, ENDLESS, QUICK, TIMEOUT, Background, diloco, events, summary, train

pytestmark = pytest.mark.slow

STREAMING = *QUICK, "method=streaming", "train.steps=150", "train.min_step_seconds=0.2", "checkpoint.every_seconds=0"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    path = tmp_path_factory.mktemp("undisturbed") / "run"
    train(path, *STREAMING, "train.min_step_seconds=0", "checkpoint.every_seconds=100")
    return path


def test_a_streaming_run_that_is_killed_then_stopped_ends_with_the_same_bits(undisturbed, tmp_path):
    with Background.train(tmp_path / "first", *STREAMING) as run:
        run.until("checkpoint")
    assert '"state": "interrupted"' in diloco("status", run.directory, "--json").stdout
    # It needs only the directory, wherever that is.
    path = shutil.move(run.directory, tmp_path / "moved, é")
    shutil.rmtree(path / "claims")
    with Background(path, "resume", path) as run:
        began = run.until("training_began", epoch=2)
        run.until("round", after=began["time"])
        run.process.terminate()
        assert run.wait() == 143
    assert diloco("resume", path, "train.min_step_seconds=0", "checkpoint.every_seconds=100").returncode == 0
    assert [event["source"] for event in events(path, "training_began")][:2] == ["seed", "cut"]
    for key in ("model_hash", "tokens", "eval_loss"):
        assert summary(path)[key] == summary(undisturbed)[key]
    assert diloco("replay", path).returncode == 0
    assert summary(path / "replay")["model_hash"] == summary(undisturbed)["model_hash"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=small"], "model.name=small cannot be resumed from a run with model.name=tiny"),
        (["model.layers=3", "train.tokens=1e6"], "model.layers=3 cannot be resumed"),
        (["topology.cuont=3"], "Did you mean topology.count?"),
        (["+experiment=sharded"], "cannot be applied to a stored run"),
        (["topology.count=3"], "set train.tokens above 38400"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_cannot_be_resumed_is_refused_and_changes_nothing(overrides, message, undisturbed):
    before = (undisturbed / "spec.yaml").read_bytes(), summary(undisturbed)
    result = diloco("resume", undisturbed, *overrides)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr
    assert ((undisturbed / "spec.yaml").read_bytes(), summary(undisturbed)) == before


def test_a_run_saved_on_a_mesh_goes_on_with_other_islands_on_one_device_each(tmp_path):
    first = train(tmp_path, *QUICK, "topology.count=1", "mesh.fsdp=2", "mesh.tensor=2", "train.steps=30")
    result = diloco("resume", tmp_path, "topology.count=3", "topology.devices=1", "mesh=fsdp", "train.tokens=40000")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [event["moments"] for event in events(tmp_path, "island_restored")] == ["island-0"] * 3
    assert events(tmp_path, "training_began")[-1]["tokens"] == first["tokens"]
    assert 40_000 <= summary(tmp_path)["tokens"] < 44_000
    assert summary(tmp_path)["eval_loss"] < first["eval_loss"]
    assert "tensor: 2" in (tmp_path / "spec.1.yaml").read_text()


def test_a_finished_run_trains_on_from_the_rate_that_it_ended_with(undisturbed, tmp_path):
    path = shutil.copytree(undisturbed, tmp_path / "run")
    ended = events(path, "step")
    result = diloco("resume", path, "train.steps=160")
    assert f"The learning rate goes on from {ended[-1]['lr']:.3g}" in result.stdout, result.stdout + result.stderr
    rates = [step["lr"] for step in events(path, "step")[len(ended) :]]
    assert rates == pytest.approx([ended[-1]["lr"]] * 20)


def test_a_damaged_checkpoint_is_named_and_never_skipped_silently(undisturbed, tmp_path):
    path = shutil.copytree(undisturbed, tmp_path / "run")
    newest = max(path.glob("checkpoints/*"))
    largest = max(
        (file for file in newest.glob("syncer-0/**/*") if file.is_file()), key=lambda file: file.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:1000])
    result = diloco("resume", path, "train.tokens=1e5")
    assert (result.returncode, f"{newest.name} is damaged" in result.stderr) == (2, True)
    assert newest.exists()


def can_mount():
    command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    return sys.platform == "linux" and shutil.which("unshare") and subprocess.run(command).returncode == 0


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (":", "No space left on device"),
        ("cat /dev/zero > disk/filler", "No space left on device"),
        (
            "mount --bind disk/run/checkpoints disk/run/checkpoints; mount -o remount,ro,bind disk/run/checkpoints",
            "Read-only",
        ),
    ],
    ids=["checkpoints fill it", "something else fills it", "read-only"],
)
def test_a_disk_that_takes_no_more_fails_the_run_and_damages_no_checkpoint(harm, message, tmp_path):
    if not can_mount():
        pytest.skip("needs a mount namespace")
    script = f"""
        mkdir disk && mount -t tmpfs -o size=6m none disk
        "$@" & run=$!
        until ls disk/run/checkpoints/*/manifest.json >/dev/null 2>&1 || ! kill -0 $run; do sleep 0.1; done
        {harm}
        wait $run; code=$?
        cp -r disk/run run; exit $code
    """
    command = [DILOCO, "train", "run.dir=disk/run", *ENDLESS, "checkpoint.every_seconds=0.5", "checkpoint.keep=100"]
    command += "failure.claim_seconds=2", "failure.outage_seconds=5"
    unshare = ["env", "XLA_FLAGS=", "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command]
    result = subprocess.run(unshare, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    assert message in result.stdout.partition("\nFailed: ")[2], result.stdout
    assert "Traceback" not in result.stdout + result.stderr
    checkpoints = Checkpoints(tmp_path / "run/checkpoints")
    assert checkpoints.complete()
    for name, manifest in checkpoints.complete().items():
        assert len(manifest.revisions) == 3
        assert damage_to_anything(checkpoints, checkpoints.entry(name)) is None
        assert all(checkpoints.load(name, island) for island in manifest.islands)
