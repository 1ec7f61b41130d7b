"""`platform=gke`, by way of kubectl."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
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


class GkeScheduler(Scheduler):
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._platform = cast(Gke, spec.platform)
        self._stem = stem(spec)
        regions = [pool.region for pool in spec.pools.values()] + [spec.syncer_region for _ in spec.syncers]
        self._by_region = {region: self._cluster_in(region) for region in regions}
        self._clusters = list({_place(each): each for each in self._by_region.values()}.values())
        self._syncer_ip = self._platform.syncer_ip
        self._blamed: list[str] = []

    def problems(self) -> list[str]:
        problems = [*self._setting_problems(), *_hardware_problems(self._spec.islands), *self._storage_problems()]
        if not shutil.which("kubectl"):
            return [*problems, "kubectl is not installed, or not on PATH."]
        return problems + [each for cluster in self._clusters for each in self._cluster_problems(cluster)]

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
        """Each cluster vets all of its objects before any is created. Islands wait for the syncer to start."""
        self._blamed, epoch = self._run.blamed_nodes(), self._epoch()
        self._warn_of_node_scopes(roles)
        for role in roles:
            for each in self._objects(role):
                _kubectl(self._cluster_of(role), "create", "--dry-run=server", "-f", "-", stdin=each)
        created: list[tuple[Cluster, Object]] = []
        try:
            for cluster in {_place(each): each for each in map(self._cluster_of, roles)}.values():
                self._provide_secret(cluster, roles, created)
            for role in roles:
                if self._needs_balancer(role) and not self._syncer_ip:
                    self._syncer_ip = self._await_balancer()
                for each in self._objects(role):
                    _create(self._cluster_of(role), each, created)
                if role.name == SYNCER and self._platform.syncer_wait_seconds:
                    self._await_syncer(after_epoch=epoch)
            self._tie_to_jobsets()
        except BaseException as error:
            left = [problem for cluster, each in reversed(created) if (problem := _delete(cluster, each))]
            if left:
                raise DilocoError("\n".join([str(error), "These could not be removed again:", *left])) from None
            if any(_role(each) == SYNCER for _, each in created):
                self._await_syncers_end()
            raise

    def report(self) -> dict[str, JobStatus]:
        found = (each for cluster in self._clusters if cluster.context != UNSET for each in self._jobsets(cluster))
        return {_role(jobset): _job_status(jobset, pods) for jobset, pods in found}

    def withdraw(self) -> None:
        for cluster in (each for each in self._clusters if each.context != UNSET):
            _kubectl(cluster, "delete", f"{_JOBSETS},services,secrets", "-l", f"{RUN_LABEL}={self._stem}")

    def _cluster_in(self, region: str | None) -> Cluster:
        clusters = self._platform.clusters
        only = next(iter(clusters.values())) if len(clusters) == 1 and region is None else None
        return clusters.get(region or "") or clusters.get("default") or only or Cluster(context=UNSET)

    def _cluster_of(self, role: Role) -> Cluster:
        return self._cluster_in(role.region)

    @property
    def _syncer_cluster(self) -> Cluster:
        return self._cluster_in(self._spec.syncer_region)

    def _needs_balancer(self, role: Role) -> bool:
        return role.dials_syncer and self._is_in_other_cluster(role.region)

    def _is_in_other_cluster(self, region: str | None) -> bool:
        """Until the clusters are named, each region is taken to have one of its own."""
        context = self._cluster_in(region).context
        return context != self._syncer_cluster.context or (context == UNSET and region != self._spec.syncer_region)

    def _objects(self, role: Role) -> list[Object]:
        cluster = self._cluster_of(role)
        in_cluster = f"{self._stem}.{self._syncer_cluster.namespace}.svc"
        syncer_host = self._syncer_ip or UNSET if self._needs_balancer(role) else in_cluster
        jobset = jobsets.jobset(role, cluster, self._platform, syncer_host, self._blamed)
        if role.name != SYNCER:
            return [jobset]
        needs_balancer = bool(self._platform.syncer_ip) or any(map(self._is_in_other_cluster, self._by_region))
        return [jobsets.service(role, cluster, self._platform, needs_balancer), jobset]

    def _provide_secret(self, cluster: Cluster, roles: Sequence[Role], created: list[tuple[Cluster, Object]]) -> None:
        """Creates the run's Secret, or adds to it the variables of islands that join."""
        announce(self._platform.env, f"the pods in {cluster.context}")
        here = [role for role in roles if _place(self._cluster_of(role)) == _place(cluster)]
        variables = jobsets.secret_variables(here)
        if not self._get(cluster, "secrets"):
            _create(cluster, jobsets.secret(self._spec, cluster, self._secrets_for(cluster) | variables), created)
        elif variables:
            patch = jobsets.secret(self._spec, cluster, variables)
            _kubectl(cluster, "patch", "secret", self._stem, "--type=merge", "--patch-file=/dev/stdin", stdin=patch)

    def _secrets_for(self, cluster: Cluster) -> dict[str, bytes]:
        """A cluster that has only islands gets neither the TLS key nor the user's key of W&B."""
        folder = self._run.secrets
        network = self._spec.network
        own = security.Security.of_syncer(folder, network)
        islands = security.Security.of_island(folder, network)
        values = {security.TOKEN_VARIABLE: own.token, security.AUTHORITY_VARIABLE: islands.authority}
        leads_the_run = not self._spec.method.has_syncer or _place(cluster) == _place(self._syncer_cluster)
        if leads_the_run:
            values |= {security.CERTIFICATE_VARIABLE: own.certificate, security.KEY_VARIABLE: own.key}
        if leads_the_run and self._spec.wandb.mode == "online" and (key := api_key()):
            announce(["WANDB_API_KEY"], f"a Secret in {cluster.context}")
            values["WANDB_API_KEY"] = key
        return {name: os.fsencode(value) for name, value in values.items() if value}

    def _get(self, cluster: Cluster, kinds: str) -> list[Object]:
        return json.loads(_kubectl(cluster, "get", kinds, "-l", f"{RUN_LABEL}={self._stem}", "-o", "json"))["items"]

    def _jobsets(self, cluster: Cluster) -> Iterator[tuple[Object, list[Object]]]:
        """Each with its pods."""
        objects = self._get(cluster, f"{_JOBSETS},pods")
        for jobset in (each for each in objects if each["kind"] == "JobSet"):
            yield jobset, [each for each in objects if each["kind"] == "Pod" and _role(each) == _role(jobset)]

    def _await_syncer(self, after_epoch: int) -> None:
        """Its leader lease shows that the image runs, and that a pod may write to the run's directory."""
        timeout = self._platform.syncer_wait_seconds
        said = None
        print("Waiting for the syncer to start, before any island is created.", flush=True)
        for waited in self._until_syncer_starts(after_epoch, poll_seconds=1):
            found = [each for each in self._jobsets(self._syncer_cluster) if _role(each[0]) == SYNCER]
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
            if reason and reason != said:
                print(f"  syncer: {(said := reason)}", flush=True)

    def _await_syncers_end(self) -> None:
        """Or it would go on writing to a directory that the launcher has cleared."""
        deadline = time.monotonic() + jobsets.GRACE_SECONDS + _CONTROLLER_SECONDS
        with contextlib.suppress(DilocoError):
            while SYNCER in map(_role, self._get(self._syncer_cluster, "pods")) and time.monotonic() < deadline:
                time.sleep(1)

    def _no_syncer(self, what: str, pods: list[Object]) -> DilocoError:
        """With the end of its log, which is about to be deleted."""
        lines = [f"The syncer {what}, so no island was created."]
        for pod in pods[:1]:
            with contextlib.suppress(DilocoError):  # a container that never ran has none
                lines += _kubectl(self._syncer_cluster, "logs", "--tail=10", pod["metadata"]["name"]).splitlines()
        access = f"that the pods' service account and the nodes' access scopes let it write to {self._run.path}"
        return DilocoError("\n".join([*lines, f"Check platform.image, that a node has room for it, and {access}."]))

    def _warn_of_node_scopes(self, roles: Sequence[Role]) -> None:
        """kubectl cannot see them, and the syncer's start shows only those of its own node."""
        as_nodes = not self._platform.service_account or self._platform.host_network
        if as_nodes and is_url(str(self._run.path)) and any(role.island for role in roles):
            warn(
                f"The islands may reach {self._run.path} with their nodes' access scopes, which by default are "
                "read-only. Create their node pools with --scopes=gke-default,storage-rw, or use Workload Identity: "
                "set platform.service_account, and leave platform.host_network unset."
            )

    def _await_balancer(self) -> str:
        deadline = time.monotonic() + _BALANCER_SECONDS
        print("Waiting for the syncer's load balancer to get an address.", flush=True)
        while time.monotonic() < deadline:
            for service in self._get(self._syncer_cluster, "services"):
                for ingress in service["status"].get("loadBalancer", {}).get("ingress", ()):
                    return ingress.get("ip") or ingress["hostname"]
            time.sleep(1)
        raise DilocoError(
            f"The Service {self._stem} in {self._syncer_cluster.context} got no address in {_BALANCER_SECONDS} s."
        )

    def _tie_to_jobsets(self) -> None:
        """Kubernetes then removes the Secret and the load balancer with the last JobSet."""
        for cluster in self._clusters:
            objects = self._get(cluster, f"{_JOBSETS},services,secrets")
            owners = [
                {key: each[key] for key in ("apiVersion", "kind")}
                | {key: each["metadata"][key] for key in ("name", "uid")}
                for each in objects
                if each["kind"] == "JobSet"
            ]
            patch = json.dumps({"metadata": {"ownerReferences": owners}})
            for each in (each for each in objects if each["metadata"]["name"] == self._stem):
                _kubectl(cluster, "patch", each["kind"], self._stem, "--type=merge", "--patch", patch)

    def _setting_problems(self) -> Iterator[str]:
        unset = [region or "default" for region, each in self._by_region.items() if each.context == UNSET]
        if unset:
            yield f"platform.clusters has no entry for {', '.join(unset)}. Each needs a kubectl context."
        if not self._spec.method.has_syncer and len(self._clusters) > 1:
            yield (
                "method=data_parallel is one JobSet, which cannot span clusters. "
                "Put every pool in one region, or use method=decoupled."
            )
        for name, pool in self._spec.pools.items():
            if (
                pool.slice.chip.name == "tpu7x"
                and pool.slice.hosts > 1
                and not self._cluster_in(pool.region).placement_policy
            ):
                yield f"Pool {name} is of {pool.accelerator}, whose cluster needs a placement_policy."

    def _storage_problems(self) -> Iterator[str]:
        spec = self._spec
        places = [("run.dir", spec.run.dir), ("platform.compile_cache", spec.compile_cache)] if spec.run.dir else []
        places += [("data.paths", path) for path in spec.data.paths] if isinstance(spec.data, TokenData) else []
        for key, path in places:
            is_inside_run = key == "platform.compile_cache" and str(path).startswith(str(spec.run.dir))
            if path and path != UNSET and not is_inside_run and not self._platform.reaches(absolute(path)):
                yield f"{key}={path} cannot be reached from a pod. Use gs://, or a folder under platform.volume_path."

    def _cluster_problems(self, cluster: Cluster) -> Iterator[str]:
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
    for pool, shape in {island.pool: island.shape for island in islands}.items():
        if shape.chip.platform != "cpu" and shape.chip.name not in ACCELERATORS:
            yield f"Pool {pool} is of {shape.chip.name}, which GKE does not offer. Use {one_of(ACCELERATORS)}."
        if shape.chip.platform == "tpu" and shape.hosts == shape.slices > 1:
            yield (
                f"Pool {pool} would join {shape.slices} slices of {shape.slice} in one runtime, but GKE only joins "
                "slices of several hosts each. Use one larger slice in their place."
            )


def _kubectl(cluster: Cluster, *arguments: str, stdin: Object | None = None) -> str:
    """Objects go through standard input, where no other user sees a secret."""
    where = f"--context={cluster.context}", f"--namespace={cluster.namespace}", "--request-timeout=30s"
    try:
        return call(["kubectl", *where, *arguments], json.dumps(stdin) if stdin else "")
    except DilocoError as error:
        raise DilocoError(f"In the context {cluster.context}, namespace {cluster.namespace}, {error}") from None


def _create(cluster: Cluster, new: Object, created: list[tuple[Cluster, Object]]) -> None:
    created.append((cluster, new))  # first, since a request that is cut short may still have been carried out
    _kubectl(cluster, "create", "-f", "-", stdin=new)


def _delete(cluster: Cluster, old: Object) -> str | None:
    try:
        _kubectl(cluster, "delete", "--ignore-not-found", "-f", "-", stdin=old)
    except DilocoError as error:
        return f"{old['kind']} {old['metadata']['name']}. {error}"
    return None


def _place(cluster: Cluster) -> tuple[str, str]:
    return cluster.context, cluster.namespace


def _role(labelled: Object) -> str:
    return labelled["metadata"]["labels"].get(ROLE_LABEL, "")


def _job_status(jobset: Object, pods: list[Object]) -> JobStatus:
    status = jobset.get("status", {})
    state = status.get("terminalState")
    if state:
        said = (each["message"] for each in status.get("conditions", ()) if each["type"] == state)
        return JobStatus(False, "; ".join([*_troubles(pods), *said]) or state)
    if jobset["spec"].get("suspend"):
        return JobStatus(True, "suspended, as Kueue does until it has the quota")
    return JobStatus(True, next(_troubles(pods), None) if pods else "it has no pods yet")


def _troubles(pods: list[Object]) -> Iterator[str]:
    """The first trouble of any pod, if there is one."""
    for status in (pod.get("status", {}) for pod in pods):
        bad = ("PodScheduled", "False"), ("DisruptionTarget", "True")
        details = [each for each in status.get("conditions", ()) if (each["type"], each["status"]) in bad]
        for state in (each["state"] for each in status.get("containerStatuses", ())):
            ended = state.get("terminated", {})
            details += [{"message": f"exit code {ended['exitCode']}"} | ended] if ended.get("exitCode") else []
            details += [state["waiting"]] if "waiting" in state else []
        if details:
            yield ": ".join(filter(None, (details[0].get("reason"), details[0].get("message"))))
            return
