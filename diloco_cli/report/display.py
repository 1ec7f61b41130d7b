"""A run in the terminal: a live table, or plain lines when the output is not a terminal."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from diloco_cli import wording
from diloco_cli.errors import StorageError, exit_code_of
from diloco_cli.report import sentences
from diloco_cli.report.console import plain_console
from diloco_cli.report.figures import island_figures
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.island_progress import IslandProgress
from diloco_cli.store.history.progress import REWARD_METRICS, Progress

_PLAIN_SECONDS = 5  # between two lines of progress, where there is no live table
_REMINDER_SECONDS = 30  # between two lines about islands that are still starting
_FEW_ISLANDS = 8
_OTHER_LINES = 14  # the terminal's lines beside the islands' rows: the rest of the display, and the latest news
_LEAST_ROWS = 4
_SIGNS_IN_A_GROUP = 8
_STATES = {  # the most worrying first, each with its style and its sign
    "lost": ("red", "x"),
    "straggling": ("magenta", "s"),
    "starting": ("blue", "+"),
    "waiting": ("yellow", "w"),
    "evaluating": ("cyan", "e"),
    "training": ("green", "."),
    "standby": ("dim", "o"),
    "left": ("dim", "-"),
    "done": ("dim", "-"),
}
_Columns = dict[str, tuple[str, Callable[[Any], str]]]  # by figure: its heading, and how a value is shown
_COLUMNS: _Columns = {
    "step": ("step", str),
    "loss": ("loss", sentences.loss),
    "tokens_per_second": ("tokens/s", wording.count),
    "bytes_up": ("sent", wording.size),
    "bytes_down": ("received", wording.size),
}
_WIDE_COLUMNS: _Columns = {
    "step_seconds": ("s/step", "{:.3g}".format),
    "mfu": ("MFU", "{:.0%}".format),
    "memory_bytes": ("memory", wording.size),
    "link_gbps": ("Gbit/s", "{:.2g}".format),
    "round_trip_seconds": ("ping", lambda seconds: f"{1000 * seconds:.0f} ms"),
}
WIDE_CHARACTERS = 120


class Display(contextlib.AbstractContextManager["Display"]):
    """Follows a run's events, and shows them and its progress whenever it is refreshed."""

    def __init__(self, run: RunDirectory, spec: RunSpec) -> None:
        self._follower = RunFollower(run, spec)
        self.timeline = self._follower.timeline
        self.progress = self._follower.progress
        self._console = plain_console()
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_interactive else None
        self._next_line = 0.0
        self._next_reminder = time.monotonic() + _REMINDER_SECONDS

    def __enter__(self) -> "Display":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(StorageError):
            self.refresh()
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def say(self, line: str, between_words: bool = False) -> None:
        """Prints a line. With `between_words`, a long one is broken at spaces while the live table is shown."""
        # A terminal that has been closed refuses output, and the run still has to end cleanly.
        with contextlib.suppress(OSError):
            self._console.print(line, soft_wrap=not (between_words and self._live))

    def conclude(self, signals: Sequence[int]) -> int:
        """Says how the run has ended, and returns the exit code. `signals` are those that the command got."""
        summary = self.timeline.summary()
        self.say(sentences.conclusion(summary))
        return exit_code_of(summary["state"], signals)

    def refresh(self) -> None:
        """Prints the new events, and then the run's progress."""
        progress = self.progress
        for event in self._follower.follow():
            sentence = sentences.describe(event, progress)
            if sentence:
                self.say(sentences.stamped(sentence, event["time"]), between_words=True)
        if self._live:
            with contextlib.suppress(OSError):
                rows = self._console.height - _OTHER_LINES
                self._live.update(render(progress, rows, self._console.width >= WIDE_CHARACTERS), refresh=True)
        elif progress.end:
            return
        elif progress.tokens_per_second:
            self._say_progress_if_due()
        else:
            self._say_reminder_if_due()

    def _say_progress_if_due(self) -> None:
        if time.monotonic() < self._next_line:
            return
        self._next_line = time.monotonic() + _PLAIN_SECONDS
        progress = self.progress
        line = f"{sentences.headway(progress)}; {_rounds(progress)}{_losses(progress)}"
        line += sentences.metrics(_rewards(progress))
        self.say(sentences.stamped(line, progress.now()))

    def _say_reminder_if_due(self) -> None:
        if time.monotonic() < self._next_reminder:
            return
        self._next_reminder = time.monotonic() + _REMINDER_SECONDS
        islands = self.progress.islands
        starting = sum(island.state == "starting" for island in islands.values())
        if starting:
            line = f"{starting} of {len(islands)} islands are still starting, loading or compiling"
            self.say(sentences.stamped(line, self.progress.now()))


def render(progress: Progress, rows: int | None = None, is_wide: bool = False) -> Group:
    """Returns the run's progress bar and its table of islands.

    With more islands than `rows`, each gets one sign, and the table keeps those that need a look.
    """
    headline = Table.grid(padding=(0, 2))
    headline.add_row(ProgressBar(progress.budget, progress.tokens, width=24), sentences.headway(progress))
    states = {name: _state(island) for name, island in progress.islands.items()}
    shown = list(states)
    overview = []
    room = len(states) if rows is None else max(rows, _LEAST_ROWS)
    if len(states) > room:
        overview = _overview(states)
        most_worrying_first = sorted(states, key=lambda name: list(_STATES).index(states[name]))
        shown = most_worrying_first[: room - len(overview)]
    footer = f"{_rounds(progress)}goodput {progress.goodput:.0%}; held-out loss {sentences.loss(progress.eval_loss)}"
    footer += sentences.metrics(progress.eval_metrics)
    islands = _table(progress, {name: states[name] for name in shown}, is_wide)
    return Group("", headline, *overview, islands, Text(footer, "dim"))


def _table(progress: Progress, states: dict[str, str], is_wide: bool) -> Table:
    """Returns the table of these islands. A wide one also has their machines' figures, as far as any are known."""
    figures = {name: island_figures(progress.islands[name])._asdict() for name in states}
    columns = dict(_COLUMNS)
    if is_wide:
        known = {field for row in figures.values() for field, value in row.items() if value is not None}
        columns |= {field: column for field, column in _WIDE_COLUMNS.items() if field in known}
    rewards = _rewards(progress)

    table = Table("island", "state", box=None, pad_edge=False, header_style="dim")
    headings = [heading for heading, _ in columns.values()] + [name.removeprefix("reward_") for name in rewards]
    for heading in headings:
        table.add_column(heading, justify="right", min_width=8)
    for name, state in states.items():
        style, _ = _STATES[state]
        row = figures[name]
        cells = ["-" if row[field] is None else shown(row[field]) for field, (_, shown) in columns.items()]
        cells += [sentences.loss(progress.islands[name].recent_mean(reward)) for reward in rewards]
        table.add_row(name, Text(f"{state:10}", style), *cells)
    return table


def _rounds(progress: Progress) -> str:
    """Returns the figures of the rounds as the start of a line, or "" if there are none yet."""
    if not progress.rounds or progress.kept_share is None:
        return ""
    return f"{progress.rounds} rounds of {progress.islands_per_round:.1f} islands, {progress.kept_share:.0%} kept; "


def _rewards(progress: Progress) -> dict[str, float]:
    """Returns the islands' mean of each reward metric that their recent steps have."""
    means = {}
    for name in REWARD_METRICS:
        by_island = [island.recent_mean(name) for island in progress.islands.values()]
        known = [value for value in by_island if value is not None]
        if known:
            means[name] = statistics.fmean(known)
    return means


def _state(island: IslandProgress) -> str:
    return "straggling" if island.straggling and island.state == "training" else island.state


def _overview(states: dict[str, str]) -> list[Text]:
    """Returns a line with a sign for each island, and a line that explains and counts the signs."""
    signs = Text()
    counts = Counter(states.values())
    for index, state in enumerate(states.values()):
        style, sign = _STATES[state]
        ends_a_group = (index + 1) % _SIGNS_IN_A_GROUP == 0
        signs.append(f"{sign} " if ends_a_group else sign, style)
    legend = (
        Text(f"{sign} {counts[state]} {state}", style) for state, (style, sign) in _STATES.items() if counts[state]
    )
    return [signs, Text("   ").join(legend)]


def _losses(progress: Progress) -> str:
    """Lists the active islands' losses or, if there are many, gives their range."""
    losses = [island.loss for island in progress.islands.values() if island.is_active]
    known = [loss for loss in losses if loss is not None]
    if len(losses) <= _FEW_ISLANDS or not known:
        return f"island losses {' '.join(map(sentences.loss, losses[:_FEW_ISLANDS]))}"
    return f"{len(losses)} islands' losses {sentences.loss(min(known))} to {sentences.loss(max(known))}"
