"""Figures from a run's events, and how they are printed."""

import itertools
import math
import statistics

from support.command import events


def spread(values, form):
    """The median, with the range."""
    values = list(values)
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(ours, theirs, form=".2f"):
    """Of measurements that were taken in pairs, so that the machine's drift cancels."""
    return spread((a / b for a, b in zip(ours, theirs, strict=True)), form)


def step_times(directory):
    """When each island ended each step."""
    times = {}
    for step in events(directory, "step"):
        times.setdefault(step["island"], []).append(step["time"])
    return times


def gaps(timelines, start=0, end=math.inf):
    """Between two steps of one timeline, for the steps that ended in the window."""
    return [b - a for times in timelines for a, b in itertools.pairwise(times) if start < b <= end]


def whole_rounds(directory, names, start, end):
    """The rounds with all these islands in them, as a share of those scheduled: one for each step of the fastest."""
    times = step_times(directory)
    scheduled = (end - start) / min(statistics.mean(gaps([times[name]], start, end)) for name in names)
    rounds = [round for round in events(directory, "round") if start < round["time"] <= end]
    return sum(set(names) <= set(round["islands"]) for round in rounds) / scheduled
