"""What a newcomer waits for: `diloco train` from start to end, in turns with the first release."""

import statistics
import time

from benchmarks.figures import ratios, spread
from benchmarks.peers import FIRST_RELEASE, checked_out
from support.command import diloco, train

REPEATS = 3
SHORTER = "train.tokens=780000"  # enough for the loss of the first release


def timed(function, *arguments, **environment):
    start = time.monotonic()
    result = function(*arguments, **environment)
    return time.monotonic() - start, result


def measure(scratch):
    for arguments in (["--help"], ["train", "mesh.tensor=3"]):
        seconds = statistics.median(timed(diloco, *arguments)[0] for _ in range(5))
        yield f"diloco {' '.join(arguments)}: {seconds:.2f} s"
    release, taken = checked_out(FIRST_RELEASE, scratch / "release"), {}
    versions = {FIRST_RELEASE: ((), release), "now": ((), {}), "now, shorter": ((SHORTER,), {})}
    diloco("train", "--help", **release)  # which compiles its modules, as an installer would
    for repeat in range(REPEATS):
        for state in "cold", "warm":
            for number, (version, (overrides, environment)) in enumerate(versions.items()):
                caches = dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(scratch / f"{number}-{repeat}"))
                run = scratch / f"{number}-{state}-{repeat}"
                taken.setdefault((version, state), []).append(timed(train, run, *overrides, **environment, **caches))
    for (version, state), runs in taken.items():
        seconds, summaries = zip(*runs, strict=True)
        yield (
            f"{version}, {state} caches: {spread(seconds, '.1f')} s, "
            f"of which {spread((each['training_seconds'] for each in summaries), '.1f')} training; "
            f"held-out loss {spread((each['eval_loss'] for each in summaries), '.3f')}"
        )
        if version != FIRST_RELEASE:
            yield f"  against {FIRST_RELEASE}: {ratios(seconds, [each for each, _ in taken[FIRST_RELEASE, state]])}"
