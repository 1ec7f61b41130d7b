"""One step, timed and recorded."""

import time
from collections.abc import Sequence
from typing import Any

from diloco_cli.island.training import Training
from diloco_cli.spec.run import RunSpec


def take_step(
    spec: RunSpec, training: Training, positions: Sequence[int], upcoming: Sequence[int], rate: float, boundary: float
) -> dict[str, Any]:
    """Returns the fields of its event. Its time runs from `boundary`, where the exchange before it began."""
    started = time.monotonic()
    metrics = training.step(list(positions), list(upcoming), rate)
    if (padding := boundary + spec.train.min_step_seconds - time.monotonic()) > 0:
        time.sleep(padding)
    return {
        "tokens": len(positions) * spec.train.seq_len,
        "lr": rate,
        "seconds": time.monotonic() - boundary,
        "exchange_seconds": started - boundary,
        "blocks": sorted({position // spec.data.block_size for position in positions}),
        "data_seconds": training.reader.waited,
        **metrics._asdict(),
    } | ({"repeats": training.reader.newly_repeating} if training.reader.newly_repeating else {})
