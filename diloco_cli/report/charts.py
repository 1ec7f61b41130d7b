"""The figures of a report, in Plotly."""

import html
import itertools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.colors import qualitative

from diloco_cli.report.history import History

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
_MOST_MARKS = 200
_LONGEST_LABEL = 60


class Charts:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._colors = dict(zip(runs, itertools.cycle(qualitative.D3), strict=False))
        self._points = max(20, min(_MOST_POINTS_OF_A_RUN, _POINTS // len(runs)))
        self._height = 360 + 20 * min(len(runs), 12)  # with room for the legend
        longest = max(each.timeline.now for each in runs.values())
        units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
        self._unit, self._unit_name = next((each for each in units if longest >= 3 * each[0]), (1, "seconds"))

    def loss(self, against: Literal["tokens", "time", "bytes"]) -> go.Figure:
        figure = _figure(self._unit_name if against == "time" else against, "nats per token", self._height)
        if against == "bytes":  # methods differ by orders of magnitude
            figure.update_xaxes(type="log", tickformat="~s", nticks=3)
        lows = []
        highs = []
        for label, run in self._runs.items():
            evaluations = np.array(run.evaluations, float).reshape(-1, 3).T
            for (seconds, tokens, loss), is_held_out in ((run.steps(self._points), False), (evaluations, True)):
                if against == "bytes":
                    x = run.bytes_sent(seconds, tokens)
                else:
                    x = tokens if against == "tokens" else seconds / self._unit
                style: dict[str, Any] = {
                    "mode": "markers",
                    "marker": {"size": 9, "line": {"width": 1, "color": "white"}},
                }
                style = style if is_held_out else {"mode": "lines", "opacity": 0.7}
                kind = "held-out" if is_held_out else "training"
                figure.add_scatter(x=_short(x), y=_short(loss), **style, **self._of(label, kind, not is_held_out))
                finite = loss[np.isfinite(loss)]
                if len(finite):
                    lows.append(finite.min())
                    highs.append(finite.max() if is_held_out else np.quantile(finite, 0.97))
        if lows:  # the first steps would take up most of the height
            margin = 0.1 * (max(highs) - min(lows)) or 0.1
            figure.update_yaxes(range=[min(lows) - margin / 2, max(highs) + margin])
        return figure

    def traffic(self) -> go.Figure:
        figure = _figure(self._unit_name, "bytes so far", self._height)
        for label, run in self._runs.items():
            seconds, *totals = run.traffic(self._points)
            for total, kind, dash in zip(totals, ("up", "down"), ("solid", "dot"), strict=True):
                style = self._of(label, kind, kind == "up") | {"mode": "lines", "line_dash": dash}
                figure.add_scatter(x=_short(seconds / self._unit), y=_short(total), **style)
        return figure.update_yaxes(tickformat="~s", ticksuffix="B", rangemode="tozero")

    def goodput(self) -> go.Figure:
        figure = _rows("share of allocated device time", list(self._runs))
        shares = [run.timeline.shares() for run in self._runs.values()]
        for part in shares[0]:
            values = [each[part] for each in shares]
            style = {"name": part, "marker_color": _STATE_COLORS[part], "hovertemplate": "%{x:.1%}"}
            text = [f"{each:.0%}" if each >= 0.03 else "" for each in values]
            figure.add_bar(x=values, orientation="h", text=text, textposition="inside", textangle=0, **style)
        return figure.update_layout(barmode="stack").update_xaxes(tickformat=".0%", range=[0, 1])

    def router_drift(self) -> go.Figure:
        figure = _figure("tokens", "share of the routers' length", self._height)
        for label, run in self._runs.items():
            tokens, drift = run.router_drift(self._points)
            if len(tokens):
                figure.add_scatter(x=_short(tokens), y=_short(drift), mode="lines", **self._of(label, "drift", True))
        return figure.update_yaxes(tickformat=".1%", rangemode="tozero")

    def expert_load(self, load: NDArray[np.float64]) -> go.Figure:
        figure = _figure("expert", "layer with experts", height=min(600, 130 + 24 * len(load)))
        colors = {"colorscale": "RdBu", "reversescale": True, "zmin": 0, "zmax": 2}  # white is an even load
        hover = "expert %{x} of layer %{y}: %{z:.2f}<extra></extra>"
        figure.add_heatmap(z=load.round(3).tolist(), xgap=1, ygap=1, hovertemplate=hover, **colors)
        figure.update_xaxes(showgrid=False).update_yaxes(
            showgrid=False, autorange="reversed", dtick=1 + len(load) // 16
        )
        return figure.update_layout(showlegend=False)

    def timeline(self, run: History) -> go.Figure:
        islands = sum(len(each.progress.islands) for each in self._runs.values())
        spans = run.spans(max(10, min(1000, 2 * _POINTS // islands)))
        roles = [*spans, *run.spec.syncers]
        figure = _rows(self._unit_name, roles)
        for state, color in _STATE_COLORS.items():
            found = [
                (row, *span[1:]) for row, each in enumerate(spans.values()) for span in each if span.state == state
            ]
            if found:
                rows, starts, ends = np.array(found).T
                bars = {"y": rows.astype(int).tolist(), "base": _short(starts / self._unit), "orientation": "h"}
                style = {"name": state, "width": 0.8, "marker": {"color": color, "line_width": 0}, "hoverinfo": "name"}
                figure.add_bar(x=_short((ends - starts) / self._unit), **bars, **style)
        most = max(10, 10 * _MOST_MARKS // max(10, len(self._runs)))
        every_fault = [each for each in run.faults if each.role in roles and each.event != "recovery"]
        faults = every_fault[-most:]
        if faults:
            figure.add_scatter(
                x=[each.seconds / self._unit for each in faults],
                y=[roles.index(each.role) for each in faults],
                text=[_text(each.what) for each in faults],
                hoverinfo="text",
                mode="markers",
                marker={"symbol": "x-thin", "size": 7, "line": {"width": 1.5, "color": "#222"}},
                name="fault" if len(every_fault) <= most else f"the last {most} faults",
            )
        return figure.update_layout(barmode="overlay").update_xaxes(range=[0, run.timeline.now / self._unit])

    def _of(self, label: str, kind: str, stands_for_the_run: bool) -> dict[str, Any]:
        """Alone, a run's legend tells its lines apart. Beside others, it tells the runs apart."""
        is_alone = len(self._runs) == 1
        return {
            "name": kind if is_alone else _text(_shortened(label)),
            "legendgroup": kind if is_alone else label,
            "showlegend": is_alone or stands_for_the_run,
            "line_color": self._colors[label],
            "hovertemplate": f"{kind} %{{y:.4~s}} at %{{x:.4~s}}",
            "hoverlabel_namelength": -1,
        }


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
    """The page writes its legend. On a narrow screen, Plotly's would wrap and cover the bars."""
    figure = _figure(x_title, None, height=max(140, 80 + len(labels) * (28 if len(labels) <= 16 else 14)))
    figure.update_layout(showlegend=False)
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [_text(_shortened(each)) + " " for each in labels]}
    return figure.update_yaxes(range=[len(labels) - 0.5, -0.5], showgrid=False, fixedrange=True, **ticks)


def _text(text: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(text, quote=False)


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def _short(values: Any) -> list[float]:
    return [float(f"{each:.6g}") for each in values]
