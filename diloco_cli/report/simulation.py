"""Simulations in the terminal."""

import shlex
from collections.abc import Sequence

from rich.console import Group
from rich.table import Table

from diloco_cli.report.console import figures_table
from diloco_cli.simulate.scenario import Outcome, SimulationResult
from diloco_cli.wording import size, span


def render(result: SimulationResult) -> Group:
    """Returns a simulation's figures, beside those of the two data-parallel baselines."""
    table = figures_table("", "goodput", "uptime", "interruptions", "to finish")
    rows = {
        "this run": result,
        "elastic data-parallel": result.elastic_data_parallel,
        "data-parallel": result.data_parallel,
    }
    for name, outcome in rows.items():
        table.add_row(
            name, f"{outcome.goodput:.1%}", f"{outcome.uptime:.1%}", f"{outcome.interruptions:,}", _finish(outcome)
        )
    headline = (
        f"Simulated {span(result.seconds)} of {result.chips:,} chips in {result.islands} islands ({result.detail})."
    )
    lines = [f"The run fails: {result.failure}."] if result.failure else []
    if result.islands_per_round is not None:
        traffic = f"{size(result.bytes_up)} up, {size(result.bytes_down)} down"
        kept = "" if result.kept_share is None else f", and {result.kept_share:.1%} of the tokens kept"
        lines.append(f"{result.islands_per_round:.1f} islands in a round{kept}; {traffic}.")
    if result.tape:
        lines.append(f"To train on its tape: diloco replay {shlex.quote(result.tape)}")
    return Group(headline, "", table, "", *lines)


def compare(results: Sequence[tuple[list[str], SimulationResult]]) -> Table:
    """Returns a table with a row for each point of a sweep, which is given as its varied overrides and its result."""
    table = figures_table("", "goodput", "uptime", "to finish", "elastic DP", "plain DP")
    for varied, result in results:
        label = [*varied, result.tape] if result.tape else varied
        table.add_row(
            " ".join(label),
            f"{result.goodput:.1%}",
            f"{result.uptime:.1%}",
            _finish(result),
            f"{result.elastic_data_parallel.goodput:.1%}",
            f"{result.data_parallel.goodput:.1%}",
        )
    return table


def _finish(outcome: Outcome) -> str:
    return "never" if outcome.seconds_to_finish is None else span(outcome.seconds_to_finish)
