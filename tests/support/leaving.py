"""What the events must show of an island that `diloco leave` has taken out."""


def assert_left_without_loss_or_pause(recorded, island):
    def of(kind, since=0):
        return [event for event in recorded if event["event"] == kind and event["time"] >= since]

    (asked,) = [event["time"] for event in of("island_leaving") if event["island"] == island]
    (left,) = of("island_left", asked)
    rounds = [event for event in of("round") if event["time"] <= left["time"]]
    its_steps = [event for event in of("step") if event["island"] == island]
    # A round that merges its last step ends after that step.
    after_it = [event for event in rounds if event["time"] > its_steps[-1]["time"] and island in event["islands"]]
    assert {event["fragment"] for event in after_it} == {event["fragment"] for event in rounds}
    assert of("recount", asked) + of("island_lost", asked) == []
    assert [event for event in of("waiting", asked) if event["island"] != island] == []
