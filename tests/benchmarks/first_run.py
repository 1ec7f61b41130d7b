"""What a newcomer waits for."""

import statistics
import time

from support.command import diloco, train


def timed(function, *arguments):
    start = time.monotonic()
    result = function(*arguments)
    return time.monotonic() - start, result


def measure(scratch):
    for arguments in (["--help"], ["train", "mesh.tensor=3"]):
        seconds = statistics.median(timed(diloco, *arguments)[0] for _ in range(5))
        yield f"diloco {' '.join(arguments)}: {seconds:.2f} s"
    for cache in ("cold", "warm"):
        seconds, summary = timed(train, scratch / cache)
        yield (
            f"diloco train, {cache} compile cache: {seconds:.0f} s, of which {summary['training_seconds']:.0f} s "
            f"training; held-out loss {summary['eval_loss']:.3f}; {summary['islands_per_round']:.1f} islands per round"
        )
