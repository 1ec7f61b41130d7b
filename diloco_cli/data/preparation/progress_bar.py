"""Shows how far the preparation of a source has come."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from diloco_cli import wording
from diloco_cli.data.preparation.preparing import Progress

_CHARACTERS_PER_LINE = 2**28  # without a terminal, a line is printed each time so many have been read


@contextlib.contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[Progress], None]]:
    """Shows a bar on standard error, and gives the function that updates it."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=total_bytes or None)
        lines = 0

        def report(now: Progress) -> None:
            nonlocal lines
            words = f"{wording.count(now.tokens)} tokens"
            if total_bytes:
                words += f", from {wording.size(now.bytes)} of {wording.size(total_bytes)}"
            bar.update(task, completed=now.bytes, description=words)
            if bar.disable and now.characters // _CHARACTERS_PER_LINE > lines:
                lines = now.characters // _CHARACTERS_PER_LINE
                console.print(words)

        yield report
