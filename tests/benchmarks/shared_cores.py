"""Ten default runs, in which no island is a straggler, and one in which signals slow an island to a third."""

from benchmarks.figures import spread
from support.command import events, train

RUNS = 10
SLOWED = "chaos.faults=[{kind:slow,target:island-2,at_step:60,seconds:999}]", "chaos.slowdown=3"


def measure(scratch):
    results, reported = [], 0
    for number in range(RUNS):  # every second one finds the compile cache warm
        cache = str(scratch / f"cache-{number // 2}")
        results.append(train(run := scratch / str(number), f"seed={number}", XDG_CACHE_HOME=cache))
        reported += len(events(run, "straggler"))
    yield f"{RUNS} healthy runs: {reported} straggler events"
    for key in "goodput", "kept_share", "eval_loss", "training_seconds":
        yield f"{key}: {spread((each[key] for each in results), '.3f')}"
    train(run := scratch / "slowed", *SLOWED, XDG_CACHE_HOME=cache)
    began = events(run, "chaos")[0]["time"]
    yield "island-2 slowed: " + ", ".join(
        f"{each['island']} {each['action']} at {each['time'] - began:.0f} s ({each['slowdown']:.1f}x, {each['cause']})"
        for each in events(run, "straggler")
    )
