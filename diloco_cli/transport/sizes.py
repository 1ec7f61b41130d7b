"""The sizes of payloads, and the bounds on queues that follow from them."""

from dataclasses import dataclass
from typing import Self

from diloco_cli.algorithm.fragments import FragmentState
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import Message
from diloco_cli.protocol.settings import PayloadBounds

MAX_INLINE_BYTES = 2**12  # such a payload holds the stream up no longer than a large control message does
HEADER_WEIGHT = 512  # roughly the memory that a queued message takes beside its payload
_PART_BYTES = 256 * 2**20  # each Orbax save has a fixed cost, so small fragments share one


@dataclass(frozen=True)
class Sizes:
    """Of the payloads of one portion of the fragments."""

    fragments: int
    contribution: int  # bytes
    update: int
    exact: int  # of a copy

    @classmethod
    def of(cls, payloads: Payloads) -> Self:
        return cls(payloads.portion.layout.count, *(each.size for each in payloads))

    @property
    def encoded(self) -> int:
        """The larger of a round's two payloads, which is what a link has to be sized for."""
        return max(self.contribution, self.update)

    def payload(self, message: Message) -> int:
        return m.by_payload_kind(message, self.contribution, self.update, self.exact) if m.has_payload(message) else 0

    def is_striped(self, message: Message) -> bool:
        return self.payload(message) > MAX_INLINE_BYTES

    def weight(self, message: Message) -> int:
        return HEADER_WEIGHT + self.payload(message)

    @property
    def copies_in_transit(self) -> int:
        """Two keep a link busy. Small ones go in larger batches, since each batch waits for a step boundary."""
        return max(2, 4 * 2**20 // self.exact)

    @property
    def bounds(self) -> PayloadBounds:
        per_part = max(1, _PART_BYTES // (len(FragmentState._fields) * self.exact))
        return PayloadBounds(self.update / self.exact, self.copies_in_transit, per_part)

    @property
    def backlog(self) -> int:
        """The bound on a queue: a cycle of updates behind the copies in transit, and more for small models."""
        return 16 * 2**20 + (self.fragments + 2) * self.encoded + 4 * self.exact
