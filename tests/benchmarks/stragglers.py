"""Four islands paced at 0.2 s: one of them three times slower, and then all 18% apart with 10% of jitter."""

import statistics
from collections import Counter

from support.command import Background, events, train

STEP_SECONDS = 0.2  # with a small batch, so that two slow cores keep up
PACED = f"train.min_step_seconds={STEP_SECONDS}", "train.batch_size=4", "eval.count=1", "wandb.mode=disabled"
WINDOW = 15  # seconds


def slowed(island, slowdown, at_step=1):
    return f"{{kind:slow_compute,target:island-{island},at_step:{at_step},seconds:9999,slowdown:{slowdown}}}"


def beside_a_straggler(scratch):
    escalation = f"failure.stragglers.escalate_seconds={WINDOW}", "checkpoint.every_seconds=999"
    with Background.train(
        scratch / "slow", *PACED, "train.steps=99999", f"chaos.faults=[{slowed(0, 3, 100)}]", *escalation
    ) as run:
        starts = {
            action: run.until("straggler", island="island-0", action=action)["time"]
            for action in ("report", "exclude", "reassign")
        }
        injected = run.until("chaos")["time"]

    def within(kind, start):
        return [event for event in events(run.directory, kind) if start < event["time"] <= start + WINDOW]

    def rate(start):
        return sum(step["island"] != "island-0" for step in within("step", start))

    own = [step for step in events(run.directory, "step") if step["island"] == "island-0"]
    yield f"reported after {sum(injected < step['time'] <= starts['report'] for step in own)} of its steps"
    for level in ("report", "exclude"):
        rounds = within("round", starts[level])
        merged = Counter(round["fragment"] for round in rounds if "island-0" in round["islands"])
        complete = sum({"island-1", "island-2", "island-3"} <= set(round["islands"]) for round in rounds)
        weight = statistics.mean(dict(zip(r["islands"], r["weights"], strict=True)).get("island-0", 0) for r in rounds)
        yield (
            f"at {level}, the others keep {rate(starts[level]) / rate(injected - WINDOW):.1%} of their step rate; "
            f"{complete / (rate(injected - WINDOW) / 3):.0%} of scheduled rounds have them all; the straggler is in "
            f"{merged.total() / len(rounds):.0%} of rounds and {len(merged)} of 24 fragments, "
            f"at a mean weight of {weight:.1%}"
        )


def uneven_fleets(scratch):
    uneven = "chaos.jitter=0.1", f"chaos.faults=[{','.join(slowed(n, 1 + 0.06 * n) for n in (1, 2, 3))}]"
    runs = {
        "even": ("train.steps=500",),
        "uneven": (*uneven, "train.steps=500"),
        "uneven, streaming": (*uneven, "method=streaming", "train.steps=150"),
        "uneven, no grace window": (*uneven, "method.grace=0", "train.steps=150"),
    }
    for name, overrides in runs.items():
        result = train(scratch / name, *PACED, *overrides)
        yield (
            f"{name}: goodput {result['goodput']:.1%}, {result['islands_per_round']:.2f} islands per round, "
            f"held-out loss {result['eval_loss']:.4f} at {result['tokens']:,} tokens, "
            f"{len(events(scratch / name, 'straggler'))} findings"
        )


def measure(scratch):
    yield from beside_a_straggler(scratch)
    yield from uneven_fleets(scratch)
