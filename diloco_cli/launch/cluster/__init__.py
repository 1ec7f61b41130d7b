"""Runs that no `diloco train` process stays to look after: on GKE, on Slurm, over SSH, or started by hand."""

from diloco_cli.launch.cluster.gke.scheduler import GkeScheduler
from diloco_cli.launch.cluster.manual import ManualScheduler
from diloco_cli.launch.cluster.scheduler import Scheduler
from diloco_cli.launch.cluster.slurm import SlurmScheduler
from diloco_cli.launch.cluster.ssh.scheduler import SshScheduler
from diloco_cli.spec.run import RunSpec


def scheduler_of(spec: RunSpec) -> Scheduler:
    """Returns the scheduler of the run's platform. A local run has none, and gets the manual one, its user."""
    kinds: dict[str, type[Scheduler]] = {"gke": GkeScheduler, "slurm": SlurmScheduler, "ssh": SshScheduler}
    return kinds.get(spec.platform.name, ManualScheduler)(spec)
