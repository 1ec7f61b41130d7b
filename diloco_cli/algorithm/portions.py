"""Portions of a fragment: the rows that one shard of the syncer, or one host of an island, is responsible for.

A portion has the same rows of every fragment. They are laid out as a fragment of their own, with one row group for
each span, so that codecs and merges take a portion as they take the whole. Spans begin on a codec's block.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from diloco_cli.algorithm.fragments import Layout, RowGroup, Tensor, rows_per_block
from diloco_cli.algorithm.integers import ceil_div

CHECKSUM_MODULUS = 2**32  # modulo this, the checksums of a fragment's portions add up to the fragment's


class RowSpan(NamedTuple):
    """A range of rows in one row group."""

    group: int
    start: int
    stop: int


class TensorRows(NamedTuple):
    """A run of a tensor's rows, and where it lies in a portion."""

    first: int  # the number of its first row within the tensor
    place: slice  # within a portion's flat values


class Portion:
    """A set of rows of a layout, which is the same for every fragment."""

    def __init__(self, layout: Layout, spans: Iterable[tuple[int, int, int]]) -> None:
        """Takes spans as (row group, start, stop), in any order."""
        self.layout = layout
        self.spans = _normalised(layout, spans)
        self.size = 0  # in values
        self.groups: list[RowGroup] = []  # one for each span
        self.origins: list[int] = []  # where each of those groups begins in the whole fragment
        for span in self.spans:
            whole = layout.groups[span.group]
            group = dataclasses.replace(whole, offset=self.size, rows=span.stop - span.start)
            self.groups.append(group)
            self.origins.append(whole.offset + span.start * whole.width)
            self.size += group.size

    @classmethod
    def whole(cls, layout: Layout) -> Self:
        return cls(layout, ((index, 0, group.rows) for index, group in enumerate(layout.groups)))

    def __and__(self, other: "Portion") -> "Portion":
        """Returns the rows that both portions have."""
        overlaps = [
            (ours.group, max(ours.start, theirs.start), min(ours.stop, theirs.stop))
            for ours in self.spans
            for theirs in other.spans
            if ours.group == theirs.group
        ]
        return Portion(self.layout, overlaps)

    def locate(self, inner: "Portion") -> Iterator[tuple[int, int, int]]:
        """Finds each span of a portion that lies within this one.

        Yields the index of the group here that contains the span, the span's offset in that group, and its size. The
        last two count values.
        """
        for span, group in zip(inner.spans, inner.groups, strict=True):
            index = next(
                index for index, outer in enumerate(self.spans) if outer.group == span.group and outer.stop >= span.stop
            )
            offset = (span.start - self.spans[index].start) * group.width
            yield index, offset, group.size

    def places(self, inner: "Portion") -> list[slice]:
        """Returns where each span of a portion within this one lies in this portion's flat values."""
        places = []
        for index, offset, size in self.locate(inner):
            start = self.groups[index].offset + offset
            places.append(slice(start, start + size))
        return places

    def rows_of(self, tensor: Tensor, fragment: int) -> Iterator[TensorRows]:
        """Yields the runs of a tensor's rows that this portion of a fragment has, in order."""
        group_index, segment = self.layout.segment_of(tensor)
        segment_stop = segment.first_row + segment.rows_in(fragment)
        for span, group in zip(self.spans, self.groups, strict=True):
            if span.group != group_index:
                continue
            start = max(span.start, segment.first_row)
            stop = min(span.stop, segment_stop)
            if start < stop:
                first_in_tensor = segment.bounds[fragment] + start - segment.first_row
                offset = group.offset + (start - span.start) * group.width
                yield TensorRows(first_in_tensor, slice(offset, offset + (stop - start) * group.width))


def _normalised(layout: Layout, spans: Iterable[tuple[int, int, int]]) -> list[RowSpan]:
    """Returns the spans in order. Those that touch become one, and rows that the layout does not have are left out."""
    result: list[RowSpan] = []
    for group, start, stop in sorted(spans):
        if not 0 <= group < len(layout.groups):
            continue
        if result and result[-1].group == group and result[-1].stop >= start:
            earlier = result.pop()
            start = earlier.start
            stop = max(stop, earlier.stop)
        stop = min(stop, layout.groups[group].rows)
        if 0 <= start < stop:
            result.append(RowSpan(group, start, stop))
    return result


def split(layout: Layout, count: int, block: int) -> list[Portion]:
    """Splits a layout into `count` portions, at multiples of `block` values.

    Each takes a near-equal run of every row group, so that all shards have equal work in every round.
    """
    spans: list[list[RowSpan]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index, group in enumerate(layout.groups):
        # Rows are dealt in units of whole blocks. The units left over go to the shards that are lightest so far.
        unit_rows = rows_per_block(group.width, block)
        share, left_over = divmod(ceil_div(group.rows, unit_rows), count)
        lightest = sorted(range(count), key=lambda shard: sizes[shard])[:left_over]
        start = 0
        for shard in range(count):
            units = share + 1 if shard in lightest else share
            rows = units * unit_rows
            spans[shard].append(RowSpan(index, start, start + rows))
            sizes[shard] += rows * group.width
            start += rows
    return [Portion(layout, shard_spans) for shard_spans in spans]
