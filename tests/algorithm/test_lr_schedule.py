import pytest

from diloco_cli.algorithm.lr_schedule import extended, learning_rates
from diloco_cli.errors import InputError
from support.specs import make_spec

WSD = "optimizer.schedule=wsd", "optimizer.lr=1", "optimizer.warmup_share=0.1", "optimizer.final_lr_share=0.2"
BEFORE = make_spec(*WSD, "train.tokens=1000")
LONGER = BEFORE.with_values("train", tokens=4000)


def test_wsd_warms_up_stays_and_decays():
    assert list(map(learning_rates(BEFORE), (0.05, 0.1, 0.8, 0.9, 1))) == pytest.approx([0.5, 1, 1, 0.6, 0.2])


@pytest.mark.parametrize("used", [50, 100, 500, 900, 1000, 1010])
def test_a_longer_budget_goes_on_at_the_same_rate_and_never_raises_it_after_the_warm_up(used):
    rates = [learning_rates(extended(BEFORE, LONGER, used))(tokens / 4000) for tokens in range(used, 4001, 10)]
    assert rates[0] == pytest.approx(learning_rates(BEFORE)(min(1, used / 1000)))
    assert rates[5:] == sorted(rates[5:], reverse=True)
    assert rates[-1] == pytest.approx(0.2 * max(rates))


def test_a_budget_that_is_only_a_little_longer_does_not_make_the_rate_drop():
    spec = extended(BEFORE, BEFORE.with_values("train", tokens=1050), 950)
    assert learning_rates(spec)(950 / 1050) == pytest.approx(learning_rates(BEFORE)(0.95))


def test_a_rate_that_the_user_sets_stays_and_other_schedules_are_left_alone():
    assert learning_rates(extended(BEFORE, LONGER, 1000, ["optimizer.lr"]))(0.5) == 1
    linear = [each.with_values("optimizer", schedule="linear") for each in (BEFORE, LONGER)]
    assert extended(*linear, 1000) == linear[1]
    with pytest.raises(InputError, match=r"decayed to 0.* Set optimizer\.lr"):
        extended(*(each.with_values("optimizer", final_lr_share=0) for each in (BEFORE, LONGER)), 1000)
