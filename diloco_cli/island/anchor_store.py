"""Where an island keeps its anchors: on its devices, or with `train.offload_anchors` in its hosts' memory."""

from collections.abc import Iterable

from diloco_cli.island.fragment_ops import RowGroups
from diloco_cli.spec.hardware import RESIDENT_ANCHORS
from diloco_cli.train.sharding import on_devices, on_host


class AnchorsOnDevices:
    """Holds each fragment's anchor. Indexing gives arrays that a program can take."""

    def __init__(self, anchors: Iterable[RowGroups]) -> None:
        self._kept = list(anchors)

    def __getitem__(self, fragment: int) -> RowGroups:
        return self._kept[fragment]

    def __setitem__(self, fragment: int, anchor: RowGroups) -> None:
        self._kept[fragment] = anchor

    def for_reading(self, fragment: int) -> RowGroups:
        """Returns the anchor wherever it is kept, for the host to read."""
        return self._kept[fragment]

    def expect_after(self, fragment: int) -> None:
        """Notes that the next fragment's anchor will soon be needed."""


class AnchorsOnHosts(AnchorsOnDevices):
    """Holds the anchors in the hosts' memory, and only the latest few on the devices, for the rounds in flight.

    Rounds take the fragments in turn, so each anchor goes to the devices a round ahead, while a step computes.
    """

    def __init__(self, anchors: Iterable[RowGroups]) -> None:
        super().__init__(map(on_host, anchors))
        self._resident: dict[int, RowGroups] = {}  # the anchors that are on the devices, the oldest first

    def __getitem__(self, fragment: int) -> RowGroups:
        if fragment not in self._resident:
            self._make_resident(fragment, on_devices(self._kept[fragment]))
        return self._resident[fragment]

    def __setitem__(self, fragment: int, anchor: RowGroups) -> None:
        self._kept[fragment] = on_host(anchor)
        self._make_resident(fragment, anchor)

    def expect_after(self, fragment: int) -> None:
        next_fragment = (fragment + 1) % len(self._kept)
        self[next_fragment]  # indexing starts the transfer to the devices

    def _make_resident(self, fragment: int, anchor: RowGroups) -> None:
        self._resident[fragment] = anchor
        if len(self._resident) > RESIDENT_ANCHORS:
            oldest = next(iter(self._resident))
            del self._resident[oldest]
