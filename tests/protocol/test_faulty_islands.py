"""An island that computes wrong numbers, in virtual time: a usual step takes a second."""

import math

import pytest

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from support.specs import long_period_spec
from support.world import Island, World

FAULTS = {
    "scale": {"stride": 4.0},
    "shrink": {"stride": 0.04},
    "negate": {"descent": -0.6},
    "scramble": {"descent": 0.0},
    "no gradients": {"descent": 0.0, "gradient_norm": 0.0},
    "wrong gradients": {"loss": 9.0},
    "not a number": {"loss": math.nan},
}


def fleet(count, *overrides, speeds=()):
    """An island's `fault` replaces some of its steps' figures."""
    world = World(long_period_spec(f"topology.count={count}", "train.steps=200", "train.batch_size=2", *overrides))

    def figures_of(island, step):
        usual = {"loss": 3 - step.progress, "stride": 0.4, "descent": 0.6, "gradient_norm": 1.0}
        figures = usual | getattr(island, "fault", {})
        return {name: value * world.random.uniform(0.9, 1.1) for name, value in figures.items()}

    world.figures_of = figures_of
    return world, world.add_islands(*speeds)


def named(world):
    return [(event["island"], event["action"]) for event in world.recorded("faulty_island")]


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_named_within_a_cycle_reset_and_then_replaced(count, fault):
    world, (sick, *_) = fleet(count, "method.fragments=4", "failure.max_rollbacks=0")
    world.at(40, setattr, sick, "fault", FAULTS[fault])
    world.run(until=110)
    assert named(world) == [("island-0", "reset")] * 3 + [("island-0", "replace")]
    assert world.recorded("faulty_island")[0]["time"] < 40 + 24
    assert (sick.exit.failed, sick.exit.blamed) == (False, "")


def test_a_short_period_does_not_forgive_it_between_two_offences():
    world, (sick, _) = fleet(2, "method.period=1", "failure.max_rollbacks=0")
    world.at(40, setattr, sick, "fault", FAULTS["negate"])
    assert named(world.run(until=110)) == [("island-0", "reset")] * 3 + [("island-0", "replace")]


@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
def test_its_work_is_done_again_and_its_replacement_is_trusted(method):
    world, (sick, _) = fleet(2, f"method={method}", "train.steps=300")
    world.at(40, setattr, sick, "fault", FAULTS["negate"])
    while sick.alive:
        world.run(until=world.now + 1)
    Island(world, sick.name)
    assert world.run().end.state == "finished"
    assert len(named(world)) == 4
    assert len(world.islands[sick.name].trace) > 100
    world.check_the_budget_is_kept()


@pytest.mark.parametrize("fault", ["scale", "negate", "scramble"])
def test_of_two_islands_the_one_that_is_faulty_from_its_first_step_is_named(fault):
    world, (_, sick) = fleet(2)
    sick.fault = FAULTS[fault]
    assert set(named(world.run(until=60))) == {("island-1", "reset"), ("island-1", "replace")}


def test_a_fault_that_passes_costs_one_reset():
    world, (sick, _) = fleet(2)
    world.at(40, setattr, sick, "fault", FAULTS["negate"])
    world.at(46, setattr, sick, "fault", {})
    assert (world.run().end.state, named(world)) == ("finished", [("island-0", "reset")])


@pytest.mark.parametrize(("lasts", "namings"), [(45, []), (100, [("island-0", "reset")])])
def test_an_island_whose_gradient_has_collapsed_may_go_without_descent_until_its_momentum_is_new(lasts, namings):
    world, (woken, _) = fleet(2)
    world.at(4, setattr, woken, "fault", {"gradient_norm": 0.05, "descent": -0.05})
    world.at(4 + lasts, setattr, woken, "fault", {"gradient_norm": 0.05})
    assert named(world.run())[:1] == namings


@pytest.mark.parametrize("change", [{"stride": 4.0}, {"descent": 0.05}, {"loss": 3.9}])
def test_what_happens_to_all_islands_names_none(change):
    world, islands = fleet(3, "failure.max_rollbacks=0", "failure.max_loss_rise=2", speeds=[1, 1, 3])
    for island in islands:
        world.at(40, setattr, island, "fault", change)
    assert (world.run().end.state, named(world)) == ("finished", [])


@pytest.mark.parametrize("setting", ["method=decoupled", "method=streaming", "method=diloco", "compression=sparse"])
def test_no_round_merges_a_contribution_far_beyond_the_others_whatever_the_island_says_of_its_steps(setting):
    world, (sick, _) = fleet(2, setting)
    world.at(40, setattr, sick, "amplification", 30)
    world.run(until=150)
    assert named(world)[0] == ("island-0", "reset")
    assert [round for round in world.recorded("round") if round["time"] > 41 and sick.name in round["islands"]] == []


def test_an_island_that_hardly_moves_does_not_put_the_blame_on_the_other():
    world, (sick, _) = fleet(2)
    sick.fault = FAULTS["shrink"]
    sick.amplification = 0.1
    assert "island-1" not in dict(named(world.run()))


@pytest.mark.parametrize("other_speed", [1.1, 1.3, 1.5, 2])
@pytest.mark.parametrize("period", [1, 3])
def test_what_the_codec_left_of_a_contribution_is_no_fault_in_the_next_one(period, other_speed, monkeypatch):
    """At the end of a short run the rate falls so fast that this remainder is larger than the steps themselves."""
    last_peaks = {}

    def peak_with_remainder(island, header):
        place = island, header.round % period
        last_peaks[place] = header.rates + last_peaks.get(place, 0) / 14  # half a step of int4
        return last_peaks[place]

    monkeypatch.setattr(Island, "peak_of", peak_with_remainder)
    short_run = f"method.period={period}", f"method.fragments={period}", f"train.steps={3 * period}"
    world, _ = fleet(2, *short_run, "data.block_size=1", speeds=[1, other_speed])
    assert (world.run().end.state, named(world)) == ("finished", [])


def test_what_a_sparse_codec_leaves_in_the_parameters_is_no_fault_beside_an_island_that_has_just_joined(monkeypatch):
    last_peaks = {}

    def peak_with_remainder(island, header):
        last_peaks[island] = header.rates + 0.97 * last_peaks.get(island, 0)
        return last_peaks[island]

    monkeypatch.setattr(Island, "peak_of", peak_with_remainder)
    world, (_, other) = fleet(2, "method.period=2", "method.fragments=1", "method.overlap=1", "method.keep_progress=1")
    world.at(30, other.kill)
    world.at(32, Island, world, other.name)
    assert (world.run().end.state, named(world)) == ("finished", [])


def find_in_payloads(world, peak_of):
    """Has the shard find a peak in each contribution's payload, whatever its header says."""

    def reach_syncer(connection, message):
        if not (isinstance(message, m.Contribution) and m.has_payload(message)):
            return World.reach_syncer(world, connection, message)
        rows = act.RowsReceived(connection.number, message, peak_of(connection.island, message))
        return world.tell(connection.syncer, rows, act.Received(connection.number, m.without_payload(message)))

    world.reach_syncer = reach_syncer


@pytest.mark.parametrize("steps", [500, 507, 514])
def test_what_error_feedback_owes_is_no_fault_beside_a_new_island_or_in_a_last_contribution_of_few_steps(steps):
    last_peaks = {}

    def peak_with_error(island, header):
        place = island, world.settings.fragment(header.round)
        last_peaks[place] = header.rates + 0.95 * last_peaks.get(place, 0)
        return last_peaks[place]

    steady_rate = "optimizer.final_lr_share=1", f"train.steps={steps}"
    world, (_, other) = fleet(2, "compression=sparse", *steady_rate)
    find_in_payloads(world, peak_with_error)
    world.at(250, other.kill)
    world.at(252, Island, world, other.name)
    assert (world.run().end.state, named(world)) == ("finished", [])


@pytest.mark.parametrize(
    ("compression", "rates"), [("int4", 300), ("sparse", 3000), ("sparse", math.inf), ("sparse", math.nan)]
)
def test_a_payload_far_beyond_its_own_header_is_refused(compression, rates):
    world, (sick, _) = fleet(2, f"compression={compression}")
    wrong = rates * world.settings.optimizer.lr
    find_in_payloads(world, lambda island, header: wrong if island is sick and world.now > 40 else header.peak)
    world.run(until=100)
    assert named(world)[0] == ("island-0", "reset")
    assert [round for round in world.recorded("round") if round["time"] > 43 and sick.name in round["islands"]] == []
