"""A run's events as rows of metrics."""

import statistics
from collections import defaultdict

from diloco_cli.spec.run import RunSpec
from diloco_cli.store.events import Event
from diloco_cli.store.progress import Progress

ROW_SECONDS = 1.0

Row = dict[str, float]


class Series:
    """One row for each second that has events, holding their means. Each evaluation has a row of its own."""

    def __init__(self, spec: RunSpec) -> None:
        self.progress = Progress(spec)
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._row_ends = 0.0

    def add(self, event: Event) -> list[Row]:
        rows = []
        if event["time"] >= self._row_ends or event["event"] == "run_end":
            rows += self._finish_row()
            self._row_ends = event["time"] + ROW_SECONDS
        self.progress.add(event)
        match event:
            case {"event": "step", "island": island}:
                self._sample("train/loss", event["loss"])
                for key in ("loss", "lr", "gradient_norm"):
                    self._sample(f"{island}/{key}", event[key])
            case {"event": "round"}:
                self._sample("sync/islands_per_round", len(event["islands"]))
                self._sample("sync/outer_gradient_norm", event["gradient_norm"])
            case {"event": "eval", "loss": float(loss)}:
                rows.append({"tokens": event["tokens"], "eval/loss": loss})
        return rows

    def _sample(self, key: str, value: float | None) -> None:
        self._samples[key].append(float("nan") if value is None else value)

    def _finish_row(self) -> list[Row]:
        if not self._samples:
            return []
        progress = self.progress
        row = {key: statistics.fmean(values) for key, values in self._samples.items()}
        self._samples.clear()
        row |= {
            "tokens": progress.tokens,
            "train/tokens_per_second": progress.tokens_per_second,
            "train/goodput": progress.goodput,
            "sync/bytes_up": progress.bytes_up,
            "sync/bytes_down": progress.bytes_down,
        }
        row |= {f"{name}/tokens_per_second": island.tokens_per_second for name, island in progress.islands.items()}
        return [row]
