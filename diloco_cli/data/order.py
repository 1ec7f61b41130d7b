"""The one seeded order of a run's training sequences."""

from collections.abc import Sequence

import grain
import numpy as np

from diloco_cli.data.corpus import Corpus, Tokens


class Order:
    """Endless, with a new shuffle for each pass. Any island can read any position."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self._corpus = corpus
        self._shuffled = grain.MapDataset.range(len(corpus.training)).shuffle(seed).repeat()

    def batch(self, positions: Sequence[int]) -> Tokens:
        picks = np.array([self._shuffled[position] for position in positions])
        return self._corpus.sequences(self._corpus.training[picks])
