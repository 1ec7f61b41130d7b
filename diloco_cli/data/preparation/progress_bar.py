"""Shows how far the preparation of a source has come."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from diloco_cli import wording
from diloco_cli.data.preparation.preparing import PreparationProgress
from diloco_cli.data.sources import TextSource

_CHARACTERS_PER_LINE = 2**28  # without a terminal, a line is printed each time so many have been read


@contextlib.contextmanager
def progress_bar(source: TextSource) -> Iterator[Callable[[PreparationProgress], None]]:
    """Shows a bar on standard error, and gives the function that updates it.

    Within a file the bar goes by characters, so a compressed file seems to end early.
    """
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    sizes = [part.size for part in source.parts]
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=sum(sizes) or None)
        last = PreparationProgress(0, 0, 0)
        before_part = last  # the last report before the current part began

        def report(now: PreparationProgress) -> None:
            nonlocal last, before_part
            if now.part != last.part:
                before_part = last
            done_in_part = min(sizes[now.part], now.characters - before_part.characters)
            done = sum(sizes[: now.part]) + done_in_part
            words = f"{wording.count(now.tokens)} tokens, file {now.part + 1:,} of {len(sizes):,}"
            bar.update(task, completed=done, description=words)
            is_line_due = now.characters // _CHARACTERS_PER_LINE > last.characters // _CHARACTERS_PER_LINE
            if bar.disable and is_line_due:
                console.print(words)
            last = now

        yield report
