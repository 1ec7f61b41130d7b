"""A report: one HTML file that needs nothing else."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from diloco_cli import wording
from diloco_cli.report import ranking
from diloco_cli.report.charts import Charts, Runs
from diloco_cli.report.history import History
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec, leaves

_MOST_FAULTS = 2000  # of all runs together


def render(histories: Sequence[History], states: Sequence[str], defaults: RunSpec) -> bytes:
    """One run's config is set against `defaults`, and those of several against each other."""
    runs = _labelled(histories)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    charts = Charts(runs)
    specs = [each.spec for each in histories]
    figures = {
        "tokens": charts.loss("tokens"),
        "time": charts.loss("time"),
        "goodput": charts.goodput(),
        **(
            {"traffic": charts.traffic(), "bytes": charts.loss("bytes")}
            if any(each.progress.bytes_up for each in histories)
            else {}
        ),
        **{f"timeline-{number}": charts.timeline(each) for number, each in enumerate(histories)},
    }
    loads = {number: load for number, each in enumerate(histories) if (load := each.expert_load()) is not None}
    figures |= {f"load-{number}": charts.expert_load(load) for number, load in loads.items()}
    drift = charts.router_drift()
    if drift.data:
        figures["drift"] = drift
    compared = dict(zip(runs, specs, strict=True)) if specs[1:] else {"this run": specs[0], "default": defaults}
    summaries = [_summary(label, runs[label], state) for label, state in zip(runs, states, strict=True)]
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        title=next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs",
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        loads={number: (list(runs)[number], load.min(), load.max()) for number, load in loads.items()},
        summaries=[list(summaries[0]), *(each.values() for each in summaries)],
        caveats=list(ranking.caveats(specs)),
        figures={name: json.loads(figure.to_json()) for name, figure in figures.items()},
        most_faults=max(10, _MOST_FAULTS // len(runs)),
        duration=wording.duration,
        count=wording.count,
        compared=list(compared),
        differences=_differences(list(compared.values())),
        plotly=get_plotlyjs(),
    )
    return page.encode(errors="xmlcharrefreplace")


def _labelled(histories: Sequence[History]) -> Runs:
    names = [each.spec.run.name or each.run.path.name for each in histories]
    uses = Counter(names)
    return {
        name if uses[name] == 1 else f"{name} ({each.run.path})": each
        for name, each in zip(names, histories, strict=True)
    }


def _summary(label: str, run: History, state: str) -> dict[str, str]:
    progress = run.progress
    return {
        "run": label,
        "state": f"{state}: {progress.end['reason']}" if state == "failed" else state,
        "tokens": wording.count(progress.tokens),
        "held-out loss": "-" if progress.eval_loss is None else f"{progress.eval_loss:.4f}",
        "goodput": f"{progress.goodput:.1%}",
        "islands per round": f"{progress.islands_per_round:.2f}" if progress.rounds else "-",
        "tokens kept": "-" if progress.kept_share is None else f"{progress.kept_share:.1%}",
        "rollbacks": str(progress.rollbacks),
        "traffic": wording.size(progress.bytes_up + progress.bytes_down),
        "training time": wording.duration(progress.training_seconds),
    }


def _differences(specs: Sequence[RunSpec]) -> list[list[str]]:
    flat = [leaves(spec.flattened(Fact.NOT_REPORTED)) for spec in specs]
    rows = {key: [_shown(each.get(key, "")) for each in flat] for values in flat for key in values}
    return [[key, *values] for key, values in rows.items() if len(set(values)) > 1]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
