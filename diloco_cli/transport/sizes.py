"""The sizes of payloads, and the bounds on queues that follow from them."""

from dataclasses import dataclass
from typing import Self

from diloco_cli.algorithm.fragments import FragmentState
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import Message
from diloco_cli.protocol.settings import PayloadBounds

# A payload up to this size always goes on the control stream, and holds that up no longer than a large message does.
ALWAYS_INLINE_BYTES = 2**12
MAX_INLINE_BYTES = 2**19  # a payload up to this size may go there too, while the link is quick
HEADER_WEIGHT = 512  # roughly the memory that a queued message takes beside its payload
_PART_BYTES = 256 * 2**20  # of one part of a checkpoint. Each Orbax save has a fixed cost, so small fragments share one
_COPY_BATCH_BYTES = 4 * 2**20
_LEAST_BACKLOG_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Sizes:
    """The bytes in each kind of payload, for one portion of the fragments."""

    fragments: int  # how many the model has
    contribution: int
    update: int
    exact: int  # of an exact copy

    @classmethod
    def of(cls, payloads: Payloads) -> Self:
        fragments = payloads.portion.layout.count
        return cls(fragments, payloads.contribution.size, payloads.update.size, payloads.exact.size)

    @property
    def encoded(self) -> int:
        """The larger of a round's two payloads, which is what a link has to be sized for."""
        return max(self.contribution, self.update)

    def payload(self, message: Message) -> int:
        """Returns the bytes of the payload that belongs to a message, judging by its header."""
        return m.by_payload_kind(message, self.contribution, self.update, self.exact) if m.has_payload(message) else 0

    def is_bulky(self, message: Message) -> bool:
        """Returns whether a message's payload would hold the control stream up on a slow link."""
        return self.payload(message) > ALWAYS_INLINE_BYTES

    def lacks_payload(self, message: Message) -> bool:
        """Returns whether a message is only the header of a payload, which travels on the data streams."""
        return isinstance(message, m.WithPayload) and len(message.payload) < self.payload(message)

    def weight(self, message: Message) -> int:
        """Returns the bytes that a message counts for in a bounded queue."""
        return HEADER_WEIGHT + self.payload(message)

    @property
    def copies_in_transit(self) -> int:
        """How many exact copies may be on their way over a link.

        Two keep a link busy. Small ones go in larger batches, since each batch waits for a step boundary.
        """
        return max(2, _COPY_BATCH_BYTES // self.exact)

    @property
    def bounds(self) -> PayloadBounds:
        saved_bytes = len(FragmentState._fields) * self.exact  # of one fragment, with the outer optimizer's state
        return PayloadBounds(
            update_share=self.update / self.exact,
            copies_in_transit=self.copies_in_transit,
            fragments_per_part=max(1, _PART_BYTES // saved_bytes),
        )

    @property
    def backlog(self) -> int:
        """The most bytes in a queue: a cycle of updates behind the copies in transit, and more for small models."""
        return _LEAST_BACKLOG_BYTES + (self.fragments + 2) * self.encoded + 4 * self.exact
