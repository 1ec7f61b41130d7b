"""Each role is a job of the restarter on its own machine. A remote one also has a session, as sessions.py explains."""

import functools
import hashlib
import secrets
import shlex
import time
from collections.abc import Collection, Sequence
from typing import cast

import msgspec

from diloco_cli.errors import DilocoError, StorageError, refuse, warn
from diloco_cli.launch.cluster.scheduler import JobStatus, Role, Scheduler, announce, stem
from diloco_cli.launch.cluster.ssh import links
from diloco_cli.launch.cluster.ssh.machine import Machine, at_once, exports, python
from diloco_cli.launch.cluster.ssh.ports import Routes
from diloco_cli.launch.cluster.ssh.sessions import SESSION, START_SECONDS, start_attended
from diloco_cli.launch.cluster.ssh.survey import survey
from diloco_cli.launch.cluster.ssh.wheel import Wheel, build_wheel
from diloco_cli.report import wandb_account, webhook
from diloco_cli.spec.data import token_places
from diloco_cli.spec.platforms import UNSET, Ssh, host_and_path
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.buckets.object_stores import handover_for
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import is_url
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.personal import trust
from diloco_cli.transport import security
from diloco_cli.worker import restarter
from diloco_cli.worker.restarter import Job, JobState, JobStates

# The start of a script that prints an empty JSON object, and exits, if diloco is not installed.
_IF_INSTALLED = 'python=$installs/current/bin/python\n[ -x "$python" ] || { echo; echo {}; exit; }\n'


class SshScheduler(Scheduler):
    """Starts, follows and stops a run's jobs on SSH hosts. Wherever a host is None, it is this machine."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._platform = cast(Ssh, spec.platform)
        self._prefix = f"{stem(spec)}-"
        self._machine = functools.cache(functools.partial(Machine, spec=spec))
        self._routes = Routes(spec, self._machine)
        self._launch = secrets.token_hex(8)

    def problems(self) -> list[str]:
        folder = self._spec.run.dir or ""
        syncer_host = self._spec.syncer_host
        if folder.startswith("ssh://") and host_and_path(folder)[0] != syncer_host:  # it is resumed at a new address
            return [f"The run is at {folder}, and no longer on {syncer_host}. Add platform.syncer_host=null."]
        names = sorted({host for host in self._declared_hosts().values() if host})
        announce(self._platform.env, ", ".join(names))
        return self._problems_of(self._declared_roles())

    def problems_of_joining(self) -> list[str]:
        first_pool = next(iter(self._spec.pools.values()))
        name = first_pool.machines[0]
        announce(self._platform.env, name)
        return self._problems_of([Role(self._spec, self._spec.islands[0])])

    def with_links_measured(self) -> RunSpec:
        return links.with_links_measured(self._spec)

    def directory(self) -> RunDirectory:
        """Returns the directory of a new run, which by default is on the syncer's machine, on its volume if it has one.

        Another machine's disk is reached through the diloco that is installed there, so this may install it.
        """
        path = self._spec.run.dir
        host = self._spec.syncer_host
        if not host or (path and not path.startswith("ssh://")):
            return super().directory()
        self._install([host])
        if path:
            return RunDirectory(path)
        parent = self._machine(host).facts.volume or "/~"
        return RunDirectory(f"ssh://{host}{parent}/{time.strftime('runs/%Y-%m-%d_%H-%M-%S')}")

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        files = {}
        for role in roles:
            arguments = shlex.join(_arguments(role, address=UNSET))
            files[f"{role.name}.txt"] = f"# on {role.machine or 'this machine'}\ndiloco {arguments}\n"
        return files

    def submit(self, roles: Sequence[Role]) -> None:
        """Installs diloco and starts the roles. Islands come last, since the syncer's answers show who can reach it."""
        refuse(self._problems_of(roles))  # only now are the tokens prepared, and their size known
        self._install([role.machine for role in roles if role.machine])
        try:
            for role in roles:
                if not role.island:
                    self._start_syncer(role)
            at_once(self._start_island, [role for role in roles if role.island])
        except BaseException:
            self._stop([(role.machine, role.name) for role in roles])
            raise

    def report(self) -> dict[str, JobStatus]:
        host_by_role = self._hosts()
        local_states = restarter.states(f"{self._prefix}*")
        hosts = list(set(host_by_role.values()))
        states_by_host = dict(zip(hosts, at_once(self._states_on, hosts), strict=True))

        statuses = {}
        for role, host in host_by_role.items():
            session = local_states.get(self._prefix + role + SESSION)
            status = _job_status(self._prefix + role, host, states_by_host[host], session)
            if status:
                statuses[role] = status
        if SYNCER in statuses and not statuses[SYNCER].is_active:  # islands that are left only wait to give up
            return {role: status._replace(is_active=False) for role, status in statuses.items()}
        return statuses

    def withdraw(self) -> None:
        hosts = set(self._hosts().values())
        self._stop({(host, "*") for host in hosts})

    def withdraw_island(self, name: str) -> None:
        host = self._hosts().get(name)
        if host:
            self._stop([(host, name)])

    def idle_machines(self, island: str | None = None) -> list[str]:
        host_by_role = self._hosts()
        if island is None:
            return sorted({host for host in host_by_role.values() if host})
        islands = read_progress(self._run, self._spec).islands
        departed = {island, *(name for name, progress in islands.items() if progress.state == "left")}
        busy_hosts = {host for role, host in host_by_role.items() if role not in departed}
        host = host_by_role.get(island)
        return [host] if host and host not in busy_hosts else []

    @functools.cached_property
    def _wheel(self) -> Wheel:
        return build_wheel(self._spec)

    @functools.cached_property
    def _security(self) -> security.Security:
        return security.Security.of_island(self._run.secrets, self._spec.network)

    def _declared_roles(self) -> list[Role]:
        return [Role(self._spec), *(Role(self._spec, island) for island in self._spec.islands)]

    def _declared_hosts(self) -> dict[str, str | None]:
        """Returns the host of each role that the spec declares."""
        return {role.name: role.machine for role in self._declared_roles()}

    def _problems_of(self, roles: Sequence[Role]) -> list[str]:
        island_hosts = [role.machine for role in roles if role.island]
        islands = {role.machine: island_hosts.count(role.machine) for role in roles if role.machine}
        problems_by_host = survey(self._spec, self._machine, islands)
        return [problem for problems in problems_by_host.values() for problem in problems]

    def _hosts(self) -> dict[str, str | None]:
        """Returns the host of each role, including the islands that have joined since the last launch."""
        try:
            return self._declared_hosts() | self._hosts_of_joiners()
        except StorageError:  # the run's own host may be down, wiped or at another address, and the rest still counts
            return self._declared_hosts()

    def _hosts_of_joiners(self) -> dict[str, str | None]:
        joined = set(self._run.joiners())
        if joined:
            # The folder also has the joiners of earlier launches, which neither a session nor the progress knows.
            live_jobs = [name for name, state in restarter.states(f"{self._prefix}*").items() if state.is_alive]
            live_roles = [name.removeprefix(self._prefix).removesuffix(SESSION) for name in live_jobs]
            joined &= {*live_roles, *read_progress(self._run, self._spec).islands}
        specs = {name: self._run.read_joiners_settings(name) for name in sorted(joined)}
        return {name: Role(spec, spec.joiner(name)).machine for name, spec in specs.items()}

    def _install(self, names: Sequence[str]) -> None:
        distinct_names = list(dict.fromkeys(names))
        print(f"Installing diloco on {', '.join(distinct_names)}, unless it is there.", flush=True)
        wheel = self._wheel
        at_once(lambda machine: machine.install(wheel), map(self._machine, distinct_names))

    def _start_syncer(self, role: Role) -> None:
        """Starts the syncer's job with the secrets that it needs, and waits until it holds the leader lease."""
        run = self._run
        spec = self._spec
        last_epoch = self._epoch()
        variables = wandb_account.variables_for_syncer(spec) | webhook.variables_for_leader(spec)
        forwarding = []
        files = {}
        if role.machine:
            from diloco_cli.worker.remote_bootstrap import copy_tokens_into  # slow to import

            copy_tokens_into(run, spec)
            handover = handover_for([str(run.path), *token_places(spec.data)])
            variables |= handover.variables
            files = handover.files
            announce([*variables, *files], role.machine)
            if handover.caveat:
                print(handover.caveat, flush=True)
            variables |= self._tls_variables()
            # Its session leads from a socket on this machine to the syncer, for the tunnels of islands to use.
            forwarding.append(f"-L{self._socket(SYNCER)}:{self._routes.listening}")
        variables |= self._secrets()

        folder = _folder_on_syncers_machine(role.spec)
        log = None if is_url(folder) else f"{folder}/logs/{SYNCER}.log"
        job = self._job(role, address="", variables=variables, log=log)
        self._start(role, job, *forwarding, files=files)
        self._await_syncer(role, last_epoch)

    def _await_syncer(self, role: Role, last_epoch: int) -> None:
        """Waits for a newer leader lease. Raises if the syncer exits first, or takes too long."""
        startup_seconds = self._spec.failure.startup_seconds
        for waited in self._until_syncer_starts(last_epoch, self._run.path.poll_seconds):
            if waited >= startup_seconds:
                raise DilocoError(f"The syncer has not started within {startup_seconds:g} s.")
            states = self._states_on(role.machine, SYNCER)
            if isinstance(states, DilocoError):
                continue
            state = states.get(role.job_name)
            if state and state.reason:
                outcome, _, _ = state.reason.rpartition(", and ")  # leaves out whether it would start again
                raise DilocoError(f"While starting, the syncer {outcome}.")

    def _start_island(self, role: Role) -> None:
        """Starts an island's job. It dials the syncer directly if it can, and else through a tunnel."""
        machine = self._machine(cast(str, role.machine))
        address = self._routes.address_for(machine)
        variables = self._secrets()
        volume = machine.facts.islands_volume
        if volume and "XDG_CACHE_HOME" not in role.environment:  # the island's saved state then outlasts a stop
            variables["XDG_CACHE_HOME"] = f"{volume}/.cache"
        if self._reaches_syncer(machine, address):
            self._start(role, self._job(role, address, variables))
            return

        print(
            f"{machine.name} cannot reach the syncer at {address}, so {role.name} uses a tunnel. It passes through "
            f"this machine, which must stay on. {self._routes.way_to_open()}"
        )
        onward = self._socket(SYNCER) if self._spec.syncer_host else self._routes.listening
        if self._spec.syncer_host and not restarter.states(self._prefix + SYNCER + SESSION):
            raise DilocoError("Only the machine that has started the run can make one.")
        tunnel = self._socket(role.name)
        job = self._job(role, f"unix:{tunnel}", variables, tunnel=tunnel)
        self._start(role, job, f"-R{tunnel}.new:{onward}")

    def _reaches_syncer(self, machine: Machine, address: str) -> bool:
        """Returns whether the run's syncer answers when the host dials that address."""
        dialling = python(["-P", "-m", "diloco_cli.worker.remote_bootstrap", address])
        script = machine.using(self._wheel) + exports(self._secrets()) + dialling
        words = machine.run(script, START_SECONDS).split()
        return words[-1:] == ["answers"]

    def _job(
        self, role: Role, address: str, variables: dict[str, str], log: str | None = None, tunnel: str | None = None
    ) -> Job:
        """Returns the restarter's job for a role. `address` is where an island dials the syncer."""
        failure = role.spec.failure
        return Job(
            role.job_name,
            self._launch,
            command=["python", "-P", "-m", "diloco_cli", *_arguments(role, address)],
            max_restarts=failure.max_restarts if role.is_restarted else 0,
            backoff_seconds=failure.backoff_seconds,
            environment=role.environment | variables,
            log=log,
            restarts_after_preemption=role.is_restarted,
            tunnel=tunnel,
        )

    def _start(self, role: Role, job: Job, *forwarding: str, files: dict[str, str] | None = None) -> None:
        """Starts the job on the role's machine. A remote job also gets a session, with these options for ssh."""
        if not role.machine:
            restarter.start(job)
            return
        start_attended(self._machine(role.machine), self._wheel, job, forwarding, files or {}, self._platform)

    def _states_on(self, host: str | None, pattern: str = "*", action: str = "states") -> JobStates | DilocoError:
        """Returns the states of the run's jobs on a host whose roles match, or the error that asking has ended in.

        With the action "stop", a remote host stops those jobs first.
        """
        if not host:
            return restarter.states(self._prefix + pattern)
        script = _IF_INSTALLED + python([*restarter.ARGUMENTS, action, self._prefix + pattern])
        try:
            output = self._machine(host).run(script, START_SECONDS)
        except DilocoError as error:
            return error
        return msgspec.json.decode(output.splitlines()[-1], type=JobStates)

    def _stop(self, jobs: Collection[tuple[str | None, str]]) -> None:
        """Stops the jobs, each of which is given as a host and a pattern of roles."""
        for pattern in {pattern for _, pattern in jobs}:
            restarter.stop(self._prefix + pattern + SESSION)  # first, since a session would start its job again
            restarter.stop(self._prefix + pattern)

        def stop_on_host(job: tuple[str | None, str]) -> JobStates | DilocoError:
            host, pattern = job
            return self._states_on(host, pattern, action="stop")

        for outcome in at_once(stop_on_host, jobs):
            if isinstance(outcome, DilocoError):
                warn(f"{outcome} If an island is still running there, it gives up once it finds no syncer.")

    def _secrets(self) -> dict[str, str]:
        """Returns the variables with the run's token and certificate authority, which every role needs."""
        token = self._security.token
        authority = self._security.authority or b""
        return {security.TOKEN_VARIABLE: token, security.AUTHORITY_VARIABLE: authority.decode()}

    def _tls_variables(self) -> dict[str, str]:
        """Returns the variables with the TLS certificate and key, for a syncer on another machine.

        They have to be sent, since the secrets of a run in a bucket are only on this machine.
        """
        of_syncer = security.Security.of_syncer(self._run.secrets, self._spec.network)
        files = {security.CERTIFICATE_VARIABLE: of_syncer.certificate, security.KEY_VARIABLE: of_syncer.key}
        return {name: content.decode() for name, content in files.items() if content}

    def _socket(self, role: str) -> str:
        """Returns the path of the Unix socket for a role's tunnel.

        The path must be short. Other users of the machine cannot guess it, and so cannot take it first.
        """
        digest = hashlib.sha256(f"{self._security.token} {self._prefix}{role}".encode()).hexdigest()
        return f"/tmp/diloco-{digest[:32]}"


def _job_status(
    job_name: str, host: str | None, states: JobStates | DilocoError, session: JobState | None
) -> JobStatus | None:
    """Returns a job's status, from what its host has said and from its session. Returns None if neither knows it."""
    is_retried = session is not None and session.is_alive  # a live session starts the job again
    if isinstance(states, DilocoError):
        return JobStatus(is_active=is_retried, reason=str(states).rstrip("."))
    state = states.get(job_name)
    if state and (state.is_alive or state.is_over):
        session_reason = session.reason if session else None
        return JobStatus(is_active=not state.is_over, reason=state.reason or session_reason)
    if state or is_retried:
        return JobStatus(is_active=is_retried, reason=f"it is not running on {host or 'this machine'}")
    return None


def _arguments(role: Role, address: str) -> list[str]:
    """Returns the arguments of `diloco` for a role. An island gets only the syncer's address, and no directory."""
    flags = trust.flags_for_workers(role.spec)
    if role.island:
        return ["island", f"--name={role.name}", f"--syncer={address}", *flags]
    return [SYNCER, _folder_on_syncers_machine(role.spec), *flags]


def _folder_on_syncers_machine(spec: RunSpec) -> str:
    """Returns the run's directory as the syncer's own machine names it."""
    folder = spec.run.dir or UNSET
    if not folder.startswith("ssh://"):
        return folder
    _, path = host_and_path(folder)
    return path
