"""The one seeded order of a run's training sequences, and reading ahead in it."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol, Self

import grain
import numpy as np

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.mixtures import Mixtures
from diloco_cli.data.splits import Tokens
from diloco_cli.errors import OutageError
from diloco_cli.protocol.positions import Positions
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.files.polling import retrying

_REMOTE_READERS = 32


class Example(NamedTuple):
    tokens: Tokens
    source: str
    passes: int  # how many passes over that source were finished before this row


class Order(Protocol):
    """Gives the sequences at any positions of a run's order."""

    readers: int  # how many threads should share the rows of a batch

    def rows(self, positions: Sequence[int]) -> list[Example]: ...

    def expect(self, leased: Positions) -> None:
        """Takes note of all the positions that the island may soon ask for."""


class DataOrder:
    """An endless order of sequences, with a new shuffle for each pass over each source.

    Any island can read any position.
    """

    def __init__(self, corpus: Corpus, spec: RunSpec) -> None:
        # Reads from a disk hold the GIL for most of their time, so more threads would only get in each other's way.
        self.readers = _REMOTE_READERS if corpus.is_remote else 1
        self._sources = corpus.sources
        self._mixtures = Mixtures(spec, corpus.shares_by_stage)
        self._shuffled = [
            grain.MapDataset.range(source.split.training.size).shuffle((spec.seed + shuffle) % 2**32).repeat()
            for source, shuffle in zip(corpus.sources, self._mixtures.shuffles, strict=True)
        ]

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        return cls(Corpus(spec.data, spec.train.seq_len), spec)

    def rows(self, positions: Sequence[int]) -> list[Example]:
        return [self._example(*self._mixtures.pick(position)) for position in positions]

    def expect(self, leased: Positions) -> None:
        """Does nothing, since one batch is far enough ahead to read from a store."""

    def _example(self, source: int, number: int) -> Example:
        name, _, split = self._sources[source]
        return Example(split.training.at(self._shuffled[source][number]), name, number // split.training.size)


class BatchReader:
    """Reads the next batch while the devices work on this one."""

    def __init__(self, order: Order, outage_seconds: float = 0) -> None:
        self._outage_seconds = outage_seconds
        self._order = order
        self._threads = ThreadPoolExecutor(order.readers, "data")
        self._positions_ahead: list[int] = []
        self._reads_ahead: list[Future[list[Example]]] = []
        self._repeating: set[str] = set()
        self.newly_repeating: list[str] = []  # the sources that began to repeat in the last batch

    def batch(self, positions: list[int]) -> Tokens:
        """Returns the sequences at these positions.

        It waits for a store that is out of order, since a restart would only lose the island's state.
        """
        rows = retrying(lambda: self._rows(positions), self._outage_seconds, OutageError)
        self.newly_repeating = sorted({row.source for row in rows if row.passes} - self._repeating)
        self._repeating.update(self.newly_repeating)
        return np.stack([row.tokens for row in rows])

    def _rows(self, positions: list[int]) -> list[Example]:
        self.read_ahead(positions)
        reads = self._reads_ahead
        self._positions_ahead = []
        self._reads_ahead = []
        return [row for read in reads for row in read.result()]

    def read_ahead(self, positions: list[int]) -> None:
        """Starts to read these positions on the reader threads, unless they are being read already."""
        if not positions or positions == self._positions_ahead:
            return
        per_reader = math.ceil(len(positions) / self._order.readers)
        portions = (positions[start : start + per_reader] for start in range(0, len(positions), per_reader))
        self._reads_ahead = [self._threads.submit(self._order.rows, portion) for portion in portions]
        self._positions_ahead = positions
