"""`platform=gke`, by way of kubectl."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import yaml

from diloco_cli.errors import DilocoError, warn
from diloco_cli.launch.cluster import jobsets
from diloco_cli.launch.cluster.jobsets import ACCELERATORS, ROLE_LABEL, RUN_LABEL, Object
from diloco_cli.launch.cluster.scheduler import JobStatus, Role, Scheduler, announce, call, stem
from diloco_cli.report.tracking import api_key
from diloco_cli.spec.data import TokenData
from diloco_cli.spec.platforms import UNSET, Cluster, Gke
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, IslandSpec
from diloco_cli.store.files.location import absolute, is_url
from diloco_cli.transport import security
from diloco_cli.wording import one_of

_JOBSETS = "jobsets.jobset.x-k8s.io"
_BALANCER_SECONDS = 600
_CONTROLLER_SECONDS = 10  # within which JobSet's controller gives a new JobSet a status
_BAD_POD_CONDITIONS = ("PodScheduled", "False"), ("DisruptionTarget", "True")  # as type and status

_Created = list[tuple[Cluster, Object]]  # what a submission has created so far, and has to remove if it fails


class GkeScheduler(Scheduler):
    """Creates, follows and removes a run's objects, in one cluster or in one for each region."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._platform = cast(Gke, spec.platform)
        self._stem = stem(spec)
        regions = [pool.region for pool in spec.pools.values()] + [spec.syncer_region for _ in spec.syncers]
        self._by_region = {region: self._cluster_in(region) for region in regions}
        self._clusters = _distinct(self._by_region.values())
        self._syncer_ip = self._platform.syncer_ip
        self._blamed: list[str] = []  # the nodes that islands should avoid

    def problems(self) -> list[str]:
        problems = [*self._setting_problems(), *_hardware_problems(self._spec.islands), *self._storage_problems()]
        if not shutil.which("kubectl"):
            return [*problems, "kubectl is not installed, or not on PATH."]
        for cluster in self._clusters:
            problems += self._cluster_problems(cluster)
        return problems

    def problems_of_joining(self) -> list[str]:
        return list(_hardware_problems(self._spec.islands[:1]))

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        files = {}
        for role in roles:
            context = json.dumps(self._cluster_of(role).context)
            header = f"# For the kubectl context {context}. It needs the Secret {self._stem}, which is not here.\n"
            objects = yaml.safe_dump_all(self._objects(role), sort_keys=False, allow_unicode=True, width=120)
            files[f"{role.name}.yaml"] = header + objects
        return files

    def submit(self, roles: Sequence[Role]) -> None:
        """Creates the roles' objects, or removes them again if any step fails.

        Each cluster vets all of its objects before any is created.
        """
        self._blamed = self._run.blamed_nodes()
        last_epoch = self._epoch()
        self._warn_of_node_scopes(roles)
        for role in roles:
            for manifest in self._objects(role):
                _kubectl(self._cluster_of(role), "create", "--dry-run=server", "-f", "-", stdin=manifest)

        created: _Created = []
        try:
            self._create_all(roles, last_epoch, created)
        except BaseException as error:
            problems = [_delete(cluster, manifest) for cluster, manifest in reversed(created)]
            leftovers = [problem for problem in problems if problem]
            if leftovers:
                raise DilocoError("\n".join([str(error), "These could not be removed again:", *leftovers])) from None
            if any(_role(manifest) == SYNCER for _, manifest in created):
                self._await_syncers_end()
            raise

    def report(self) -> dict[str, JobStatus]:
        statuses = {}
        for cluster in self._named_clusters:
            for jobset, pods in self._jobsets(cluster):
                statuses[_role(jobset)] = _job_status(jobset, pods)
        return statuses

    def withdraw(self) -> None:
        for cluster in self._named_clusters:
            _kubectl(cluster, "delete", f"{_JOBSETS},services,secrets", "-l", f"{RUN_LABEL}={self._stem}")

    @property
    def _named_clusters(self) -> list[Cluster]:
        """The run's clusters for which the user has named a kubectl context."""
        return [cluster for cluster in self._clusters if cluster.context != UNSET]

    def _create_all(self, roles: Sequence[Role], last_epoch: int, created: _Created) -> None:
        """Creates the Secrets and then each role's objects, in order. Islands wait for the syncer to start."""
        for cluster in _distinct(self._cluster_of(role) for role in roles):
            self._provide_secret(cluster, roles, created)
        for role in roles:
            if self._needs_balancer(role) and not self._syncer_ip:
                self._syncer_ip = self._await_balancer()
            for manifest in self._objects(role):
                _create(self._cluster_of(role), manifest, created)
            if role.name == SYNCER and self._platform.syncer_wait_seconds:
                self._await_syncer(after_epoch=last_epoch)
        self._tie_to_jobsets()

    def _cluster_in(self, region: str | None) -> Cluster:
        """Returns a region's cluster, or else the default one. Without a region, a sole cluster will do too."""
        clusters = self._platform.clusters
        named = clusters.get(region or "") or clusters.get("default")
        if named:
            return named
        if region is None and len(clusters) == 1:
            return next(iter(clusters.values()))
        return Cluster(context=UNSET)

    def _cluster_of(self, role: Role) -> Cluster:
        return self._cluster_in(role.region)

    @property
    def _syncer_cluster(self) -> Cluster:
        return self._cluster_in(self._spec.syncer_region)

    def _needs_balancer(self, role: Role) -> bool:
        """Returns whether the role can reach the syncer only through a load balancer."""
        return role.dials_syncer and self._is_in_other_cluster(role.region)

    def _is_in_other_cluster(self, region: str | None) -> bool:
        """Returns whether a region's cluster is not the syncer's.

        Until the clusters are named, each region is taken to have one of its own.
        """
        context = self._cluster_in(region).context
        return context != self._syncer_cluster.context or (context == UNSET and region != self._spec.syncer_region)

    def _objects(self, role: Role) -> list[Object]:
        """Returns a role's JobSet, and before that of the syncer its Service."""
        cluster = self._cluster_of(role)
        if self._needs_balancer(role):
            syncer_host = self._syncer_ip or UNSET
        else:
            syncer_host = f"{self._stem}.{self._syncer_cluster.namespace}.svc"
        jobset = jobsets.jobset(role, cluster, self._platform, syncer_host, self._blamed)
        if role.name != SYNCER:
            return [jobset]
        spans_clusters = any(self._is_in_other_cluster(region) for region in self._by_region)
        needs_balancer = bool(self._platform.syncer_ip) or spans_clusters
        return [jobsets.service(role, cluster, self._platform, needs_balancer), jobset]

    def _provide_secret(self, cluster: Cluster, roles: Sequence[Role], created: _Created) -> None:
        """Creates the run's Secret, or adds to it the variables of islands that join."""
        announce(self._platform.env, f"the pods in {cluster.context}")
        roles_here = [role for role in roles if _place(self._cluster_of(role)) == _place(cluster)]
        variables = jobsets.secret_variables(roles_here)
        if not self._get(cluster, "secrets"):
            _create(cluster, jobsets.secret(self._spec, cluster, self._secrets_for(cluster) | variables), created)
        elif variables:
            patch = jobsets.secret(self._spec, cluster, variables)
            _kubectl(cluster, "patch", "secret", self._stem, "--type=merge", "--patch-file=/dev/stdin", stdin=patch)

    def _secrets_for(self, cluster: Cluster) -> dict[str, bytes]:
        """Returns the run's secrets that a cluster needs.

        Only the cluster that leads the run gets the TLS key and the user's key of W&B.
        """
        folder = self._run.secrets
        network = self._spec.network
        of_syncer = security.Security.of_syncer(folder, network)
        of_islands = security.Security.of_island(folder, network)
        values = {security.TOKEN_VARIABLE: of_syncer.token, security.AUTHORITY_VARIABLE: of_islands.authority}
        leads_the_run = not self._spec.method.has_syncer or _place(cluster) == _place(self._syncer_cluster)
        if leads_the_run:
            values |= {security.CERTIFICATE_VARIABLE: of_syncer.certificate, security.KEY_VARIABLE: of_syncer.key}
            wandb_key = api_key() if self._spec.wandb.mode == "online" else None
            if wandb_key:
                announce(["WANDB_API_KEY"], f"a Secret in {cluster.context}")
                values["WANDB_API_KEY"] = wandb_key
        return {name: os.fsencode(value) for name, value in values.items() if value}

    def _get(self, cluster: Cluster, kinds: str) -> list[Object]:
        """Returns the run's objects of these kinds, which are separated by commas."""
        output = _kubectl(cluster, "get", kinds, "-l", f"{RUN_LABEL}={self._stem}", "-o", "json")
        return json.loads(output)["items"]

    def _jobsets(self, cluster: Cluster) -> Iterator[tuple[Object, list[Object]]]:
        """Yields each of the run's JobSets in a cluster, with its pods."""
        objects = self._get(cluster, f"{_JOBSETS},pods")
        pods = _of_kind("Pod", objects)
        for jobset in _of_kind("JobSet", objects):
            yield jobset, [pod for pod in pods if _role(pod) == _role(jobset)]

    def _await_syncer(self, after_epoch: int) -> None:
        """Waits for the syncer to take a leader lease, and prints what holds it up. Raises if it fails or is late.

        The lease shows that the image runs, and that a pod may write to the run's directory.
        """
        timeout = self._platform.syncer_wait_seconds
        last_reason = None
        print("Waiting for the syncer to start, before any island is created.", flush=True)
        for waited in self._until_syncer_starts(after_epoch, poll_seconds=1):
            found = [(jobset, pods) for jobset, pods in self._jobsets(self._syncer_cluster) if _role(jobset) == SYNCER]
            if not found:
                raise DilocoError("The syncer's JobSet was deleted before the syncer had started.")
            jobset, pods = found[0]
            is_active, reason = _job_status(jobset, pods)
            if not is_active:
                raise self._no_syncer(f"has failed to start ({reason})", pods)
            if waited >= timeout:
                late = f"has not started within platform.syncer_wait_seconds={timeout:g}"
                raise self._no_syncer(f"{late} ({reason})" if reason else late, pods)
            if waited >= _CONTROLLER_SECONDS and not (pods or jobset.get("status")):
                warn(
                    f"JobSet's controller in {self._syncer_cluster.context} has not taken up the syncer within "
                    f"{_CONTROLLER_SECONDS} s, so its start cannot be followed. The islands are created all the same."
                )
                return
            if reason and reason != last_reason:
                print(f"  syncer: {reason}", flush=True)
                last_reason = reason

    def _await_syncers_end(self) -> None:
        """Waits for the syncer's pod to go, since it could write to a directory that the launcher is about to clear."""
        deadline = time.monotonic() + jobsets.GRACE_SECONDS + _CONTROLLER_SECONDS
        with contextlib.suppress(DilocoError):
            while SYNCER in map(_role, self._get(self._syncer_cluster, "pods")) and time.monotonic() < deadline:
                time.sleep(1)

    def _no_syncer(self, what: str, pods: list[Object]) -> DilocoError:
        """Returns the error for a syncer that has not started, with the end of its log, which is soon deleted."""
        lines = [f"The syncer {what}, so no island was created."]
        if pods:
            pod_name = pods[0]["metadata"]["name"]
            with contextlib.suppress(DilocoError):  # a container that never ran has no log
                lines += _kubectl(self._syncer_cluster, "logs", "--tail=10", pod_name).splitlines()
        access = f"that the pods' service account and the nodes' access scopes let it write to {self._run.path}"
        return DilocoError("\n".join([*lines, f"Check platform.image, that a node has room for it, and {access}."]))

    def _warn_of_node_scopes(self, roles: Sequence[Role]) -> None:
        """Warns if islands will reach the run's bucket with their nodes' access scopes.

        That cannot be checked: kubectl cannot see the scopes, and the syncer's start shows only those of its own node.
        """
        uses_node_scopes = not self._platform.service_account or self._platform.host_network
        if uses_node_scopes and is_url(str(self._run.path)) and any(role.island for role in roles):
            warn(
                f"The islands may reach {self._run.path} with their nodes' access scopes, which by default are "
                "read-only. Create their node pools with --scopes=gke-default,storage-rw, or use Workload Identity: "
                "set platform.service_account, and leave platform.host_network unset."
            )

    def _await_balancer(self) -> str:
        """Waits for the syncer's load balancer to get an address, and returns it."""
        deadline = time.monotonic() + _BALANCER_SECONDS
        print("Waiting for the syncer's load balancer to get an address.", flush=True)
        while time.monotonic() < deadline:
            for service in self._get(self._syncer_cluster, "services"):
                ingresses = service["status"].get("loadBalancer", {}).get("ingress", ())
                if ingresses:
                    return ingresses[0].get("ip") or ingresses[0]["hostname"]
            time.sleep(1)
        raise DilocoError(
            f"The Service {self._stem} in {self._syncer_cluster.context} got no address in {_BALANCER_SECONDS} s."
        )

    def _tie_to_jobsets(self) -> None:
        """Makes the JobSets own the Secret and the Service, so that Kubernetes removes those with the last JobSet."""
        for cluster in self._clusters:
            objects = self._get(cluster, f"{_JOBSETS},services,secrets")
            owners = [_owner_reference(jobset) for jobset in _of_kind("JobSet", objects)]
            patch = json.dumps({"metadata": {"ownerReferences": owners}})
            for found in objects:
                if found["metadata"]["name"] == self._stem:  # a JobSet's name also has its role
                    _kubectl(cluster, "patch", found["kind"], self._stem, "--type=merge", "--patch", patch)

    def _setting_problems(self) -> Iterator[str]:
        """Yields what is missing from `platform.clusters`, or does not suit the run."""
        unset = [region or "default" for region, cluster in self._by_region.items() if cluster.context == UNSET]
        if unset:
            yield f"platform.clusters has no entry for {', '.join(unset)}. Each needs a kubectl context."
        if not self._spec.method.has_syncer and len(self._clusters) > 1:
            yield (
                "method=data_parallel is one JobSet, which cannot span clusters. "
                "Put every pool in one region, or use method=decoupled."
            )
        for name, pool in self._spec.pools.items():
            needs_policy = pool.slice.chip.name == "tpu7x" and pool.slice.hosts > 1
            if needs_policy and not self._cluster_in(pool.region).placement_policy:
                yield f"Pool {name} is of {pool.accelerator}, whose cluster needs a placement_policy."

    def _storage_problems(self) -> Iterator[str]:
        """Yields a problem for each path that the pods need and cannot reach."""
        spec = self._spec
        places: list[tuple[str, str | None]] = []
        if spec.run.dir:
            places += [("run.dir", spec.run.dir), ("platform.compile_cache", spec.compile_cache)]
        if isinstance(spec.data, TokenData):
            places += [("data.paths", path) for path in spec.data.paths]
        for key, path in places:
            is_inside_run = key == "platform.compile_cache" and str(path).startswith(str(spec.run.dir))
            if path and path != UNSET and not is_inside_run and not self._platform.reaches(absolute(path)):
                yield f"{key}={path} cannot be reached from a pod. Use gs://, or a folder under platform.volume_path."

    def _cluster_problems(self, cluster: Cluster) -> Iterator[str]:
        """Yields the first error from trying what a submission needs: access, JobSets and the objects that it names."""
        platform = self._platform
        named = {"serviceaccount": platform.service_account, "pvc": platform.volume_claim, "localqueue": platform.queue}
        if cluster.context == UNSET:
            return
        try:
            _kubectl(cluster, "create", "--dry-run=server", "secret", "generic", f"{self._stem}-check")
            self._get(cluster, _JOBSETS)
            for kind, name in named.items():
                if name:
                    _kubectl(cluster, "get", kind, name)
        except DilocoError as error:
            yield str(error)


def _hardware_problems(islands: Sequence[IslandSpec]) -> Iterator[str]:
    """Yields a problem for each pool whose chips or slices GKE does not offer."""
    for pool, shape in {island.pool: island.shape for island in islands}.items():
        if shape.chip.platform != "cpu" and shape.chip.name not in ACCELERATORS:
            yield f"Pool {pool} is of {shape.chip.name}, which GKE does not offer. Use {one_of(ACCELERATORS)}."
        if shape.chip.platform == "tpu" and shape.hosts == shape.slices > 1:
            yield (
                f"Pool {pool} would join {shape.slices} slices of {shape.slice} in one runtime, but GKE only joins "
                "slices of several hosts each. Use one larger slice in their place."
            )


def _kubectl(cluster: Cluster, *arguments: str, stdin: Object | None = None) -> str:
    """Runs kubectl in a cluster, and returns its output.

    An object goes through standard input, where no other user of the machine sees a secret.
    """
    where = f"--context={cluster.context}", f"--namespace={cluster.namespace}", "--request-timeout=30s"
    try:
        return call(["kubectl", *where, *arguments], json.dumps(stdin) if stdin else "")
    except DilocoError as error:
        raise DilocoError(f"In the context {cluster.context}, namespace {cluster.namespace}, {error}") from None


def _create(cluster: Cluster, new: Object, created: _Created) -> None:
    """Creates an object, and adds it to `created`."""
    created.append((cluster, new))  # first, since a request that is cut short may still have been carried out
    _kubectl(cluster, "create", "-f", "-", stdin=new)


def _delete(cluster: Cluster, old: Object) -> str | None:
    """Deletes an object. Returns what went wrong, or None."""
    try:
        _kubectl(cluster, "delete", "--ignore-not-found", "-f", "-", stdin=old)
    except DilocoError as error:
        return f"{old['kind']} {old['metadata']['name']}. {error}"
    return None


def _place(cluster: Cluster) -> tuple[str, str]:
    """Returns what tells one cluster from another: its context and its namespace."""
    return cluster.context, cluster.namespace


def _distinct(clusters: Iterable[Cluster]) -> list[Cluster]:
    """Returns one of the clusters for each place."""
    return list({_place(cluster): cluster for cluster in clusters}.values())


def _role(labelled: Object) -> str:
    return labelled["metadata"]["labels"].get(ROLE_LABEL, "")


def _of_kind(kind: str, objects: list[Object]) -> list[Object]:
    return [found for found in objects if found["kind"] == kind]


def _owner_reference(owner: Object) -> Object:
    metadata = owner["metadata"]
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}


def _job_status(jobset: Object, pods: list[Object]) -> JobStatus:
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
