"""The prepared sources of a run, their shares of its batches, and the sample that is held out."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diloco_cli.data import splits
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.splits import Sequences, Split, Tokens, TokenStream
from diloco_cli.data.tokenizer import Ids
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.data import Data, SyntheticData, eval_paths_of, holds_out_documents, weights_of


class _RandomBytes:
    tokens = 2**31

    def read(self, start: int, count: int) -> Ids:
        return np.random.default_rng(start).integers(256, size=count, dtype=np.uint8)


class CorpusSource(NamedTuple):
    name: str
    stream: TokenStream
    split: Split


class Corpus:
    def __init__(self, data: Data, seq_len: int) -> None:
        self._data, self._seq_len, prepared = data, seq_len, [TokenShards(folder) for folder in data.prepared]
        streams: Sequence[tuple[str, TokenStream]] = [(each.manifest.source, each) for each in prepared]
        streams = [("random bytes", _RandomBytes())] if isinstance(data, SyntheticData) else streams
        self.sources = [CorpusSource(name, stream, self._split(stream)) for name, stream in streams]
        weights = weights_of(data) or [max(1, source.split.training.size) for source in self.sources]
        self.shares = [weight / sum(weights) for weight in weights]
        described = repr(([each.manifest.fingerprint for each in prepared], self.shares))
        described += " with nothing held out" if eval_paths_of(data) else ""
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
        if data.fingerprint not in (None, self.fingerprint):
            raise InputError(
                f"The tokens of data={data.name} have changed since the run began: their fingerprint is "
                f"{self.fingerprint}, not data.fingerprint={data.fingerprint}."
            )

    @property
    def epoch_tokens(self) -> int:
        return sum(source.split.training.size for source in self.sources) * self._seq_len

    def check_fills(self, batch_size: int) -> None:
        refuse(
            f"{name} has {stream.tokens:,} tokens: too few for one batch of train.batch_size={batch_size} "
            f"x train.seq_len={self._seq_len} and the held-out text. Add text, or lower those two."
            for name, stream, split in self.sources
            if split.training.size < batch_size or not (split.held_out.size or eval_paths_of(self._data))
        )

    def sample(self, tokens: int, held_out: bool = True) -> Tokens:
        """Evenly spread, with each source at its share, and the same for any seed, method or topology."""
        rows = []
        for (_, stream, split), share in zip(self.sources, self.shares, strict=True):
            available = split.held_out if held_out else splits.sequences_of(stream, self._seq_len, self._data.is_packed)
            rows += available.spread(max(1, round(tokens // self._seq_len * share)))
        return np.array(rows, np.int32).reshape(-1, self._seq_len + 1)

    def _split(self, stream: TokenStream) -> Split:
        data = self._data
        if eval_paths_of(data):
            whole = splits.sequences_of(stream, self._seq_len, data.is_packed)
            return Split(whole, Sequences(0, whole.at), "")
        if holds_out_documents(data):
            return splits.by_documents(stream, self._seq_len, data.held_out, data.start_token)
        return splits.by_sequences(stream, self._seq_len, data.held_out, data.is_packed)
