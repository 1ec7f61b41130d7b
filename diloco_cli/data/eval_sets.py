"""The held-out sample of a run: the named sets of `data.eval_paths`, or else a part of its corpus."""

import glob
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.splits import Tokens, sequences_of
from diloco_cli.errors import refuse
from diloco_cli.spec.data import Data
from diloco_cli.spec.recorded import EvalSets

TERMS = "terms"
Sums = dict[str, float]  # over the terms of one sequence: of their "loss", of each metric, and their count as TERMS


class EvalSample(NamedTuple):
    """The sequences to evaluate on. `sets` has the name and the number of rows of each set, in their order."""

    tokens: Tokens
    sets: EvalSets = ()


class EvalLoss(NamedTuple):
    """The mean loss of a term, such as a trained token, over the whole sample and over each of its named sets."""

    loss: float
    by_set: dict[str, float]
    metrics: dict[str, float]  # the objective's other means, over the whole sample
    scores: Mapping[str, float] = {}  # on benchmark tasks, by TASK/METRIC

    @classmethod
    def of(cls, sums: Sequence[Sums], sample: EvalSample) -> "EvalLoss":
        """Averages the sums of the sample's sequences."""

        def mean(name: str, rows: slice = slice(None)) -> float:
            return sum(row[name] for row in sums[rows]) / sum(row[TERMS] for row in sums[rows])

        by_set = {name: mean("loss", rows) for name, rows in rows_of(sample.sets).items()}
        metrics = {name: mean(name) for name in sorted(sums[0].keys() - {"loss", TERMS})}
        return cls(mean("loss"), by_set, metrics)


def by_row(sums: Mapping[str, Any]) -> list[Sums]:
    """Turns an array for each name into the sums of each sequence."""
    columns = (np.asarray(values).tolist() for values in sums.values())
    return [dict(zip(sums, row, strict=True)) for row in zip(*columns, strict=True)]


def rows_of(sets: EvalSets) -> dict[str, slice]:
    """Returns the rows that each set has in the sample, by the set's name."""
    ends = itertools.accumulate(size for _, size in sets)
    return {name: slice(end - size, end) for (name, size), end in zip(sets, ends, strict=True)}


def eval_sample(data: Data, corpus: Corpus, seq_len: int, tokens: int) -> EvalSample:
    """Returns about `tokens` tokens to evaluate on: from data.eval_paths if it is set, or else from the corpus."""
    if data.eval_prepared:
        return sample_of_sets(data.eval_prepared, seq_len, tokens)
    return sample_of_corpus(corpus, tokens)


def sample_of_corpus(corpus: Corpus, tokens: int, held_out: bool = True) -> EvalSample:
    """Samples the corpus. If it has several sources, each is a set of its own."""
    rows_by_source = corpus.samples(tokens, held_out)
    sample = _joined([source.name for source in corpus.sources], rows_by_source)
    return sample if len(corpus.sources) > 1 else EvalSample(sample.tokens)


def sample_of_sets(folders: Sequence[str], seq_len: int, tokens: int) -> EvalSample:
    """Samples the prepared folders. Each gets an equal part of `tokens`, or is taken whole if it is smaller."""
    sets = [TokenShards(folder) for folder in folders]
    wanted = max(1, tokens // seq_len // len(sets))
    rows_by_set = [
        sequences_of(shards, seq_len, is_packed=bool(shards.manifest.seq_len)).spread(wanted) for shards in sets
    ]
    refuse(
        f"{shards.manifest.source} has {shards.tokens:,} tokens: too few for one sequence of train.seq_len={seq_len}."
        for shards, rows in zip(sets, rows_by_set, strict=True)
        if not rows
    )
    return _joined([shards.manifest.source for shards in sets], rows_by_set)


def _joined(paths: Sequence[str], rows_by_set: Sequence[Sequence[Tokens]]) -> EvalSample:
    sets = [(name, len(rows)) for name, rows in zip(short_names(paths), rows_by_set, strict=True) if rows]
    return EvalSample(np.array([row for rows in rows_by_set for row in rows], np.int32), tuple(sets))


def short_names(paths: Sequence[str]) -> list[str]:
    """Names each path by its shortest ending that ends no other path, and does not begin with a glob."""

    def shorten(index: int, path: str) -> str:
        components = path.split("/")
        other_paths = [*paths[:index], *paths[index + 1 :]]
        for start in reversed(range(len(components))):
            ending = "/".join(components[start:])
            if not ending or glob.has_magic(components[start]):
                continue
            if not any(f"/{other_path}".endswith(f"/{ending}") for other_path in other_paths):
                return ending
        return f"{path} ({index + 1})"

    return [shorten(index, path) for index, path in enumerate(paths)]
