"""Which messages of one connection may be delivered before an earlier one whose payload is still on its way."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from diloco_cli.protocol import messages as m

M = TypeVar("M", bound=m.Message)


def may_overtake(later: m.Message, earlier: m.Message) -> bool:
    """Returns whether `later` may be delivered while `earlier` still waits.

    Control messages pass every payload, and the payloads of rounds pass exact copies. All else keeps its order.
    """
    match later, earlier:
        case m.Update() | m.Contribution(), m.Copy():
            # A message that builds on the copied revision has to wait for the copy.
            return later.base is None or later.base != earlier.revision
        case m.Start() | m.Reload() | m.Update() | m.Contribution() | m.Copy(), _:
            return False  # `Start` waits too, because it says that the island's anchors are current
        case _:
            return isinstance(earlier, m.WithPayload)


class DeliveryQueue(Generic[M]):
    """Holds each message back until its payload is whole, and it may overtake all that still wait before it."""

    def __init__(self) -> None:
        self._waiting: list[M] = []

    def __iter__(self) -> Iterator[M]:
        return iter(self._waiting)

    def add(self, message: M) -> None:
        self._waiting.append(message)

    def release(self, is_whole: Callable[[M], bool]) -> list[M]:
        """Removes and returns the messages that can be delivered now, in their order."""
        ready = list[M]()
        candidates = self._waiting
        self._waiting = []
        for message in candidates:
            if is_whole(message) and all(may_overtake(message, earlier) for earlier in self._waiting):
                ready.append(message)
            else:
                self._waiting.append(message)
        return ready
