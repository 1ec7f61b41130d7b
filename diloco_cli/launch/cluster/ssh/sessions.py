"""Starts a job on a host, together with a job on this machine: its *session*.

A session is an SSH connection that is made again whenever it breaks, or is dropped by a busy sshd. It starts the job
again on a host that was rebooted or wiped, and carries its tunnel if it needs one.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from diloco_cli.launch.cluster.ssh.machine import Machine, exports, python
from diloco_cli.launch.cluster.ssh.wheel import Wheel
from diloco_cli.spec.platforms import Ssh
from diloco_cli.worker import courier, restarter
from diloco_cli.worker.restarter import Job

SESSION = ".session"  # follows a job's name in that of its session
START_SECONDS = 60
_RECONNECT_SECONDS = 5


def start_attended(
    machine: Machine, wheel: Wheel, job: Job, forwarding: Sequence[str], files: dict[str, str], platform: Ssh
) -> None:
    """Starts the job and its session. `forwarding` has options for ssh, and `files` are as a `Handover` holds them."""
    job = msgspec.structs.replace(job, file_variables=list(files))
    description = msgspec.json.encode(job)
    sending = courier.sending(job.name, files) if files else ""
    start = python([*restarter.ARGUMENTS, "start", job.name], description)
    machine.run(f"set -e\n{sending}{machine.using(wheel)}{start}", START_SECONDS)

    name = job.name + SESSION
    attend = python([*restarter.ARGUMENTS, "attend", job.name], description)
    command = machine.command(*forwarding)
    stdin = machine.script(machine.installing(wheel) + attend)  # the host may have been wiped
    if files:
        errand = courier.Errand(
            machine.name, job.name, name, files, exports(platform.env), command, stdin, str(Path.cwd())
        )
        command = ["python", *courier.ARGUMENTS]
        stdin = msgspec.json.encode(errand).decode()
    session = Job(
        name,
        job.launch,
        command,
        max_restarts=None,
        backoff_seconds=1,
        stdin=stdin,
        max_backoff_seconds=_RECONNECT_SECONDS,
        timeout_seconds=max(platform.queue_seconds, _RECONNECT_SECONDS),
    )
    restarter.start(session)
