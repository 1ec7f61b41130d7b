"""An island's account of all that it has done to its model, which the syncer puts on the tape."""

import itertools
from collections import deque
from collections.abc import Sequence

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.tasks import Task
from diloco_cli.spec.faults import Corruption

_KEPT_ENTRIES = 8192  # to be sent again on a new connection; a longer silence leaves a gap in the tape
_RUNS_IN_A_MESSAGE = 2**13  # which keeps a `Journal` well within the limit on a header's size


class JournalBuffer:
    """Keeps the newest journal entries, and the lines of the tape that the syncer has yet to store."""

    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._count = 0
        self._unsent = 0
        self._most_runs = 1  # the most runs of consecutive positions that any step has had
        self._entries: deque[m.Entry] = deque(maxlen=_KEPT_ENTRIES)
        self._tape_lines: deque[m.TapeLine] = deque(maxlen=_KEPT_ENTRIES)

    @property
    def here(self) -> m.Origin:
        """The place just after the newest entry."""
        return m.Origin(self._incarnation, self._count)

    def note(self, entry: m.Entry) -> None:
        self._entries.append(entry)
        self._count += 1
        self._unsent = min(self._unsent + 1, len(self._entries))

    def note_step(self, positions: Sequence[int], rate: float, corruption: Corruption | None) -> None:
        runs = _consecutive_runs(positions)
        self._most_runs = max(self._most_runs, len(runs))
        self.note(m.StepTaken(runs, rate, corruption))

    def hold(self, line: m.TapeLine) -> None:
        """Keeps a line of the tape, and forgets the lines that the syncer has stored by now."""
        self._tape_lines.append(line)
        while self._tape_lines and self._tape_lines[0].number < line.stored:
            self._tape_lines.popleft()

    def hand_over_tape(self) -> list[Task]:
        """Returns the held lines of the tape, which the last syncer may have died without storing, and forgets them."""
        lines: list[Task] = [*self._tape_lines]
        self._tape_lines.clear()
        return lines

    def start_over(self) -> None:
        """Marks every kept entry as unsent, since what the last connection carried may never have been recorded."""
        self._unsent = len(self._entries)

    def send(self) -> list[Task]:
        """Returns the messages that carry the unsent entries, and marks those entries as sent."""
        newest_first = tuple(itertools.islice(reversed(self._entries), self._unsent))
        entries = newest_first[::-1]
        self._unsent = 0
        first = self._count - len(entries)
        per_message = max(1, _RUNS_IN_A_MESSAGE // self._most_runs)
        return [
            m.Journal(first + offset, entries[offset : offset + per_message])
            for offset in range(0, len(entries), per_message)
        ]


def _consecutive_runs(positions: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Returns the first position and the length of each run. For example, 4, 5, 6, 9 gives (4, 3) and (9, 1)."""
    starts = [index for index, position in enumerate(positions) if index == 0 or position != positions[index - 1] + 1]
    return tuple((positions[start], stop - start) for start, stop in itertools.pairwise([*starts, len(positions)]))
