import pytest

from support.command import diloco, events, summary
from support.specs import make_spec

FLAGSHIP, REHEARSE = "+experiment=gemma12b", "+rehearse=cpu"


def test_it_applies_last_and_keeps_the_method_the_codec_and_the_policy():
    rest = "rehearse.islands=5", "compression=int8", "failure=spot", "model=gemma3_27b"
    small, large = make_spec(REHEARSE, FLAGSHIP, *rest), make_spec(FLAGSHIP, "dry_run=true", *rest[1:])
    assert small == make_spec(FLAGSHIP, *rest, REHEARSE)
    assert (small.method, small.compression, small.failure) == (large.method, large.compression, large.failure)
    assert (small.model.name, small.data.name, small.platform.name) == ("tiny", "stdlib", "local")
    assert [pool.count for pool in small.pools.values()] == [1, 2, 1, 1]
    for change in ("model: gemma3_27b -> tiny", "islands: 8 -> 5", "devices: 64 v5p -> 4 cpu", "hosts: 16 -> 1"):
        assert change in small.run.shrunk


@pytest.mark.parametrize(
    ("experiment", "mesh"),
    [
        ("gemma12b_mixed", (1, 1, 2, 1, 2)),
        ("gemma27b_multislice", (2, 1, 2, 1, 2)),
        ("gemma4_moe", (1, 2, 2, 1, 1)),
        ("tpu_smoke", (1, 1, 2, 1, 1)),
        ("single_gpu", (1, 1, 1, 1, 1)),
    ],
)
def test_every_axis_that_is_used_stays(experiment, mesh):
    shapes = {island.shape for island in make_spec(f"+experiment={experiment}", REHEARSE).islands}
    assert {tuple(shape.mesh.sizes.values()) for shape in shapes} == {mesh}


def test_what_is_small_already_is_kept():
    spec = make_spec(REHEARSE, "topology.count=2", "train.steps=10", "train.batch_size=3", "run.dir=here")
    assert (spec.budget, spec.run.dir, spec.run.shrunk) == (10 * 2 * 3 * 64, "here", ("eval.tokens: 65536 -> 16384",))


def test_the_quorum_stays_reachable_and_faults_find_a_target():
    fault = "chaos.faults=[{kind:lose_host,target:island-7,host:9,at_share:0.5}]"
    spec = make_spec(FLAGSHIP, REHEARSE, "rehearse.islands=2", "failure.quorum=3", fault, "run.dir=gs://bucket/run")
    assert (spec.active_slots, spec.run.dir) == (3, None)
    assert [(each.kind, each.target, each.host) for each in spec.chaos.faults] == [("kill", "island", None)]


@pytest.mark.slow
def test_the_flagship_is_rehearsed_to_its_end(tmp_path):
    flags = "--xla_force_host_platform_device_count=2 --xla_cpu_enable_fast_math=false"
    result = diloco("train", REHEARSE, FLAGSHIP, "rehearse.islands=2", "train.steps=30", cwd=tmp_path, XLA_FLAGS=flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "model: gemma3_12b -> tiny" in result.stdout
    assert "raising it to 4" in result.stdout
    (path,) = (tmp_path / "runs").iterdir()
    assert summary(path)["state"] == "finished"
    assert {tuple(event["mesh"].values()) for event in events(path, "island_started")} == {(1, 2, 2)}
