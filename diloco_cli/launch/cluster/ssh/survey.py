"""All that stands against using a run's hosts, found out before anything is installed."""

from collections.abc import Callable, Mapping

from diloco_cli.launch.cluster.ssh import disks
from diloco_cli.launch.cluster.ssh.machine import Machine, at_once
from diloco_cli.spec.run import RunSpec


def survey(spec: RunSpec, machine: Callable[[str], Machine], islands: Mapping[str, int]) -> dict[str, list[str]]:
    """Returns the problems of each host in `islands`, which says how many islands it is to run."""
    names = sorted(islands)
    problems = dict(zip(names, at_once(lambda name: machine(name).problems(), names), strict=True))
    usable = [name for name in names if not problems[name]]
    if usable:
        sizes = disks.sizes_of(spec)
        for name in usable:
            problems[name] += disks.loss_at_a_stop(machine(name), spec)
            problems[name] += disks.lack_of_space(machine(name), spec, sizes, islands[name])
    return problems
