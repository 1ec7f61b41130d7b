"""All that a report shows of one run, cut down to what a screen can hold."""

import math
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from diloco_cli.report.faults import FaultRow, fault_in
from diloco_cli.spec.sections import is_built_in_model
from diloco_cli.spec.weights import trained
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventReader
from diloco_cli.store.history.timeline import Timeline
from diloco_cli.store.personal import environment

_NEVER_HIDDEN = "down", "recovering"
_LEAST_STEPS_IN_A_MEAN = 16
_LOADS_IN_A_MEAN = 3  # of each island


class Span(NamedTuple):
    state: str
    start: float
    end: float


@dataclass
class _DrawnTimeline(Timeline):
    spans: defaultdict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    gaps: defaultdict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))

    def on_span(self, island: str, state: str, start: float, end: float) -> None:
        self.spans[island].append(Span(state, start, end))

    def on_gap(self, island: str, start: float, end: float) -> None:
        self.gaps[island].extend((start, end))


class History:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.spec = environment.withheld(run.read_settings())
        self.faults: list[FaultRow] = []
        self.evaluations: list[tuple[float, int, float | None]] = []  # seconds, tokens and loss, as are the steps
        self._steps = array("d")
        self._traffic = array("d")
        self._drifts = array("d")
        self._loads = deque[list[list[float]]](maxlen=_LOADS_IN_A_MEAN * self.spec.active_slots)
        self.timeline = timeline = _DrawnTimeline.of(self.spec)
        self.progress = timeline.progress
        up = 0
        down = 0
        for event in EventReader(run.events).read_new():
            timeline.add(event)
            match event["event"]:
                case "step":
                    loss = math.nan if event["loss"] is None else event["loss"]
                    self._steps.extend((timeline.now, self.progress.tokens, loss))
                    self._loads += filter(None, [event.get("expert_load")])
                case "round" if event.get("router_drift") is not None:
                    self._drifts.extend((self.progress.tokens, event["router_drift"]))
                case "traffic":
                    up = up + event["bytes_up"]
                    down = down + event["bytes_down"]
                    self._traffic.extend((timeline.now, up, down))
                case "eval":
                    self.evaluations.append((timeline.now, event["tokens"], event["loss"]))
                case _ if fault := fault_in(event, timeline):
                    self.faults.append(fault)
        timeline.close()

    def steps(self, points: int) -> NDArray[np.float64]:
        """Seconds, tokens and loss: the means of runs of steps, of all islands together."""
        return _means(np.frombuffer(self._steps).reshape(-1, 3), points)

    def router_drift(self, points: int) -> NDArray[np.float64]:
        """Tokens and drift: the means of runs of rounds."""
        return _means(np.frombuffer(self._drifts).reshape(-1, 2), points)

    def expert_load(self) -> NDArray[np.float64] | None:
        """By layer and expert, over the islands' last steps."""
        return np.array(self._loads, float).mean(axis=0) if self._loads else None

    def traffic(self, points: int) -> NDArray[np.float64]:
        """Seconds, and the bytes up and down until then."""
        totals = np.frombuffer(self._traffic).reshape(-1, 3)
        last_first = totals[:: -max(1, len(totals) // points, self.spec.active_slots)]
        return last_first[::-1].T

    def bytes_sent(self, seconds: NDArray[np.float64], tokens: NDArray[np.float64]) -> NDArray[np.float64]:
        """By all islands and the syncer until then. Data-parallel has no count, and gets that of a ring all-reduce."""
        spec = self.spec
        if spec.method.has_syncer:
            times, up, down = np.frombuffer(self._traffic).reshape(-1, 3).T
            return np.interp(seconds, np.r_[0, times], np.r_[0, up + down])
        steps = tokens / (spec.islands[0].shape.batch_size * spec.train.seq_len)
        return steps * 2 * (spec.declared_islands - 1) * self._gradient_bytes()

    def _gradient_bytes(self) -> int:
        """A user's own model is not imported for a report, so its size is known only once the run has ended."""
        if is_built_in_model(self.spec.model.target):
            return sum(weight.bytes for weight in trained(self.spec.weights()))
        return np.dtype(np.float32).itemsize * (self.progress.end.get("parameters") or 0)

    def spans(self, columns: int) -> dict[str, list[Span]]:
        """By island. Waits between steps come last, and lie on top of the others."""
        width = self.timeline.now / columns
        drawn = {}
        for name in self.progress.islands:
            spans = self.timeline.spans[name]
            gaps = np.frombuffer(self.timeline.gaps[name]).reshape(-1, 2)
            drawn[name] = spans if len(spans) <= columns else _in_columns(spans, width)
            gaps = gaps if len(gaps) <= columns else _gathered(gaps, width)
            drawn[name] = [*drawn[name], *(Span("waiting", start, end) for start, end in gaps.tolist() if end > start)]
        return drawn


def _means(rows: NDArray[np.float64], points: int) -> NDArray[np.float64]:
    parts = np.array_split(rows, max(1, min(points, len(rows) // _LEAST_STEPS_IN_A_MEAN)))
    return np.array([part.mean(axis=0) for part in parts if len(part)]).reshape(-1, rows.shape[1]).T


def _gathered(gaps: NDArray[np.float64], width: float) -> NDArray[np.float64]:
    """One for each column, as long as all of that column's."""
    seconds = np.bincount((gaps[:, 0] / width).astype(int), weights=np.maximum(0, gaps[:, 1] - gaps[:, 0]))
    starts = width * np.arange(len(seconds))
    return np.stack([starts, starts + seconds], axis=1)


def _in_columns(spans: list[Span], width: float) -> list[Span]:
    """Each shows its longest state, or an outage, however short."""
    columns = defaultdict[int, defaultdict[str, float]](lambda: defaultdict(float))
    for state, start, end in spans:
        for column in range(int(start / width), int(end / width) + 1):
            columns[column][state] += min(end, (column + 1) * width) - max(start, column * width)
    drawn: list[Span] = []
    for column, seconds in sorted(columns.items()):
        state = next((each for each in _NEVER_HIDDEN if each in seconds), None) or max(seconds, key=seconds.__getitem__)
        start = column * width
        if drawn and drawn[-1].state == state and drawn[-1].end == start:
            start = drawn.pop().start
        drawn.append(Span(state, start, (column + 1) * width))
    return drawn
