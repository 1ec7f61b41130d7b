"""`diloco data prepare` with GPT-2's tokenizer, which it downloads, beside the library alone; and islands' waits."""

import json
import statistics
import time

import tokenizers

from benchmarks.watching import Watch
from diloco_cli.data import hub
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.data.sources import reader_for, sources
from diloco_cli.data.tokenizer import Tokenizer
from support.command import Background, events, train
from support.specs import make_spec

GPT2 = "openai-community/gpt2"
BATCH = 1000


def stdlib_text():
    data = make_spec().data
    read = reader_for(data, Tokenizer.load("bytes"))
    return "".join(piece.text for file in sources(data)[0].files for piece in read(Stretch(file)))


def library_seconds(path, documents):
    """With the text in memory already, the quickest call there is, and nothing kept."""
    library, began = tokenizers.Tokenizer.from_file(str(path)), time.monotonic()
    for start in range(0, len(documents), BATCH):
        library.encode_batch_fast(documents[start : start + BATCH], add_special_tokens=False)
    return time.monotonic() - began


def prepared(path, tokenizer, out):
    arguments = "data", "prepare", "data=text", f"data.paths={path}", f"data.tokenizer={tokenizer}", "--out", out
    with Background(out, *arguments) as run, Watch(run) as watch:
        assert run.wait() == 0, run.output
    return watch


def measure(scratch):
    tokenizer = hub.fetch(GPT2, "tokenizer.json")
    text = stdlib_text()
    documents = [text[start : start + 3000] for start in range(0, len(text), 3000)]
    for name, content in {
        "jsonl": "".join(json.dumps({"text": each}) + "\n" for each in documents),
        "txt": text,
    }.items():
        watches = {}
        for times in (1, 10):
            (path := scratch / f"{times}.{name}").write_text(content * times)
            # Half before and half after, since the machine's speed drifts.
            library = library_seconds(tokenizer, documents * (times // 2))
            watches[times] = prepared(path, tokenizer, scratch / f"{name}-{times}")
            library += library_seconds(tokenizer, documents * (times // 2))
        small, large = watches.values()
        yield (
            f"one {name} file of {len(text) / 1e5:.0f} MB: {large.seconds:.1f} s for the whole command, "
            f"{library / large.seconds:.0%} of the library's speed; {large.peak / 1e6:.0f} MB of memory, "
            f"and {small.peak / 1e6:.0f} MB for a tenth of it"
        )
    for name, job in {
        "the default job": (),
        "model=small": ("model=small", "train.seq_len=256", "train.steps=20"),
    }.items():
        train(scratch / name, "topology.count=2", "wandb.mode=disabled", "eval.count=1", "eval.tokens=4096", *job)
        steps = events(scratch / name, "step")
        share = sum(step["data_seconds"] for step in steps) / sum(step["seconds"] for step in steps)
        median = statistics.median(step["seconds"] for step in steps)
        yield f"{name}, two islands, steps of {median:.3f} s: {share:.2%} of the time waiting for data"
