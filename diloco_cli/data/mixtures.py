"""Which source each position of a run's order is taken from, as the weights change from stage to stage.

Each source is read through without a gap: a stage takes it up where the stage before left it.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from diloco_cli.spec.data import stages_of
from diloco_cli.spec.recorded import DataStart
from diloco_cli.spec.run import RunSpec


class Pick(NamedTuple):
    source: int
    number: int  # of the sequences that were taken from that source before


class _Mixture:
    """Interleaves the sources evenly at their shares, from the position `start` on."""

    def __init__(self, start: int, shares: Sequence[float], taken: Sequence[int]) -> None:
        self.start = start
        self._taken = taken
        self._used = [source for source, share in enumerate(shares) if share]
        self._picks = _interleaved([shares[source] for source in self._used]) if len(self._used) > 1 else None

    def pick(self, position: int) -> Pick:
        offset = position - self.start
        if self._picks is None:
            index = 0
            number = offset
        else:
            index, number = self._picks[offset]
        source = self._used[index]
        return Pick(source, self._taken[source] + number)

    def taken_before(self, position: int) -> list[int]:
        """Returns how many sequences each source has given before a position, which its next pick says."""
        next_numbers: dict[int, int] = {}
        picks = map(self.pick, itertools.count(position))
        while len(next_numbers) < len(self._used):
            source, number = next(picks)
            next_numbers.setdefault(source, number)
        return [next_numbers.get(source, taken) for source, taken in enumerate(self._taken)]


class Mixtures:
    """The mixtures of all of a run's stages. `shares` has the sources' shares at the start and in each later stage."""

    def __init__(self, spec: RunSpec, shares: Sequence[Sequence[float]]) -> None:
        first_shares, *later_shares = shares
        sources = range(len(first_shares))
        start = spec.data.start or DataStart(position=0, sequences=0, taken=(0,) * len(sources), shuffles=(*sources,))
        self.shuffles = start.shuffles
        self._start = start
        self._mixtures = [_Mixture(start.position, first_shares, start.taken)]
        for stage, stage_shares in zip(stages_of(spec.data), later_shares, strict=True):
            position = self.position_after(round(stage.at_share * spec.budget / spec.train.seq_len))
            self._mixtures.append(_Mixture(position, stage_shares, self._mixtures[-1].taken_before(position)))

    def position_after(self, sequences: int) -> int:
        """Returns the position that the run is at once it has used so many sequences of its budget."""
        return self._start.position + max(0, sequences - self._start.sequences)

    def pick(self, position: int) -> Pick:
        return self._mixture_at(position).pick(position)

    def taken_before(self, position: int) -> list[int]:
        """Returns how many sequences each source has given before this position."""
        return self._mixture_at(position).taken_before(position)

    def _mixture_at(self, position: int) -> _Mixture:
        return self._mixtures[bisect.bisect_right(self._mixtures, position, key=lambda mixture: mixture.start) - 1]


def _interleaved(shares: Sequence[float]) -> Any:
    """Returns an endless list of pairs: the index of a share, and how often that has come before."""
    import grain  # slow to import, and a launcher needs it for nothing else

    endless = [grain.MapDataset.source([index]).repeat() for index in range(len(shares))]
    return grain.MapDataset.mix(
        [indexes.map_with_index(lambda number, index: (index, number)) for indexes in endless], shares
    )
