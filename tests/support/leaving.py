"""What the events must show of an island that `diloco leave` has taken out."""

import itertools

_CYCLES_TO_SETTLE = 2  # a step that has missed its rounds is handed out again within this many


def _was_missed(round):
    """Returns whether the round gave up on an island, whose steps its update then overwrote."""
    return round["reason"] == "the grace window ended"


def assert_left_without_loss_or_pause(recorded, island):
    """Any island may be late for a round on a busy machine. Only that may cost steps, and the leaving itself none."""

    def of(kind, since=0):
        return [event for event in recorded if event["event"] == kind and event["time"] >= since]

    (asked,) = [event["time"] for event in of("island_leaving") if event["island"] == island]
    (left,) = of("island_left", asked)
    last_step = [event for event in of("step") if event["island"] == island][-1]
    fragments = {round["fragment"] for round in of("round")}

    for fragment in fragments:
        rounds = [round for round in of("round") if round["fragment"] == fragment and round["time"] <= left["time"]]
        # A round that merges its last step ends after that step.
        has_last_step = any(round["time"] > last_step["time"] and island in round["islands"] for round in rounds)
        since_its_last_merge = itertools.takewhile(lambda round: island not in round["islands"], reversed(rounds))
        assert has_last_step or any(map(_was_missed, since_its_last_merge)), f"fragment {fragment} lacks its last step"

    recent_rounds = of("round")[-len(of("round", asked)) - _CYCLES_TO_SETTLE * len(fragments) :]
    assert of("recount", asked) == [] or any(map(_was_missed, recent_rounds))
    assert of("island_lost", asked) == []
    assert [event for event in of("waiting", asked) if event["island"] != island] == []
