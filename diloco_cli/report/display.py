"""A run in the terminal: a live table, or plain lines when the output is not a terminal."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from diloco_cli import wording
from diloco_cli.errors import exit_code_of
from diloco_cli.report import sentences
from diloco_cli.report.console import plain_console
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.progress import IslandProgress, Progress

_PLAIN_SECONDS = 5
_REMINDER_SECONDS = 30
_FEW_ISLANDS = 8
_OTHER_LINES = 14  # of the display, and for the latest news above it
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


class Display(contextlib.AbstractContextManager["Display"]):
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
        self.refresh()
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def say(self, line: str, between_words: bool = False) -> None:
        # A terminal that has been closed refuses output, and the run still has to end cleanly.
        with contextlib.suppress(OSError):
            self._console.print(line, soft_wrap=not (between_words and self._live))

    def conclude(self, signals: Sequence[int]) -> int:
        """Says how the run has ended, and returns the exit code. `signals` are those that the command got."""
        summary = self.timeline.summary()
        self.say(sentences.conclusion(summary))
        return exit_code_of(summary["state"], signals)

    def refresh(self) -> None:
        progress = self.progress
        for event in self._follower.follow():
            sentence = sentences.describe(event, progress)
            if sentence:
                self.say(sentences.stamped(sentence, event["time"]), between_words=True)
        if self._live:
            with contextlib.suppress(OSError):
                self._live.update(render(progress, self._console.height - _OTHER_LINES), refresh=True)
        elif progress.tokens_per_second and not progress.end and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _PLAIN_SECONDS
            self.say(
                sentences.stamped(
                    f"{sentences.headway(progress)}; {_rounds(progress)}{_losses(progress)}", progress.now()
                )
            )
        elif not (progress.tokens_per_second or progress.end) and time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_SECONDS
            starting = sum(island.state == "starting" for island in progress.islands.values())
            if starting:
                waiting = f"{starting} of {len(progress.islands)} islands are still starting, loading or compiling"
                self.say(sentences.stamped(waiting, progress.now()))


def render(progress: Progress, rows: int | None = None) -> Group:
    """With more islands than `rows`, each gets one sign, and the table keeps those that need a look."""
    headline = Table.grid(padding=(0, 2))
    headline.add_row(ProgressBar(progress.budget, progress.tokens, width=24), sentences.headway(progress))
    states = {name: _state(island) for name, island in progress.islands.items()}
    shown = list(states)
    overview = []
    if rows is not None and len(states) > (rows := max(rows, 4)):
        shown = sorted(states, key=lambda name: list(_STATES).index(states[name]))[: rows - 2]
        overview = _overview(states)
    islands = Table("island", "state", box=None, pad_edge=False, header_style="dim")
    for column in ("step", "loss", "tokens/s", "sent", "received"):
        islands.add_column(column, justify="right", min_width=8)
    for name in shown:
        island = progress.islands[name]
        islands.add_row(
            name,
            Text(f"{states[name]:10}", _STATES[states[name]][0]),
            str(island.step),
            sentences.loss(island.loss),
            wording.count(island.tokens_per_second),
            wording.size(island.bytes_up),
            wording.size(island.bytes_down),
        )
    footer = f"{_rounds(progress)}goodput {progress.goodput:.0%}; held-out loss {sentences.loss(progress.eval_loss)}"
    return Group("", headline, *overview, islands, Text(footer, "dim"))


def _rounds(progress: Progress) -> str:
    if not progress.rounds or progress.kept_share is None:
        return ""
    return f"{progress.rounds} rounds of {progress.islands_per_round:.1f} islands, {progress.kept_share:.0%} kept; "


def _state(island: IslandProgress) -> str:
    return "straggling" if island.straggling and island.state == "training" else island.state


def _overview(states: dict[str, str]) -> list[Text]:
    signs = Text()
    counts = Counter(states.values())
    for index, state in enumerate(states.values()):
        signs.append(_STATES[state][1] + " " * (index % 8 == 7), _STATES[state][0])
    legend = (
        Text(f"{sign} {counts[state]} {state}", style) for state, (style, sign) in _STATES.items() if counts[state]
    )
    return [signs, Text("   ").join(legend)]


def _losses(progress: Progress) -> str:
    losses = [island.loss for island in progress.islands.values() if island.is_active]
    if len(losses) <= _FEW_ISLANDS or not (known := [each for each in losses if each is not None]):
        return f"island losses {' '.join(map(sentences.loss, losses[:_FEW_ISLANDS]))}"
    return f"{len(losses)} islands' losses {sentences.loss(min(known))} to {sentences.loss(max(known))}"
