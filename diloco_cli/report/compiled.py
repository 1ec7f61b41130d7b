"""What a dry run says of the programs that it has compiled."""

from collections import Counter
from collections.abc import Iterator

from diloco_cli.plan.compile_process import CompileResult
from diloco_cli.plan.schema import PoolPlan
from diloco_cli.wording import gibibytes, size


def programs(outcome: CompileResult) -> str:
    """Returns the line that says how many programs were compiled, and with which attention kernel."""
    seconds = sum(program.seconds for program in outcome.programs.values())
    line = f"  {len(outcome.programs)} programs compiled in {seconds:.0f} s, with {outcome.kernel} attention."
    if outcome.kernel != "cudnn":
        return line
    if outcome.has_asked_cudnn:
        return f"{line} cuDNN has accepted it."
    return f"{line} cuDNN itself cannot be asked here, so its workspace is estimated."


def memory(needed: int, pool: PoolPlan) -> str:
    """Returns the line that sets the bytes `needed` by the compiler's figures against the plan's estimate."""
    planned = f"{gibibytes(pool.bytes_per_device)} estimated ({pool.bytes_per_device / needed - 1:+.0%})"
    return f"  In all: {gibibytes(needed)} GiB by the compiler, {planned}, of {gibibytes(pool.capacity_bytes)}."


def collectives(outcome: CompileResult, microbatches: int) -> Iterator[str]:
    """Yields the lines on what the collectives of a GPU's step move. Its program runs once for each microbatch."""
    if not (outcome.schedule and outcome.schedule.collectives):
        return
    found = outcome.schedule.collectives
    by_kind = Counter[str]()
    for collective in found:
        by_kind[collective.kind] += microbatches * collective.bytes
    kinds = ", ".join(f"{size(amount)} by {kind}" for kind, amount in by_kind.most_common())
    yield f"  In a step, collectives deliver {size(by_kind.total())} to each device: {kinds}."
    runs = microbatches * sum(collective.times for collective in found)
    overlapping = microbatches * sum(collective.times for collective in found if collective.overlaps)
    yield f"  {overlapping:,} of those {runs:,} collectives overlap with computation."
