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
from diloco_cli.spec.data import Data, SyntheticData, eval_paths_of, holds_out_documents, stages_of, weights_of

# The search for copies reads every token, and should not hold a launch up for more than a few minutes.
_MAX_SEARCHED_TOKENS = 2**33
_MAX_SEARCHED_REMOTE_TOKENS = 2**28
_SAMPLE_SHARE_OF_UNUSED = 0.1  # of a source whose weight is 0. Its loss shows what the model forgets.


class _RandomBytes:
    """The stream of synthetic data. Two reads from the same place give the same bytes."""

    tokens = 2**31

    def read(self, start: int, count: int) -> Ids:
        return np.random.default_rng(start).integers(256, size=count, dtype=np.uint8)


class CorpusSource(NamedTuple):
    name: str
    stream: TokenStream
    split: Split


class Corpus:
    """The prepared sources of a run, each divided into what is trained on and what is held out."""

    def __init__(self, data: Data, seq_len: int) -> None:
        self._data = data
        self._seq_len = seq_len
        prepared = [TokenShards(folder) for folder in data.prepared]
        streams: Sequence[tuple[str, TokenStream]]
        if isinstance(data, SyntheticData):
            streams = [("random bytes", _RandomBytes())]
        else:
            streams = [(shards.manifest.source, shards) for shards in prepared]
        self.sources = [CorpusSource(name, stream, self._split(stream)) for name, stream in streams]

        weights = weights_of(data) or [max(1, source.split.training.size) for source in self.sources]
        weights_by_stage = [weights, *(stage.weights for stage in stages_of(data))]
        self.shares_by_stage = [[weight / sum(weights) for weight in weights] for weights in weights_by_stage]
        self.is_remote = any(shards.is_remote for shards in prepared)
        fingerprints = [shards.manifest.fingerprint for shards in prepared]
        self.source_fingerprints = fingerprints or [data.name]

        described = repr((fingerprints, self.shares_by_stage[0]))
        if eval_paths_of(data):
            described += " with nothing held out"
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
        if data.fingerprint not in (None, self.fingerprint):
            raise InputError(
                f"The tokens of data={data.name} have changed since the run began: their fingerprint is "
                f"{self.fingerprint}, not data.fingerprint={data.fingerprint}."
            )

    @property
    def epoch_tokens(self) -> int:
        """The tokens of one pass over the training sequences of every source."""
        return sum(source.split.training.size for source in self.sources) * self._seq_len

    @property
    def is_too_large_to_search(self) -> bool:
        """Whether a search for copies of the held-out documents would take too long."""
        limit = _MAX_SEARCHED_REMOTE_TOKENS if self.is_remote else _MAX_SEARCHED_TOKENS
        return sum(source.stream.tokens for source in self.sources) > limit

    @functools.cached_property
    def held_out_copies(self) -> list[list[Span]]:
        """Each source's held-out documents that are trained on elsewhere, and so are not evaluated on."""
        data = self._data
        has_run_begun = data.fingerprint is not None
        if has_run_begun:  # the sample must stay as it was, so the search is repeated only if it found copies then
            should_search = data.has_held_out_copies
        else:
            should_search = bool(data.prepared) and not eval_paths_of(data) and not self.is_too_large_to_search
        if not should_search:
            return [[] for _ in self.sources]
        held_out = [(source.stream, source.split.held_out_spans()) for source in self.sources]
        return copies.held_out_copies(held_out, data.segment_token)

    def check_fills(self, batch_size: int) -> None:
        """Refuses a source that is too small for one batch and its held-out text."""
        refuse(
            f"{name} has {stream.tokens:,} tokens: too few for one batch of train.batch_size={batch_size} "
            f"x train.seq_len={self._seq_len} and the held-out text. Add text, or lower those two."
            for name, stream, split in self.sources
            if split.training.size < batch_size or not (split.held_out.size or eval_paths_of(self._data))
        )

    def samples(self, tokens: int, held_out: bool = True) -> list[list[Tokens]]:
        """Returns evenly spread sequences of each source, with about `tokens` tokens in all.

        A source gets the mean of its shares in the stages. The sequences are the same for any seed, method or topology.
        Unless `held_out`, they come from the whole of each source.
        """
        samples = []
        shares = np.mean(self.shares_by_stage, axis=0).tolist()
        for number, (source, share) in enumerate(zip(self.sources, shares, strict=True)):
            if held_out:
                available = self._unseen(source, self.held_out_copies[number])
            else:
                available = splits.sequences_of(source.stream, self._seq_len, self._data.is_packed)
            wanted = max(1, round(tokens // self._seq_len * (share or _SAMPLE_SHARE_OF_UNUSED)))
            samples.append(available.spread(wanted))
        return samples

    def _unseen(self, source: CorpusSource, copied: Sequence[Span]) -> Sequences:
        """Returns the source's held-out sequences without the `copied` documents, which training also sees."""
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
        """Divides a stream into training and held-out sequences. With data.eval_paths, none is held out."""
        data = self._data
        if eval_paths_of(data):
            whole = splits.sequences_of(stream, self._seq_len, data.is_packed)
            return Split(training=whole, held_out=Sequences(0, whole.at), description="")
        if holds_out_documents(data):
            return splits.by_documents(stream, self._seq_len, data.held_out, data.start_token)
        return splits.by_sequences(stream, self._seq_len, data.held_out, data.is_packed)
