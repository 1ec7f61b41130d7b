"""What `auto` gives the period, the fragments, the outer step and the rates."""

import pytest

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.launch.preparation.opening import prepare
from diloco_cli.plan.planner import Planner
from diloco_cli.plan.recipe import RECIPE_KEYS
from diloco_cli.spec.algorithm import BITS_PER_VALUE
from diloco_cli.transport.sizes import Sizes
from support.command import in_process
from support.specs import LONG_PERIOD, make_spec

PACED = "train.min_step_seconds=0.1"
FLAGSHIP = "+experiment=gemma12b dry_run=true"


def schedule(*overrides):
    method = make_spec(*overrides).method
    return method.period, method.fragments


@pytest.mark.parametrize(("steps", "period"), [(10, 1), (1999, 1), (5000, 5), (24_000, 24), (10**6, 24)])
def test_the_period_is_the_longest_that_leaves_enough_cycles(steps, period):
    assert schedule(f"train.steps={steps}") == (period, period)


@pytest.mark.parametrize(
    ("overrides", "expected", "reason"),
    [
        (f"{PACED} topology.link_rtt_ms=300", (7, 7), "the link of local"),
        (f"{PACED} topology.link_mbps=0.1", (106, 24), "the link of local"),
        (f"{PACED} topology.link_mbps=0.1 compression=int2", (56, 24), "the link of local"),
        (f"{PACED} topology.syncer_mbps=4", (11, 11), "the syncer"),
        (f"{FLAGSHIP} train.tokens=1e10", (19, 24), "the link of us-central1"),
        (f"{FLAGSHIP} train.tokens=1e10 topology.syncer_cores=4", (39, 24), "the syncer"),
        ("topology.count=1", (24, 24), "a single island"),
        ("method.overlap=2", (24, 24), "fixed overlap"),
        ("method=streaming method.period=auto method.fragments=auto", (4, 4), "twice method.overlap=2"),
    ],
)
def test_it_is_never_shorter_than_the_run_can_hide(overrides, expected, reason):
    plan = Planner(make_spec(*overrides.split())).plan()
    assert schedule(*overrides.split()) == expected
    assert reason in plan.syncing.auto_reason
    assert (plan.period_steps, plan.warnings) == (expected[0], [])


def test_a_toy_on_distant_accelerators_still_has_many_cycles():
    assert schedule("topology=rented", "dry_run=true")[0] < 24


def test_dear_egress_lengthens_the_period_up_to_the_usual_one():
    job = (
        "+experiment=rented_gpus",
        "dry_run=true",
        "train.tokens=2e8",
        "topology.link_mbps=100_000",
        "topology.syncer_cores=64",
    )
    job += tuple(f"topology.pools.{pool}.egress_price_per_gb=0" for pool in ("middle", "small"))
    free, cheap, dear = (schedule(*job, f"topology.syncer_egress_price_per_gb={price}")[0] for price in (0, 0.002, 9))
    assert free < cheap < dear == 24


def test_a_long_run_has_the_papers_values():
    spec = make_spec(*FLAGSHIP.split())
    assert (*schedule(*FLAGSHIP.split()), spec.method.outer_lr, spec.method.outer_momentum) == (24, 24, 0.7, 0.9)
    assert spec.failure.max_unsynced_periods == 10
    assert schedule("method=streaming") == schedule("+experiment=paper_goodput") == (24, 24)
    assert schedule("method=diloco") == (24, 1)


def test_a_short_period_keeps_all_progress_and_outlasts_as_long_an_outage():
    spec = make_spec()
    assert (spec.method.outer_lr, spec.method.outer_momentum, spec.method.keep_progress) == (1, 0, 1)
    assert spec.method.period * spec.failure.max_unsynced_periods == 240


def test_the_outer_step_follows_a_period_that_is_set():
    momenta = [make_spec(f"method.period={period}").method.outer_momentum for period in (3, 12, 24)]
    assert 0 == momenta[0] < momenta[1] < momenta[2] < 0.6
    assert make_spec("method.outer_momentum=0.9").method.outer_lr == 0.7


def test_the_rate_falls_with_the_width_and_the_steps_and_the_decay_ignores_a_rate_that_is_set():
    def rate(*overrides):
        return make_spec("method=data_parallel", *overrides).optimizer.lr

    assert rate("model.width=256") == pytest.approx(rate() / 2, rel=0.05)
    assert rate("train.steps=8000") == pytest.approx(rate("train.steps=1000") / 2, rel=0.05)
    assert rate("train.steps=1") == rate("train.steps=400")
    assert make_spec("optimizer.lr=1e-6").optimizer.weight_decay == make_spec().optimizer.weight_decay


def test_a_budget_in_epochs_is_decided_once_the_data_is_measured(tmp_path):
    open_spec = make_spec("train.epochs=1", f"run.dir={tmp_path}/run")
    assert {open_spec.flattened()[key] for key in RECIPE_KEYS} == {"auto"}
    run, spec, introduction = prepare(open_spec)
    in_tokens = make_spec(f"train.tokens={spec.budget}")
    assert spec.method.period > 1
    for decided in run.read_spec(), Planner(open_spec).spec:
        assert (decided.method, decided.optimizer) == (in_tokens.method, in_tokens.optimizer)
    assert f"period={spec.method.period}" in "".join(introduction)


@pytest.mark.parametrize("codec", [*BITS_PER_VALUE, "sparse"])
def test_the_choice_assumes_the_codecs_real_sizes(codec):
    spec = make_spec(f"compression={codec}")
    layout = Layout.of(spec.weights(), 1)
    bits = BITS_PER_VALUE.get(codec) or spec.compression.sparse_bits_per_value
    assert Sizes.of(Payloads.of(spec, layout)).contribution == pytest.approx(layout.size * bits / 8, rel=0.01)


def test_the_plan_shows_the_choice_and_what_it_costs():
    printed = " ".join(in_process("plan", "+experiment=rented_gpus", "method.period=12").stdout.split())
    assert "Syncing: period=12, fragments=12" in printed
    assert "at your prices. method.period=auto would be 24: the usual one" in printed
    short, long = (Planner(make_spec(*more)).plan().syncing for more in ([], [LONG_PERIOD]))
    assert short.bytes == pytest.approx(24 * long.bytes, rel=0.1)  # small fragments have more padding
