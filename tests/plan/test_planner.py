import json
import re

import pytest

from diloco_cli import api
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.launch.preparation.preflight import check_new_run
from diloco_cli.plan import memory
from diloco_cli.plan.planner import Planner
from support.command import diloco, in_process
from support.corpora import trained_tokenizer
from support.families import CONFIGS, random_checkpoint
from support.gpu import job_on
from support.specs import LONG_PERIOD, make_spec

TPU_EXPERIMENTS = (
    "gemma12b",
    "gemma12b_mixed",
    "gemma27b_multislice",
    "gemma4_12b",
    "gemma4_moe",
    "llama70b",
    "tpu_smoke",
)
FLAGSHIP = "+experiment=gemma12b"


def plan_of(*overrides):
    return Planner(make_spec("dry_run=true", *overrides)).plan()


def test_the_command_needs_no_data_and_prints_only_json(tmp_path):
    result = diloco("plan", FLAGSHIP, "--json", cwd=tmp_path)
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["parameters"], plan["fits"]) == (0, 11_765_788_416, True)
    assert [(pool["count"], pool["devices"]) for pool in plan["pools"]] == [(1, 64), (2, 64), (3, 64), (2, 64)]
    assert {"name", "mesh", "bytes_per_device"} <= plan["pools"][0].keys()
    assert plan["fragments"]["count"] * plan["fragments"]["mean"] == plan["parameters"]
    assert 12 < plan["syncer_bytes"] / plan["parameters"] < 14
    assert list(tmp_path.iterdir()) == []


def test_shards_are_sized_and_the_fewest_that_are_enough_are_advised():
    sharded, single = plan_of("+experiment=llama70b"), plan_of("+experiment=llama70b", "topology.syncer_shards=1")
    assert (sharded.fits, sharded.warnings, sharded.shards.advised) == (True, [], 5)
    assert sharded.shards.bytes == pytest.approx(single.shards.bytes / 8, rel=0.01)
    assert sharded.merge_seconds == pytest.approx(single.merge_seconds / 8)
    assert "The syncer does not fit" in single.warnings[0]
    assert single.warnings[0].endswith("Use topology.syncer_shards=5.")
    assert plan_of(FLAGSHIP, LONG_PERIOD, "topology.syncer_gbps=2").shards.advised == 3  # eight islands of 0.64 Gbit/s


def test_a_restart_in_place_replays_for_under_a_minute_and_never_longer_than_a_copy():
    europe, *others = plan_of(FLAGSHIP).links
    assert europe.replay_seconds == pytest.approx(90 * 0.638 / (2 - 0.638), rel=0.01)
    assert all(link.replay_seconds < europe.replay_seconds < 60 for link in others)
    for override in "plan.restart_seconds=9999", "checkpoint.anchors_dir=null":
        assert plan_of(FLAGSHIP, override).links[0].replay_seconds == pytest.approx(europe.rejoin_seconds - 240)


def test_a_plan_that_does_not_fit_says_so_and_keeps_names_as_text():
    result = diloco(
        "plan", FLAGSHIP, "train.remat=none", "train.microbatches=1", "topology.pools.west.region='[bold]x'"
    )
    assert "[bold]x" in result.stdout
    assert "Pool west does not fit" in result.stdout.splitlines()[-4]


@pytest.mark.parametrize("experiment", [*TPU_EXPERIMENTS, "single_gpu", "rented_gpus"])
def test_every_shipped_experiment_fits_and_hides_its_rounds(experiment):
    plan = plan_of(f"+experiment={experiment}", *(["topology.syncer_cores=16"] if experiment == "single_gpu" else []))
    assert (plan.fits, plan.warnings, plan.remedies) == (True, [], [])


def test_the_flagships_figures_follow_by_hand():
    plan, parameters = plan_of(FLAGSHIP), 11_765_788_416
    attention = 12 * 16 * 256 * (40 * 896 + 8 * 2048)
    step = (6 * parameters + attention) * 128 * 4096 / (64 * 459e12 * 0.4)
    gigabits = parameters / 24 * 4.25 / 1e9
    central = next(link for link in plan.links if link.name == "us-central1")
    close = {"rel": 1e-3}
    assert plan.pools[0].step_seconds == pytest.approx(step, **close)
    assert plan.gbps_per_island == pytest.approx(gigabits / step, **close)
    assert central.needed_gbps == pytest.approx(3 * gigabits / step, **close)
    assert central.round_seconds == pytest.approx(2 * 3 * gigabits / 5 + plan.merge_seconds, **close)
    assert central.rejoin_seconds == pytest.approx(240 + 32 * parameters / 1e9 / (5 - central.needed_gbps), **close)
    assert plan.data_parallel_gbps_per_island == pytest.approx(2 * 7 / 8 * 32 * parameters / 1e9 / step, **close)
    steps = 240e9 / (8 * 128 * 4096)
    assert plan.chip_hours == pytest.approx(8 * 64 * steps * step / 3600, **close)
    assert plan.cross_region_bytes == pytest.approx(5 * 2 * gigabits * 1e9 / 8 * steps, **close)


def test_waiting_for_the_network_lengthens_the_methods_that_wait():
    days = [
        plan_of(FLAGSHIP, f"method={name}").seconds for name in ("decoupled", "streaming", "diloco", "data_parallel")
    ]
    assert days[0] == pytest.approx(days[1])
    assert 1.5 * days[1] < days[2] < days[3] / 20


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("topology.pools.west.link_gbps=0.5", "The link of europe-west4 cannot hide a round: it has 0.5 Gbit/s"),
        ("topology.pools.central.link_gbps=1.5", "it has 1.5 Gbit/s, and the run needs 1.91"),  # enough for one alone
        ("topology.pools.west.link_gbps=0.64 method.overlap=2", "one takes 6.8 s, and method.overlap=2 allows 6.5 s"),
        ("topology.pools.west.link_gbps=0.5", "The period will stretch to 38 steps."),
        ("plan.window_bytes=175000 network.streams=2", "network.streams=2 carries 0.448 Gbit/s, and an island"),
        ("topology.syncer_gbps=4", "The syncer's network card cannot hide a round"),
        ("topology.syncer_cores=2", "The syncer cannot hide a round"),
        (
            "topology.pools.west={accelerator:v5p-8,slices:16,mesh:{tensor:8}}",
            "Tensor parallelism leaves a slice in pool west",
        ),
        ("topology.pools.west.mesh={data:-1,fsdp:1,tensor:1}", "(10.5 GiB) is replicated on every device of pool west"),
    ],
)
def test_each_warning(overrides, warning):
    (found,) = plan_of(FLAGSHIP, LONG_PERIOD, *overrides.split()).warnings
    assert warning in found


def test_the_flagship_has_every_island_in_its_rounds_over_its_real_distances():
    plan = plan_of(FLAGSHIP)
    assert (plan.islands_per_round, plan.period_steps) == (8, 24)
    assert [(link.rtt_ms, link.streams) for link in plan.links[:3]] == [(100, 32), (15, 16), (1, 16)]  # of 16 hosts
    assert plan_of(FLAGSHIP, "topology.pools.west.link_gbps=0.01").islands_per_round == 7


@pytest.mark.parametrize("rtt_ms", [150, 300])
def test_a_fixed_overlap_that_is_too_short_for_the_round_trip_is_warned_of(rtt_ms):
    job = "train.min_step_seconds=0.1", f"topology.link_rtt_ms={rtt_ms}"
    (warning,) = plan_of(*job, "method.overlap=2").warnings
    assert "Use method.overlap=auto" in warning
    assert (plan_of(*job).warnings, plan_of(*job, "method.overlap=6").warnings) == ([], [])


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (f"{FLAGSHIP} train.remat=none train.microbatches=1", "train.remat=projections"),
        ("+experiment=tpu_smoke train.batch_size=1024 train.microbatches=1", "train.microbatches="),
        ("+experiment=gemma12b_mixed train.batch_size=2048", "topology.pools.south.microbatches="),
        (f"{FLAGSHIP} mesh=replicated mesh.tensor=1", "mesh.fsdp=64"),
        (
            " ".join(job_on("h100-1", "llama3_3b", 4096, 8, "train.offload_anchors=false", "optimizer=adamw")),
            "offload_anchors=true",
        ),
        (" ".join(job_on("rtx4090-1", "qwen3_8b", 4096, 1, "adapter=lora")), "adapter.base_dtype=bfloat16"),
        (" ".join(job_on("rtx4090-1", "gemma3_12b", 1024, 1, "adapter=lora")), "adapter.base_dtype=int8"),
        (" ".join(job_on("l40s-1", "smollm3_3b", 256, 1, "optimizer=adamw")), "optimizer.state_dtype=bfloat16"),
    ],
)
def test_a_remedy_makes_the_pool_fit(overrides, key):
    before = plan_of(*overrides.split())
    changes = [word for remedy in before.remedies for word in remedy.split(". Use ")[1].split(",")[0].split()]
    assert not before.fits
    assert key in " ".join(changes)
    assert plan_of(*overrides.split(), *changes).fits


def test_a_local_run_that_this_machine_cannot_hold_is_refused_before_it_starts(tmp_path):
    result = in_process("train", "model=llama3_70b", "topology.count=64", "wandb.mode=disabled", cwd=tmp_path)
    assert result.returncode == 2
    for phrase in "does not fit", "this machine's", "fewer islands", "plan.must_fit=false":
        assert phrase in " ".join(result.stderr.split())
    assert list(tmp_path.iterdir()) == []


def test_some_runs_need_more_chips():
    assert "Use more or larger devices" in plan_of("+experiment=tpu_smoke", "model=gemma3_12b").remedies[0]


def test_it_proposes_batch_sizes_that_even_out_mixed_pools():
    def plan(*overrides):
        return Planner(make_spec("+experiment=gemma12b", "dry_run=true", *overrides)).plan()

    mixed = "topology.pools.west.accelerator=v5p-64"
    assert (plan().even_batch_sizes, plan(mixed).even_batch_sizes) == ({}, {"west": 64})
    assert len({round(pool.step_seconds, 6) for pool in plan(mixed, "topology.pools.west.batch_size=64").pools}) == 1


def test_the_flagships_checkpoints_follow_by_hand():
    plan, parameters = plan_of(FLAGSHIP), 11_765_788_416
    each, count = plan.checkpoints, 1 + plan.seconds // 900
    assert (each.count, each.bytes) == (count, (12 + 8 * 8) * parameters)
    assert each.gbps_per_island == pytest.approx(64 * parameters / 1e9 / 900, rel=0.01)
    assert each.cross_region_bytes == 5 * 8 * parameters * count
    assert (each.stored_bytes, each.soft_deleted_bytes) == (4 * each.bytes, (count - 4) * each.bytes)
    assert plan_of(FLAGSHIP, "run.dir=s3://a/b").checkpoints.soft_deleted_bytes == 0
    assert plan.cost is None


def test_three_unlike_machines_are_priced_beside_data_parallel():
    plan = json.loads(in_process("plan", "+experiment=rented_gpus", "--json").stdout)
    assert [pool["accelerator"] for pool in plan["pools"]] == ["h100-1", "a100-1", "rtx4090-1"]
    cost, hours, parameters = plan["cost"], plan["seconds"] / 3600, plan["parameters"]
    assert cost["compute"] == pytest.approx((2.5 + 1.4 + 0.4) * hours)
    assert cost["egress"] == pytest.approx(0.01 * plan["cross_region_bytes"] / 2e9)  # only what goes up has a price
    assert cost["storage"] == pytest.approx(0.023 * 4 * 12 * parameters / 1e9 * hours / 720)
    assert cost["total"] == pytest.approx(cost["compute"] + cost["egress"] + cost["storage"])

    baseline, steps = cost["data_parallel"], 7.2e9 / ((60 + 18 + 10) * 2048)
    sent = 2 * (2 / 3) * 4 * parameters
    assert baseline["seconds"] == pytest.approx(steps * sent * 8 / 0.5e9)
    assert baseline["compute"] == pytest.approx(4.3 * baseline["seconds"] / 3600)
    assert baseline["egress"] == pytest.approx(2 * 0.01 * steps * sent / 1e9)


def test_a_standby_and_soft_delete_are_billed_and_a_missing_price_is_named():
    priced = "topology.pools.west.price_per_hour=10", "plan.storage_price_per_gb_month=0.03"
    plan = plan_of(FLAGSHIP, *priced, "failure.standby=2")
    assert plan.cost.compute == pytest.approx(3 * 10 * plan.seconds / 3600)
    assert plan.cost.storage > 0.03 * plan.checkpoints.written_bytes / 1e9 * 7 / 30
    assert "topology.pools.east.price_per_hour" in plan.assumptions[-1]


def test_any_other_gpu_can_be_described():
    pool, own = "topology.pools.gpu", "{memory_gib: 48, teraflops: 155, compute_capability: 7.5}"
    plan = plan_of("+experiment=single_gpu", f"{pool}.accelerator=Quadro-8000-1", f"+{pool}.gpu={own}")
    (described,), (h100,) = plan.pools, plan_of("+experiment=single_gpu").pools
    assert (described.accelerator, described.attention) == ("quadro-8000-1", "blockwise")
    assert described.capacity_bytes == int(0.9 * 48 * 2**30) // 2
    assert described.step_seconds == pytest.approx(h100.step_seconds * 989 / 155)


def test_the_plan_refuses_a_source_as_training_does(tmp_path):
    random_checkpoint(tmp_path / "model", CONFIGS["llama3"])
    source = f"init.source={tmp_path / 'model'}"
    for name, content in Tokenizer.load("bytes").as_files().items():
        (tmp_path / "model" / name).write_bytes(content)
    trained_tokenizer(tmp_path / "other.json")
    other = f"data.tokenizer={tmp_path / 'other.json'}"
    for override, cause in (("model.rope_base=123", "model.rope_base=123, but"), (other, "not the tokenizer")):
        planned = in_process("plan", source, override)
        assert (planned.returncode, cause in planned.stderr) == (2, True), planned.stderr
        with pytest.raises(InputError, match=re.escape(planned.stderr.strip())):
            check_new_run(make_spec(source, override))
        with pytest.raises(InputError, match=re.escape(planned.stderr.strip())):
            api.plan(make_spec(source, override))


def test_the_api_refuses_to_plan_an_objective_that_the_command_refuses():
    planned = in_process("plan", "objective=dpo")
    assert planned.returncode == 2
    with pytest.raises(InputError, match=re.escape(planned.stderr.strip())):
        api.plan(make_spec("objective=dpo"))


def test_a_plan_without_the_model_to_adapt_says_that_a_start_needs_one():
    assert in_process("plan", "adapter=lora").stdout.endswith("Name one with init.source.\n")


@pytest.mark.parametrize("flags", [["--json"], ["-m", "seed=1,2"], ["-m", "seed=1,2", "--json"]])
def test_json_and_sweeps_have_that_note_once_on_stderr(flags):
    planned = in_process("plan", "adapter=lora", *flags)
    assert planned.stderr == "To start it: adapter=lora needs a trained model to adapt. Name one with init.source.\n"
    assert "To start it" not in planned.stdout


def test_pools_in_other_places_are_machines_of_their_own(monkeypatch):
    monkeypatch.setattr(memory, "visible_gpus", tuple)
    job = "model=llama3_8b", "topology=fleet"
    placed = "topology.pools={a:{count:2,accelerator:h100-8,region:us},b:{count:2,accelerator:h100-8,region:eu}}"
    assert plan_of(*job, placed).pools == plan_of(*job, placed, "platform=manual").pools
    here = plan_of(*job, "topology.pools={a:{count:4,accelerator:h100-8}}")
    assert here.pools[0].capacity_bytes == plan_of(*job, placed).pools[0].capacity_bytes // 4
    assert any("up to 4 islands share each GPU" in line for line in here.assumptions)


def test_a_rejoin_counts_the_base_and_a_restart_in_place_does_not():
    pools = "topology.pools={a:{count:2,accelerator:h100-1,link_gbps:0.02}}"
    job = "model=qwen3_8b", "adapter=lora", "adapter.base_dtype=bfloat16", "platform=ssh", "topology=fleet", pools
    (link,) = plan_of(*job).links
    assert link.base_seconds == pytest.approx(8.19e9 * 16 / 1e9 / (link.gbps - link.needed_gbps), rel=0.01)
    assert link.rejoin_seconds > link.base_seconds + 240 > 1.8 * 3600
    assert link.replay_seconds < 60
