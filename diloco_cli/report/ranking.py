"""The points of a sweep, best first: in the terminal and as CSV."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.table import Table

from diloco_cli import wording
from diloco_cli.report.console import figures_table
from diloco_cli.spec.data import Data, eval_paths_of
from diloco_cli.spec.run import RunSpec

_SAMPLE_KEYS = "name", "paths", "weights", "eval_paths", "tokenizer", "held_out", "held_out_by"
_FIGURES = "tokens", "eval_loss", "goodput", "bytes_up", "bytes_down", "training_seconds"
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", re.ASCII)


class TextDigests(NamedTuple):
    """They identify the tokens of a run. Losses can be compared only on the same held-out ones."""

    training: str
    held_out: str


@dataclass
class Result:
    number: int
    varied: dict[str, str]
    spec: RunSpec
    state: str = "not started"
    reason: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    text: TextDigests | None = None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varied.items())

    @property
    def loss(self) -> float | None:
        """Only that of a finished run can be compared."""
        return self.summary.get("eval_loss") if self.state == "finished" else None


class _Place(NamedTuple):
    result: Result
    group: int | None
    rank: int | None


def table(results: Sequence[Result]) -> Table:
    """It has columns for the groups and the rollbacks only if there are any to show."""
    keys = _keys(results)
    places = _places(results)
    has_groups = _count_groups(places) > 1
    has_rollbacks = any(result.summary.get("rollbacks") for result in results)
    columns = ["point", *["group"] * has_groups, *keys, "tokens", "loss", "goodput", "traffic", "time"]
    figures = figures_table(*columns, *["rollbacks"] * has_rollbacks)
    for result, group, _ in places:
        cells = [str(result.number), *[str(group or "")] * has_groups, *(result.varied.get(key, "") for key in keys)]
        loss = result.state if result.loss is None else f"{result.loss:.4f}"
        summary = result.summary
        if not summary:
            figures.add_row(*cells, "", loss)
            continue
        traffic = wording.size(summary["bytes_up"] + summary["bytes_down"])
        time = wording.duration(summary["training_seconds"])
        cells += [wording.count(summary["tokens"]), loss, f"{summary['goodput']:.0%}", traffic, time]
        figures.add_row(*cells, *[str(summary.get("rollbacks", 0))] * has_rollbacks)
    return figures


def notes(results: Sequence[Result]) -> Iterator[str]:
    """Yields the lines that go under a sweep's table."""
    yield from _budget_caveats([result.spec for result in results])
    if _count_groups(_places(results)) > 1:
        yield (
            "Points are ranked only within their group, since the groups differ in their tokenizer or their text. "
            "To compare models across groups, take the bits per byte of `diloco eval RUN data.eval_paths=...`."
        )


def caveats(specs: Sequence[RunSpec]) -> Iterator[str]:
    """Yields the warnings for a report that shows these stored runs side by side."""
    yield from _budget_caveats(specs)
    if len({repr(_what_sets_the_sample(spec)) for spec in specs}) > 1:
        yield "Warning: the losses are measured on different held-out samples."


def _what_sets_the_sample(spec: RunSpec) -> list[object]:
    corpus = None if eval_paths_of(spec.data) else spec.data.fingerprint
    return [*(getattr(spec.data, key, None) for key in _SAMPLE_KEYS), corpus, spec.train.seq_len, spec.eval.tokens]


def _budget_caveats(specs: Sequence[RunSpec]) -> Iterator[str]:
    budgets = {spec.budget for spec in specs if spec.is_budget_known}
    if len(budgets) > 1:
        yield f"Warning: the budgets differ, from {min(budgets):,} to {max(budgets):,} tokens."
    elif len({spec.train.epochs for spec in specs if not spec.is_budget_known}) > 1:
        yield "Warning: the budgets differ in their epochs."


def as_csv(results: Sequence[Result]) -> bytes:
    keys = _keys(results)
    content = io.StringIO()
    writer = csv.writer(content)
    header = ["rank", "point", *keys, "state", *_FIGURES, "name", "directory", "reason", "rollbacks", "group"]
    writer.writerow(map(_inert, header))
    for result, group, rank in _places(results):
        varied = (result.varied.get(key, "") for key in keys)
        figures = map(result.summary.get, _FIGURES)
        about = result.spec.run.name, result.spec.run.dir, result.reason, result.summary.get("rollbacks"), group
        writer.writerow(map(_inert, [rank, result.number, *varied, result.state, *figures, *about]))
    return content.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    """A spreadsheet would take it for a formula. After an apostrophe it is text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _places(results: Sequence[Result]) -> list[_Place]:
    """Ranks the points within each group of comparable losses. Those that have no loss come last."""
    groups = defaultdict[object, list[Result]](list)
    versions = defaultdict[Data, list[str]](list)
    for result in results:
        if result.loss is None:
            continue
        # Files that changed while the sweep ran would be a difference that no column shows.
        seen = versions[result.spec.data]
        training, held_out = result.text or ("", "")
        if training not in seen:
            seen.append(training)
        groups[held_out, seen.index(training)].append(result)
    places = [
        _Place(result, number, rank)
        for number, group in enumerate(groups.values(), 1)
        for rank, result in enumerate(sorted(group, key=lambda result: result.loss or 0), 1)
    ]
    return places + [_Place(result, None, None) for result in results if result.loss is None]


def _count_groups(places: Sequence[_Place]) -> int:
    return len({place.group for place in places if place.group})


def _keys(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(key for each in results for key in each.varied))
