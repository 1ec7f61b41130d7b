"""`diloco doctor` for the hosts of a run."""

import functools
from collections.abc import Mapping

import msgspec

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.ssh.machine import Machine, at_once, python
from diloco_cli.launch.cluster.ssh.ports import Routes
from diloco_cli.launch.cluster.ssh.survey import survey
from diloco_cli.launch.cluster.ssh.wheel import Wheel, build_wheel
from diloco_cli.spec.run import RunSpec
from diloco_cli.worker.health import health_check
from diloco_cli.worker.health.health_check import Findings, HealthCheckRequest

_HEALTH_CHECK_SECONDS = 600


class Examination:
    """Looks at a run's hosts in two steps, the first of which installs nothing and takes seconds."""

    def __init__(self, spec: RunSpec, requests: Mapping[str, HealthCheckRequest | None]) -> None:
        """A host whose request is None runs only the syncer, and is not measured."""
        self._spec = spec
        self._requests = requests
        self._machine = functools.cache(functools.partial(Machine, spec=spec))
        self._flags: dict[str, list[str]] = {name: [] for name in requests}
        self._usable: list[str] = []

    def look_over(self, tests_port: bool) -> list[str]:
        """Returns the flags of hosts that a run would refuse, and of those that cannot reach the syncer's port."""
        listed = [host for pool in self._spec.pools.values() for host in pool.machines]
        problems = survey(self._spec, self._machine, {name: listed.count(name) for name in self._requests})
        for name, found in problems.items():
            self._flags[name] += found
        self._usable = [name for name in self._requests if not problems[name]]
        if tests_port:
            self._test_port()
        return [flag for flags in self._flags.values() for flag in flags]

    def measure(self) -> dict[str, Findings]:
        """Installs diloco on the usable hosts, and measures those that have a request. Returns all findings."""
        findings = {name: _unmeasured([]) for name in self._requests}
        if self._usable:
            measure_host = functools.partial(self._measure, build_wheel(self._spec))
            findings.update(zip(self._usable, at_once(measure_host, self._usable), strict=True))
        for name, found in findings.items():
            found.flags = self._flags[name] + found.flags
        return findings

    def _test_port(self) -> None:
        syncer_host = self._spec.syncer_host
        machines = [self._machine(name) for name in self._requests if name != syncer_host]
        callers = [machine for machine in machines if machine.has_answered]
        if not callers or (syncer_host and not self._machine(syncer_host).has_answered):
            return
        try:
            closed = Routes(self._spec, self._machine).closed_ports(callers)
        except DilocoError as error:
            closed = {syncer_host or callers[0].name: str(error)}
        for name, flag in closed.items():
            self._flags[name].append(flag)

    def _measure(self, wheel: Wheel, name: str) -> Findings:
        machine = self._machine(name)
        request = self._requests[name]
        try:
            machine.install(wheel)
            if not request:
                return _unmeasured([])
            measuring = python(["-P", "-m", health_check.__name__], msgspec.json.encode(request))
            in_own_folder = 'cd "$installs"\n'  # a login script may have moved to one that is read-only
            output = machine.run(machine.using(wheel) + in_own_folder + measuring, _HEALTH_CHECK_SECONDS)
        except DilocoError as error:
            return _unmeasured([str(error)])
        return msgspec.json.decode(output.splitlines()[-1], type=Findings)


def _unmeasured(flags: list[str]) -> Findings:
    return Findings(readings=[], baseline={}, flags=flags, baseline_file="", has_saved_baseline=False)
