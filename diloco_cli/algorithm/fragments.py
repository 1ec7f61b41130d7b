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

from diloco_cli.algorithm.integers import ceil_div, round_up

if TYPE_CHECKING:
    from diloco_cli.spec.weights import Weight

BLOCK = 64  # values that share a scale; every row group is a whole number of blocks

Values = NDArray[np.float32]


class FragmentState(NamedTuple):
    """The syncer's side of a fragment, as flat NumPy arrays."""

    values: Any
    momentum: Any  # for a plug-in's optimizer, its whole state as one vector, or None until it has one
    error: Any  # what rounding kept out of earlier updates


@dataclass(frozen=True)
class Tensor:
    """One of the model's trained arrays, seen as rows along its last axis."""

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
    """The place in every fragment that holds rows of one tensor."""

    tensor: Tensor
    first_row: int  # within its row group
    capacity: int  # in rows
    bounds: tuple[int, ...]  # fragment p holds the tensor's rows from bounds[p] up to bounds[p + 1]

    def rows_in(self, fragment: int) -> int:
        """Returns how many of the tensor's rows that fragment holds."""
        return self.bounds[fragment + 1] - self.bounds[fragment]


@dataclass(frozen=True)
class RowGroup:
    """The segments of a fragment that have one width and are merged alike, stacked into a matrix."""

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
        """Returns this row group's part of a flat fragment, as a [rows, width] view."""
        return values[self.offset : self.offset + self.size].reshape(self.rows, self.width)


def rows_per_block(width: int, block: int = BLOCK) -> int:
    """Returns the fewest rows of this width that make a whole number of blocks."""
    return block // math.gcd(width, block)


class Layout:
    """Says where each row of each tensor lies, when a model is cut into `count` fragments."""

    def __init__(self, tensors: Iterable[Tensor], count: int) -> None:
        self.tensors = tuple(sorted(tensors, key=lambda tensor: tensor.name))
        self.count = count
        self.parameters = [0] * count  # how many each fragment has, without padding
        self.size = 0  # the values in any fragment, with padding
        self.groups: list[RowGroup] = []
        self._segments: dict[str, tuple[int, Segment]] = {}  # by tensor, with the index of the row group
        for (width, is_embedding, _), alike in itertools.groupby(sorted(self.tensors, key=_kind), key=_kind):
            self._add_group(alike, width, is_embedding)

    def _add_group(self, tensors: Iterable[Tensor], width: int, is_embedding: bool) -> None:
        """Appends a row group that has a segment for each of the tensors, padded to whole blocks."""
        segments = []
        rows = 0
        for tensor in tensors:
            capacity = ceil_div(tensor.rows, self.count)
            segment = Segment(tensor, first_row=rows, capacity=capacity, bounds=self._deal_rows(tensor))
            segments.append(segment)
            self._segments[tensor.name] = len(self.groups), segment
            rows += capacity
        rows = round_up(rows, rows_per_block(width))
        self.groups.append(RowGroup(self.size, rows, width, is_embedding, tuple(segments)))
        self.size += rows * width

    @classmethod
    def of(cls, weights: Iterable["Weight"], count: int) -> Self:
        """Returns the layout of those weights that are trained."""
        trained = [weight for weight in weights if not weight.is_frozen]
        tensors = [Tensor(weight.name, weight.shape, weight.is_embedding, weight.role) for weight in trained]
        return cls(tensors, count)

    def fragment_of(self, round: int) -> int:
        return round % self.count

    def segment_of(self, tensor: Tensor) -> tuple[int, Segment]:
        """Returns the index of a tensor's row group, and the tensor's segment in it."""
        return self._segments[tensor.name]

    def pieces(self, tensor: Tensor, fragments: Sequence[Values]) -> Iterator[Values]:
        """Yields a view of the tensor's rows in each of the whole flat fragments, in order."""
        group_index, segment = self.segment_of(tensor)
        for fragment, values in enumerate(fragments):
            rows = self.groups[group_index].of(values)
            yield rows[segment.first_row : segment.first_row + segment.rows_in(fragment)]

    def by_tensor(self, fragments: Sequence[Values]) -> dict[str, list[Values]]:
        """Returns the `pieces` of every tensor, by its name."""
        return {tensor.name: list(self.pieces(tensor, fragments)) for tensor in self.tensors}

    def assemble(self, fragments: Sequence[Values]) -> dict[str, Values]:
        """Returns every tensor as a new array of its own shape, by its name."""
        tensors = {}
        for tensor in self.tensors:
            pieces = list(self.pieces(tensor, fragments))
            tensors[tensor.name] = np.concatenate(pieces).reshape(tensor.shape)
        return tensors

    def _deal_rows(self, tensor: Tensor) -> tuple[int, ...]:
        """Shares out a tensor's rows among the fragments, counts them in `parameters`, and returns their bounds.

        The shares are equal, and the rows left over go to the fragments that are lightest so far.
        """
        share, left_over = divmod(tensor.rows, self.count)
        lightest_first = sorted(range(self.count), key=lambda fragment: self.parameters[fragment])
        shares = [share] * self.count
        for fragment in lightest_first[:left_over]:
            shares[fragment] += 1
        for fragment, rows in enumerate(shares):
            self.parameters[fragment] += rows * tensor.width
        return (0, *itertools.accumulate(shares))


def _kind(tensor: Tensor) -> tuple[int, bool, str]:
    """Returns what tensors must have in common to share a row group."""
    return tensor.width, tensor.is_embedding, tensor.role
