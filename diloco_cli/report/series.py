"""A run's events as rows of metrics."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from diloco_cli.report.figures import island_figures, run_figures
from diloco_cli.store.history.events import Event
from diloco_cli.store.history.timeline import LOSSES, Timeline

ROW_SECONDS = 1.0
_LONGEST_ROW_SECONDS = 30.0
_ROWS_PER_AGE = 2000  # rows lengthen as the run ages, so that its whole history stays quick to log
_OF_EXPERTS = "balance_loss", "busiest_expert"
_NOT_METRICS = "time", "step", "tokens", "memory_bytes"
# The live figures that each row has. Those of the run are listed under their names in a row.
_RUN_FIGURES = {
    "tokens": "tokens",
    "sync/kept_share": "kept_share",
    **{
        f"train/{field}": field
        for field in ("tokens_per_second", "mfu", "goodput", "rollbacks", "eta_seconds", "hours", "cost")
    },
}
_ISLAND_FIGURES = (
    *("tokens_per_second", "step_seconds", "mfu", "memory_bytes"),
    *("link_gbps", "round_trip_seconds", "times_faulty", "times_lost"),
)


class MetricsRow(NamedTuple):
    number: int  # milliseconds of the run. It only grows, and is the same whichever syncer reads the events.
    values: dict[str, float]


class Series:
    """Turns events into rows. A row holds the means of the events since the last, and an evaluation has its own."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.progress = timeline.progress
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._row_ends = 0.0
        self._number = -1

    def add(self, event: Event) -> list[MetricsRow]:
        """Takes the next event, and returns the rows that it completes."""
        rows = []
        if event["time"] >= self._row_ends or event["event"] == "run_end":
            rows += self._finish_row()
            length = min(max(ROW_SECONDS, self.timeline.now / _ROWS_PER_AGE), _LONGEST_ROW_SECONDS)
            self._row_ends = event["time"] + length
        self.timeline.add(event)
        match event:
            case {"event": "step", "island": island}:
                for key in _metrics_of(event):
                    sections = ["experts"] if key in _OF_EXPERTS else ["train", island]
                    for section in sections:
                        self._sample(f"{section}/{key}", event[key])
                load = event.get("expert_load")
                if load:
                    self._sample("experts/idlest_expert", min(map(min, load)))
            case {"event": "round", "islands": islands}:
                self._sample("sync/islands_per_round", len(islands))
                self._sample("sync/outer_gradient_norm", event["gradient_norm"])
                if len(islands) > 1:
                    self._sample("sync/agreement", event["agreement"])
                if "router_drift" in event:
                    self._sample("experts/router_drift", event["router_drift"])
            case {"event": "schedule"}:
                for key in ("overlap", "period"):
                    self._sample(f"sync/{key}", event[key])
            case {"event": "eval", "loss": float(loss)}:
                sets = {f"eval/loss/{name}": value for name, value in event.get("sets", {}).items()}
                metrics = {f"eval/{name}": value for name, value in event.get("metrics", {}).items()}
                scores = {f"tasks/{name}": value for name, value in event.get("scores", {}).items()}
                rows.append(self.row({"tokens": event["tokens"], "eval/loss": loss, **sets, **metrics, **scores}))
        return rows

    def row(self, values: dict[str, float]) -> MetricsRow:
        """Returns the values as the next row, with a number above that of the last."""
        self._number = max(self._number + 1, round(1000 * self.timeline.now))
        return MetricsRow(self._number, values)

    def _sample(self, key: str, value: float | None) -> None:
        self._samples[key].append(math.nan if value is None else value)

    def _finish_row(self) -> list[MetricsRow]:
        """Returns the row of the samples so far, with the run's totals, or nothing if there are no samples."""
        if not self._samples:
            return []
        progress = self.progress
        shares = self.timeline.shares()
        figures = run_figures(progress)._asdict()
        values = {key: statistics.fmean(samples) for key, samples in self._samples.items()}
        self._samples.clear()
        values |= {key: figures[field] for key, field in _RUN_FIGURES.items() if figures[field] is not None}
        values |= {"sync/bytes_up": progress.bytes_up, "sync/bytes_down": progress.bytes_down}
        values |= {f"time_lost/{loss.replace(' ', '_')}": shares[loss] for loss in LOSSES}
        for name, island in progress.islands.items():
            figures = island_figures(island)._asdict()
            values |= {f"{name}/{field}": figures[field] for field in _ISLAND_FIGURES if figures[field] is not None}
            values[f"{name}/straggling"] = float(bool(island.straggling))
        return [self.row(values)]


def _metrics_of(step: Event) -> list[str]:
    """Returns the names of the step's numbers, apart from its times and counters. None stands for NaN."""
    numbers = [key for key, value in step.items() if isinstance(value, int | float | None)]
    return [key for key in numbers if key not in _NOT_METRICS and not key.endswith("seconds")]
