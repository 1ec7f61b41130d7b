"""The prepared sources of a run, their shares of its batches, and the sample that is held out."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diloco_cli.data import copies, splits
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.splits import Sequences, Span, Split, Tokens, TokenStream
from diloco_cli.data.tokenizer import Ids
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.data import Data, SyntheticData, eval_paths_of, holds_out_documents, weights_of
from diloco_cli.store.files.location import is_url

# The search for copies reads every token, and should not hold a launch up for more than a few minutes.
_MAX_SEARCHED_TOKENS = 2**33
_MAX_SEARCHED_REMOTE_TOKENS = 2**28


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
        self._data = data
        self._seq_len = seq_len
        prepared = [TokenShards(folder) for folder in data.prepared]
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

    @property
    def is_too_large_to_search(self) -> bool:
        limit = _MAX_SEARCHED_REMOTE_TOKENS if any(map(is_url, self._data.prepared)) else _MAX_SEARCHED_TOKENS
        return sum(source.stream.tokens for source in self.sources) > limit

    @functools.cached_property
    def held_out_copies(self) -> list[list[Span]]:
        """For each source, the held-out documents that are trained on elsewhere, and so are not evaluated on."""
        data = self._data
        if data.fingerprint:  # the run has begun, and keeps its sample
            searches = data.has_held_out_copies
        else:
            searches = bool(data.prepared) and not eval_paths_of(data) and not self.is_too_large_to_search
        if not searches:
            return [[] for _ in self.sources]
        held_out = [(source.stream, source.split.held_out_spans()) for source in self.sources]
        return copies.held_out_copies(held_out, data.segment_token)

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
        for number, (source, share) in enumerate(zip(self.sources, self.shares, strict=True)):
            if held_out:
                available = self._unseen(source, self.held_out_copies[number])
            else:
                available = splits.sequences_of(source.stream, self._seq_len, self._data.is_packed)
            rows += available.spread(max(1, round(tokens // self._seq_len * share)))
        return np.array(rows, np.int32).reshape(-1, self._seq_len + 1)

    def _unseen(self, source: CorpusSource, copied: Sequence[Span]) -> Sequences:
        if not copied:
            return source.split.held_out
        spans = source.split.held_out_spans()
        if self._data.is_packed:
            unseen = splits.without_conversations(source.stream, spans, copied)
        else:
            unseen = splits.without_documents(source.stream, spans, copied, self._seq_len, self._data.start_token)
        if not unseen.size:
            raise InputError(
                f"All that data.held_out={self._data.held_out:g} takes of {source.name} also occurs in the training "
                "text, so its loss would say nothing about unseen text. Remove the duplicates, or name held-out "
                "files with data.eval_paths."
            )
        return unseen

    def _split(self, stream: TokenStream) -> Split:
        data = self._data
        if eval_paths_of(data):
            whole = splits.sequences_of(stream, self._seq_len, data.is_packed)
            return Split(whole, Sequences(0, whole.at), "")
        if holds_out_documents(data):
            return splits.by_documents(stream, self._seq_len, data.held_out, data.start_token)
        return splits.by_sequences(stream, self._seq_len, data.held_out, data.is_packed)
