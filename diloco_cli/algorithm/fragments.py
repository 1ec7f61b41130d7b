"""How a model is cut into fragments.

A tensor is a list of rows along its last axis, and every fragment takes a near-equal run of rows from every
tensor. Each run sits in a segment of fixed capacity, with at most one row of padding. So all fragments have
one shape, one compiled program moves any of them, and the cut depends on the model alone.

Segments whose rows are merged alike are stacked into a row group, a [rows, width] matrix. A fragment is its row groups,
one after another, as one flat float32 vector.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from diloco_cli.spec.weights import Weight

BLOCK = 64  # values that share a scale; every row group is a whole number of blocks

Values = NDArray[np.float32]


class FragmentState(NamedTuple):
    """The syncer's side of a fragment, as flat NumPy arrays."""

    values: Any
    momentum: Any  # or the whole state of a plug-in's optimizer, as one vector. None before it has any
    error: Any  # what rounding kept out of earlier updates


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    is_embedding: bool
    role: str = ""  # "experts", "routers" or neither

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True)
class Segment:
    tensor: Tensor
    first_row: int  # within its row group
    capacity: int
    bounds: tuple[int, ...]  # fragment p holds the tensor's rows from bounds[p] up to bounds[p + 1]

    def rows_in(self, fragment: int) -> int:
        return self.bounds[fragment + 1] - self.bounds[fragment]


@dataclass(frozen=True)
class RowGroup:
    offset: int  # in values, within a fragment
    rows: int
    width: int
    is_embedding: bool
    segments: tuple[Segment, ...]

    @property
    def role(self) -> str:
        return self.segments[0].tensor.role

    @property
    def size(self) -> int:
        return self.rows * self.width

    def of(self, values: Values) -> Values:
        """This row group's part of a flat fragment, as a view."""
        return values[self.offset : self.offset + self.size].reshape(self.rows, self.width)


def rows_per_block(width: int, block: int = BLOCK) -> int:
    """The fewest rows that make a whole number of blocks."""
    return block // math.gcd(width, block)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Layout:
    def __init__(self, tensors: Iterable[Tensor], count: int) -> None:
        self.tensors = tuple(sorted(tensors, key=lambda tensor: tensor.name))
        self.count = count
        self.parameters = [0] * count  # of each fragment, without padding
        self.size = 0  # values in any fragment, with padding
        self.groups: list[RowGroup] = []
        for (width, is_embedding, _), alike in itertools.groupby(sorted(self.tensors, key=_kind), key=_kind):
            segments = []
            rows = 0
            for tensor in alike:
                segments.append(Segment(tensor, rows, -(-tensor.rows // count), self._deal_rows(tensor)))
                rows += segments[-1].capacity
            rows = round_up(rows, rows_per_block(width))
            self.groups.append(RowGroup(self.size, rows, width, is_embedding, tuple(segments)))
            self.size += rows * width
        self._segments = {each.tensor.name: (i, each) for i, group in enumerate(self.groups) for each in group.segments}

    @classmethod
    def of(cls, weights: Iterable["Weight"], count: int) -> Self:
        """Of those that are trained."""
        trained = (each for each in weights if not each.is_frozen)
        return cls((Tensor(each.name, each.shape, each.is_embedding, each.role) for each in trained), count)

    def fragment_of(self, round: int) -> int:
        return round % self.count

    def segment_of(self, tensor: Tensor) -> tuple[int, Segment]:
        """With the index of its row group."""
        return self._segments[tensor.name]

    def pieces(self, tensor: Tensor, fragments: Sequence[Values]) -> Iterator[Values]:
        """Views of a tensor's rows, in order, inside whole flat fragments."""
        group, segment = self.segment_of(tensor)
        for index, values in enumerate(fragments):
            yield self.groups[group].of(values)[segment.first_row : segment.first_row + segment.rows_in(index)]

    def by_tensor(self, fragments: Sequence[Values]) -> dict[str, list[Values]]:
        return {tensor.name: list(self.pieces(tensor, fragments)) for tensor in self.tensors}

    def assemble(self, fragments: Sequence[Values]) -> dict[str, Values]:
        return {t.name: np.concatenate(list(self.pieces(t, fragments))).reshape(t.shape) for t in self.tensors}

    def _deal_rows(self, tensor: Tensor) -> tuple[int, ...]:
        """Equal shares, with the rows left over going to the fragments that are lightest so far."""
        share, left_over = divmod(tensor.rows, self.count)
        lightest = set(sorted(range(self.count), key=self.parameters.__getitem__)[:left_over])
        shares = [share + (fragment in lightest) for fragment in range(self.count)]
        for fragment, rows in enumerate(shares):
            self.parameters[fragment] += rows * tensor.width
        return (0, *itertools.accumulate(shares))


def _kind(tensor: Tensor) -> tuple[int, bool, str]:
    return tensor.width, tensor.is_embedding, tensor.role
