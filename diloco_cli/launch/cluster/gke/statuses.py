"""Reads from a JobSet and its pods whether a role runs, and why not."""

from collections.abc import Iterator

from diloco_cli.launch.cluster.gke.kubectl import Object
from diloco_cli.launch.cluster.scheduler import JobStatus

_BAD_POD_CONDITIONS = ("PodScheduled", "False"), ("DisruptionTarget", "True")  # as type and status


def job_status(jobset: Object, pods: list[Object]) -> JobStatus:
    """Returns whether a JobSet is active, and Kubernetes' words for why it does not run."""
    status = jobset.get("status", {})
    terminal_state = status.get("terminalState")
    if terminal_state:
        trouble = _first_trouble(pods)
        reasons = [] if trouble is None else [trouble]
        for condition in status.get("conditions", ()):
            if condition["type"] == terminal_state:
                reasons.append(condition["message"])
        return JobStatus(is_active=False, reason="; ".join(reasons) or terminal_state)
    if jobset["spec"].get("suspend"):
        return JobStatus(is_active=True, reason="suspended, as Kueue does until it has the quota")
    if not pods:
        return JobStatus(is_active=True, reason="it has no pods yet")
    return JobStatus(is_active=True, reason=_first_trouble(pods))


def _first_trouble(pods: list[Object]) -> str | None:
    """Returns the reason and the message of the first trouble that any of the pods has, or None."""
    for pod in pods:
        for trouble in _troubles(pod.get("status", {})):
            return ": ".join(filter(None, (trouble.get("reason"), trouble.get("message"))))
    return None


def _troubles(pod_status: Object) -> Iterator[Object]:
    """Yields a pod's bad conditions, and then the states of its containers that have failed or are waiting."""
    for condition in pod_status.get("conditions", ()):
        if (condition["type"], condition["status"]) in _BAD_POD_CONDITIONS:
            yield condition
    for container in pod_status.get("containerStatuses", ()):
        state = container["state"]
        ended = state.get("terminated", {})
        if ended.get("exitCode"):
            yield {"message": f"exit code {ended['exitCode']}"} | ended
        if "waiting" in state:
            yield state["waiting"]
