"""The pictures in docs/benchmarks.md. A benchmark draws its own each time that it runs."""

import statistics

import matplotlib
from matplotlib.figure import Figure

from benchmarks.peers import ROOT

OURS, OTHERS = "#1f6fb2", "#a9b2ba"
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "diloco", "axes.titlelocation": "left"}


@matplotlib.rc_context(STYLE)
def draw_bars(name, panels):
    """`panels` maps a title to a number format and to the samples of each bar. A line spans a bar's samples.

    Bars whose label begins with `diloco` stand out.
    """
    counts = [len(bars) for _, bars in panels.values()]
    figure = Figure((7, 0.26 * sum(counts) + 0.4 * len(counts)), layout="constrained")
    for axes, (title, (form, bars)) in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=counts).flat, panels.items(), strict=True
    ):
        for label, samples in bars.items():
            median = statistics.median(samples)
            axes.barh(label, median, 0.7, color=OURS if label.startswith("diloco") else OTHERS)
            axes.hlines(label, min(samples), max(samples), color="black", linewidth=1)
            axes.annotate(f"{median:{form}}", (max(samples), label), (4, 0), textcoords="offset points", va="center")
        axes.set(title=title, xticks=[], xlim=(0, 1.12 * max(map(max, bars.values()))), frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(ROOT / f"docs/images/{name}.svg", metadata={"Date": None, "Creator": None})
