import itertools

import pytest

from diloco_cli.algorithm.lr_schedule import continued, learning_rates
from diloco_cli.errors import InputError
from diloco_cli.spec.checks.validation import revalidate
from support.specs import make_spec

JOB = "optimizer.lr=1", "train.tokens=1000"
# It warms up over the first tenth, and then falls to a fifth.
PLUG_IN = "{_target_:numpy.interp,_partial_:true,xp:[0,0.1,1],fp:[0,1,0.2]}"
SCHEDULES = "linear", "cosine", "wsd", pytest.param(PLUG_IN, id="plug-in")


def started(schedule="wsd"):
    spec = make_spec(*JOB, f"optimizer.schedule={schedule}")
    return spec.with_values("optimizer", warmup_share=0.1, final_lr_share=0.2)


def with_budget(spec, tokens):
    return spec.with_values("train", tokens=tokens)


def rate_at(spec, tokens):
    return learning_rates(spec)(min(1, tokens / spec.budget))


def rates_from(spec, tokens):
    rates = learning_rates(spec)
    return [rates(used / spec.budget) for used in range(tokens, spec.budget + 1)]


def largest_step(rates):
    return max(abs(later - earlier) for earlier, later in itertools.pairwise(rates))


def test_wsd_warms_up_stays_and_decays():
    assert list(map(learning_rates(started()), (0.05, 0.1, 0.8, 0.9, 1))) == pytest.approx([0.5, 1, 1, 0.6, 0.2])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("used", "budget"),
    [(50, 4000), (100, 4000), (500, 4000), (900, 4000), (1010, 4000), (950, 1050), (500, 550), (20, 90)],
)
def test_another_budget_goes_on_from_the_rate_that_the_run_had(schedule, used, budget):
    before = started(schedule)
    rates = rates_from(revalidate(continued([before], with_budget(before, budget), used)), used)
    assert rates[0] == pytest.approx(rate_at(before, used))
    assert largest_step(rates) < 0.15
    assert rates[-1] == pytest.approx(0.2)
    if used < 100:
        assert max(rates) == pytest.approx(1, abs=0.01)
    else:
        assert rates == sorted(rates, reverse=True)


def test_wsd_keeps_its_warm_up_in_tokens_and_decays_at_the_new_end():
    spec = continued([started()], with_budget(started(), 4000), 50)
    assert [rate_at(spec, tokens) for tokens in (75, 100, 3200, 3600)] == pytest.approx([0.75, 1, 1, 0.6])


@pytest.mark.parametrize("first", SCHEDULES)
@pytest.mark.parametrize("second", SCHEDULES)
def test_another_schedule_goes_on_from_there_too(first, second):
    rates = rates_from(continued([started(first)], started(second), 700, ["optimizer.schedule"]), 700)
    assert rates[0] == pytest.approx(rate_at(started(first), 700))
    assert rates == sorted(rates, reverse=True)
    assert largest_step(rates) < 0.01


def test_a_resume_that_changes_nothing_keeps_the_schedule():
    first = started("cosine")
    assert continued([first], first, 500) == first
    second = continued([first], with_budget(first, 4000), 500)
    assert continued([first, second], second, 2000) == second


def test_going_back_takes_up_the_rate_of_that_checkpoint():
    first = started()
    second = continued([first], with_budget(first, 2000), 1000)
    assert rate_at(second, 1500) == pytest.approx(0.2)
    assert rate_at(continued([first, second], second, 700), 1500) == 1


def test_a_rate_that_the_user_sets_is_used():
    first = started()
    assert rate_at(continued([first], with_budget(first, 4000), 1000, ["optimizer.lr"]), 1000) == 1
    second = continued([first], with_budget(first, 4000), 900)
    halved = continued([first, second], second.with_values("optimizer", lr=0.5), 2000, ["optimizer.lr"])
    assert rate_at(halved, 2000) == pytest.approx(rate_at(second, 2000) / 2)


def test_a_longer_warm_up_raises_the_rate_gradually():
    wanted = with_budget(started(), 4000).with_values("optimizer", warmup_share=0.3)
    spec = continued([started()], wanted, 1000, ["optimizer.warmup_share"])
    assert [rate_at(spec, tokens) for tokens in (1000, 1100, 1200)] == pytest.approx([0.2, 0.6, 1])


@pytest.mark.parametrize("schedule", ["linear", "wsd"])
def test_a_rate_that_has_decayed_to_nothing_is_refused(schedule):
    before = started(schedule).with_values("optimizer", final_lr_share=0)
    with pytest.raises(InputError, match=r"decayed to 0.* Set optimizer\.lr"):
        continued([before], with_budget(before, 4000), 1000)


def test_a_plug_in_is_never_asked_beyond_the_end_of_a_changed_budget():
    first = started("{_target_:numpy.interp,_partial_:true,xp:[0,1],fp:[1,0],right:-1}")
    for used in range(1, 200):
        assert rate_at(continued([first], with_budget(first, 777), used), 777) >= 0
