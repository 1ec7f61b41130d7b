"""An island's account of data: what it may train on, what it has just trained on, and what the global model has."""

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.positions import Positions, RecentSteps, Spans, size_of


class DataCursor:
    def __init__(self) -> None:
        self.leased = Positions()
        self.unmerged = RecentSteps()
        self.done = Positions()  # by any island. It is kept for a syncer that starts from an older checkpoint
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
        return self.is_last and not self.leased

    def steps_left(self, batch_size: int) -> int:
        whole, rest = divmod(len(self.leased), batch_size)
        return whole + 1 if rest and self.is_last else whole

    def is_next(self, message: m.Lease | m.Recall) -> bool:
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
        """Returns the next batch, or nothing if it is not known yet."""
        spans = self.leased.lowest(batch_size)
        missing = batch_size - size_of(spans)
        if not missing:
            return spans
        if not spans or self._padding_from is None:
            return ()
        return *spans, (self._padding_from, self._padding_from + missing)

    def take(self, batch_size: int) -> Spans:
        batch = self.peek(batch_size)
        self.leased.extract(batch)
        return batch
