"""What `+experiment=gemma12b` costs on this machine: its plan, dry runs and rehearsal. And Gemma 4's. Cold caches."""

from benchmarks.watching import Watch
from support.command import Background, summary

FLAGSHIP = "+experiment=gemma12b"
FLAG = "--xla_force_host_platform_device_count"


def timed(scratch, *arguments, **environment):
    with Background(scratch / "run", *arguments, **environment) as run, Watch(run) as watch:
        code = run.process.wait()
    return f"exit code {code}, {watch.seconds:.1f} s, {watch.peak / 1e9:.1f} GB"


def measure(scratch):
    yield f"plan: {timed(scratch, 'plan', FLAGSHIP)}"
    for flags in (f"{FLAG}=64", f"{FLAG}=8", ""):
        yield f"dry run, XLA_FLAGS={flags}: {timed(scratch, 'train', FLAGSHIP, 'dry_run=true', XLA_FLAGS=flags)}"
    for experiment in "+experiment=gemma4_12b", "+experiment=gemma4_moe":
        yield f"{experiment}, plan: {timed(scratch, 'plan', experiment)}"
        yield f"{experiment}, dry run: {timed(scratch, 'train', experiment, 'dry_run=true')}"
    figures = timed(scratch, "train", FLAGSHIP, "+rehearse=cpu", f"run.dir={scratch}/run")
    result = summary(scratch / "run")
    yield f"rehearsal: {figures}; {result['state']}, {result['islands_per_round']:.1f} islands in a round"
