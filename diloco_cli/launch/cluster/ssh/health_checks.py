"""`diloco doctor` for the hosts of a run."""

from collections.abc import Mapping

import msgspec

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh.machine import Machine, at_once, python
from diloco_cli.launch.cluster.ssh.wheel import build_wheel
from diloco_cli.spec.run import RunSpec
from diloco_cli.worker.health import health_check
from diloco_cli.worker.health.health_check import Findings, HealthCheckRequest

_HEALTH_CHECK_SECONDS = 600


def examine_hosts(spec: RunSpec, requests: Mapping[str, HealthCheckRequest | None]) -> dict[str, Findings]:
    """Installs diloco on each host, and measures those that have a request. What goes wrong is among its flags."""
    wheel = build_wheel(spec)

    def examine(name: str) -> Findings:
        machine = Machine(name, spec)
        try:
            problems = machine.problems()
            if not problems:
                machine.install(wheel)
            request = requests[name]
            if request and not problems:
                measuring = python(["-P", "-m", health_check.__name__], msgspec.json.encode(request))
                in_own_folder = 'cd "$installs"\n'  # a login script may have moved to one that is read-only
                output = machine.run(machine.using(wheel) + in_own_folder + measuring, _HEALTH_CHECK_SECONDS)
                return msgspec.json.decode(output.splitlines()[-1], type=Findings)
        except DilocoError as error:
            problems = [str(error)]
        return Findings(readings=[], baseline={}, flags=problems, baseline_file="", has_saved_baseline=False)

    return dict(zip(requests, at_once(examine, requests), strict=True))
