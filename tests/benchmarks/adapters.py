"""LoRA against full fine-tuning and against PEFT, on SmolLM2-135M-Instruct. The link is shaped on this machine."""

from benchmarks.definitions import saved_definitions
from benchmarks.figures import ratios, spread, step_times
from benchmarks.peers import INSTRUCT, pretrained, python_with
from benchmarks.pytorch import rate, theirs
from benchmarks.watching import Watch
from support.command import Background, events, summary, train

HOME_LINK = "topology.link_mbps=10", "topology.link_rtt_ms=150"
REPEATS, STEPS, BATCH, LENGTH = 3, 6, 1, 512


def two_islands(directory, *overrides):
    """Its summary, and the most memory that an island held."""
    with Background.train(directory, *overrides) as run, Watch(run) as watch:
        assert run.process.wait() == 0, run.output
    return summary(directory), max(watch.peaks[each["pid"]] for each in events(directory, "island_started"))


def measure(scratch):
    python, model = python_with("transformers"), pretrained(INSTRUCT)
    job = "+experiment=chat_lora", f"init.source={model}", *saved_definitions(scratch)[0], "wandb.mode=disabled"
    job += "eval.count=1", f"eval.tokens={LENGTH}", f"train.batch_size={BATCH}", f"train.seq_len={LENGTH}"
    lora, lora_memory = two_islands(scratch / "lora", *job, "train.steps=12", *HOME_LINK)
    full, full_memory = two_islands(scratch / "full", *job, "train.steps=12", "adapter=none", "optimizer.lr=1e-4")
    for name, result in {"LoRA, at 10 Mbit/s and 150 ms": lora, "full": full}.items():
        sent = f"{result['bytes_up'] / 1e6:.1f} MB up and {result['bytes_down'] / 1e6:.1f} MB down"
        yield f"{name}: {sent} in {result['rounds']} rounds; {result['kept_share']:.1%} of the work kept"
    totals = [each["bytes_up"] + each["bytes_down"] for each in (full, lora)]
    yield f"{totals[0] / totals[1]:.1f} times fewer bytes"
    yield f"an island: {lora_memory / 1e9:.2f} GB against {full_memory / 1e9:.2f} ({lora_memory / full_memory:.0%})"

    def our_steps(directory):
        train(directory, *job, "topology.count=1", f"train.steps={STEPS}")
        return rate(step_times(directory)["island-0"])

    pairs = [
        (our_steps(scratch / str(n)), theirs(python, "adapt", model, STEPS, BATCH, LENGTH)) for n in range(REPEATS)
    ]
    ours, others = ([BATCH * LENGTH * each for each in side] for side in zip(*pairs, strict=True))
    yield f"{spread(ours, '.1f')} tokens/s against PEFT's {spread(others, '.1f')}; {ratios(ours, others)} times"
