"""Streams of tokens, cut into sequences, some of them held out.

Sequence i of a stream is seq_len + 1 tokens from i * seq_len on: every token is the target of one sequence at most.
"""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from diloco_cli.data.shards import TokenShards
from diloco_cli.data.tokenizer import Ids
from diloco_cli.errors import InputError
from diloco_cli.spec.data import Data, SyntheticData, weights_of

# Text is held out in runs of about this many tokens, so that little of it borders on training text.
_HELD_OUT_RUN = 4096

Tokens = NDArray[np.int32]


class TokenStream(Protocol):
    tokens: int

    def read(self, start: int, count: int) -> Ids: ...


class _RandomBytes:
    tokens = 2**31

    def read(self, start: int, count: int) -> Ids:
        return np.random.default_rng(start).integers(256, size=count, dtype=np.uint8)


class Split:
    """Of every `stride` sequences of a stream, the last `run` are held out."""

    def __init__(self, name: str, stream: TokenStream, seq_len: int, share: float) -> None:
        self.name, self.tokens, self._stream, self._seq_len = name, stream.tokens, stream, seq_len
        self.sequences = max(0, stream.tokens - 1) // seq_len
        wanted = max(1, round(self.sequences * share))
        self._run = min(wanted, max(1, _HELD_OUT_RUN // seq_len))
        self._stride = max(self._run + 1, self.sequences // (wanted // self._run))
        strides, rest = divmod(self.sequences, self._stride)
        self.held_out = strides * self._run + max(0, rest - (self._stride - self._run))
        self.training = self.sequences - self.held_out

    def training_index(self, number: int) -> int:
        strides, rest = divmod(number, self._stride - self._run)
        return strides * self._stride + rest

    def held_out_index(self, number: int) -> int:
        strides, rest = divmod(number, self._run)
        return (strides + 1) * self._stride - self._run + rest

    def sequence(self, index: int) -> Tokens:
        return self._stream.read(index * self._seq_len, self._seq_len + 1).astype(np.int32)


class Corpus:
    """The prepared sources of a run, and each one's share of its batches."""

    def __init__(self, data: Data, seq_len: int) -> None:
        self._seq_len, prepared = seq_len, [TokenShards(folder) for folder in data.prepared]
        streams: Sequence[tuple[str, TokenStream]] = [(each.manifest.source, each) for each in prepared]
        streams = [("random bytes", _RandomBytes())] if isinstance(data, SyntheticData) else streams
        self.splits = [Split(name, stream, seq_len, data.held_out) for name, stream in streams]
        weights = weights_of(data) or [max(1, split.training) for split in self.splits]
        self.shares = [weight / sum(weights) for weight in weights]
        described = repr(([each.manifest.fingerprint for each in prepared], self.shares))
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
        if data.fingerprint not in (None, self.fingerprint):
            raise InputError(
                f"The tokens of data={data.name} have changed since the run began: their fingerprint is "
                f"{self.fingerprint}, not data.fingerprint={data.fingerprint}."
            )

    def check_fills(self, batch_size: int) -> None:
        if short := [split for split in self.splits if split.training < batch_size or not split.held_out]:
            raise InputError(
                *(
                    f"{split.name} has {split.tokens:,} tokens: too few for one batch of train.batch_size={batch_size} "
                    f"x train.seq_len={self._seq_len} and a held-out sequence. Add text, or lower those two."
                    for split in short
                )
            )

    def sample(self, tokens: int, held_out: bool = True) -> Tokens:
        """Evenly spread, with each source at its share, and the same for any seed, method or topology."""
        rows = []
        for split, share in zip(self.splits, self.shares, strict=True):
            available = split.held_out if held_out else split.sequences
            count = min(available, max(1, round(tokens // self._seq_len * share)))
            numbers = [each * available // count for each in range(count)]
            rows += [split.sequence(split.held_out_index(each) if held_out else each) for each in numbers]
        return np.array(rows, np.int32).reshape(-1, self._seq_len + 1)
