"""An island's account of data: what it may train on, what it has just trained on, and what the global model has."""

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.positions import Positions, RecentSteps, Spans, size_of


class DataCursor:
    """Hands out the leased sequences in batches, lowest positions first."""

    def __init__(self) -> None:
        self.leased = Positions()
        self.unmerged = RecentSteps()
        # What any island has finished. It is kept for a syncer that starts from an older checkpoint.
        self.done = Positions()
        self.forget_connection()

    def forget_connection(self) -> None:
        self._serial = 0
        self._padding_from: int | None = None

    @property
    def is_last(self) -> bool:
        """Whether the syncer has said that it has no more data to lease."""
        return self._padding_from is not None

    @property
    def is_dry(self) -> bool:
        """Whether the island has used all of its data, and the syncer has no more to lease."""
        return self.is_last and not self.leased

    def steps_left(self, batch_size: int) -> int:
        """Returns how many steps the leased data is enough for. A partial batch counts only at the end of the data."""
        whole_batches, left_over = divmod(len(self.leased), batch_size)
        return whole_batches + 1 if left_over and self.is_last else whole_batches

    def is_next(self, message: m.Lease | m.Recall) -> bool:
        """Returns whether this lease or recall is the next in order, rather than a repeat or one after a gap."""
        return message.serial == self._serial + 1

    def extend(self, lease: m.Lease) -> None:
        self._serial = lease.serial
        self.leased.add(lease.spans)
        self._padding_from = lease.padding_from

    def give_back(self, recall: m.Recall) -> m.Returned:
        self._serial = recall.serial
        self.leased.extract(recall.spans)
        return m.Returned(recall.serial)

    def peek(self, batch_size: int) -> Spans:
        """Returns the next batch without taking it, or nothing if it is not known yet. A last batch is padded."""
        spans = self.leased.lowest(batch_size)
        missing = batch_size - size_of(spans)
        if not missing:
            return spans
        if not spans or self._padding_from is None:
            return ()
        padding = (self._padding_from, self._padding_from + missing)
        return *spans, padding

    def take(self, batch_size: int) -> Spans:
        batch = self.peek(batch_size)
        self.leased.extract(batch)
        return batch
