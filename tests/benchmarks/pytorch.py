"""The real SmolLM2-135M against PyTorch with transformers, on the same cores. The two take turns.

Each trains in float32 and in mixed bfloat16, and their best rates are compared. Sampling is in float32.
"""

import shutil
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.figures import gaps, ratios, spread, step_times
from benchmarks.peers import SMOLLM2, pretrained, python_with
from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.sampling import generate
from diloco_cli.weights.source import open_source
from support.command import events, train

REPEATS, STEPS, WARM_UP = 3, 8, 2
BATCH, LENGTH = 2, 256
DTYPES = "float32", "bfloat16"
PROMPT, TOKENS = "The history of the printing press begins", 128
OURS = f"""
    topology.count=1 train.batch_size={BATCH} train.seq_len={LENGTH} train.steps={STEPS} eval.count=1
    eval.tokens={LENGTH} wandb.mode=disabled
""".split()


def rate(times):
    return 1 / statistics.median(gaps([times[WARM_UP:]]))


def theirs(python, *arguments):
    command = python, Path(__file__).with_name("pytorch_side.py"), *map(str, arguments)
    return rate([float(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.split()])


def our_steps(directory, model, dtype):
    """With its syncer, which merges a fragment at every step."""
    train(directory, f"init.source={model}", f"train.compute_dtype={dtype}", *OURS)
    assert len(events(directory, "round")) >= STEPS
    return rate(step_times(directory)["island-0"])


def our_tokens(model):
    source = open_source(model)
    loaded, prompt = load_model(source, "float32", unrolled=True), source.tokenizer().encode_prompt(PROMPT)
    return rate([time.time() for _ in generate(loaded, prompt, TOKENS, temperature=0, seed=0, stops=())])


def measure(scratch):
    python, model = python_with("transformers"), pretrained(SMOLLM2)
    by_dtype = {dtype: [] for dtype in DTYPES}
    for number, dtype in enumerate(DTYPES * REPEATS):
        rates = (
            our_steps(scratch / str(number), model, dtype),
            theirs(python, "train", model, STEPS, BATCH, LENGTH, dtype),
        )
        by_dtype[dtype].append(BATCH * LENGTH * np.array(rates))
        shutil.rmtree(scratch / str(number))
    training = {f"training in {dtype}": pairs for dtype, pairs in by_dtype.items()}
    training["training, each at its best"] = np.max(list(by_dtype.values()), axis=0)
    sampling = [(our_tokens(model), theirs(python, "sample", model, TOKENS, PROMPT)) for _ in range(REPEATS)]
    for name, pairs in (training | {"sampling": sampling}).items():
        ours, others = zip(*pairs, strict=True)
        yield f"{name}: {spread(ours, '.1f')} tokens/s against {spread(others, '.1f')}; {ratios(ours, others)} times"
