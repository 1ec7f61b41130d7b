"""The points of a sweep, best first: in the terminal and as CSV."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.table import Table

from diloco_cli import wording
from diloco_cli.report.console import figures_table
from diloco_cli.spec.run import RunSpec

_SAMPLE_KEYS = "name", "paths", "weights", "eval_paths", "tokenizer", "held_out", "held_out_by"
_FIGURES = "tokens", "eval_loss", "goodput", "bytes_up", "bytes_down", "training_seconds"
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", re.ASCII)


@dataclass
class Result:
    number: int
    varied: dict[str, str]
    spec: RunSpec
    state: str = "not started"
    reason: str = ""
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varied.items())

    @property
    def loss(self) -> float | None:
        """Only that of a finished run can be compared."""
        return self.summary.get("eval_loss") if self.state == "finished" else None


def table(results: Sequence[Result]) -> Table:
    keys = _keys(results)
    figures = figures_table("point", *keys, "tokens", "loss", "goodput", "traffic", "time")
    for result in _ranked(results):
        cells = [str(result.number), *(result.varied.get(key, "") for key in keys)]
        loss = result.state if result.loss is None else f"{result.loss:.4f}"
        if not (summary := result.summary):
            figures.add_row(*cells, "", loss)
            continue
        traffic = wording.size(summary["bytes_up"] + summary["bytes_down"])
        time = wording.duration(summary["training_seconds"])
        figures.add_row(*cells, wording.count(summary["tokens"]), loss, f"{summary['goodput']:.0%}", traffic, time)
    return figures


def caveats(specs: Sequence[RunSpec]) -> Iterator[str]:
    if len(budgets := {spec.budget for spec in specs if spec.is_budget_known}) > 1:
        yield f"Warning: the budgets differ, from {min(budgets):,} to {max(budgets):,} tokens."
    elif len({spec.train.epochs for spec in specs if not spec.is_budget_known}) > 1:
        yield "Warning: the budgets differ in their epochs."
    samples = (
        [getattr(spec.data, key, None) for key in _SAMPLE_KEYS] + [spec.train.seq_len, spec.eval.tokens]
        for spec in specs
    )
    if len(set(map(repr, samples))) > 1:
        yield "Warning: the losses are measured on different held-out samples."


def as_csv(results: Sequence[Result]) -> bytes:
    keys, content = _keys(results), io.StringIO()
    writer = csv.writer(content)
    writer.writerow(map(_inert, ["rank", "point", *keys, "state", *_FIGURES, "name", "directory", "reason"]))
    for rank, each in enumerate(_ranked(results), 1):
        place = "" if each.loss is None else rank, each.number
        varied = (each.varied.get(key, "") for key in keys)
        about = each.spec.run.name, each.spec.run.dir, each.reason
        writer.writerow(map(_inert, [*place, *varied, each.state, *map(each.summary.get, _FIGURES), *about]))
    return content.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    """A spreadsheet would take it for a formula. After an apostrophe it is text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _ranked(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda each: math.inf if each.loss is None else each.loss)


def _keys(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(key for each in results for key in each.varied))
