"""The held-out sample of a run: the named sets of `data.eval_paths`, or else a part of its corpus."""

import glob
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diloco_cli.data.chat.marks import count_targets
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.splits import Tokens, sequences_of
from diloco_cli.errors import refuse
from diloco_cli.spec.data import Data
from diloco_cli.spec.recorded import EvalSets


class EvalSample(NamedTuple):
    tokens: Tokens
    sets: EvalSets = ()


class EvalLoss(NamedTuple):
    loss: float
    by_set: dict[str, float]

    @classmethod
    def of(cls, losses: Sequence[float], sample: EvalSample) -> "EvalLoss":
        """From each sequence's, in which tokens that are not trained on count as zero."""
        trained_shares = count_targets(sample.tokens) / (sample.tokens.shape[1] - 1)

        def mean(rows: slice) -> float:
            return float(np.mean(losses[rows]) / np.mean(trained_shares[rows]))

        return cls(mean(slice(None)), {name: mean(rows) for name, rows in rows_of(sample.sets).items()})


def rows_of(sets: EvalSets) -> dict[str, slice]:
    ends = itertools.accumulate(size for _, size in sets)
    return {name: slice(end - size, end) for (name, size), end in zip(sets, ends, strict=True)}


def eval_sample(data: Data, corpus: Corpus, seq_len: int, tokens: int) -> EvalSample:
    if data.eval_prepared:
        return sample_of_sets(data.eval_prepared, seq_len, tokens)
    return EvalSample(corpus.sample(tokens))


def sample_of_sets(folders: Sequence[str], seq_len: int, tokens: int) -> EvalSample:
    """Each set gets an equal part of `tokens`, or is taken whole if it is smaller."""
    sets = list(map(TokenShards, folders))
    wanted = max(1, tokens // seq_len // len(sets))
    parts = [sequences_of(each, seq_len, bool(each.manifest.seq_len)).spread(wanted) for each in sets]
    refuse(
        f"{each.manifest.source} has {each.tokens:,} tokens: too few for one sequence of train.seq_len={seq_len}."
        for each, part in zip(sets, parts, strict=True)
        if not part
    )
    names = short_names([each.manifest.source for each in sets])
    return EvalSample(np.concatenate(parts), tuple(zip(names, map(len, parts), strict=True)))


def short_names(paths: Sequence[str]) -> list[str]:
    """The shortest end of each that is no other's end, and is more than a glob."""

    def shorten(number: int, path: str) -> str:
        parts = path.split("/")
        others = [*paths[:number], *paths[number + 1 :]]
        ends = ("/".join(parts[start:]) for start in reversed(range(len(parts))) if not glob.has_magic(parts[start]))
        unique = (end for end in ends if end and not any(f"/{other}".endswith(f"/{end}") for other in others))
        return next(unique, f"{path} ({number + 1})")

    return list(itertools.starmap(shorten, enumerate(paths)))
