"""Takes one island out of a live run, on any platform."""

import time

from diloco_cli.errors import DilocoError, InputError
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.status import is_live
from diloco_cli.protocol.actions import AnswerLeave
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.polling import retrying
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.leave_requests import LeaveRequests
from diloco_cli.wording import did_you_mean, one_of


def leave(run: RunDirectory, spec: RunSpec, island: str) -> str:
    """Has the syncer let the island go, and ends its job. Returns what to tell the user of its machines."""
    follower = RunFollower(run, spec)
    _check_request(run, spec, island, known_islands=[*follower.progress.islands, *run.joiners()])
    requests = LeaveRequests(run)
    request_id = requests.ask(island)
    print(f"Waiting for the syncer to merge the last steps of {island}.", flush=True)
    answer = _await_answer(requests, request_id, follower, spec, max(0.1, run.path.poll_seconds))
    if answer is None:
        return f"The run has ended before {island} could leave."
    if answer.refusal:
        raise InputError(f"{island} cannot leave: {answer.refusal}. Add one with `diloco join`, or use `diloco stop`.")

    scheduler = scheduler_of(spec)
    scheduler.withdraw_island(island)
    if spec.platform.queues_islands:
        return f"{island} has left, and its nodes are released."
    if not spec.platform.lists_machines:
        return f"{island} has left, and its devices are free."
    machines = scheduler.idle_machines(island)
    if not machines:
        return f"{island} has left. The run still uses its machine."
    return f"{island} has left. {', '.join(machines)} is free, and is billed until you give it back."


def _check_request(run: RunDirectory, spec: RunSpec, island: str, known_islands: list[str]) -> None:
    require_syncer(spec, "is one runtime, which no island can leave")
    if spec.platform.is_virtual:
        raise InputError("A run with platform=virtual is one process, which has no machine to give up.")
    if island not in known_islands:
        names = list(dict.fromkeys(known_islands))
        hint = f" Use {one_of(names)}." if len(names) <= 8 else did_you_mean(island, names, prefix="")
        raise InputError(f"{island} is not an island of this run.{hint}")
    if run.read_summary() or not is_live(run, spec):
        raise InputError(f"The run in {run.path} is not live. `diloco resume` can continue it with fewer islands.")


def _await_answer(
    requests: LeaveRequests, request_id: str, follower: RunFollower, spec: RunSpec, poll_seconds: float
) -> AnswerLeave | None:
    """Returns the syncer's answer, or None if the run ends first. Raises once its rounds have long stood still."""
    timeout = spec.failure.outage_seconds + spec.failure.progress_seconds
    progress = follower.progress

    def look() -> AnswerLeave | None:
        follower.catch_up()
        return requests.read_answer(request_id)

    rounds = progress.rounds
    deadline = time.monotonic() + timeout
    while True:
        answer = retrying(look, spec.failure.outage_seconds)
        if answer or progress.end:
            return answer
        if progress.rounds > rounds:
            rounds = progress.rounds
            deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            raise DilocoError(f"The syncer has neither answered nor merged for {timeout:g} s. The request stands.")
        time.sleep(poll_seconds)
