"""What a newcomer waits for: `diloco train` from start to end, in turns with the first release."""

import statistics
import time

from benchmarks.figures import ratios, spread
from benchmarks.peers import FIRST_RELEASE, checked_out
from support.command import diloco, train

REPEATS = 3


def timed(function, *arguments, **environment):
    start = time.monotonic()
    result = function(*arguments, **environment)
    return time.monotonic() - start, result


def measure(scratch):
    for arguments in (["--help"], ["train", "mesh.tensor=3"]):
        seconds = statistics.median(timed(diloco, *arguments)[0] for _ in range(5))
        yield f"diloco {' '.join(arguments)}: {seconds:.2f} s"
    versions, taken = {FIRST_RELEASE: checked_out(FIRST_RELEASE, scratch / "release"), "now": {}}, {}
    diloco("train", "--help", **versions[FIRST_RELEASE])  # which compiles its modules, as an installer would
    for repeat in range(REPEATS):
        for state in "cold", "warm":
            for version, environment in versions.items():
                caches = dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(scratch / f"{version}-{repeat}"))
                run = scratch / f"{version}-{state}-{repeat}"
                taken.setdefault((version, state), []).append(timed(train, run, **environment, **caches))
    for (version, state), runs in taken.items():
        seconds, summaries = zip(*runs, strict=True)
        yield (
            f"{version}, {state} caches: {spread(seconds, '.1f')} s, "
            f"of which {spread((each['training_seconds'] for each in summaries), '.1f')} training; "
            f"held-out loss {spread((each['eval_loss'] for each in summaries), '.3f')}"
        )
        if version == "now":
            yield f"  against {FIRST_RELEASE}: {ratios(seconds, [each for each, _ in taken[FIRST_RELEASE, state]])}"
