"""A run's status as Prometheus metrics. docs/examples/alerts.yaml has rules for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from diloco_cli.store.history import island_progress

Report = Mapping[str, Any]  # what `diloco status --json` prints

_RUN_STATES = "prepared", "running", "finished", "stopped", "failed", "interrupted"

# By field of the report: the metric's name, its help, and the factor to Prometheus's base unit.
_Table = dict[str, tuple[str, str, float]]
_OF_THE_RUN: _Table = {
    "tokens": ("tokens", "Tokens trained on. It falls when steps are lost or rolled back.", 1),
    "budget": ("budget_tokens", "Tokens to train on.", 1),
    "loss": ("loss", "Mean of the islands' recent training losses.", 1),
    "eval_loss": ("eval_loss", "Latest held-out loss.", 1),
    "tokens_per_second": ("tokens_per_second", "Recent rate of all islands.", 1),
    "mfu": ("mfu_ratio", "Model FLOPs utilization of the islands that step.", 1),
    "goodput": ("goodput_ratio", "Share of the device time whose steps were kept.", 1),
    "kept_share": ("kept_ratio", "Share of the tokens that reached the global model.", 1),
    "eta_seconds": ("eta_seconds", "Time left at the recent rate.", 1),
    "hours": ("elapsed_seconds_total", "Time that all launches have lasted.", 3600),
    "cost": ("cost_total", "Cost so far, at the prices of the run's topology.", 1),
    "active_slots": ("active_slots", "Islands that should be training.", 1),
    "rounds": ("rounds_total", "Rounds merged.", 1),
    "rollbacks": ("rollbacks_total", "Rollbacks after a divergence.", 1),
    "checkpoint_tokens": ("checkpoint_tokens", "Tokens in the newest checkpoint.", 1),
    "checkpoint_age_seconds": ("checkpoint_age_seconds", "Time since the newest checkpoint was saved.", 1),
}
_OF_AN_ISLAND: _Table = {
    "step": ("island_step", "Number of the island's last step.", 1),
    "loss": ("island_loss", "Recent training loss.", 1),
    "tokens_per_second": ("island_tokens_per_second", "Recent rate.", 1),
    "step_seconds": ("island_step_seconds", "Recent time of a step.", 1),
    "mfu": ("island_mfu_ratio", "Model FLOPs utilization.", 1),
    "memory_bytes": ("island_memory_bytes", "Memory in use on the fullest device.", 1),
    "link_gbps": ("island_link_bytes_per_second", "Measured rate of the link to the syncer.", 1e9 / 8),
    "round_trip_seconds": ("island_round_trip_seconds", "Round trip to the syncer.", 1),
    "bytes_up": ("island_sent_bytes_total", "Bytes sent to the syncer.", 1),
    "bytes_down": ("island_received_bytes_total", "Bytes received from the syncer.", 1),
    "times_lost": ("island_lost_total", "Times that the syncer has lost the island.", 1),
    "times_faulty": ("island_faulty_total", "Times that the island was found to compute wrong numbers.", 1),
}


class RunCollector(Collector):
    """Serves the last report that it was given, so a scrape never waits for the run's storage or scheduler."""

    def __init__(self, run_name: str, report: Report) -> None:
        self._run_name = run_name
        self.report = report

    def collect(self) -> Iterator[Metric]:
        report = self.report
        islands = [({"island": island["name"]}, island) for island in report["islands"]]
        yield self._states("state", "State of the run.", _RUN_STATES, [({}, report)])
        yield from self._figures(_OF_THE_RUN, [({}, report)])
        yield self._states("island_state", "State of the island.", island_progress.STATES, islands)
        yield from self._figures(_OF_AN_ISLAND, islands)
        stragglers = [
            (labels | {"cause": island["straggling"]}, 1) for labels, island in islands if island["straggling"]
        ]
        yield self._metric("island_straggling", "Present for an island that straggles, with the cause.", stragglers)

    def _figures(self, table: _Table, subjects: list[tuple[dict[str, str], Report]]) -> Iterator[Metric]:
        """Yields a metric for each figure, with a sample for each subject of which it is known."""
        for field, (name, help, factor) in table.items():
            samples = [(labels, factor * subject[field]) for labels, subject in subjects if subject[field] is not None]
            yield self._metric(name, help, samples)

    def _states(
        self, name: str, help: str, states: tuple[str, ...], subjects: list[tuple[dict[str, str], Report]]
    ) -> Metric:
        """Returns a metric that is 1 for each subject's present state, and 0 for its other states."""
        samples = [
            (labels | {"state": state}, float(subject["state"] == state))
            for labels, subject in subjects
            for state in states
        ]
        return self._metric(name, help, samples)

    def _metric(self, name: str, help: str, samples: Sequence[tuple[dict[str, str], float]]) -> Metric:
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = family(f"diloco_{name}", help)
        for labels, value in samples:
            metric.add_sample(f"diloco_{name}", {"run": self._run_name, **labels}, value)
        return metric
