"""One step, timed and recorded."""

import random
import time
from collections.abc import Sequence
from typing import Any

from diloco_cli.island.timing import HostTiming
from diloco_cli.island.training import Training
from diloco_cli.spec.run import RunSpec
from diloco_cli.sync.messages import HostShare, Timing


def take_step(
    spec: RunSpec, training: Training, positions: Sequence[int], upcoming: Sequence[int], rate: float, boundary: float
) -> dict[str, Any]:
    """Returns the fields of its event. Its time runs from `boundary`, where the exchange before it began."""
    pace = spec.train.min_step_seconds * len(positions) / training.batch_size * random.gauss(1, spec.chaos.jitter)
    exchange_seconds = time.monotonic() - boundary
    metrics = training.step(list(positions), list(upcoming), rate, max(0.0, pace - exchange_seconds))
    hosts = training.hosts.timings
    fields = {
        "tokens": len(positions) * spec.train.seq_len,
        "lr": rate,
        "seconds": time.monotonic() - boundary,
        "exchange_seconds": exchange_seconds,
        **hosts[0]._asdict(),
        "blocks": sorted({position // spec.data.block_size for position in positions}),
        **metrics._asdict(),
    }
    extras = {"repeats": training.reader.newly_repeating, "hosts": [each._asdict() for each in hosts if hosts[1:]]}
    return fields | {key: value for key, value in extras.items() if value}


def follow_profile(spec: RunSpec, training: Training, next_step: int | None) -> bool:
    """Starts or stops the trace before that step, or stops it for None. Returns whether the step is disturbed."""
    first, was_on = spec.profile.first_step, training.profiler.is_on
    is_wanted = bool(first and next_step and first <= next_step < first + spec.profile.steps)
    if is_wanted != was_on:
        training.trace(is_wanted)
    return is_wanted or was_on


def slowest_hosts(hosts: Sequence[HostTiming], is_disturbed: bool) -> Timing:
    data, compute, stalled, _ = (HostShare(max(each), each.index(max(each))) for each in zip(*hosts, strict=True))
    return Timing(data, compute, stalled, is_disturbed)
