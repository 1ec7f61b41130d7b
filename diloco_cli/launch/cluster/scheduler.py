"""What a platform has to do for a run, and what all of them give its processes."""

import functools
import hashlib
import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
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
_COORDINATOR_CORES = 2
_TOOL_SECONDS = 180


@dataclass(frozen=True)
class Role:
    """The syncer, one of its shards or one island: what a scheduler starts and restarts as a whole."""

    spec: RunSpec
    island: IslandSpec | None = None
    planned_bytes: int = 0  # of the syncer or a shard
    shard: int | None = None

    @property
    def name(self) -> str:
        return self.island.name if self.island else SYNCER if self.shard is None else shard_name(self.shard)

    @property
    def dials_syncer(self) -> bool:
        """The one role that does not is the one that leads the run."""
        return self.name != SYNCER and self.spec.method.has_syncer

    @property
    def region(self) -> str | None:
        return self.spec.pools[self.island.pool].region if self.island else self.spec.syncer_region

    @property
    def machine(self) -> str | None:
        """With platform=ssh. None is this one."""
        if not self.island:
            return self.spec.syncer_host
        names = [island.name for island in self.spec.islands if island.pool == self.island.pool]
        machines = self.spec.pools[self.island.pool].machines
        place = 0 if self.island.extra else names.index(self.name)
        return machines[place] if place < len(machines) else UNSET

    @property
    def job_name(self) -> str:
        return f"{stem(self.spec)}-{self.name}"

    @property
    def arguments(self) -> list[str]:
        directory = self.spec.run.dir or UNSET
        flags = trust.flags_for_workers(self.spec)
        if self.island:
            return ["island", directory, f"--name={self.name}", *flags]
        return ["syncer", directory, *([] if self.shard is None else [f"--shard={self.shard}"]), *flags]

    @property
    def environment(self) -> dict[str, str]:
        own = self.spec.platform.env if isinstance(self.spec.platform, Scheduled) else {}
        return {"PYTHONUNBUFFERED": "1"} | own

    @property
    def is_restarted(self) -> bool:
        failure = self.spec.failure
        return failure.on_fault == "continue" if self.island else failure.syncer != "stop"

    @property
    def syncer_mebibytes(self) -> int:
        return round(_MEMORY_MARGIN * self.planned_bytes / 2**20) + 1024  # and W&B's helper

    @property
    def syncer_cores(self) -> int:
        declared = (self.spec.topology.syncer_cores if isinstance(self.spec.topology, Fleet) else None) or 1
        return min(declared, _COORDINATOR_CORES) if self.spec.shards and self.shard is None else declared


class JobStatus(NamedTuple):
    is_active: bool  # it runs, or is going to
    reason: str | None  # the scheduler's words for why it does not run now


class Scheduler(ABC):
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec

    def problems(self) -> list[str]:
        """What stands in the way of submitting. Changes nothing."""
        return []

    def problems_of_joining(self) -> list[str]:
        """The same, for one more island of the first pool."""
        return []

    def directory(self) -> RunDirectory:
        """Of a new run."""
        return RunDirectory(self._spec.run.dir or unused_path())

    @abstractmethod
    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        """By file name, with no secret in them. Needs no tool."""

    @abstractmethod
    def submit(self, roles: Sequence[Role]) -> None:
        """All of them, or none."""

    def report(self) -> dict[str, JobStatus]:
        """By role, of those that the scheduler knows."""
        return {}

    def withdraw(self) -> None:  # noqa: B027
        """Ends and removes whatever the run has there."""

    @functools.cached_property
    def _run(self) -> RunDirectory:
        return RunDirectory(str(self._spec.run.dir))

    def _epoch(self) -> int:
        lease = LeaderLeases(self._run.leases).current()
        return lease.epoch if lease else 0

    def _until_syncer_starts(self, after_epoch: int, poll_seconds: float) -> Iterator[float]:
        """Yields the seconds waited so far, about once a second, until there is a newer leader lease."""
        began = due = time.monotonic()
        while self._epoch() <= after_epoch:
            if time.monotonic() >= due:
                yield time.monotonic() - began
                due = time.monotonic() + 1
            time.sleep(poll_seconds)


def stem(spec: RunSpec) -> str:
    """A name that Kubernetes and Slurm take, and that differs for each run directory."""
    words = re.sub("[^a-z0-9]+", "-", (spec.run.name or "").lower()).strip("-")
    words = words if words[:1].isalpha() else f"run-{words}"
    digest = hashlib.sha256((spec.run.dir or "").encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{words[:_NAME_CHARACTERS].rstrip('-')}-{digest}"


def announce(variables: Iterable[str], destination: str) -> None:
    """Names the user's own keys and variables before they leave this machine."""
    names = sorted(variables)
    if names:
        print(f"Sending {', '.join(names)} to {destination}.", flush=True)


def call(command: Sequence[str], stdin: str = "") -> str:
    """Runs one of a scheduler's tools."""
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=_TOOL_SECONDS)
    except FileNotFoundError:
        raise DilocoError(f"{command[0]} is not installed, or not on PATH.") from None
    except subprocess.TimeoutExpired:
        raise DilocoError(f"{command[0]} has not answered within {_TOOL_SECONDS} s.") from None
    if result.returncode:
        own_words = [line for line in result.stderr.splitlines() if line and not re.match(r"[EWI]\d{4} ", line)]
        raise DilocoError(f"{command[0]} says: {' '.join(own_words).rstrip('.') or f'exit code {result.returncode}'}.")
    return result.stdout
