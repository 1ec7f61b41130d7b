"""One island computes wrong numbers, against the same job without. Then clean runs, which must name nobody."""

import sysconfig

from benchmarks.losses import VIRTUAL, summaries
from support.command import events

STEPS = 240  # of each island
JOB = VIRTUAL, f"train.steps={STEPS}", "eval.tokens=32768"
ISLANDS = 2, 3, 8
KINDS = "scale", "negate", "scramble", "noise"
ONSETS = {"from the middle": STEPS // 2, "in its last 20 steps": STEPS - 20}
UNEVEN_POOLS = (
    "topology=fleet",
    "topology.pools={small:{accelerator:cpu-1,count:2,batch_size:2},large:{accelerator:cpu-1,count:1,batch_size:16}}",
)
LIBRARY = sysconfig.get_path("stdlib")
MIXTURE = "data=text", f"data.paths=['{LIBRARY}/asyncio/*.py','{LIBRARY}/encodings/*.py']", "data.weights=[3,1]"
EARLY_STALL = "chaos.faults=[{kind:freeze,target:island-1,at_seconds:0.25,seconds:9}]"
CLEAN = {
    "default": (),
    "two islands": ("topology.count=2",),
    "speeds 1, 1, 3 and 7": ("platform.slowdowns=[1,1,3,7]", "failure.stragglers.action=report"),
    "two islands, speeds 1 and 5": ("topology.count=2", "platform.slowdowns=[5]", "failure.stragglers.action=report"),
    "batches of 2, 2 and 16": UNEVEN_POOLS,
    "batches of 1": ("train.batch_size=1",),
    "adamw": ("optimizer=adamw",),
    "a long period": ("method.period=24",),
    "streaming": ("method=streaming",),
    "diloco": ("method=diloco",),
    "sparse": ("compression=sparse",),
    "sparse, uneven": ("compression=sparse", "platform.slowdowns=[1,3]", "failure.stragglers.action=report"),
    "int2, long links": ("compression=int2", "topology.link_rtt_ms=400", "simulate.step_seconds=0.1"),
    "experts": ("model=tiny_moe",),
    "experts, uneven": ("model=tiny_moe", "platform.slowdowns=[1,3]", "failure.stragglers.action=report"),
    "mixture": MIXTURE,
    "mixture, batches of 1": (*MIXTURE, "train.batch_size=1"),
    "an early stall": ("topology.count=2", "simulate.step_seconds=0.1", EARLY_STALL),
    "storm": ("chaos=storm", "simulate.step_seconds=0.5"),
    "storm, streaming": ("chaos=storm", "simulate.step_seconds=0.5", "method=streaming"),
    "storm, experts": ("chaos=storm", "simulate.step_seconds=0.5", "model=tiny_moe", "seed=2"),
}


def measure(scratch):
    yield from faulty_runs(scratch / "faulty")
    yield from clean_runs(scratch / "clean")


def faulty_runs(folder):
    folder.mkdir()
    cases = [None, *((kind, onset) for kind in KINDS for onset in ONSETS)]
    runs = [(count, case) for count in ISLANDS for case in cases]
    jobs = [(*JOB, f"topology.count={count}", *(fault(*case) if case else ())) for count, case in runs]
    for number, ((count, case), result) in enumerate(zip(runs, summaries(folder, jobs), strict=True)):
        if case is None:
            clean = result["eval_loss"]
            continue
        run = folder / str(number)
        (injected,) = events(run, "chaos")
        namings = events(run, "faulty_island")
        steps = [step for step in events(run, "step") if step["island"] == "island-0"]
        delay = sum(injected["time"] < step["time"] <= namings[0]["time"] for step in steps) if namings else None
        yield (
            f"{count} islands, {' '.join(case)}: named {sorted({event['island'] for event in namings})} after "
            f"{delay} steps, {[event['action'] for event in namings]}; loss {result['eval_loss']:.4f} against "
            f"{clean:.4f} ({result['eval_loss'] / clean - 1:+.2%}); {result['rollbacks']} rollbacks"
        )


def fault(kind, onset):
    return (f"chaos.faults=[{{kind:{kind},target:island-0,at_step:{ONSETS[onset]},seconds:1e6}}]",)


def clean_runs(folder):
    """A run in which nobody is named has merged every contribution, so the checks have cost it nothing."""
    folder.mkdir()
    jobs = [(*JOB, *overrides) for overrides in CLEAN.values()]
    for number, (name, result) in enumerate(zip(CLEAN, summaries(folder, jobs), strict=True)):
        named = [event["reason"] for event in events(folder / str(number), "faulty_island")]
        yield f"{name}: named {named}; loss {result['eval_loss']:.4f}; {result['rollbacks']} rollbacks"
