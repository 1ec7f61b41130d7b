"""Pairs per second of DPO with LoRA on SmolLM2-135M-Instruct, against TRL's DPOTrainer on the same cores."""

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks.definitions import preferences
from benchmarks.dpo import JOB, ONE_ISLAND
from benchmarks.peers import INSTRUCT, LOOPBACK_ONLY, pretrained, python_with
from diloco_cli.data.manifest import read_manifest
from diloco_cli.store.directory import RunDirectory
from support.chats import jsonl
from support.command import events, train

STEPS = 6
PAIRS_IN_THEIR_STEP = 4  # about as many as our two sequences hold


def measure(scratch):
    model = pretrained(INSTRUCT)
    pairs = preferences(102)
    data = jsonl(scratch / "train.jsonl", pairs[:100])
    files = f"data.paths={data}", f"data.eval_paths={jsonl(scratch / 'test.jsonl', pairs[100:])}"
    train(
        scratch / "run", *JOB, *ONE_ISLAND, f"init.source={model}", *files, "train.epochs=null", f"train.steps={STEPS}"
    )
    manifest = read_manifest(RunDirectory(scratch / "run").read_settings().data.prepared[0])
    pairs_in_our_step = 2 * manifest.counts.pairs / (manifest.tokens / (manifest.seq_len + 1))
    ours = pairs_in_our_step / statistics.median(step["seconds"] for step in events(scratch / "run", "step")[1:])
    yield f"diloco: {ours:.3f} pairs/s, with {manifest.counts.padding_tokens / manifest.tokens:.0%} padding"

    side = python_with("transformers"), Path(__file__).with_name("trl_side.py"), model, data
    for name, recomputes in {"as it comes": True, "without gradient checkpointing": False}.items():
        settings = {"max_steps": STEPS, "per_device_train_batch_size": PAIRS_IN_THEIR_STEP}
        settings["gradient_checkpointing"] = recomputes
        output = subprocess.run(
            [*LOOPBACK_ONLY, *side, json.dumps(settings)], check=True, capture_output=True, cwd=scratch
        )
        theirs = PAIRS_IN_THEIR_STEP / statistics.median(json.loads(output.stdout.splitlines()[-1]))
        yield f"TRL, {name}: {theirs:.3f} pairs/s; ours is {ours / theirs:.2f} times that"
