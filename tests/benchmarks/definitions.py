"""Conversations from Debian's dict-gcide: a question about a word, and its definition as a JSON object."""

import gzip
import json
import random
import re

from support.chats import jsonl, turns

DICTIONARY = "/usr/share/dictd/gcide.dict.dz"
ENTRY = re.compile(r"^([A-Z][a-z]{4,}) \\[^\n]*\n   ([A-Z][a-z ,;]{15,60}\.)\n   \[1913 Webster\]", re.M)
ASKED = "What does {} mean?", "Define the word {}.", "Can you explain the word {} to me?"


def definitions(count):
    with gzip.open(DICTIONARY, "rt", encoding="cp1252") as file:
        entries = {word.lower(): meaning for word, meaning in ENTRY.findall(file.read())}
    chosen = random.Random(0).sample(sorted(entries), count)
    answers = (json.dumps({"word": word, "meaning": entries[word]}) for word in chosen)
    return [
        turns(ASKED[n % 3].format(word), answer) for n, (word, answer) in enumerate(zip(chosen, answers, strict=True))
    ]


def saved_definitions(folder, training=400, held_out=60):
    """The overrides that name them, and the held-out conversations."""
    both = definitions(training + held_out)
    paths = jsonl(folder / "train.jsonl", both[:training]), jsonl(folder / "test.jsonl", both[training:])
    return (f"data.paths={paths[0]}", f"data.eval_paths={paths[1]}"), both[training:]


def is_in_format(answer):
    try:
        return list(json.loads(answer).keys()) == ["word", "meaning"]
    except (ValueError, AttributeError):
        return False


def preferences(count):
    """Returns pairs that prefer a definition as a JSON object to the same definition as a sentence."""
    pairs = []
    for question, answer in definitions(count):
        sentence = "{word} means: {meaning}".format(**json.loads(answer["content"]))
        pairs.append({"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": sentence}]})
    return pairs
