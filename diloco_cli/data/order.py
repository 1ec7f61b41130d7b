"""The one seeded order of a run's training sequences, and reading ahead in it."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import grain
import numpy as np

from diloco_cli.data.corpus import Corpus, CorpusSource
from diloco_cli.data.splits import Tokens
from diloco_cli.errors import OutageError
from diloco_cli.store.files.polling import retrying

_REMOTE_READERS = 32


class Example(NamedTuple):
    tokens: Tokens
    source: str
    passes: int  # how many passes over that source were finished before this row


class DataOrder:
    """An endless order of sequences, with a new shuffle for each pass over each source.

    Any island can read any position.
    """

    def __init__(self, corpus: Corpus, seed: int) -> None:
        endless = [
            grain.MapDataset.range(source.split.training.size)
            .shuffle((seed + number) % 2**32)
            .repeat()
            .map_with_index(functools.partial(_example_at, source))
            for number, source in enumerate(corpus.sources)
        ]
        self._rows = grain.MapDataset.mix(endless, corpus.shares) if len(endless) > 1 else endless[0]

    def rows(self, positions: Sequence[int]) -> list[Example]:
        return [self._rows[position] for position in positions]


class BatchReader:
    """Reads the next batch while the devices work on this one."""

    def __init__(self, order: DataOrder, is_remote: bool, outage_seconds: float = 0) -> None:
        self._outage_seconds = outage_seconds
        self._order = order
        # Reads from a disk hold the GIL for most of their time, so more threads would only get in each other's way.
        self._readers = _REMOTE_READERS if is_remote else 1
        self._threads = ThreadPoolExecutor(self._readers, "data")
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
        per_reader = math.ceil(len(positions) / self._readers)
        portions = (positions[start : start + per_reader] for start in range(0, len(positions), per_reader))
        self._reads_ahead = [self._threads.submit(self._order.rows, portion) for portion in portions]
        self._positions_ahead = positions


def _example_at(source: CorpusSource, position: int, number: int) -> Example:
    """Returns the source's training sequence `number`, which the shuffle has put at `position` among its rows."""
    training = source.split.training
    return Example(training.at(number), source.name, position // training.size)
