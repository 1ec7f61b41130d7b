"""The figures of a report, in Plotly."""

import html
import itertools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.colors import qualitative

from diloco_cli.report.history import History, Span

Runs = Mapping[str, History]  # by label
_STATE_COLORS = {
    "training": "#2e9e6b",
    "goodput": "#2e9e6b",
    "not merged": "#a5d6bd",
    "straggling": "#b455c4",
    "waiting": "#f2c037",
    "evaluating": "#56b4e9",
    "recovering": "#f08a3c",
    "down": "#c9302c",
    "starting": "#c5ccd3",
    "standby": "#7f8c99",
}
_POINTS = 20_000  # of one figure, over all its runs
_MOST_POINTS_OF_A_RUN = 500
_MOST_MARKS = 200  # of faults, on one run's timeline
_LONGEST_LABEL = 60
_MARKER_SYMBOLS = 20  # Plotly has more, which are hard to tell apart
_LEAST_LABELLED_SHARE = 0.03  # a narrower bar has no room for its text
_TIME_UNITS = (86400, "days"), (3600, "hours"), (60, "minutes")

Axis = Literal["tokens", "time", "bytes"]


class Charts:
    """Draws figures of some runs, with one colour for each run and one unit of time for all."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        are_by_token = all(run.spec.objective.name == "next_token" for run in runs.values())
        self._loss_unit = "nats per token" if are_by_token else "loss"
        self._colors = dict(zip(runs, itertools.cycle(qualitative.D3), strict=False))
        self._points = max(20, min(_MOST_POINTS_OF_A_RUN, _POINTS // len(runs)))
        self._height = 360 + 20 * min(len(runs), 12)  # with room for the legend
        self._unit, self._unit_name = _time_unit(max(run.timeline.now for run in runs.values()))

    def loss(self, against: Axis) -> go.Figure:
        """Draws each run's training loss as a line, and its held-out losses as markers."""
        figure = _figure(self._unit_name if against == "time" else against, self._loss_unit, self._height)
        if against == "bytes":  # methods differ by orders of magnitude
            figure.update_xaxes(type="log", tickformat="~s", nticks=3)
        lows = []
        highs = []

        def note_range(loss: NDArray[np.float64], is_held_out: bool) -> None:
            finite = loss[np.isfinite(loss)]
            if len(finite):
                lows.append(finite.min())
                # The first steps are cut off, since they would take up most of the height.
                highs.append(finite.max() if is_held_out else np.quantile(finite, 0.97))

        for label, run in self._runs.items():
            evaluations = np.array(run.evaluations, float).reshape(-1, 3).T
            series_by_kind = {"training": run.steps(self._points), "held-out": evaluations}
            for kind, (seconds, tokens, loss) in series_by_kind.items():
                is_held_out = kind == "held-out"
                style = self._trace_style(label, kind, stands_for_the_run=not is_held_out)
                if is_held_out:
                    style |= {"mode": "markers", "marker": {"size": 9, "line": {"width": 1, "color": "white"}}}
                else:
                    style |= {"mode": "lines", "opacity": 0.7}
                figure.add_scatter(x=_short(self._along(against, run, seconds, tokens)), y=_short(loss), **style)

                note_range(loss, is_held_out)
            if against == "tokens":
                note_range(self._add_ancestry(figure, label, "loss"), is_held_out=False)
        if lows:
            margin = 0.1 * (max(highs) - min(lows)) or 0.1
            figure.update_yaxes(range=[min(lows) - margin / 2, max(highs) + margin])
        return figure

    def of_steps(self, name: str, title: str, tickformat: str) -> go.Figure:
        """Draws one of the steps' figures against tokens, for each run that has it."""
        figure = _figure("tokens", title, self._height)
        for label, run in self._runs.items():
            _, tokens, values = run.steps(self._points, name)
            if np.isfinite(values).any():
                style = self._trace_style(label, title, stands_for_the_run=True)
                style["hovertemplate"] = f"{title} %{{y:{tickformat}}} at %{{x:.4~s}}"
                figure.add_scatter(x=_short(tokens), y=_short(values), mode="lines", **style)
                self._add_ancestry(figure, label, name)
        return figure.update_yaxes(tickformat=tickformat, rangemode="tozero")

    def sets(self) -> go.Figure:
        """Draws the loss on each held-out set."""
        return self._held_out("sets", list(self._highest("sets")), "held-out loss")

    def scores(self, are_shares: bool) -> go.Figure:
        """Draws the scores that are shares, or else the others. On one axis, a perplexity would flatten an accuracy."""
        names = [name for name, highest in self._highest("scores").items() if (highest <= 1) == are_shares]
        return self._held_out("scores", names, "score").update_yaxes(type="linear" if are_shares else "log")

    def _highest(self, kind: str) -> dict[str, float]:
        """Returns the highest value in any run of each held-out figure of a kind."""
        highest: dict[str, float] = {}
        for run in self._runs.values():
            for name, evaluations in run.held_out[kind].items():
                highest[name] = np.nanmax(np.array(evaluations, float)[:, 1], initial=highest.get(name, 0))
        return highest

    def _held_out(self, kind: str, names: list[str], title: str) -> go.Figure:
        """Draws a line for each run and each of the named figures."""
        figure = _figure("tokens", title, self._height)
        is_alone = len(self._runs) == 1
        for label, run in self._runs.items():
            for name in filter(names.__contains__, run.held_out[kind]):
                tokens, values = np.array(run.held_out[kind][name], float).T
                number = names.index(name)
                figure.add_scatter(
                    x=_short(tokens),
                    y=_short(values),
                    mode="lines+markers",
                    name=_text(_shortened(name if is_alone else f"{label}: {name}")),
                    line_color=qualitative.D3[number % len(qualitative.D3)] if is_alone else self._colors[label],
                    marker={"size": 8, "symbol": number % _MARKER_SYMBOLS},
                    hoverlabel_namelength=-1,
                )
        return figure

    def _add_ancestry(self, figure: go.Figure, label: str, name: str) -> NDArray[np.float64]:
        """Marks where a branch begins, and draws its ancestors' steps up to there. Returns the values that it drew.

        An ancestor that is in the report has its own line.
        """
        run = self._runs[label]
        if not run.spec.run.parent:
            return np.empty(0)
        end = run.spec.run.parent.tokens
        figure.add_vline(end, line={"width": 1, "dash": "dot", "color": self._colors[label]})
        shown = {other.spec.wandb.id for other in self._runs.values()}
        drawn = np.empty((3, 0))
        while run.spec.run.parent and run.spec.run.parent.id not in shown and run.parent:
            end = min(end, run.spec.run.parent.tokens)
            shown.add(run.spec.run.parent.id)
            run = run.parent
            steps = run.steps(self._points, name)
            drawn = np.concatenate([steps[:, steps[1] <= end], drawn], axis=1)
        _, tokens, values = drawn
        if len(tokens):
            style = self._trace_style(label, "parent", stands_for_the_run=False)
            figure.add_scatter(x=_short(tokens), y=_short(values), mode="lines", opacity=0.35, **style)
        return values

    def _along(
        self, axis: Axis, run: History, seconds: NDArray[np.float64], tokens: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Returns where some moments of a run lie along an axis."""
        if axis == "bytes":
            return run.bytes_sent(seconds, tokens)
        return tokens if axis == "tokens" else seconds / self._unit

    def traffic(self) -> go.Figure:
        """Draws the bytes that each run has sent up and down so far."""
        figure = _figure(self._unit_name, "bytes so far", self._height)
        for label, run in self._runs.items():
            seconds, bytes_up, bytes_down = run.traffic(self._points)
            for kind, total, dash in (("up", bytes_up, "solid"), ("down", bytes_down, "dot")):
                style = self._trace_style(label, kind, stands_for_the_run=kind == "up")
                figure.add_scatter(
                    x=_short(seconds / self._unit), y=_short(total), mode="lines", line_dash=dash, **style
                )
        return figure.update_yaxes(tickformat="~s", ticksuffix="B", rangemode="tozero")

    def goodput(self) -> go.Figure:
        """Draws a bar for each run, divided by how its devices' time was spent."""
        figure = _rows("share of allocated device time", list(self._runs))
        shares_by_run = [run.timeline.shares() for run in self._runs.values()]
        for state in shares_by_run[0]:
            values = [shares[state] for shares in shares_by_run]
            style = {"name": state, "marker_color": _STATE_COLORS[state], "hovertemplate": "%{x:.1%}"}
            text = [f"{share:.0%}" if share >= _LEAST_LABELLED_SHARE else "" for share in values]
            figure.add_bar(x=values, orientation="h", text=text, textposition="inside", textangle=0, **style)
        return figure.update_layout(barmode="stack").update_xaxes(tickformat=".0%", range=[0, 1])

    def router_drift(self) -> go.Figure:
        figure = _figure("tokens", "share of the routers' length", self._height)
        for label, run in self._runs.items():
            tokens, drift = run.router_drift(self._points)
            if len(tokens):
                style = self._trace_style(label, "drift", stands_for_the_run=True)
                figure.add_scatter(x=_short(tokens), y=_short(drift), mode="lines", **style)
        return figure.update_yaxes(tickformat=".1%", rangemode="tozero")

    def reward(self, metric: str) -> go.Figure:
        """Draws a reward metric of each run that has it: on its steps as a line, and held out as markers."""
        figure = _figure("tokens", metric.replace("_", " "), self._height)
        for label, run in self._runs.items():
            tokens, values = run.reward(metric, self._points)
            if len(tokens):
                style = self._trace_style(label, "training", stands_for_the_run=True)
                figure.add_scatter(x=_short(tokens), y=_short(values), mode="lines", opacity=0.7, **style)
                tokens, values = np.array(run.held_out["metrics"][metric], float).reshape(-1, 2).T
                style = self._trace_style(label, "held-out", stands_for_the_run=False)
                figure.add_scatter(x=_short(tokens), y=_short(values), mode="markers", marker_size=9, **style)
        return figure

    def expert_load(self, load: NDArray[np.float64]) -> go.Figure:
        figure = _figure("expert", "layer with experts", height=min(600, 130 + 24 * len(load)))
        colors = {"colorscale": "RdBu", "reversescale": True, "zmin": 0, "zmax": 2}  # white is an even load
        hover = "expert %{x} of layer %{y}: %{z:.2f}<extra></extra>"
        figure.add_heatmap(z=load.round(3).tolist(), xgap=1, ygap=1, hovertemplate=hover, **colors)
        figure.update_xaxes(showgrid=False)
        figure.update_yaxes(showgrid=False, autorange="reversed", dtick=1 + len(load) // 16)
        return figure.update_layout(showlegend=False)

    def timeline(self, run: History) -> go.Figure:
        """Draws a row for each of a run's islands and syncers, with its states over time and its faults."""
        all_islands = sum(len(history.progress.islands) for history in self._runs.values())
        spans = run.spans(columns=max(10, min(1000, 2 * _POINTS // all_islands)))
        roles = [*spans, *run.spec.syncers]
        figure = _rows(self._unit_name, roles)
        self._add_states(figure, list(spans.values()))
        self._add_faults(figure, run, roles)
        return figure.update_layout(barmode="overlay").update_xaxes(range=[0, run.timeline.now / self._unit])

    def _add_states(self, figure: go.Figure, spans_by_row: list[list[Span]]) -> None:
        for state, color in _STATE_COLORS.items():
            found = []
            for row, spans in enumerate(spans_by_row):
                found += [(row, span.start, span.end) for span in spans if span.state == state]
            if found:
                rows, starts, ends = np.array(found).T
                bars = {"y": rows.astype(int).tolist(), "base": _short(starts / self._unit), "orientation": "h"}
                style = {"name": state, "width": 0.8, "marker": {"color": color, "line_width": 0}, "hoverinfo": "name"}
                figure.add_bar(x=_short((ends - starts) / self._unit), **bars, **style)

    def _add_faults(self, figure: go.Figure, run: History, roles: list[str]) -> None:
        """Marks the run's latest faults. Beyond ten runs, each gets fewer marks."""
        most = max(10, 10 * _MOST_MARKS // max(10, len(self._runs)))
        all_faults = [fault for fault in run.faults if fault.role in roles and fault.event != "recovery"]
        shown = all_faults[-most:]
        if shown:
            figure.add_scatter(
                x=[fault.seconds / self._unit for fault in shown],
                y=[roles.index(fault.role) for fault in shown],
                text=[_text(fault.what) for fault in shown],
                hoverinfo="text",
                mode="markers",
                marker={"symbol": "x-thin", "size": 7, "line": {"width": 1.5, "color": "#222"}},
                name="fault" if len(all_faults) <= most else f"the last {most} faults",
            )

    def _trace_style(self, label: str, kind: str, stands_for_the_run: bool) -> dict[str, Any]:
        """Returns the colour, legend and hover text for one kind of line of a run.

        For a single run, the legend tells its lines apart. For several, it has one entry for each run, taken from the
        line that `stands_for_the_run`.
        """
        is_alone = len(self._runs) == 1
        return {
            "name": kind if is_alone else _text(_shortened(label)),
            "legendgroup": kind if is_alone else label,
            "showlegend": is_alone or stands_for_the_run,
            "line_color": self._colors[label],
            "hovertemplate": f"{kind} %{{y:.4~s}} at %{{x:.4~s}}",
            "hoverlabel_namelength": -1,
        }


def _time_unit(longest_seconds: float) -> tuple[int, str]:
    """Returns the seconds and the name of the largest unit that goes at least three times into that time."""
    for seconds, name in _TIME_UNITS:
        if longest_seconds >= 3 * seconds:
            return seconds, name
    return 1, "seconds"


def _figure(x_title: str, y_title: str | None, height: int) -> go.Figure:
    axis = {"gridcolor": "#e8ebee", "zeroline": False, "automargin": True}
    return go.Figure(
        layout={
            "template": "none",
            "height": height,
            "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "showlegend": True,
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0, "tracegroupgap": 0},
            "xaxis": axis | {"title": {"text": x_title, "standoff": 8}},
            "yaxis": axis | {"title": {"text": y_title, "standoff": 8}},
        }
    )


def _rows(x_title: str, labels: list[str]) -> go.Figure:
    """Returns an empty figure with a row for each label.

    The page writes the legend for it. On a narrow screen, Plotly's own would wrap and cover the bars.
    """
    row_height = 28 if len(labels) <= 16 else 14
    figure = _figure(x_title, y_title=None, height=max(140, 80 + len(labels) * row_height))
    figure.update_layout(showlegend=False)
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [_text(_shortened(label)) + " " for label in labels]}
    return figure.update_yaxes(range=[len(labels) - 0.5, -0.5], showgrid=False, fixedrange=True, **ticks)


def _text(text: str) -> str:
    """Escapes a user's text, since Plotly reads tags in its labels."""
    return html.escape(text, quote=False)


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def _short(values: Any) -> list[float]:
    """Rounds the values to six digits, which keeps the page small."""
    return [float(f"{value:.6g}") for value in values]
