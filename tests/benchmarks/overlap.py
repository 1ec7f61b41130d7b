"""What a longer overlap costs in held-out loss: three islands of the default job, trained on simulated tapes."""

import statistics
from concurrent.futures import ThreadPoolExecutor

from support.command import diloco, summary

JOB = "topology.count=3", "simulate.step_seconds=0.1", "simulate.chip_mtbf_days=null", "simulate.tape=true"
SEEDS = 1, 2
ROUND_TRIPS_MS, SHARES = (0, 300, 900), (0, 0.5, 1)


def loss(directory, *overrides):
    for command in ("simulate", f"run.dir={directory}", *JOB, *overrides), ("replay", directory):
        assert (result := diloco(*command)).returncode == 0, result.stderr
    return summary(directory / "replay")["eval_loss"]


def measure(scratch):
    def losses(rtt_ms, share):
        settings = f"topology.link_rtt_ms={rtt_ms}", f"method.keep_progress={share}", "eval.count=1"
        with ThreadPoolExecutor(len(SEEDS)) as runs:
            return list(runs.map(lambda n: loss(scratch / f"{rtt_ms}-{share}-{n}", f"seed={n}", *settings), SEEDS))

    reference = None
    for rtt_ms in ROUND_TRIPS_MS:
        for share in SHARES:
            mean = statistics.mean(found := losses(rtt_ms, share))
            reference = reference or mean
            listed = ", ".join(f"{each:.4f}" for each in found)
            yield f"{rtt_ms} ms, method.keep_progress={share}: {listed} ({mean / reference - 1:+.2%})"
