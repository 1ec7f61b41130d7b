"""The simulator against the paper's goodput table, with the fit of its two constants; and its speed."""

import json
import statistics
import time

from support import paper
from support.command import diloco

CANDIDATES = {
    (1, False): ("restart_seconds", range(60, 101, 2)),
    (1, True): ("reconfigure_seconds", [n / 2 for n in range(16, 31)]),
}
PAPER = "+experiment=paper_goodput", "--json"


def goodput(*overrides):
    return 100 * json.loads(diloco("simulate", *PAPER, *overrides).stdout)["goodput"]


def measure(scratch):
    for key, (name, values) in CANDIDATES.items():
        squares = {each: sum(e**2 for e in paper.errors(key, paper.row(*key, 240, **{name: each}))) for each in values}
        yield f"least squares on the row {key}: simulate.{name}={min(squares, key=squares.get)}"
    errors = []
    for key in paper.PUBLISHED:
        errors += paper.errors(key, row := paper.row(*key, hours=720))
        yield f"{key}: " + ", ".join(f"{a:.1f} ({b})" for a, b in zip(row, paper.PUBLISHED[key], strict=True))
    yield f"mean error {statistics.mean(errors):.2f} points, worst {max(errors):.2f}"
    began, month = time.monotonic(), goodput("simulate.chips=2400000")
    yield f"30 days of 2.4M chips, with both baselines: {time.monotonic() - began:.1f} s; goodput {month:.1f}"
    fast, full = (
        goodput("simulate.chips=2400000", "simulate.hours=1", f"simulate.detail={each}")
        for each in ("membership", "protocol")
    )
    yield f"one hour of them: {fast:.2f} by membership, {full:.2f} by the protocol"
