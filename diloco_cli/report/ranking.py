"""The points of a sweep, best first: in the terminal and as CSV."""

import contextlib
import csv
import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.table import Table

from diloco_cli import wording
from diloco_cli.data.splits import Tokens
from diloco_cli.errors import InputError
from diloco_cli.report import sentences
from diloco_cli.report.console import figures_table
from diloco_cli.spec.data import Data
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory

_FIGURES = "tokens", "eval_loss", "goodput", "bytes_up", "bytes_down", "training_seconds"
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", re.ASCII)


class TextDigests(NamedTuple):
    """Digests that identify a run's tokens. Losses can be compared only on the same held-out ones."""

    training: str
    held_out: str


@dataclass
class Result:
    """The outcome of one point of a sweep."""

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
        """The held-out loss, or None unless the run has finished: only then can it be compared."""
        return self.summary.get("eval_loss") if self.state == "finished" else None

    @property
    def scores(self) -> dict[str, float | None]:
        return self.summary.get("eval_scores", {})


class _Place(NamedTuple):
    """A point's group of comparable losses, and its rank there. Both are None if it has no loss."""

    result: Result
    group: int | None
    rank: int | None


def table(results: Sequence[Result]) -> Table:
    """Returns the ranking as a table. It has columns for groups and for rollbacks only if there are any to show."""
    keys = _keys(results)
    places = _places(results)
    has_groups = _count_groups(places) > 1
    has_rollbacks = any(result.summary.get("rollbacks") for result in results)

    columns = ["point", "group"] if has_groups else ["point"]
    scores = _score_names(results)
    columns += [*keys, "tokens", "loss", *scores, "goodput", "traffic", "time"]
    if has_rollbacks:
        columns.append("rollbacks")
    figures = figures_table(*columns)

    for result, group, _ in places:
        cells = [str(result.number)]
        if has_groups:
            cells.append(str(group or ""))
        cells += [result.varied.get(key, "") for key in keys]
        cells += _outcome_cells(result, scores, has_rollbacks)
        figures.add_row(*cells)
    return figures


def _outcome_cells(result: Result, scores: Sequence[str], with_rollbacks: bool) -> list[str]:
    """Returns a point's cells from "tokens" on. Its state stands in for a loss that it does not have."""
    loss = result.state if result.loss is None else f"{result.loss:.4f}"
    summary = result.summary
    if not summary:
        return ["", loss]
    cells = [
        wording.count(summary["tokens"]),
        loss,
        *(sentences.loss(result.scores.get(name)) for name in scores),
        f"{summary['goodput']:.0%}",
        wording.size(summary["bytes_up"] + summary["bytes_down"]),
        wording.duration(summary["training_seconds"]),
    ]
    if with_rollbacks:
        cells.append(str(summary.get("rollbacks", 0)))
    return cells


def notes(results: Sequence[Result]) -> Iterator[str]:
    """Yields the lines that go under a sweep's table."""
    yield from _budget_caveats([result.spec for result in results])
    if _count_groups(_places(results)) > 1:
        yield (
            "Points are ranked only within their group, since the groups differ in their tokenizer or their text. "
            "To compare models across groups, take the bits per byte of `diloco eval RUN data.eval_paths=...`."
        )


def caveats(specs: Sequence[RunSpec], runs: Sequence[RunDirectory]) -> Iterator[str]:
    """Yields the warnings for a report that shows these stored runs side by side."""
    yield from _budget_caveats(specs)
    samples = set()
    for run in runs:
        with contextlib.suppress(InputError):  # a simulated run has none
            samples.add(sample_digest(run.read_held_out()))
    if len(samples) > 1:
        yield "Warning: the losses are measured on different held-out samples."


def sample_digest(sample: Tokens) -> str:
    """Returns a digest that is equal for two held-out samples only if their tokens are."""
    return hashlib.sha256(repr(sample.shape).encode() + sample.astype("<i4").tobytes()).hexdigest()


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
    scores = _score_names(results)
    writer.writerow(map(_inert, header + scores))
    for result, group, rank in _places(results):
        varied = (result.varied.get(key, "") for key in keys)
        figures = map(result.summary.get, _FIGURES)
        about = result.spec.run.name, result.spec.run.dir, result.reason, result.summary.get("rollbacks"), group
        cells = [rank, result.number, *varied, result.state, *figures, *about, *map(result.scores.get, scores)]
        writer.writerow(map(_inert, cells))
    return content.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    """Keeps a spreadsheet from taking a cell for a formula, by putting an apostrophe before one that looks so."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _places(results: Sequence[Result]) -> list[_Place]:
    """Ranks the points within each group of comparable losses. Those that have no loss come last."""
    places = []
    for number, group in enumerate(_comparable_groups(results), start=1):
        best_first = sorted(group, key=lambda result: result.loss or 0)
        places += [_Place(result, number, rank) for rank, result in enumerate(best_first, start=1)]
    return places + [_Place(result, group=None, rank=None) for result in results if result.loss is None]


def _comparable_groups(results: Sequence[Result]) -> list[list[Result]]:
    """Groups the points that have a loss, by their held-out tokens and by the version of their training files.

    Files that changed while the sweep ran would be a difference that no column shows.
    """
    groups = defaultdict[object, list[Result]](list)
    versions_by_data = defaultdict[Data, list[str]](list)
    for result in results:
        if result.loss is None:
            continue
        versions = versions_by_data[result.spec.data]
        training, held_out = result.text or ("", "")
        if training not in versions:
            versions.append(training)
        groups[held_out, versions.index(training)].append(result)
    return list(groups.values())


def _count_groups(places: Sequence[_Place]) -> int:
    return len({place.group for place in places if place.group})


def _score_names(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.scores))


def _keys(results: Sequence[Result]) -> list[str]:
    """Returns the keys that any point varies, in the order in which they first appear."""
    return list(dict.fromkeys(key for result in results for key in result.varied))
