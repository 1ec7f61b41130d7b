"""Simulations in the terminal."""

import shlex
from collections.abc import Sequence

from rich.console import Group
from rich.table import Table

from diloco_cli.report.console import figures_table
from diloco_cli.simulate.scenario import Outcome, SimulationResult
from diloco_cli.wording import size, span


def render(result: SimulationResult) -> Group:
    table = figures_table("", "goodput", "uptime", "interruptions", "to finish")
    rows = {
        "this run": result,
        "elastic data-parallel": result.elastic_data_parallel,
        "data-parallel": result.data_parallel,
    }
    for name, each in rows.items():
        table.add_row(name, f"{each.goodput:.1%}", f"{each.uptime:.1%}", f"{each.interruptions:,}", _finish(each))
    headline = (
        f"Simulated {span(result.seconds)} of {result.chips:,} chips in {result.islands} islands ({result.detail})."
    )
    lines = [f"The run fails: {result.failure}."] if result.failure else []
    if result.islands_per_round is not None:
        traffic = f"{size(result.bytes_up)} up, {size(result.bytes_down)} down"
        kept = "" if result.kept_share is None else f", and {result.kept_share:.1%} of the tokens kept"
        lines.append(f"{result.islands_per_round:.1f} islands in a round{kept}; {traffic}.")
    lines += [f"To train on its tape: diloco replay {shlex.quote(result.tape)}"] if result.tape else []
    return Group(headline, "", table, "", *lines)


def compare(results: Sequence[tuple[list[str], SimulationResult]]) -> Table:
    table = figures_table("", "goodput", "uptime", "to finish", "elastic DP", "plain DP")
    for varied, each in results:
        shares = each.goodput, each.uptime, each.elastic_data_parallel.goodput, each.data_parallel.goodput
        goodput, uptime, *baselines = (f"{share:.1%}" for share in shares)
        table.add_row(" ".join([*varied, *filter(None, [each.tape])]), goodput, uptime, _finish(each), *baselines)
    return table


def _finish(outcome: Outcome) -> str:
    return "never" if outcome.seconds_to_finish is None else span(outcome.seconds_to_finish)
