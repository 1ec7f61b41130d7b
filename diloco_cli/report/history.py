"""All that a report shows of one run, cut down to what a screen can hold."""

import contextlib
import functools
import math
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from diloco_cli.errors import DilocoError
from diloco_cli.report.faults import FaultRow, fault_in
from diloco_cli.report.peaks import peaks
from diloco_cli.spec.sections import is_built_in_model
from diloco_cli.spec.weights import trained
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import Event, EventReader
from diloco_cli.store.history.progress import REWARD_METRICS
from diloco_cli.store.history.timeline import Timeline
from diloco_cli.store.personal import environment

_NEVER_HIDDEN = "down", "recovering"
_LEAST_STEPS_IN_A_MEAN = 16
_LOADS_IN_A_MEAN = 3  # of each island
STEP_FIGURES = "loss", "lr", "gradient_norm", "mfu"

HeldOut = defaultdict[str, list[tuple[int, float | None]]]  # by name: the tokens and the value at each evaluation


class Span(NamedTuple):
    """A stretch of time that an island spent in one state."""

    state: str
    start: float
    end: float


@dataclass
class _DrawnTimeline(Timeline):
    """A timeline that also keeps each island's spans, and its waits between steps as pairs of start and end."""

    spans: defaultdict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    gaps: defaultdict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))

    def on_span(self, island: str, state: str, start: float, end: float) -> None:
        self.spans[island].append(Span(state, start, end))

    def on_gap(self, island: str, start: float, end: float) -> None:
        self.gaps[island].extend((start, end))


class History:
    """Reads all of a run's events, and keeps the series that a report draws."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.spec = environment.withheld(run.read_settings())
        self.faults: list[FaultRow] = []
        self.evaluations: list[tuple[float, int, float | None]] = []  # seconds, tokens and loss
        # These hold their rows one after another.
        self._steps = array("d")  # seconds, tokens, and then each of STEP_FIGURES
        self._traffic = array("d")  # seconds, and the bytes up and down until then
        self._drifts = array("d")  # tokens and the routers' drift
        self._rewards = {name: array("d") for name in REWARD_METRICS}  # tokens and the metric
        self.held_out = {kind: HeldOut(list) for kind in ("sets", "metrics", "scores")}
        # A user's own model is not imported for a report, so its arithmetic is not known.
        self._peaks = peaks(self.spec) if is_built_in_model(self.spec.model.target) else {}
        self._loads = deque[list[list[float]]](maxlen=_LOADS_IN_A_MEAN * self.spec.active_slots)
        self.timeline = _DrawnTimeline.of(self.spec)
        self.progress = self.timeline.progress
        self._read_events()

    def _read_events(self) -> None:
        timeline = self.timeline
        up = 0
        down = 0
        for event in EventReader(self.run.events).read_new():
            timeline.add(event)
            match event["event"]:
                case "step":
                    self._steps.extend((timeline.now, self.progress.tokens, *self._figures_of(event)))
                    if event.get("expert_load"):
                        self._loads.append(event["expert_load"])
                    for name, series in self._rewards.items():
                        if event.get(name) is not None:
                            series.extend((self.progress.tokens, event[name]))
                case "round" if event.get("router_drift") is not None:
                    self._drifts.extend((self.progress.tokens, event["router_drift"]))
                case "traffic":
                    up += event["bytes_up"]
                    down += event["bytes_down"]
                    self._traffic.extend((timeline.now, up, down))
                case "eval":
                    self.evaluations.append((timeline.now, event["tokens"], event["loss"]))
                    for kind, series_by_name in self.held_out.items():
                        for name, value in event.get(kind, {}).items():
                            series_by_name[name].append((event["tokens"], value))
                case _:
                    fault = fault_in(event, timeline)
                    if fault:
                        self.faults.append(fault)
        timeline.close()

    def _figures_of(self, step: Event) -> list[float]:
        """Returns a step's STEP_FIGURES, with NaN for those that it lacks."""
        peak = self._peaks.get(step["island"])
        mfu = step["tokens"] / step["seconds"] / peak if peak and step["seconds"] else None
        figures = step["loss"], step.get("lr"), step.get("gradient_norm"), mfu
        return [math.nan if figure is None else figure for figure in figures]

    def steps(self, points: int, figure: str = "loss") -> NDArray[np.float64]:
        """Returns rows of seconds, tokens and a figure. Each point is a mean over consecutive steps of any islands."""
        all_figures = np.frombuffer(self._steps).reshape(-1, 2 + len(STEP_FIGURES))
        return _means(all_figures[:, [0, 1, 2 + STEP_FIGURES.index(figure)]], points)

    @functools.cached_property
    def parent(self) -> "History | None":
        """The history of the run that this one is a branch of, if that is still where it was."""
        origin = self.spec.run.parent
        with contextlib.suppress(DilocoError):
            if origin and RunDirectory(origin.dir).read_settings().wandb.id == origin.id:
                return History(RunDirectory(origin.dir))
        return None

    def router_drift(self, points: int) -> NDArray[np.float64]:
        """Returns rows of tokens and of the routers' drift. Each point is a mean over consecutive rounds."""
        return _means(np.frombuffer(self._drifts).reshape(-1, 2), points)

    def reward(self, metric: str, points: int) -> NDArray[np.float64]:
        """Returns rows of tokens and of one of the reward metrics. Each point is a mean over consecutive steps."""
        return _means(np.frombuffer(self._rewards[metric]).reshape(-1, 2), points)

    def expert_load(self) -> NDArray[np.float64] | None:
        """Returns the load by layer and expert over the islands' last steps, or None if there are no experts."""
        return np.array(self._loads, float).mean(axis=0) if self._loads else None

    def traffic(self, points: int) -> NDArray[np.float64]:
        """Returns rows of seconds, and of the bytes up and down until then. The last point is the last total."""
        totals = np.frombuffer(self._traffic).reshape(-1, 3)
        stride = max(1, len(totals) // points, self.spec.active_slots)
        last_first = totals[::-stride]
        return last_first[::-1].T

    def bytes_sent(self, seconds: NDArray[np.float64], tokens: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns the bytes that all islands and the syncer had sent at each of these moments.

        A data-parallel run counts none, and gets the figure of a ring all-reduce.
        """
        spec = self.spec
        if spec.method.has_syncer:
            times, up, down = np.frombuffer(self._traffic).reshape(-1, 3).T
            return np.interp(seconds, np.r_[0, times], np.r_[0, up + down])
        steps = tokens / (spec.islands[0].shape.batch_size * spec.train.seq_len)
        return steps * 2 * (spec.declared_islands - 1) * self._gradient_bytes()

    def _gradient_bytes(self) -> int:
        """Returns the size of the model's gradients.

        A user's own model is not imported for a report, so its size is known only once the run has ended.
        """
        if is_built_in_model(self.spec.model.target):
            return sum(weight.bytes for weight in trained(self.spec.weights()))
        return np.dtype(np.float32).itemsize * (self.progress.end.get("parameters") or 0)

    def spans(self, columns: int) -> dict[str, list[Span]]:
        """Returns each island's spans, at a resolution of about that many columns.

        The waits between steps come last, and are drawn on top of the others.
        """
        width = self.timeline.now / columns
        drawn = {}
        for name in self.progress.islands:
            spans = self.timeline.spans[name]
            if len(spans) > columns:
                spans = _in_columns(spans, width)
            gaps = np.frombuffer(self.timeline.gaps[name]).reshape(-1, 2)
            if len(gaps) > columns:
                gaps = _gathered(gaps, width)
            waits = [Span("waiting", start, end) for start, end in gaps.tolist() if end > start]
            drawn[name] = [*spans, *waits]
        return drawn


def _means(rows: NDArray[np.float64], points: int) -> NDArray[np.float64]:
    """Averages consecutive rows into at most that many points, and returns the result transposed."""
    group_count = max(1, min(points, len(rows) // _LEAST_STEPS_IN_A_MEAN))
    means = [group.mean(axis=0) for group in np.array_split(rows, group_count) if len(group)]
    return np.array(means).reshape(-1, rows.shape[1]).T


def _gathered(gaps: NDArray[np.float64], width: float) -> NDArray[np.float64]:
    """Returns one gap for each column of that width, as long as all the gaps that begin in the column together."""
    columns = (gaps[:, 0] / width).astype(int)
    lengths = np.maximum(0, gaps[:, 1] - gaps[:, 0])
    seconds = np.bincount(columns, weights=lengths)
    starts = width * np.arange(len(seconds))
    return np.stack([starts, starts + seconds], axis=1)


def _in_columns(spans: list[Span], width: float) -> list[Span]:
    """Coarsens spans to columns of that width. A column shows its longest state, or an outage, however short."""
    columns = defaultdict[int, defaultdict[str, float]](lambda: defaultdict(float))
    for state, start, end in spans:
        for column in range(int(start / width), int(end / width) + 1):
            columns[column][state] += min(end, (column + 1) * width) - max(start, column * width)

    drawn: list[Span] = []
    for column, seconds_by_state in sorted(columns.items()):
        outages = [outage for outage in _NEVER_HIDDEN if outage in seconds_by_state]
        state = outages[0] if outages else max(seconds_by_state, key=seconds_by_state.__getitem__)
        start = column * width
        if drawn and drawn[-1].state == state and drawn[-1].end == start:
            start = drawn.pop().start
        drawn.append(Span(state, start, (column + 1) * width))
    return drawn
