"""Runs whose mixture changes once, and the sequences that they have trained on."""

import json
import random
from collections import Counter

import pytest

from diloco_cli.data.order import DataOrder
from diloco_cli.protocol.positions import listed
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from support.corpora import saved


def two_stages(at_share):
    return "data.weights=[3,1]", f"data.stages=[{{at_share:{at_share},weights:[1,4]}}]"


def source(folder, name):
    """Random words in letters of its own, so that no two sequences are equal and each shows its source."""
    chance, letters = random.Random(name), {"web": "abcdef", "maths": "012345", "code": "UVWXYZ"}[name]
    lines = (json.dumps({"text": "".join(chance.choices(letters, k=300))}) + "\n" for _ in range(800))
    return saved(folder, "".join(lines), f"{name}.jsonl")


def corpus(folder, *names):
    return "data=text", f"data.paths=[{','.join(str(source(folder, name)) for name in names)}]"


def trained_rows(run, checkpoint=None):
    """The sequences that are in a checkpoint's model, of those that the run itself trained on, in its order."""
    directory = RunDirectory(run)
    spec, checkpoints = directory.read_spec(), Checkpoints(directory.checkpoints)
    done = checkpoints.entry(checkpoint or checkpoints.newest()).manifest.state.done(spec.data.block_size)
    first = spec.data.start.position if spec.data.start else 0
    return DataOrder.of(spec).rows([position for position in listed(done.spans) if position >= first])


def shares(rows):
    return {name.rpartition("/")[2]: count / len(rows) for name, count in Counter(row.source for row in rows).items()}


def assert_each_stage_has_its_shares(run, at_share, sequences):
    """The run, on "web" and "maths" in `two_stages`, must have kept that many sequences, and none of them twice."""
    rows = trained_rows(run)
    assert len({row.tokens.tobytes() for row in rows}) == len(rows) == sequences
    change = int(at_share * sequences)
    assert shares(rows[:change]) == pytest.approx({"web.jsonl": 0.75, "maths.jsonl": 0.25}, abs=0.01)
    assert shares(rows[change:]) == pytest.approx({"web.jsonl": 0.2, "maths.jsonl": 0.8}, abs=0.01)
