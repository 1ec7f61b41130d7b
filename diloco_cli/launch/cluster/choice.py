"""Which scheduler a run has."""

from diloco_cli.launch.cluster.scheduler import Scheduler
from diloco_cli.spec.platforms import Gke, Slurm
from diloco_cli.spec.run import RunSpec


def scheduler_of(spec: RunSpec) -> Scheduler:
    """A local run has none, which is as good as having its user for one. Only the one that is needed is imported."""
    if isinstance(spec.platform, Gke):
        from diloco_cli.launch.cluster.gke import GkeScheduler

        return GkeScheduler(spec, spec.platform)
    if isinstance(spec.platform, Slurm):
        from diloco_cli.launch.cluster.slurm import SlurmScheduler

        return SlurmScheduler(spec, spec.platform)
    from diloco_cli.launch.cluster.manual import ManualScheduler

    return ManualScheduler(spec)
