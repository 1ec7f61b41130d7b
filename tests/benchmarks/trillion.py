"""A run on 1T tokens in 10,000 sparse files of Megatron's, beside one on a small corpus. Needs root, for namespaces."""

import contextlib
import re
import shlex
import shutil
import time

from benchmarks.watching import Watch
from support.command import Background, diloco
from support.machines import Machine
from support.token_files import sparse_corpus

HUB = "10.7.0.1"
JOB = "data=tokens", "data.tokenizer=bytes", "topology.count=1", "train.tokens=1e9", "wandb.mode=disabled"


def used_bytes(folder):
    return sum(512 * file.lstat().st_blocks for file in folder.rglob("*"))


def local(folder, data):
    began = time.time()
    with Background.train(folder / "local", *JOB, *data) as run, Watch(run) as watch:
        seconds = run.until("step")["time"] - began
        run.until("step", step=200)
    return f"first step after {seconds:.1f} s, {watch.peak / 1e6:.0f} MB in all processes"


def remote(folder, data):
    """The island sees neither the tokens nor the run's directory."""
    path = folder / "manual"
    result = diloco("train", "platform=manual", *JOB, *data, f"run.dir={path}", f"network.advertise={HUB}")
    syncer, *_, island = map(shlex.split, re.findall("^  diloco (.*)", result.stdout, re.MULTILINE))
    own = folder.with_name(f"{folder.name}-island")
    shutil.copytree(path / "secrets", own / "secrets")
    with contextlib.ExitStack() as stack:
        hub, other = (stack.enter_context(Machine(hidden)) for hidden in (None, folder))
        hub.ip(f"link add wire type veth peer wire netns {other.holder.pid}", f"addr add {HUB}/24 dev wire")
        hub.ip("link set wire up")
        other.ip("addr add 10.7.0.2/24 dev wire", "link set wire up")
        began = time.time()
        run = stack.enter_context(Background(path, *syncer, prefix=hub.prefix))
        arguments = *island, "--name=island-0", f"--secrets={own / 'secrets'}", f"--scratch={own / 'scratch'}"
        watch = stack.enter_context(Watch(stack.enter_context(Background(own, *arguments, prefix=other.prefix))))
        seconds = run.until("step")["time"] - began
        run.until("step", step=200)
    waiting = [event for event in run.seen if event["event"] == "step"][1:]
    share = sum(step["data_seconds"] for step in waiting) / sum(step["seconds"] for step in waiting)
    return (
        f"first step after {seconds:.1f} s, {watch.peak / 1e6:.0f} MB, {used_bytes(own / 'scratch') / 1e6:.1f} MB on "
        f"its disk, and {share:.1%} of the time waiting for data"
    )


def measure(scratch):
    for name, files, tokens in ("warm-up", 10, 10**6), ("10M tokens", 10, 10**6), ("1T tokens", 10_000, 10**8):
        folder = scratch / name.replace(" ", "-")
        sparse_corpus(folder / "corpus", files, tokens)
        data = f"data.paths={folder / 'corpus'}", f"data.cache={folder / 'cache'}"
        here, away = local(folder, data), remote(folder, data)
        if name != "warm-up":  # it has filled the compile caches
            yield f"{name}, a local run: {here}, {used_bytes(folder / 'cache') / 1e6:.1f} MB in the token cache"
            yield f"{name}, a remote island: {away}"
