"""A report: one HTML file that needs nothing else."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from diloco_cli import wording
from diloco_cli.report import ranking
from diloco_cli.report.charts import Charts, Runs
from diloco_cli.report.history import History
from diloco_cli.spec.dotted_keys import leaves
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.history.progress import REWARD_METRICS

_MOST_FAULTS = 2000  # of all runs together


def render(histories: Sequence[History], states: Sequence[str], defaults: RunSpec) -> bytes:
    """Returns the page. One run's config is set against `defaults`, and those of several against each other."""
    runs = _labelled(histories)
    labels = list(runs)
    specs = [history.spec for history in histories]
    all_loads = [history.expert_load() for history in histories]
    loads = {number: load for number, load in enumerate(all_loads) if load is not None}
    figures = _figures(Charts(runs), histories, loads)
    compared = dict(zip(labels, specs, strict=True)) if len(specs) > 1 else {"this run": specs[0], "default": defaults}
    summaries = [_summary(label, runs[label], state) for label, state in zip(labels, states, strict=True)]
    summary_header = list(summaries[0])

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        title=labels[0] if len(runs) == 1 else f"{len(runs)} runs",
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        loads={number: (labels[number], load.min(), load.max()) for number, load in loads.items()},
        summaries=[summary_header, *(summary.values() for summary in summaries)],
        caveats=list(ranking.caveats(specs, [history.run for history in histories])),
        figures={name: json.loads(figure.to_json()) for name, figure in figures.items()},
        most_faults=max(10, _MOST_FAULTS // len(runs)),
        duration=wording.duration,
        count=wording.count,
        compared=list(compared),
        differences=_differences(list(compared.values())),
        plotly=get_plotlyjs(),
    )
    return page.encode(errors="xmlcharrefreplace")


def _figures(charts: Charts, histories: Sequence[History], loads: Mapping[int, Any]) -> dict[str, Any]:
    """Returns each figure that has something to show, under the name by which the template places it."""
    figures = {"tokens": charts.loss("tokens"), "time": charts.loss("time"), "goodput": charts.goodput()}
    if any(history.progress.bytes_up for history in histories):
        figures["traffic"] = charts.traffic()
        figures["bytes"] = charts.loss("bytes")
    for number, history in enumerate(histories):
        figures[f"timeline-{number}"] = charts.timeline(history)
    for number, load in loads.items():
        figures[f"load-{number}"] = charts.expert_load(load)
    optional = {"drift": charts.router_drift()} | {metric: charts.reward(metric) for metric in REWARD_METRICS}
    optional["lr"] = charts.of_steps("lr", "learning rate", ".2~e")
    optional["gradient_norm"] = charts.of_steps("gradient_norm", "gradient norm", ".3~g")
    optional["mfu"] = charts.of_steps("mfu", "MFU", ".1~%")
    optional["sets"] = charts.sets()
    optional["scores"] = charts.scores(are_shares=True)
    optional["other_scores"] = charts.scores(are_shares=False)
    return figures | {name: figure for name, figure in optional.items() if figure.data}


def _labelled(histories: Sequence[History]) -> Runs:
    """Labels each run by its name, and by its path too where several have the same name."""
    names = [history.spec.run.name or history.run.path.name for history in histories]
    uses = Counter(names)
    return {
        name if uses[name] == 1 else f"{name} ({history.run.path})": history
        for name, history in zip(names, histories, strict=True)
    }


def _summary(label: str, run: History, state: str) -> dict[str, str]:
    """Returns a run's row of the table at the top, by column."""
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
    """Returns a row for each key in which the specs differ: the key, and then its value in each."""
    configs = [leaves(spec.flattened(Fact.NOT_REPORTED)) for spec in specs]
    all_keys = dict.fromkeys(key for config in configs for key in config)
    rows = []
    for key in all_keys:
        values = [_shown(config.get(key, "")) for config in configs]
        if len(set(values)) > 1:
            rows.append([key, *values])
    return rows


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
