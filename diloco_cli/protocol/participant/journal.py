"""An island's account of all that it has done to its model, which the syncer puts on the tape."""

import itertools
from collections import deque
from collections.abc import Sequence

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.tasks import Task
from diloco_cli.spec.faults import Corruption

_KEPT_ENTRIES = 8192  # to be sent again on a new connection; a longer silence leaves a gap in the tape
_RUNS_IN_A_MESSAGE = 2**13  # which keeps it well within the limit on a header


class JournalBuffer:
    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._count = 0
        self._unsent = 0
        self._most_runs = 1  # in any step
        self._entries: deque[m.Entry] = deque(maxlen=_KEPT_ENTRIES)
        self._tape_lines: deque[m.TapeLine] = deque(maxlen=_KEPT_ENTRIES)

    @property
    def here(self) -> m.Origin:
        return m.Origin(self._incarnation, self._count)

    def note(self, entry: m.Entry) -> None:
        self._entries.append(entry)
        self._count += 1
        self._unsent = min(self._unsent + 1, len(self._entries))

    def note_step(self, positions: Sequence[int], rate: float, corruption: Corruption | None) -> None:
        runs = [list(run) for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
        self._most_runs = max(self._most_runs, len(runs))
        self.note(m.StepTaken(tuple((run[0][1], len(run)) for run in runs), rate, corruption))

    def hold(self, line: m.TapeLine) -> None:
        self._tape_lines.append(line)
        while self._tape_lines and self._tape_lines[0].number < line.stored:
            self._tape_lines.popleft()

    def hand_over_tape(self) -> list[Task]:
        """What the last syncer may have died with."""
        lines: list[Task] = [*self._tape_lines]
        self._tape_lines.clear()
        return lines

    def start_over(self) -> None:
        """What the last connection carried may never have been recorded."""
        self._unsent = len(self._entries)

    def send(self) -> list[Task]:
        news = tuple(itertools.islice(reversed(self._entries), self._unsent))[::-1]
        self._unsent = 0
        first = self._count - len(news)
        size = max(1, _RUNS_IN_A_MESSAGE // self._most_runs)
        return [m.Journal(first + at, news[at : at + size]) for at in range(0, len(news), size)]
