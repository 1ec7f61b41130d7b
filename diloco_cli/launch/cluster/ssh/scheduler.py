"""Each role is a job of the restarter on its own machine.

For each remote one, this machine has a second job: its *session*, an SSH connection that is made again whenever it
breaks. A session starts the role again on a host that was rebooted or wiped, and carries its tunnel if it needs one.
"""

import functools
import hashlib
import secrets
import shlex
import time
from collections.abc import Collection, Sequence
from typing import cast

import msgspec

from diloco_cli.errors import DilocoError, warn
from diloco_cli.launch.cluster.scheduler import JobStatus, Role, Scheduler, announce, stem
from diloco_cli.launch.cluster.ssh.machine import Machine, at_once, exports, python
from diloco_cli.launch.cluster.ssh.wheel import Wheel, build_wheel
from diloco_cli.report import tracking
from diloco_cli.spec.platforms import UNSET, Ssh, host_and_path
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.buckets.object_stores import environment_for
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import is_url
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.personal import trust
from diloco_cli.transport import security
from diloco_cli.transport.addresses import with_port
from diloco_cli.worker import restarter
from diloco_cli.worker.restarter import Job, JobStates

_SESSION = ".session"
_RECONNECT_SECONDS = 5
_START_SECONDS = 60
_IF_INSTALLED = 'python=$installs/current/bin/python\n[ -x "$python" ] || { echo; echo {}; exit; }\n'


class SshScheduler(Scheduler):
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._platform = cast(Ssh, spec.platform)
        self._prefix = f"{stem(spec)}-"
        self._machine = functools.cache(functools.partial(Machine, spec=spec))
        self._launch = secrets.token_hex(8)

    def problems(self) -> list[str]:
        names = {*filter(None, self._declared_hosts().values())}
        announce(self._platform.env, ", ".join(sorted(names)))
        return [each for found in at_once(lambda name: self._machine(name).problems(), sorted(names)) for each in found]

    def problems_of_joining(self) -> list[str]:
        name = next(iter(self._spec.pools.values())).machines[0]
        announce(self._platform.env, name)
        return self._machine(name).problems()

    def directory(self) -> RunDirectory:
        """Another machine's disk is reached through the diloco that is installed there."""
        path = self._spec.run.dir
        host = self._spec.syncer_host
        if not host or (path and not path.startswith("ssh://")):
            return super().directory()
        self._install([host])
        return RunDirectory(path or f"ssh://{host}/~/{time.strftime('runs/%Y-%m-%d_%H-%M-%S')}")

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        return {
            f"{role.name}.txt": f"# on {role.machine or 'this machine'}\ndiloco {shlex.join(_arguments(role, UNSET))}\n"
            for role in roles
        }

    def submit(self, roles: Sequence[Role]) -> None:
        """The islands follow once the syncer answers, which shows which of them can reach it."""
        self._install([role.machine for role in roles if role.machine])
        try:
            for role in (role for role in roles if not role.island):
                self._start_syncer(role)
            at_once(self._start_island, [role for role in roles if role.island])
        except BaseException:
            self._stop([(role.machine, role.name) for role in roles])
            raise

    def report(self) -> dict[str, JobStatus]:
        hosts = self._hosts()
        here = restarter.states(f"{self._prefix}*")
        names = list(set(hosts.values()))
        by_host = dict(zip(names, at_once(self._states_on, names), strict=True))
        statuses = {}
        for role, host in hosts.items():
            states = by_host[host]
            session = here.get(self._prefix + role + _SESSION)
            is_retried = bool(session and session.is_alive)
            if isinstance(states, DilocoError):
                statuses[role] = JobStatus(is_retried, str(states).rstrip("."))
            elif (state := states.get(self._prefix + role)) and (state.is_alive or state.is_over):
                statuses[role] = JobStatus(not state.is_over, state.reason or (session.reason if session else None))
            elif state or is_retried:
                statuses[role] = JobStatus(is_retried, f"it is not running on {host or 'this machine'}")
        if SYNCER in statuses and not statuses[SYNCER].is_active:  # islands that are left only wait to give up
            return {role: each._replace(is_active=False) for role, each in statuses.items()}
        return statuses

    def withdraw(self) -> None:
        hosts = set(self._hosts().values())
        self._stop({(host, "*") for host in hosts})
        at_once(self._remove_tokens_from, filter(None, hosts))

    def _remove_tokens_from(self, host: str) -> None:
        """An island removes its copy when the run ends, unless it is down by then."""
        from diloco_cli.worker.remote_bootstrap import script_removing_tokens  # slow to import

        try:
            self._machine(host).run(script_removing_tokens(self._spec), _START_SECONDS)
        except DilocoError:
            warn(f"{host} may still have a copy of the run's tokens, in ~/.cache/diloco/runs/. Remove it there.")

    @functools.cached_property
    def _wheel(self) -> Wheel:
        return build_wheel(self._spec)

    @functools.cached_property
    def _security(self) -> security.Security:
        return security.Security.of_island(self._run.secrets, self._spec.network)

    def _declared_hosts(self) -> dict[str, str | None]:
        roles = Role(self._spec), *(Role(self._spec, island) for island in self._spec.islands)
        return {role.name: role.machine for role in roles}

    def _hosts(self) -> dict[str, str | None]:
        """By role, with the islands that have joined since the last launch. None is this machine."""
        joined = {name.removesuffix(".yaml") for name in (self._run.path / "joins").entries()}
        if joined:
            sessions = (name for name, state in restarter.states(f"{self._prefix}*").items() if state.is_alive)
            known = (name.removeprefix(self._prefix).removesuffix(_SESSION) for name in sessions)
            joined &= {*known, *read_progress(self._run, self._spec).islands}
        specs = {name: self._run.read_joiners_settings(name) for name in sorted(joined)}
        return self._declared_hosts() | {name: Role(each, each.joiner(name)).machine for name, each in specs.items()}

    def _install(self, names: Sequence[str]) -> None:
        print(f"Installing diloco on {', '.join(names := list(dict.fromkeys(names)))}, unless it is there.", flush=True)
        at_once(functools.partial(Machine.install, wheel=self._wheel), map(self._machine, names))

    def _start_syncer(self, role: Role) -> None:
        run = self._run
        spec = self._spec
        epoch = self._epoch()
        variables = tracking.variables_for_syncer(spec)
        folder = _arguments(role, "")[1]
        if role.machine:
            from diloco_cli.worker.remote_bootstrap import copy_tokens_into  # slow to import

            copy_tokens_into(run, spec)
            variables |= environment_for([str(run.path), *spec.data.prepared])
            announce(variables, role.machine)
            variables |= self._tls_variables()
        variables |= self._secrets()
        job = self._job(role, "", variables, log=None if is_url(folder) else f"{folder}/logs/{SYNCER}.log")
        self._start(role, job, *([f"-L{self._socket(SYNCER)}:{self._listening}"] if role.machine else []))
        for waited in self._until_syncer_starts(epoch, run.path.poll_seconds):
            if waited >= spec.failure.startup_seconds:
                raise DilocoError(f"The syncer has not started within {spec.failure.startup_seconds:g} s.")
            states = self._states_on(role.machine, SYNCER)
            if not isinstance(states, DilocoError) and (state := states.get(job.name)) and state.reason:
                raise DilocoError(f"While starting, the syncer {state.reason.rpartition(', and ')[0]}.")

    def _start_island(self, role: Role) -> None:
        machine = self._machine(cast(str, role.machine))
        address = self._address_for(machine)
        reaching = python(["-P", "-m", "diloco_cli.worker.remote_bootstrap", address])
        script = machine.using(self._wheel) + exports(self._secrets()) + reaching
        if machine.run(script, _START_SECONDS).split()[-1:] == ["answers"]:
            return self._start(role, self._job(role, address, self._secrets()))
        print(
            f"{machine.name} cannot reach the syncer at {address}, so {role.name} uses a tunnel. It passes through "
            "this machine, which must stay on."
        )
        onward = self._socket(SYNCER) if self._spec.syncer_host else self._listening
        if self._spec.syncer_host and not restarter.states(self._prefix + SYNCER + _SESSION):
            raise DilocoError("Only the machine that has started the run can make one.")
        tunnel = self._socket(role.name)
        job = self._job(role, f"unix:{tunnel}", self._secrets(), tunnel=tunnel)
        return self._start(role, job, f"-R{tunnel}.new:{onward}")

    def _job(
        self, role: Role, address: str, variables: dict[str, str], log: str | None = None, tunnel: str | None = None
    ) -> Job:
        return Job(
            role.job_name,
            self._launch,
            ["python", "-P", "-m", "diloco_cli", *_arguments(role, address)],
            role.spec.failure.max_restarts * role.is_restarted,
            role.spec.failure.backoff_seconds,
            role.environment | variables,
            log=log,
            restarts_after_preemption=role.is_restarted,
            tunnel=tunnel,
        )

    def _start(self, role: Role, job: Job, *forwarding: str) -> None:
        if not role.machine:
            return restarter.start(job)
        machine = self._machine(role.machine)
        description = msgspec.json.encode(job)
        start, attend = (python([*restarter.ARGUMENTS, verb, job.name], description) for verb in ("start", "attend"))
        machine.run(machine.using(self._wheel) + start, _START_SECONDS)
        session = Job(
            job.name + _SESSION,
            self._launch,
            machine.command(*forwarding),
            max_restarts=None,
            backoff_seconds=1,
            stdin=machine.script(machine.installing(self._wheel) + attend),  # the host may have been wiped
            max_backoff_seconds=_RECONNECT_SECONDS,
            timeout_seconds=max(self._platform.queue_seconds, _RECONNECT_SECONDS),
        )
        return restarter.start(session)

    def _states_on(self, host: str | None, pattern: str = "*", action: str = "states") -> JobStates | DilocoError:
        """Of the run's jobs whose roles match."""
        if not host:
            return restarter.states(self._prefix + pattern)
        script = _IF_INSTALLED + python([*restarter.ARGUMENTS, action, self._prefix + pattern])
        try:
            output = self._machine(host).run(script, _START_SECONDS)
        except DilocoError as error:
            return error
        return msgspec.json.decode(output.splitlines()[-1], type=JobStates)

    def _stop(self, jobs: Collection[tuple[str | None, str]]) -> None:
        """Each is a host and a pattern of roles. Their sessions go first, or they would start them again."""
        for pattern in {pattern for _, pattern in jobs}:
            restarter.stop(self._prefix + pattern + _SESSION)
            restarter.stop(self._prefix + pattern)
        for outcome in at_once(lambda job: self._states_on(*job, "stop"), jobs):
            if isinstance(outcome, DilocoError):
                warn(f"{outcome} If an island is still running there, it gives up once it finds no syncer.")

    def _secrets(self) -> dict[str, str]:
        token = self._security.token
        authority = self._security.authority or b""
        return {security.TOKEN_VARIABLE: token, security.AUTHORITY_VARIABLE: authority.decode()}

    def _tls_variables(self) -> dict[str, str]:
        """For a syncer on another machine. The secrets of a run in a bucket are only on this one."""
        own = security.Security.of_syncer(self._run.secrets, self._spec.network)
        files = {security.CERTIFICATE_VARIABLE: own.certificate, security.KEY_VARIABLE: own.key}
        return {name: content.decode() for name, content in files.items() if content}

    def _address_for(self, machine: Machine) -> str:
        """At which a host is most likely to reach the syncer."""
        network = self._spec.network
        syncer_host = self._spec.syncer_host
        if not network.listens_everywhere:
            return with_port(network.advertise or network.host, network.port)
        if machine.name == syncer_host:
            return self._listening
        host = network.advertise or (self._machine(syncer_host).address if syncer_host else machine.facts.client)
        return with_port(host, network.port)

    @property
    def _listening(self) -> str:
        """The syncer's address on its own machine."""
        network = self._spec.network
        return with_port("127.0.0.1" if network.listens_everywhere else network.host, network.port)

    def _socket(self, role: str) -> str:
        """Its path must be short. Other users of the machine cannot guess it, and so cannot take it first."""
        digest = hashlib.sha256(f"{self._security.token} {self._prefix}{role}".encode()).hexdigest()
        return f"/tmp/diloco-{digest[:32]}"


def _arguments(role: Role, address: str) -> list[str]:
    flags = trust.flags_for_workers(role.spec)
    if role.island:
        return ["island", f"--name={role.name}", f"--syncer={address}", *flags]
    folder = role.spec.run.dir or UNSET
    return [SYNCER, host_and_path(folder)[1] if folder.startswith("ssh://") else folder, *flags]
