"""The waits of a submission: for the syncer to start or to go, and for its load balancer."""

import contextlib
import time
from collections.abc import Iterable
from typing import cast

from diloco_cli.errors import DilocoError, warn
from diloco_cli.launch.cluster.gke import kubectl
from diloco_cli.launch.cluster.gke.jobsets import GRACE_SECONDS
from diloco_cli.launch.cluster.gke.kubectl import Object, role_of
from diloco_cli.launch.cluster.gke.statuses import job_status
from diloco_cli.launch.cluster.scheduler import stem
from diloco_cli.spec.platforms import Cluster, Gke
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER

_BALANCER_SECONDS = 600
_CONTROLLER_SECONDS = 10  # within which JobSet's controller gives a new JobSet a status


class SyncerWatch:
    """Watches the objects of a run's syncer in its cluster."""

    def __init__(self, spec: RunSpec, cluster: Cluster) -> None:
        self._spec = spec
        self._cluster = cluster
        self._stem = stem(spec)

    def await_start(self, waits: Iterable[float]) -> None:
        """Prints what holds the syncer up, and raises if it fails or is late.

        `waits` yields the seconds waited so far, and ends once the syncer has taken a leader lease. The lease shows
        that the image runs, and that a pod may write to the run's directory.
        """
        timeout = cast(Gke, self._spec.platform).syncer_wait_seconds
        last_reason = None
        print("Waiting for the syncer to start, before any island is created.", flush=True)
        for waited in waits:
            jobset, pods = self._jobset_with_pods()
            is_active, reason = job_status(jobset, pods)
            if not is_active:
                raise self._no_syncer(f"has failed to start ({reason})", pods)
            if waited >= timeout:
                late = f"has not started within platform.syncer_wait_seconds={timeout:g}"
                raise self._no_syncer(f"{late} ({reason})" if reason else late, pods)
            if waited >= _CONTROLLER_SECONDS and not (pods or jobset.get("status")):
                warn(
                    f"JobSet's controller in {self._cluster.context} has not taken up the syncer within "
                    f"{_CONTROLLER_SECONDS} s, so its start cannot be followed. The islands are created all the same."
                )
                return
            if reason and reason != last_reason:
                print(f"  syncer: {reason}", flush=True)
                last_reason = reason

    def await_end(self) -> None:
        """Waits for the syncer's pod to go, since it could write to a directory that the launcher is about to clear."""
        deadline = time.monotonic() + GRACE_SECONDS + _CONTROLLER_SECONDS
        with contextlib.suppress(DilocoError):
            while SYNCER in map(role_of, kubectl.get(self._cluster, "pods", self._stem)):
                if time.monotonic() >= deadline:
                    return
                time.sleep(1)

    def await_balancer(self) -> str:
        """Waits for the syncer's load balancer to get an address, and returns it."""
        deadline = time.monotonic() + _BALANCER_SECONDS
        print("Waiting for the syncer's load balancer to get an address.", flush=True)
        while time.monotonic() < deadline:
            for service in kubectl.get(self._cluster, "services", self._stem):
                ingresses = service["status"].get("loadBalancer", {}).get("ingress", ())
                if ingresses:
                    return ingresses[0].get("ip") or ingresses[0]["hostname"]
            time.sleep(1)
        raise DilocoError(
            f"The Service {self._stem} in {self._cluster.context} got no address in {_BALANCER_SECONDS} s."
        )

    def _jobset_with_pods(self) -> tuple[Object, list[Object]]:
        for jobset, pods in kubectl.jobsets_with_pods(self._cluster, self._stem):
            if role_of(jobset) == SYNCER:
                return jobset, pods
        raise DilocoError("The syncer's JobSet was deleted before the syncer had started.")

    def _no_syncer(self, what: str, pods: list[Object]) -> DilocoError:
        """Returns the error for a syncer that has not started, with the end of its log, which is soon deleted."""
        lines = [f"The syncer {what}, so no island was created."]
        if pods:
            pod_name = pods[0]["metadata"]["name"]
            with contextlib.suppress(DilocoError):  # a container that never ran has no log
                lines += kubectl.run(self._cluster, "logs", "--tail=10", pod_name).splitlines()
        access = f"that the pods' service account and the nodes' access scopes let it write to {self._spec.run.dir}"
        return DilocoError("\n".join([*lines, f"Check platform.image, that a node has room for it, and {access}."]))
