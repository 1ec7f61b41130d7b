"""`platform=slurm`. Each role is a job. A crash restarts its step on the same nodes, and Slurm requeues the rest."""

import contextlib
import math
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

from diloco_cli.errors import REPLACE_EXIT_CODE, DilocoError, InputError
from diloco_cli.launch.cluster.scheduler import JobStatus, NoAnswer, Role, Scheduler, call, declared_roles, stem
from diloco_cli.spec.platforms import Slurm
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Shape
from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker.restarter import MAX_BACKOFF_SECONDS
from diloco_cli.worker.signals import PREEMPTION_EXIT_CODES

_TOOLS = "sbatch", "squeue", "scancel"
_ACTIVE = "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED", "REQUEUE_HOLD", "RESIZING"
_CANCEL_SECONDS = 120
_FILTER_VARIABLES = "SQUEUE_", "SCANCEL_"  # the prefixes of a user's own defaults, such as SQUEUE_PARTITION
_CORES_PER_GPU = 4  # they launch its kernels, read its data and move its fragments at the same time
_SCRIPT = """\
#!/bin/bash
{directives}
exec >>{log} 2>&1
unset "${{!SLURM_MEM_PER_@}}" "${{!SLURM_CPU_BIND@}}"  # they may be of the allocation that this was submitted from
{setup}
unset "${{!SCANCEL_@}}"  # they would narrow down what is cancelled
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1  # the time limit is near
crashes=0 pause={first_pause}
while true; do
    began=$SECONDS
    srun --export=ALL --wait=10 --cpus-per-task="$SLURM_CPUS_PER_TASK" {command} &
    wait $!
    code=$?
    case $code in
        0) break ;;
        {unretried}) exit $code ;;
        {replace}) sbatch --exclude="$(<{blame})" "$0" && exit 0 ;;  # refused if there is no other node
        {preemptions}) ;;
        *) ((++crashes > {max_restarts})) && exit $code ;;
    esac
    ((SECONDS - began > {longest_pause})) && pause={first_pause}
    sleep $pause
    ((pause = pause * 2 < {longest_pause} ? pause * 2 : {longest_pause}))
done
{afterwards}
"""


class _Job(NamedTuple):
    """One of the run's jobs, as squeue lists it."""

    id: str
    role: str
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state in _ACTIVE


class SlurmScheduler(Scheduler):
    """Submits a batch script for each role, and follows and cancels the jobs by their names."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._platform = cast(Slurm, spec.platform)
        self._prefix = f"{stem(spec)}-"

    def problems(self) -> list[str]:
        tpus = [pool.accelerator for pool in self._spec.pools.values() if pool.slice.chip.platform == "tpu"]
        problems = [f"platform=slurm starts islands on CPUs and GPUs, not on {tpu}." for tpu in dict.fromkeys(tpus)]
        missing = [tool for tool in _TOOLS if not shutil.which(tool)]
        if missing:
            return [*problems, f"Slurm's {', '.join(missing)} cannot be found on PATH."]
        try:
            self._jobs()  # shows whether Slurm answers
        except DilocoError as error:
            problems.append(str(error))
        return problems

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        return {f"{role.name}.sbatch": self._script(role) for role in roles}

    def submit(self, roles: Sequence[Role]) -> None:
        """Submits a job for each role. Islands start only after the syncer, for which they would wait on their GPUs."""
        for role in roles:
            self._sbatch(role, "--test-only")
        self._run.log("").parent.mkdir(exist_ok=True)

        syncer_job_ids: list[str] = []  # the syncer's and its shards'
        try:
            for role in roles:
                options = ["--parsable"]
                if role.island and syncer_job_ids:
                    options.append(f"--dependency=after:{':'.join(syncer_job_ids)}")
                job_id, _, _ = self._sbatch(role, *options).strip().partition(";")  # a cluster's name may follow
                if not role.island:
                    syncer_job_ids.append(job_id)
        except BaseException:
            with contextlib.suppress(DilocoError):
                self._cancel([role.name for role in roles])
            raise

    def report(self) -> dict[str, JobStatus]:
        """Returns the status of each role that Slurm still knows. It forgets a job some minutes after its end."""
        statuses = {}
        # Of a role's several jobs, the last in this order counts: an active one, or else the newest.
        for job in sorted(self._jobs(), key=lambda job: job.is_active):
            words = job.state.lower()
            if job.reason != "None":
                words += f" ({job.reason})"
            statuses[job.role] = JobStatus(job.is_active, None if job.state == "RUNNING" else words)
        return statuses

    def withdraw(self) -> None:
        self._cancel(roles=None)

    def withdraw_island(self, name: str) -> None:
        self._cancel([name])

    def _sbatch(self, role: Role, *extra_options: str) -> str:
        """Hands a role's script to sbatch, and returns the output.

        The script's options are repeated, since SBATCH_ variables overrule a script, but not a command line.
        """
        return call(["sbatch", *self._options(role), *extra_options], self._script(role))

    def _cancel(self, roles: Sequence[str] | None) -> None:
        """Cancels the jobs of these roles, or all of the run's for None, and waits until they have ended."""

        def active_ids() -> list[str]:
            return [job.id for job in self._jobs() if job.is_active and (not roles or job.role in roles)]

        deadline = time.monotonic() + _CANCEL_SECONDS
        job_ids = active_ids()
        while job_ids:
            if time.monotonic() >= deadline:
                raise DilocoError(f"Slurm has not ended the jobs {', '.join(job_ids)} within {_CANCEL_SECONDS} s.")
            self._ask("scancel", "--quiet", *job_ids)  # each time, since a straggler's job submits its successor
            job_ids = active_ids()
            if job_ids:
                time.sleep(1)

    def _ask(self, *command: str) -> str:
        """Runs squeue or scancel without the user's filters, which could hide the run's jobs. Returns the output."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTER_VARIABLES)}
        try:
            return call(command, environment=environment)
        except DilocoError as error:
            raise NoAnswer([str(error)], out_of_reach=declared_roles(self._spec), known={}) from None

    def _jobs(self) -> list[_Job]:
        """Returns the run's jobs, the oldest first. Without --all, those in hidden partitions would be left out."""
        listing = self._ask("squeue", "--me", "--all", "--noheader", "--states=all", "--sort=i", "--format=%i|%T|%j|%r")
        jobs = []
        for line in listing.splitlines():
            if f"|{self._prefix}" in line:
                job_id, state, name, reason = line.split("|", 3)
                jobs.append(_Job(job_id, name.removeprefix(self._prefix), state, reason))
        return jobs

    def _script(self, role: Role) -> str:
        """Returns a role's batch script, which runs its command and restarts it by the run's failure policy."""
        platform = self._platform
        failure = role.spec.failure
        run = RunDirectory(str(role.spec.run.dir))
        command = [platform.python or sys.executable, "-P", "-m", "diloco_cli", *role.arguments]
        if role.island:  # each task learns its host's index from Slurm
            command = ["bash", "-c", 'exec "$@" --host="$SLURM_PROCID"', "-", *command]
        exports = [f"export {name}={shlex.quote(value)}" for name, value in role.environment.items()]

        cancellations = []
        if role.name == SYNCER:  # a queued island would only be given its nodes to find that the run has ended
            other_roles = [*role.spec.shards, *(island.name for island in role.spec.islands)]
            cancellations = [
                f"scancel --quiet --me --state=PENDING --name={self._prefix}{name}" for name in other_roles
            ]
        return _SCRIPT.format(
            directives="\n".join(f"#SBATCH {shlex.quote(option)}" for option in self._options(role)),
            log=shlex.quote(str(run.log(role.name))),
            setup="\n".join([*platform.setup, *exports]),
            command=shlex.join(command),
            unretried=InputError.exit_code if role.is_restarted else "*",
            preemptions=" | ".join(map(str, PREEMPTION_EXIT_CODES)),
            replace=REPLACE_EXIT_CODE,
            blame=shlex.quote(str(run.blame(role.name))),
            max_restarts=failure.max_restarts,
            first_pause=max(1, math.ceil(failure.backoff_seconds)),
            longest_pause=MAX_BACKOFF_SECONDS,
            afterwards="\n".join([*cancellations, "exit 0"]),
        )

    def _options(self, role: Role) -> list[str]:
        """Returns the options of sbatch for a role. Those that the user has left unset are left out."""
        platform = self._platform
        shape = role.island.shape if role.island else None
        if shape:
            partition = platform.partition
            tasks = shape.hosts
            cores = self._cores(shape)
            memory = f"{math.ceil(platform.memory_gb * 1024)}M" if platform.memory_gb else None
        else:
            partition = platform.syncer_partition or platform.partition
            tasks = 1
            cores = role.syncer_cores
            memory = f"{role.syncer_mebibytes}M"

        values: dict[str, object] = {
            "job-name": role.job_name,
            "output": "/dev/null",  # the script opens the log itself, since Slurm would take its path for a pattern
            "signal": "B:USR1@60",
            "partition": partition,
            "account": platform.account,
            "time": platform.time,
            "ntasks": tasks,
            "cpus-per-task": cores,
            "mem": memory,
        }
        if shape and shape.chip.platform == "gpu":
            values |= {"nodes": shape.hosts, "gpus-per-node": shape.slice.chips}

        options = [f"--{name}={value}" for name, value in values.items() if value]
        options.append("--requeue" if role.is_restarted else "--no-requeue")
        if shape:
            options += platform.options
        return options

    def _cores(self, shape: Shape) -> int:
        """Returns the cores to request for one host of an island. With GPUs, `platform.cpus` is for each GPU."""
        cpus = self._platform.cpus
        if shape.chip.platform == "gpu":
            cores_per_gpu = _CORES_PER_GPU if cpus == "auto" else cpus
            return shape.slice.chips * cores_per_gpu
        return 1 if cpus == "auto" else cpus
