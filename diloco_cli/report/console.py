"""The console and the style of table that every command prints with."""

import os
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from diloco_cli.report import sentences


class _Console(Console):
    """A console that escapes control characters, and outlives its reader."""

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(sentences.printable(text), **settings)

    def on_broken_pipe(self) -> None:
        """Falls silent. A reader that has gone, as with `| head`, is no reason to end the run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def plain_console() -> Console:
    """Returns a console that prints a user's text as it is, without reading markup or emoji codes in it."""
    return _Console(markup=False, emoji=False, highlight=False)


def figures_table(first: str, *columns: str) -> Table:
    """Returns an empty table with a column of labels, and further columns that are aligned right."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(first, overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table
