"""`eval`, `sample --prompts` and `export` of SmolLM2-135M against scripts of transformers, in float32.

Each time is that of a whole command, with its imports, loading and compiling. The two sides take turns.
"""

import json
import shutil
import subprocess
import time
from pathlib import Path

from benchmarks.data import stdlib_text
from benchmarks.figures import ratios, spread
from benchmarks.peers import SMOLLM2, pretrained, python_with
from support.command import DILOCO

REPEATS = 2
LENGTH, NEW_TOKENS = 1024, 48


def seconds_of(*command):
    began = time.monotonic()
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return time.monotonic() - began


def jobs(scratch, model):
    """Yields each job's name, our arguments, and those of the other side."""
    text = stdlib_text()[: 10**6]
    (scratch / "text.txt").write_text(text)
    for sequences in 2, 16:
        overrides = "data=text", f"data.paths={scratch}/text.txt", f"eval.tokens={sequences * LENGTH}"
        theirs = "evaluate", model, scratch / "text.txt", sequences, LENGTH
        yield f"eval of {sequences * LENGTH:,} tokens", ("eval", model, *overrides), theirs
    for count in 8, 64:
        file = scratch / f"{count}.json"
        file.write_text(json.dumps([text[997 * number :][: 40 + 13 * (number % 9)] for number in range(count)]))
        ours = "sample", model, "--prompts", file, "--temperature=0", f"--max-tokens={NEW_TOKENS}"
        yield f"sample of {count} prompts", ours, ("complete", model, file, NEW_TOKENS)
    yield "export", ("export", model, scratch / "out/ours"), ("save", model, scratch / "out/theirs")


def measure(scratch):
    peer = python_with("transformers"), Path(__file__).with_name("pytorch_side.py")
    for name, our_arguments, their_arguments in jobs(scratch, pretrained(SMOLLM2)):
        ours, theirs = [], []
        for _ in range(REPEATS):
            ours.append(seconds_of(DILOCO, *our_arguments))
            theirs.append(seconds_of(*peer, *their_arguments))
            shutil.rmtree(scratch / "out", ignore_errors=True)
        yield f"{name}: {spread(ours, '.1f')} s against {spread(theirs, '.1f')}; {ratios(theirs, ours)} times as fast"
