"""`diloco eval --tasks` on the real SmolLM2-135M, against lm-eval's transformers backend, as whole commands."""

import json
import os
import subprocess
import time

from benchmarks.peers import LOOPBACK_ONLY, SMOLLM2, pretrained, python_with
from support.command import DILOCO
from support.tasks import write_task

DOCUMENTS, EXAMPLES = 100, 2
BATCH_SIZES = 4, 32  # its best time counts


def timed(*command):
    began = time.monotonic()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([*LOOPBACK_ONLY, *map(str, command)], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return time.monotonic() - began, result.stdout


def theirs(python, model, task, batch_size, out):
    arguments = "--model=hf", f"--model_args=pretrained={model},dtype=float32", "--device=cpu", f"--tasks={task}"
    seconds, _ = timed(python, "-m", "lm_eval", *arguments, f"--batch_size={batch_size}", f"--output_path={out}")
    (file,) = out.rglob("results_*.json")
    ((name, figures),) = json.loads(file.read_text())["results"].items()
    return seconds, {f"{name}/{key.removesuffix(',none')}": value for key, value in figures.items()}


def measure(scratch):
    python_with("lm_eval")
    python_with("lm_eval")  # which installs it beside transformers
    python, model = python_with("transformers"), pretrained(SMOLLM2)
    os.environ["HF_HOME"] = str(scratch)
    for kind in "choose", "complete":
        task = write_task(scratch / kind, kind, DOCUMENTS, facts=(2, 6), num_fewshot=EXAMPLES)
        our_seconds, printed = timed(DILOCO, "eval", model, "--tasks", task, "--json")
        runs = [theirs(python, model, task, size, scratch / f"{kind}-{size}") for size in BATCH_SIZES]
        their_seconds, their_scores = min(runs, key=lambda run: run[0])
        scores = json.loads(printed)["scores"]
        compared = ", ".join(f"{name} {value:.4f} and {their_scores[name]:.4f}" for name, value in scores.items())
        share = our_seconds / their_seconds
        yield f"{our_seconds:.0f} s against {their_seconds:.0f} s, {share:.2f} of its time; {compared}"
