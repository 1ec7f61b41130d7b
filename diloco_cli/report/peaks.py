"""The rates at which islands would train at the peak of their chips, against which their MFU is measured."""

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec


def peak_of(spec: RunSpec, island: IslandSpec) -> float | None:
    """Returns an island's peak in tokens per second, or None on CPUs, whose peak is not known."""
    if island.shape.chip.platform == "cpu":
        return None
    from diloco_cli.plan.step_time import StepTime  # slow to import

    return StepTime(spec, spec.weights()).peak_tokens_per_second(island.shape)


def peaks(spec: RunSpec) -> dict[str, float | None]:
    """Returns the peak of each island that the run starts with."""
    one_of_each_pool = {island.pool: island for island in spec.islands}
    by_pool = {pool: peak_of(spec, island) for pool, island in one_of_each_pool.items()}
    return {island.name: by_pool[island.pool] for island in spec.islands}
