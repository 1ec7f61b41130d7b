"""`diloco data prepare` on conversations, beside `apply_chat_template` of transformers on the same records."""

import gzip
import json
import random
import subprocess
import sys
import time

from benchmarks.definitions import DICTIONARY
from benchmarks.peers import INSTRUCT, ROOT, pretrained
from benchmarks.watching import Watch
from support.chats import call, jsonl, tool, turns
from support.command import Background

SMALL = 4_000
# As users call it: on batches, which it tokenizes on all cores. It finds no mask, packs nothing and writes nothing.
THEIRS = """
import itertools, json, sys, time, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
template = open(sys.argv[2]).read()
began = time.monotonic()
records = map(json.loads, open(sys.argv[3]))
while batch := list(itertools.islice(records, 1000)):
    conversations = [record["messages"] for record in batch]
    tokenizer.apply_chat_template(conversations, tools=batch[0].get("tools"), chat_template=template)
print(time.monotonic() - began)
"""


def records(count, with_tools):
    """Yields conversations of one to four exchanges, whose words are from the dictionary."""
    with gzip.open(DICTIONARY, "rt", encoding="cp1252") as file:
        words = file.read(2**23).split()
    chance = random.Random(0)

    def text(most_words):
        start = chance.randrange(len(words) - most_words)
        return " ".join(words[start : start + chance.randint(1, most_words)])

    for _ in range(count):
        messages = []
        for _ in range(chance.randint(1, 4)):
            question, answer = turns(text(60), text(250))
            if with_tools:
                calling = {"role": "assistant", "content": "", "tool_calls": [call("search", query=text(6))]}
                messages += [question, calling, {"role": "tool", "content": text(120)}, answer]
            else:
                messages += [question, answer]
        yield {"messages": messages} | ({"tools": [tool("search", "query"), tool("open", "url")]} if with_tools else {})


def measure(scratch):
    model = pretrained(INSTRUCT)
    template = ROOT / "docs/examples/chatml.jinja"
    for kind, with_tools in {"plain": False, "with tools": True}.items():
        for count in SMALL, 10 * SMALL:
            path = jsonl(scratch / f"{count}.jsonl", records(count, with_tools))
            began = time.monotonic()
            working = json.loads(subprocess.check_output([sys.executable, "-c", THEIRS, model, template, path]))
            theirs = time.monotonic() - began

            out = scratch / f"{kind}-{count}"
            data = "data=chat", f"data.paths={path}", f"data.tokenizer={model}", f"data.template={template}"
            began = time.monotonic()
            with (
                Background(out, "data", "prepare", *data, "train.seq_len=8192", "--out", out) as run,
                Watch(run) as watch,
            ):
                assert run.wait() == 0, run.output
            ours = time.monotonic() - began
            yield (
                f"{kind}, {count:,} conversations of {path.stat().st_size / 1e6:.0f} MB: {ours:.1f} s and "
                f"{watch.peak / 1e6:.0f} MB; transformers takes {theirs / ours:.2f} times as long, "
                f"or {working / ours:.2f} without its start"
            )
