"""The default job with a poisoned stretch of data, and with a spike in its rate, against the same job without."""

from support.command import diloco, events, summary, train
from support.divergence import poisoned, spiked

JOB = "seed=1", "eval.count=1", "wandb.mode=disabled", "checkpoint.every_seconds=3"
POISONED = range(8000, 11000)  # of the 18,750 sequences of the run


def measure(scratch):
    faults = {
        "poisoned data": (poisoned(scratch / "clean.bin", JOB, ()), poisoned(scratch / "bad.bin", JOB, POISONED)),
        "a spike in the rate": ((), spiked(scratch / "spike", 100, 0.4, 0.5)),
    }
    for number, (name, (without, with_it)) in enumerate(faults.items()):
        clean = train(scratch / f"clean-{number}", *JOB, *without)["eval_loss"]
        result = train(run := scratch / str(number), *JOB, *with_it)
        replays = not diloco("replay", run).returncode and summary(run / "replay")["model_hash"] == result["model_hash"]
        yield (
            f"{name}: back to {[each['tokens'] for each in events(run, 'rollback')]} tokens; loss "
            f"{result['eval_loss']:.4f} against {clean:.4f} ({result['eval_loss'] / clean - 1:+.2%}); goodput "
            f"{result['goodput']:.0%}; it replays to the same model_hash: {replays}"
        )
