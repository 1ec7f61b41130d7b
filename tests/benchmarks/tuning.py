"""`+experiment=chat_lora` teaches an answer format, with an island killed on the way."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.definitions import is_in_format, saved_definitions
from benchmarks.peers import INSTRUCT, ROOT, pretrained, python_with
from diloco_cli import api
from diloco_cli.data.chat import marks
from diloco_cli.weights.export import export
from diloco_cli.weights.source import load, open_source
from support.command import Background, diloco, summary
from support.families import logits

KILLED_AFTER_STEPS, PROMPTS = 10, 30


def answers(model, conversations):
    """Greedy, by transformers."""
    command = python_with("transformers"), Path(__file__).with_name("pytorch_side.py"), "answer", model
    questions = json.dumps([each[:1] for each in conversations])
    return json.loads(subprocess.run([*command, questions], capture_output=True, check=True).stdout)


def differences(directory, exported):
    source, side = open_source(str(directory)), ROOT / "tests/models/families_side.py"
    tokens, architecture = marks.ids_of(source.run.read_held_out()[:1, :48]), source.model.architecture()
    export(base := open_source(source.spec.init.source), untouched := exported.with_name("base"), "float32")
    subprocess.run([python_with("transformers"), side, "load", exported.parent, str(tokens.tolist())], check=True)
    ours = logits(
        architecture, (weights := load(base)) | api.parameters(directory), tokens, adapter=source.spec.adapter
    )
    pairs = [
        (ours, np.load(exported / "adapted.npy")),
        (ours, np.load(exported / "answers.npz")["logits"]),
        (logits(architecture, weights, tokens), np.load(untouched / "answers.npz")["logits"]),
    ]
    return [np.abs(one - other).max() for one, other in pairs]


def measure(scratch):
    model, directory, began = pretrained(INSTRUCT), scratch / "islands", time.monotonic()
    data, held_out = saved_definitions(scratch)
    job = (
        "+experiment=chat_lora",
        f"init.source={model}",
        *data,
        "train.epochs=1",
        "wandb.mode=disabled",
        "eval.count=1",
    )
    with Background.train(directory, *job) as run:
        for step in range(1, KILLED_AFTER_STEPS + 1):
            run.until("step", island="island-1", step=step)
        os.kill(run.pid("island-1"), signal.SIGKILL)
        recovery = run.until("recovery", lost="island-1")
        run.process.wait()
    ours, seconds = summary(directory), time.monotonic() - began
    yield f"{ours['state']} in {seconds:.0f} s; the killed island was back after {recovery['seconds']:.0f} s"
    start = json.loads(diloco("eval", model, "data=chat", data[1], "train.seq_len=512", "--json").stdout)["loss"]
    yield f"held-out loss: {start:.4f} at the start, and {ours['eval_loss']:.4f} after {ours['tokens']:,} tokens"

    diloco("export", directory, tuned := scratch / "exports/tuned").check_returncode()
    diloco("export", directory, tuned / "adapter", "--adapter").check_returncode()
    found = differences(directory, tuned)
    yield "logits differ from ours by at most {:.1e} in PEFT, {:.1e} merged, and {:.1e} in the base alone".format(
        *found
    )
    for name, folder in {"before": model, "after": tuned}.items():
        given = answers(folder, held_out[:PROMPTS])
        yield f"{name}: {sum(map(is_in_format, given))} of {PROMPTS} answers are in the format; one is {given[0]!r}"
    sampled = diloco("sample", directory, "--chat", "--temperature=0", "--prompt", held_out[0][0]["content"])
    yield f"diloco sample --chat: {sampled.stdout.strip()!r}"
