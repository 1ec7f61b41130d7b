"""What `auto` becomes for each chip, and that it stays so."""

import msgspec
import pytest

from diloco_cli.plan.planner import Planner
from diloco_cli.protocol.participant.identity import Setup, identity
from diloco_cli.spec.checks.validation import validate
from support.gpu import job_on
from support.specs import make_spec


def chosen(spec):
    shape = spec.islands[0].shape
    return shape.compute_dtype, shape.remat, shape.max_logits, shape.offload_anchors


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ([], ("float32", "none", 2**27, False)),
        (job_on("h100-1", "llama3_1b", 2048, 4, "model.scan=false"), ("bfloat16", "none", 2**29, False)),
        (job_on("h100-1", "llama3_1b", 2048, 4), ("bfloat16", "projections", 2**29, False)),
        (job_on("h100-1", "llama3_1b", 2048, 64), ("bfloat16", "full", 2**29, False)),
        (job_on("h100-1", "llama3_3b", 4096, 2, "optimizer=adamw"), ("bfloat16", "projections", 2**29, True)),
        (job_on("h100-1", "llama3_8b", 4096, 2), ("bfloat16", "full", 2**27, True)),  # nothing fits
        (job_on("h100-1", "llama3_1b", 2048, 4, "train.remat=full"), ("bfloat16", "full", 2**29, False)),
        (
            job_on(
                "t4-1", "tiny", 64, 8, "+topology.pools.gpu.gpu={memory_gib:15,teraflops:65,compute_capability:7.5}"
            ),
            ("float32", "none", 2**29, False),
        ),
        (["platform=virtual", *job_on("h100-1", "tiny", 64, 8)], ("float32", "none", 2**27, False)),
        (["+experiment=gemma12b", "dry_run=true"], ("bfloat16", "projections", 2**29, False)),
    ],
    ids=lambda values: " ".join(map(str, values[-4:])),
)
def test_auto_is_the_fastest_that_fits(job, expected):
    assert chosen(make_spec(*job)) == expected


def test_unlike_pools_get_their_own_values_which_are_stored_and_taped():
    small = "+topology.pools.small={count:1,accelerator:rtx4090-1}", "+topology.pools.cpu={count:1,accelerator:cpu-1}"
    spec = make_spec(*job_on("h100-1", "smollm2_360m", 2048, 16), "platform=manual", *small)
    stored = spec.model_dump(mode="json")
    assert "auto" not in [stored["train"][key] for key in ("compute_dtype", "remat", "max_logits", "offload_anchors")]
    shapes = [island.shape for island in validate(stored).islands]
    assert [(shape.compute_dtype, shape.remat) for shape in shapes[:2]] == [
        ("bfloat16", "projections"),
        ("bfloat16", "full"),
    ]
    assert shapes[2].compute_dtype == "float32"
    taped = [msgspec.json.decode(identity(spec, island, 0).setup, type=Setup).shape for island in spec.islands]
    assert [(shape.compute_dtype, shape.remat) for shape in taped] == [(s.compute_dtype, s.remat) for s in shapes]


def test_an_island_holds_at_most_twenty_bytes_for_a_parameter():
    for more in [], ["train.microbatches=2"]:
        plan = Planner(make_spec(*job_on("h100-1", "llama3_3b", 4096, 2, "optimizer=adamw", *more))).plan()
        (pool,) = plan.pools
        held = sum(pool.memory[kind] for kind in ("parameters", "optimizer", "anchors", "checkpoint", "gradients"))
        assert plan.fits and held / plan.parameters < 20 + len(more)
        assert pool.host_bytes == 12 * plan.parameters


def test_a_batch_is_cut_into_the_fewest_microbatches_that_fit():
    nf4 = "adapter=lora", "adapter.base_dtype=nf4"
    chosen = [make_spec(*job_on("rtx4090-1", "llama3_8b", 8192, batch, *nf4)).train.microbatches for batch in (1, 8)]
    assert chosen == [1, 4]
