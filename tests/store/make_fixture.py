"""`just stored-fixture`: small runs and prepared data as this version stores them, for every later one to open.

A fixture is never remade. When a format gets a new number, this adds another beside it.
"""

import json
import os
import shutil
import signal
import socket
import sys
import tarfile
from pathlib import Path
from unittest import mock

from diloco_cli import api
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.formats import VERSIONS
from diloco_cli.store.history import digest
from support.command import SHORT_CYCLE, Background, diloco, eventually, in_process
from support.corpora import DOCUMENTS, saved, trained_tokenizer
from support.stored import FIXTURES, JOB, ROOT, SWEEP, order_digest
from support.tuning import tuning_job
from support.webhook import Endpoint

SPECS = (  # sections that the runs do not have
    "platform=gke platform.clusters={default:{context:mine}} topology=two_v5e",
    "platform=slurm",
    "platform=manual chaos=partition",
    "data=text data.paths=corpus",
    "data=hf data.paths=a/b",
    "data=synthetic",
    "platform=ssh +experiment=rented_gpus",
    "platform=virtual compression=sparse optimizer.schedule=wsd model=tiny_moe",
    "topology=us_70b +experiment=llama70b",
    "mesh.context=2 data=text data.paths=[a,b] data.weights=[1,1] data.stages=[{at_share:0.9,weights:[1,4]}]",
)
DIVERGING = "optimizer.lr=1e30", "failure.max_rollbacks=1", "train.steps=400"


def call(*arguments):
    result = diloco(*arguments, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make():
    for overrides in map(str.split, SPECS):
        RunDirectory(ROOT / "specs" / overrides[0]).create(api.compose(*overrides))
    saved(ROOT, "".join(json.dumps({"text": each}) + "\n" for each in DOCUMENTS), "in/text.jsonl")
    trained_tokenizer(ROOT / "in/tokenizer.json")
    call("data", "prepare", "data=text", "data.paths=in/text.jsonl", "data.tokenizer=in", "--out=tokens")
    call(*SWEEP)
    streaming = "method=streaming", "optimizer=muon", "train.steps=80", "train.min_step_seconds=0.1"
    with Background.train(ROOT / "cut", *JOB, *SHORT_CYCLE, *streaming) as run:
        run.until("round", round=8)
        call("stop", run.directory)
        run.wait()
    shutil.copytree(ROOT / "cut", ROOT / "in/finished")
    call("resume", "in/finished", "train.min_step_seconds=0")
    loss = json.loads((ROOT / "in/finished/summary.json").read_text())["eval_loss"]
    make_interrupted_tuning()
    tuned_loss = json.loads(call("eval", "tuned", "--json"))["loss"]
    expected = {"order": order_digest(ROOT), "loss_after_the_cut": loss, "tuned_loss": tuned_loss}
    (ROOT / "expected.json").write_text(json.dumps(expected))
    diloco("train", "run.dir=diverged", *JOB, *SHORT_CYCLE, *DIVERGING, cwd=ROOT)
    make_operated()
    with mock.patch.object(digest, "EVENTS_PER_DIGEST", 1):
        for name in "diverged", "operated":
            assert in_process("status", name, cwd=ROOT).returncode == 0


def make_operated():
    """A run with a price, from which one island has left, and whose webhook has not taken the alert for another."""
    pools = "{cpus:{count:3,accelerator:cpu-1,price_per_hour:2}}"
    fleet = "topology=fleet", f"topology.pools={pools}", "failure.max_restarts=0"
    job = [setting for setting in JOB if not setting.startswith(("topology.", "eval.count"))]
    paced = "train.steps=400", "train.min_step_seconds=0.1", "eval.count=20"
    with (
        Endpoint(*[503] * 1000) as endpoint,
        Background.train(ROOT / "operated", *job, *SHORT_CYCLE, *fleet, *paced, f"alerts.url={endpoint.url}") as run,
    ):
        run.until("eval")
        call("leave", run.directory, "island-2")
        os.kill(run.pid("island-1"), signal.SIGKILL)
        eventually((run.directory / "unposted.json").exists, "an alert")
        call("stop", run.directory)
        run.wait()


def make_interrupted_tuning():
    """Packed conversations, an adapter with its nf4 base, two shards' rows, and the anchors that a kill leaves."""
    (ROOT / "chats").mkdir()
    job = *tuning_job(ROOT / "chats"), "adapter.base_dtype=nf4", "platform.compile_cache=null"
    paced = "train.steps=400", "train.min_step_seconds=0.1", "checkpoint.every_seconds=3", "checkpoint.keep=1"
    with Background.train(ROOT / "tuned", *job, *paced, "topology.syncer_shards=2") as run:
        run.until("round", after=run.until("checkpoint")["time"])
    shutil.rmtree(ROOT / "chats/base")


def anonymous(entry):
    path = Path(entry.name)
    is_key = path.parent.name == "secrets" and not path.name.endswith(".env.json")
    is_kept = not ({"in", "logs"} & set(path.parts) or is_key or path.suffix == ".out")
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False) if is_kept else None


if __name__ == "__main__":
    if (archive := FIXTURES / f"formats-{max(VERSIONS.values())}.tar.xz").exists():
        sys.exit(f"{archive} exists, and stands for what users have stored.")
    socket.sethostname("fixture")  # in the namespace that the recipe makes
    os.environ["XDG_CACHE_HOME"] = str(ROOT / "cache")  # which the specs will name
    ROOT.mkdir()
    try:
        make()
        with tarfile.open(archive, "x:xz") as file:
            file.add(ROOT, ".", filter=anonymous)
    finally:
        shutil.rmtree(ROOT)
