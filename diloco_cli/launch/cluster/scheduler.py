"""What a platform has to do for a run, and what all of them give its processes."""

import functools
import hashlib
import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from diloco_cli.errors import DilocoError
from diloco_cli.spec.platforms import UNSET, Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Fleet, IslandSpec, shard_name
from diloco_cli.store.directory import RunDirectory, unused_path
from diloco_cli.store.leader_lease import LeaderLeases
from diloco_cli.store.personal import trust

_NAME_CHARACTERS = 24  # with a digest, a role and two indices, a pod's name then stays within 63
_MEMORY_MARGIN = 1.25
_WANDB_HELPER_MEBIBYTES = 1024
_KUBERNETES_LOG_LINE = re.compile(r"[EWI]\d{4} ")  # how the lines of kubectl's own logging begin
_COORDINATOR_CORES = 2
_TOOL_SECONDS = 180


@dataclass(frozen=True)
class Role:
    """The syncer, one of its shards or one island: what a scheduler starts and restarts as a whole."""

    spec: RunSpec
    island: IslandSpec | None = None
    planned_bytes: int = 0  # the memory that the plan expects the syncer or a shard to need
    shard: int | None = None

    @property
    def name(self) -> str:
        if self.island:
            return self.island.name
        return SYNCER if self.shard is None else shard_name(self.shard)

    @property
    def dials_syncer(self) -> bool:
        """Whether the role connects to the syncer. The one role that does not is the one that leads the run."""
        return self.name != SYNCER and self.spec.method.has_syncer

    @property
    def region(self) -> str | None:
        return self.spec.pools[self.island.pool].region if self.island else self.spec.syncer_region

    @property
    def machine(self) -> str | None:
        """The role's SSH host under platform=ssh. None stands for this machine."""
        if not self.island:
            return self.spec.syncer_host
        names_in_pool = [island.name for island in self.spec.islands if island.pool == self.island.pool]
        machines = self.spec.pools[self.island.pool].machines
        place = 0 if self.island.extra else names_in_pool.index(self.name)
        return machines[place] if place < len(machines) else UNSET

    @property
    def job_name(self) -> str:
        return f"{stem(self.spec)}-{self.name}"

    @property
    def arguments(self) -> list[str]:
        """The arguments of the `diloco` command that the role runs."""
        directory = self.spec.run.dir or UNSET
        flags = trust.flags_for_workers(self.spec)
        if self.island:
            return ["island", directory, f"--name={self.name}", *flags]
        if self.shard is not None:
            return ["syncer", directory, f"--shard={self.shard}", *flags]
        return ["syncer", directory, *flags]

    @property
    def environment(self) -> dict[str, str]:
        users_variables = self.spec.platform.env if isinstance(self.spec.platform, Scheduled) else {}
        return {"PYTHONUNBUFFERED": "1"} | users_variables

    @property
    def is_restarted(self) -> bool:
        """Whether the run's failure policy has the role started again after it fails."""
        failure = self.spec.failure
        return failure.on_fault == "continue" if self.island else failure.syncer != "stop"

    @property
    def syncer_mebibytes(self) -> int:
        """The memory to request for the syncer or a shard."""
        return mebibytes_to_request(self.planned_bytes) + _WANDB_HELPER_MEBIBYTES

    @property
    def syncer_cores(self) -> int:
        """The cores to request for the syncer or a shard. A coordinator that leaves the merging to shards needs few."""
        topology = self.spec.topology
        declared = 1
        if isinstance(topology, Fleet) and topology.syncer_cores:
            declared = topology.syncer_cores
        only_coordinates = self.spec.shards and self.shard is None
        return min(declared, _COORDINATOR_CORES) if only_coordinates else declared


class JobStatus(NamedTuple):
    """A scheduler's view of one role."""

    is_active: bool  # it runs, or is going to
    reason: str | None  # the scheduler's words for why it does not run now


class NoAnswer(DilocoError):
    """A scheduler, or some of its clusters, could not be reached. The others have done what was asked."""

    def __init__(self, problems: Sequence[str], out_of_reach: Iterable[Role], known: Mapping[str, JobStatus]) -> None:
        super().__init__("\n".join(problems))
        self.out_of_reach = [role.name for role in out_of_reach]
        # A job that cannot be seen has to be taken for one that runs.
        unknown = JobStatus(is_active=True, reason="unknown, since its cluster does not answer")
        self.statuses = dict.fromkeys(self.out_of_reach, unknown) | dict(known)


class Scheduler(ABC):
    """Starts, follows and ends the roles of one run on one kind of platform."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec

    def problems(self) -> list[str]:
        """Returns what stands in the way of submitting the run. It changes nothing."""
        return []

    def problems_of_joining(self) -> list[str]:
        """Returns what stands in the way of submitting one more island of the first pool. It changes nothing."""
        return []

    def with_links_measured(self) -> RunSpec:
        """Returns the spec with what can be found out about its links before the run starts."""
        return self._spec

    def directory(self) -> RunDirectory:
        """Returns the directory of a new run."""
        return RunDirectory(self._spec.run.dir or unused_path())

    @abstractmethod
    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        """Returns the files that describe the roles' jobs, by name. They hold no secret, and need no tool to make."""

    @abstractmethod
    def submit(self, roles: Sequence[Role]) -> None:
        """Starts all of the roles, or none of them."""

    def report(self) -> dict[str, JobStatus]:
        """Returns the status of each role that the scheduler knows. It raises NoAnswer if some cannot be seen."""
        return {}

    def withdraw(self) -> None:  # noqa: B027
        """Ends and removes whatever the run has on the platform. It raises NoAnswer if some of it is out of reach."""

    def withdraw_island(self, name: str) -> None:  # noqa: B027
        """Ends and removes the job of one island, so that nothing starts it again."""

    def idle_machines(self, island: str | None = None) -> list[str]:
        """Returns the machines that are the user's to give back, once the run or one island of it has ended."""
        return []

    @functools.cached_property
    def _run(self) -> RunDirectory:
        return RunDirectory(str(self._spec.run.dir))

    def _epoch(self) -> int:
        """Returns the epoch of the run's current leader lease, or 0 if it has none."""
        lease = LeaderLeases(self._run.leases).current()
        return lease.epoch if lease else 0

    def _until_syncer_starts(self, after_epoch: int, poll_seconds: float) -> Iterator[float]:
        """Yields the seconds waited so far, about once a second, until there is a newer leader lease."""
        began = time.monotonic()
        due = began
        while self._epoch() <= after_epoch:
            if time.monotonic() >= due:
                yield time.monotonic() - began
                due = time.monotonic() + 1
            time.sleep(poll_seconds)


def declared_roles(spec: RunSpec) -> list[Role]:
    """Returns the run's roles in the order in which they start: the syncer, its shards, and then the islands."""
    roles = [Role(spec)] if spec.method.has_syncer else []
    roles += [Role(spec, shard=index) for index in range(len(spec.shards))]
    roles += [Role(spec, island) for island in spec.islands]
    return roles


def mebibytes_to_request(planned_bytes: int) -> int:
    """Returns the memory to ask a scheduler for, with a margin over what the plan expects."""
    return round(_MEMORY_MARGIN * planned_bytes / 2**20)


def stem(spec: RunSpec) -> str:
    """Returns the start of the names of a run's jobs. Kubernetes and Slurm accept it, and each run has its own."""
    words = re.sub("[^a-z0-9]+", "-", (spec.run.name or "").lower()).strip("-")
    if not words[:1].isalpha():
        words = f"run-{words}"
    digest = hashlib.sha256((spec.run.dir or "").encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{words[:_NAME_CHARACTERS].rstrip('-')}-{digest}"


def announce(variables: Iterable[str], destination: str) -> None:
    """Names the user's own keys and variables before they leave this machine."""
    names = sorted(variables)
    if names:
        print(f"Sending {', '.join(names)} to {destination}.", flush=True)


def call(command: Sequence[str], stdin: str = "", environment: Mapping[str, str] | None = None) -> str:
    """Runs one of a scheduler's tools, and returns its output. Any failure becomes a DilocoError."""
    try:
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, env=environment, timeout=_TOOL_SECONDS
        )
    except FileNotFoundError:
        raise DilocoError(f"{command[0]} is not installed, or not on PATH.") from None
    except subprocess.TimeoutExpired:
        raise DilocoError(f"{command[0]} has not answered within {_TOOL_SECONDS} s.") from None
    if result.returncode:
        lines = [line for line in result.stderr.splitlines() if line and not _KUBERNETES_LOG_LINE.match(line)]
        said = " ".join(lines).rstrip(".") or f"exit code {result.returncode}"
        raise DilocoError(f"{command[0]} says: {said}.")
    return result.stdout
