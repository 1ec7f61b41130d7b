"""`diloco data prepare` on one and two single-core workers, against datatrove, with GPT-2's tokenizer."""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.data import GPT2, stdlib_text
from benchmarks.figures import ratios
from benchmarks.peers import LOOPBACK_ONLY, python_with
from benchmarks.watching import Watch
from diloco_cli.data import hub
from diloco_cli.data.shards import TokenShards
from support.command import DILOCO, Background, result_of

REPEATS, COPIES, MANY_COPIES = 3, 8, 32
CORES = sorted(os.sched_getaffinity(0))[:2]


def seconds_of(*commands):
    """Runs the commands at once, each on a core of its own, and returns how long the last one took."""
    began = time.monotonic()
    pinned = (
        ["taskset", "-c", str(core), *LOOPBACK_ONLY, *command] for core, command in zip(CORES, commands, strict=False)
    )
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for command in pinned]
    assert [process.wait() for process in processes] == [0] * len(commands)
    return time.monotonic() - began


def stream_of(*data):
    (source,) = result_of("data", "prepare", "data=tokens", *data)["sources"]
    return TokenShards(source["folder"]).read(0, source["tokens"])


def write_corpus(folder, copies):
    """Returns its megabytes."""
    text = stdlib_text()
    lines = "".join(json.dumps({"text": text[start : start + 3000]}) + "\n" for start in range(0, len(text), 3000))
    folder.mkdir()
    return (folder / "one.jsonl").write_text(lines * copies) / 1e6


def one_and_two(corpus, tokenizer, repeat):
    """Returns the seconds of one worker, and those of two with --part and of the command that finishes the folder."""
    prepare = DILOCO, "data", "prepare", "data=text", f"data.paths={corpus}", f"data.tokenizer={tokenizer}", "--out"
    shared = *prepare, f"{corpus}-two-{repeat}"
    one = seconds_of([*prepare, f"{corpus}-one-{repeat}"])
    return one, seconds_of([*shared, "--part=0/2"], [*shared, "--part=1/2"]) + seconds_of(shared)


def scaling(scratch, tokenizer):
    megabytes = write_corpus(scratch / "large", MANY_COPIES)
    one, two = one_and_two(scratch / "large", tokenizer, 0)
    yield f"one file of {megabytes:.0f} MB: {one:.0f} s on one core, and {one / two:.2f} times as fast on two"


def speeds(scratch, tokenizer):
    megabytes = write_corpus(corpus := scratch / "corpus", COPIES)
    datatrove = python_with("datatrove"), Path(__file__).with_name("datatrove_side.py"), corpus, tokenizer
    rounds = [
        (*one_and_two(corpus, tokenizer, repeat), seconds_of([*datatrove, scratch / f"ds-{repeat}", "ds"]))
        for repeat in range(REPEATS)
    ]
    one, two, theirs = zip(*rounds, strict=True)
    yield f"one file of {megabytes:.0f} MB: {statistics.median(one):.1f} s on one core"
    yield f"two workers with --part, and the command that finishes: {ratios(one, two)} times as fast as one"
    yield f"one worker: {ratios(theirs, one)} times as fast as datatrove's"
    yield f"each of the two: {ratios(theirs, [2 * each for each in two])} times"

    seconds_of([*datatrove, scratch / "megatron", "megatron"])
    ours = stream_of(f"data.paths={scratch / 'corpus-one-0'}")
    for folder in "ds-0", "megatron":
        in_place = stream_of(f"data.paths={scratch / folder}", f"data.tokenizer={tokenizer}")
        # They put the marker after each document, and we before it.
        yield f"datatrove's {folder}, read where it lies, has our tokens: {np.array_equal(np.roll(in_place, 1), ours)}"


def driver_memory(scratch, files):
    """The files are large enough for the work to go to other processes."""
    (corpus := scratch / f"files-{files}").mkdir()
    for number in range(files):
        (corpus / f"{number:05d}.jsonl").write_text((json.dumps({"text": f"Document {number}. " * 300}) + "\n") * 9)
    out = scratch / f"out-{files}"
    with (
        Background(out, "data", "prepare", "data=text", f"data.paths={corpus}", "--out", out) as run,
        Watch(run) as watch,
    ):
        assert run.wait() == 0, run.output
    assert len(watch.peaks) > 1
    return watch.peaks[run.process.pid]


def measure(scratch):
    tokenizer = hub.fetch(GPT2, "tokenizer.json")
    yield from speeds(scratch, tokenizer)
    yield from scaling(scratch, tokenizer)
    few, many = (driver_memory(scratch, files) / 1e6 for files in (1000, 10_000))
    yield f"the driver's memory: {few:.0f} MB for 1,000 files, and {many:.0f} MB for 10,000"
