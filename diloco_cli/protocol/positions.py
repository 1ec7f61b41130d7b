"""Sets of positions in the run's order of sequences. They are held and sent as spans, so their size costs nothing."""

import bisect
from collections import deque
from collections.abc import Iterable, Iterator

Span = tuple[int, int]  # the first position, and the one after the last
Spans = tuple[Span, ...]


class Positions:
    """A set of integers, which is stored as the edges of its spans."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []  # ascending: where a span begins, where it ends, and so on
        self._size = 0
        self.add(spans)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, position: int) -> bool:
        return bisect.bisect_right(self._edges, position) % 2 == 1

    @property
    def spans(self) -> Spans:
        return _paired(self._edges)

    @property
    def end(self) -> int:
        """The position after the highest, or 0 if there is none."""
        return self._edges[-1] if self._edges else 0

    def add(self, spans: Iterable[Span]) -> None:
        for start, stop in spans:
            self._paint(start, stop, is_inside=True)

    def extract(self, spans: Iterable[Span]) -> Spans:
        """Removes these positions, and returns those of them that were in the set."""
        removed: list[Span] = []
        for start, stop in spans:
            removed += self._paint(start, stop, is_inside=False)
        return tuple(removed)

    def lowest(self, count: int) -> Spans:
        """Returns the lowest `count` positions, or all of them if there are fewer."""
        found = []
        for index in range(0, len(self._edges), 2):
            if count <= 0:
                break
            start, stop = self._edges[index : index + 2]
            found.append((start, min(stop, start + count)))
            count -= stop - start
        return tuple(found)

    def take(self, count: int) -> Spans:
        """Removes and returns the lowest `count` positions."""
        return self.extract(self.lowest(count))

    def _paint(self, start: int, stop: int, is_inside: bool) -> Spans:
        """Puts a span inside or outside the set, and returns the parts of it that were inside before."""
        if start >= stop:
            return ()
        first = bisect.bisect_left(self._edges, start)
        last = bisect.bisect_right(self._edges, stop)
        # An odd number of edges below a place means that the place is inside.
        is_inside_before_start = first % 2 == 1
        is_inside_after_stop = last % 2 == 1

        old_edges = self._edges[first:last]
        if is_inside_before_start:
            old_edges.insert(0, start)
        if is_inside_after_stop:
            old_edges.append(stop)
        were_inside = tuple((low, high) for low, high in _paired(old_edges) if low < high)

        # The span needs an edge wherever it differs from its surroundings.
        new_edges = []
        if is_inside != is_inside_before_start:
            new_edges.append(start)
        if is_inside != is_inside_after_stop:
            new_edges.append(stop)
        self._edges[first:last] = new_edges

        self._size -= size_of(were_inside)
        if is_inside:
            self._size += stop - start
        return were_inside


class RecentSteps:
    """The positions of an island's latest steps, oldest first."""

    def __init__(self, steps: Iterable[tuple[int, Spans]] = ()) -> None:
        self._steps: deque[tuple[int, Spans]] = deque()
        self.size = 0
        for step, spans in steps:
            self.add(step, spans)

    def __iter__(self) -> Iterator[tuple[int, Spans]]:
        return iter(self._steps)

    @property
    def spans(self) -> Spans:
        """The positions of all these steps together."""
        return Positions(span for _, spans in self._steps for span in spans).spans

    def add(self, step: int, spans: Spans) -> None:
        if spans:
            self._steps.append((step, spans))
            self.size += size_of(spans)

    def size_after(self, step: int) -> int:
        """Returns how many of the positions belong to steps after `step`."""
        size = 0
        for number, spans in reversed(self._steps):
            if number <= step:
                break
            size += size_of(spans)
        return size

    def first_of_newest(self, size: int) -> int | None:
        """Returns the earliest step that has any of the newest `size` positions, or None if there is none."""
        first = None
        for number, spans in reversed(self._steps):
            if size <= 0:
                break
            first = number
            size -= size_of(spans)
        return first

    def trim(self, size: int) -> list[tuple[int, Spans]]:
        """Keeps only the newest `size` positions, and returns the others with their steps."""
        trimmed = []
        while self.size > size:
            step, spans = self._steps.popleft()
            rest = Positions(spans)
            dropped = rest.take(self.size - size)
            trimmed.append((step, dropped))
            self.size -= size_of(dropped)
            if rest:
                self._steps.appendleft((step, rest.spans))
        return trimmed


def size_of(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def listed(spans: Iterable[Span]) -> list[int]:
    """Returns every position in the spans, one by one."""
    return [position for start, stop in spans for position in range(start, stop)]


def without(spans: Iterable[Span], others: Iterable[Span]) -> Spans:
    """Returns the positions that are in `spans` but not in `others`."""
    rest = Positions(spans)
    rest.extract(others)
    return rest.spans


def _paired(edges: list[int]) -> Spans:
    return tuple(zip(edges[::2], edges[1::2], strict=True))
