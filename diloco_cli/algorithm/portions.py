"""Portions of a fragment: the rows that one shard of the syncer, or one host of an island, is responsible for.

A portion has the same rows of every fragment. They are laid out as a fragment of their own, with one row group for
each span, so that codecs and merges take a portion as they take the whole. Spans begin on a codec's block.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from diloco_cli.algorithm.fragments import Layout, RowGroup, Tensor, rows_per_block

CHECKSUM_MODULUS = 2**32  # the checksums of a fragment's portions add up to its own


class RowSpan(NamedTuple):
    """Rows of one row group."""

    group: int
    start: int
    stop: int


class TensorRows(NamedTuple):
    first: int  # within the tensor
    place: slice  # within a portion's flat values


class Portion:
    def __init__(self, layout: Layout, spans: Iterable[tuple[int, int, int]]) -> None:
        """Spans that touch become one, and rows that the layout does not have are left out."""
        self.layout = layout
        self.size = 0
        self.spans: list[RowSpan] = []
        for group, start, stop in sorted(span for span in spans if 0 <= span[0] < len(layout.groups)):
            if self.spans and self.spans[-1].group == group and self.spans[-1].stop >= start:
                _, start, earlier_stop = self.spans.pop()
                stop = max(stop, earlier_stop)
            if 0 <= start < (stop := min(stop, layout.groups[group].rows)):
                self.spans.append(RowSpan(group, start, stop))
        self.groups: list[RowGroup] = []
        self.origins: list[int] = []  # where each of those groups begins in the whole fragment
        for span in self.spans:
            whole = layout.groups[span.group]
            self.groups.append(dataclasses.replace(whole, offset=self.size, rows=span.stop - span.start))
            self.origins.append(whole.offset + span.start * whole.width)
            self.size += self.groups[-1].size

    @classmethod
    def whole(cls, layout: Layout) -> Self:
        return cls(layout, ((index, 0, group.rows) for index, group in enumerate(layout.groups)))

    def __and__(self, other: "Portion") -> "Portion":
        pairs = ((a, b) for a in self.spans for b in other.spans if a.group == b.group)
        return Portion(self.layout, ((a.group, max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def locate(self, inner: "Portion") -> Iterator[tuple[int, int, int]]:
        """For each span of a portion within this one: the group here that has it, its offset there, and its size."""
        for span, group in zip(inner.spans, inner.groups, strict=True):
            index = next(i for i, each in enumerate(self.spans) if each.group == span.group and each.stop >= span.stop)
            yield index, (span.start - self.spans[index].start) * group.width, group.size

    def places(self, inner: "Portion") -> list[slice]:
        """Where each span of a portion within this one lies in the flat values."""
        starts = ((self.groups[index].offset + offset, size) for index, offset, size in self.locate(inner))
        return [slice(start, start + size) for start, size in starts]

    def rows_of(self, tensor: Tensor, fragment: int) -> Iterator[TensorRows]:
        """The runs of a tensor's rows that this portion of a fragment has, in order."""
        index, segment = self.layout.segment_of(tensor)
        end = segment.first_row + segment.rows_in(fragment)
        for span, group in zip(self.spans, self.groups, strict=True):
            if span.group == index and (start := max(span.start, segment.first_row)) < (stop := min(span.stop, end)):
                at = group.offset + (start - span.start) * group.width
                first = segment.bounds[fragment] + start - segment.first_row
                yield TensorRows(first, slice(at, at + (stop - start) * group.width))


def split(layout: Layout, count: int, block: int) -> list[Portion]:
    """Each takes a near-equal run of every row group, so that all shards have equal work in every round."""
    spans: list[list[RowSpan]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index, group in enumerate(layout.groups):
        unit = rows_per_block(group.width, block)
        share, left_over = divmod(-(-group.rows // unit), count)
        lightest = sorted(range(count), key=sizes.__getitem__)[:left_over]
        start = 0
        for shard in range(count):
            rows = unit * (share + (shard in lightest))
            spans[shard].append(RowSpan(index, start, start := start + rows))
            sizes[shard] += rows * group.width
    return [Portion(layout, each) for each in spans]
