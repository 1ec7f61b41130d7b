"""Shows how far the preparation of a source has come."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from diloco_cli import wording
from diloco_cli.data.preparation.preparing import PreparationProgress
from diloco_cli.data.sources import TextSource

_PLAIN_CHARACTERS = 2**28  # between two lines, off a terminal


@contextlib.contextmanager
def progress_bar(source: TextSource) -> Iterator[Callable[[PreparationProgress], None]]:
    """On standard error. Within a file it goes by characters, so a compressed one seems to end early."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    sizes = [p.size for p in source.parts]
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=sum(sizes) or None)
        last = entered = PreparationProgress(0, 0, 0)

        def report(now: PreparationProgress) -> None:
            nonlocal last, entered
            entered = last if now.part != last.part else entered
            done = sum(sizes[: now.part]) + min(sizes[now.part], now.characters - entered.characters)
            words = f"{wording.count(now.tokens)} tokens, file {now.part + 1:,} of {len(sizes):,}"
            bar.update(task, completed=done, description=words)
            if bar.disable and now.characters // _PLAIN_CHARACTERS > last.characters // _PLAIN_CHARACTERS:
                console.print(words)
            last = now

        yield report
