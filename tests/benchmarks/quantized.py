"""SmolLM2-135M-Instruct is tuned on two islands, of which one is killed, over a base in bfloat16, int8 and nf4."""

import statistics

from benchmarks.definitions import saved_definitions
from benchmarks.killing import trained_with_a_kill
from benchmarks.peers import INSTRUCT, pretrained
from diloco_cli.store.directory import RunDirectory
from support.command import events

KILLED_AFTER_STEPS = 5


def measure(scratch):
    data, _ = saved_definitions(scratch, training=200)
    job = "+experiment=chat_lora", f"init.source={pretrained(INSTRUCT)}", *data, "train.epochs=1", "eval.count=1"
    plain = {}
    for dtype in "bfloat16", "nf4", "int8":
        directory = scratch / dtype
        loss = trained_with_a_kill(directory, KILLED_AFTER_STEPS, *job, f"adapter.base_dtype={dtype}")["eval_loss"]
        seconds = statistics.median(step["compute_seconds"] for step in events(directory, "step"))
        plain = plain or {"loss": loss, "seconds": seconds}
        spec = RunDirectory(directory).read_settings()
        projections = [weight for weight in spec.weights() if weight.name in spec.model.architecture().projections()]
        files = [directory / f"init/{array.name}.npy" for weight in projections for array in weight.arrays()]
        size = sum(file.stat().st_size for file in files) / sum(weight.size for weight in projections)
        yield (
            f"{dtype}: held-out loss {loss:.4f} ({loss / plain['loss'] - 1:+.2%}), {size:.3f} bytes a parameter, "
            f"and {seconds:.2f} s a step ({seconds / plain['seconds']:.2f} times)"
        )
