"""`platform=slurm`. Each role is a job. A crash restarts its step on the same nodes, and Slurm requeues the rest."""

import contextlib
import math
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from typing import cast

from diloco_cli.errors import REPLACE_EXIT_CODE, DilocoError, InputError
from diloco_cli.launch.cluster.scheduler import JobStatus, Role, Scheduler, call, stem
from diloco_cli.spec.platforms import Slurm
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Shape
from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker.restarter import MAX_BACKOFF_SECONDS
from diloco_cli.worker.signals import PREEMPTION_EXIT_CODES

_TOOLS = "sbatch", "squeue", "scancel"
_ACTIVE = "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED", "REQUEUE_HOLD", "RESIZING"
_CANCEL_SECONDS = 120
_CORES_PER_GPU = 4  # which launch its kernels, read its data and move its fragments at the same time
_SCRIPT = """\
#!/bin/bash
{directives}
exec >>{log} 2>&1
unset "${{!SLURM_MEM_PER_@}}" "${{!SLURM_CPU_BIND@}}"  # they may be of the allocation that this was submitted from
{setup}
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


class SlurmScheduler(Scheduler):
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._platform = cast(Slurm, spec.platform)
        self._prefix = f"{stem(spec)}-"

    def problems(self) -> list[str]:
        tpus = [pool.accelerator for pool in self._spec.pools.values() if pool.slice.chip.platform == "tpu"]
        problems = [f"platform=slurm starts islands on CPUs and GPUs, not on {each}." for each in dict.fromkeys(tpus)]
        missing = [tool for tool in _TOOLS if not shutil.which(tool)]
        if missing:
            return [*problems, f"Slurm's {', '.join(missing)} cannot be found on PATH."]
        try:
            self._jobs()
        except DilocoError as error:
            problems.append(str(error))
        return problems

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        return {f"{role.name}.sbatch": self._script(role) for role in roles}

    def submit(self, roles: Sequence[Role]) -> None:
        """Islands are not started before the syncer, for which they would wait on their GPUs."""
        for role in roles:
            self._sbatch(role, "--test-only")
        self._run.log("").parent.mkdir(exist_ok=True)
        earlier: list[str] = []  # the jobs of the syncer and its shards
        try:
            for role in roles:
                after = [f"--dependency=after:{':'.join(earlier)}"] if role.island and earlier else []
                job = self._sbatch(role, "--parsable", *after).strip().partition(";")[0]
                earlier += [] if role.island else [job]
        except BaseException:
            with contextlib.suppress(DilocoError):
                self._cancel([role.name for role in roles])
            raise

    def report(self) -> dict[str, JobStatus]:
        """Slurm forgets a job some minutes after its end."""
        job_statuses = {}
        for _, role, state, reason in sorted(self._jobs(), key=lambda job: job[2] in _ACTIVE):
            words = state.lower() + ("" if reason == "None" else f" ({reason})")
            job_statuses[role] = JobStatus(state in _ACTIVE, None if state == "RUNNING" else words)
        return job_statuses

    def withdraw(self) -> None:
        self._cancel(None)

    def _sbatch(self, role: Role, *more: str) -> str:
        """The script's options are repeated, since SBATCH_ variables overrule a script, but not a command line."""
        return call(["sbatch", *self._options(role), *more], self._script(role))

    def _cancel(self, roles: Sequence[str] | None) -> None:
        def active() -> list[str]:
            return [job for job, role, state, _ in self._jobs() if state in _ACTIVE and (not roles or role in roles)]

        deadline = time.monotonic() + _CANCEL_SECONDS
        jobs = active()
        if jobs:
            call(["scancel", "--quiet", *jobs])
        while jobs := active():
            if time.monotonic() >= deadline:
                raise DilocoError(f"Slurm has not ended the jobs {', '.join(jobs)} within {_CANCEL_SECONDS} s.")
            time.sleep(1)

    def _jobs(self) -> list[tuple[str, str, str, str]]:
        """The id, role, state and reason of each, oldest first."""
        lines = call(["squeue", "--me", "--noheader", "--states=all", "--sort=i", "--format=%i|%T|%j|%r"]).splitlines()
        jobs = (line.split("|", 3) for line in lines if f"|{self._prefix}" in line)
        return [(job, name.removeprefix(self._prefix), state, reason) for job, state, name, reason in jobs]

    def _script(self, role: Role) -> str:
        platform = self._platform
        failure = role.spec.failure
        run = RunDirectory(str(role.spec.run.dir))
        command = [platform.python or sys.executable, "-P", "-m", "diloco_cli", *role.arguments]
        exports = [f"export {name}={shlex.quote(value)}" for name, value in role.environment.items()]
        # A queued island would only be given its nodes to find that the run has ended.
        others = *role.spec.shards, *(each.name for each in role.spec.islands)
        waiting = (f"scancel --quiet --me --state=PENDING --name={self._prefix}{name}" for name in others)
        return _SCRIPT.format(
            directives="\n".join(f"#SBATCH {shlex.quote(option)}" for option in self._options(role)),
            log=shlex.quote(str(run.log(role.name))),
            setup="\n".join([*platform.setup, *exports]),
            command=shlex.join(
                ["bash", "-c", 'exec "$@" --host="$SLURM_PROCID"', "-", *command] if role.island else command
            ),
            unretried=InputError.exit_code if role.is_restarted else "*",
            preemptions=" | ".join(map(str, PREEMPTION_EXIT_CODES)),
            replace=REPLACE_EXIT_CODE,
            blame=shlex.quote(str(run.blame(role.name))),
            max_restarts=failure.max_restarts,
            first_pause=max(1, math.ceil(failure.backoff_seconds)),
            longest_pause=MAX_BACKOFF_SECONDS,
            afterwards="\n".join([*(waiting if role.name == SYNCER else []), "exit 0"]),
        )

    def _options(self, role: Role) -> list[str]:
        platform = self._platform
        shape = role.island.shape if role.island else None
        values: dict[str, object] = {
            "job-name": role.job_name,
            "output": "/dev/null",  # whose name would be taken for a pattern
            "signal": "B:USR1@60",
            "partition": platform.partition if shape else platform.syncer_partition or platform.partition,
            "account": platform.account,
            "time": platform.time,
            "ntasks": shape.hosts if shape else 1,
            "cpus-per-task": self._cores(shape) if shape else role.syncer_cores,
            "mem": platform.memory_gb and f"{math.ceil(platform.memory_gb * 1024)}M"
            if shape
            else f"{role.syncer_mebibytes}M",
        }
        if shape and shape.chip.platform == "gpu":
            values |= {"nodes": shape.hosts, "gpus-per-node": shape.slice.chips}
        requeue = "--requeue" if role.is_restarted else "--no-requeue"
        options = [f"--{name}={value}" for name, value in values.items() if value]
        return [*options, requeue, *(platform.options if shape else ())]

    def _cores(self, shape: Shape) -> int:
        """Of one host."""
        units, usual = (shape.slice.chips, _CORES_PER_GPU) if shape.chip.platform == "gpu" else (1, 1)
        return units * (usual if self._platform.cpus == "auto" else self._platform.cpus)
