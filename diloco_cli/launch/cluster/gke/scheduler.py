"""Creates, follows and removes a run's objects, in one cluster or in one for each region."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import yaml

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.gke import checks, jobsets, kubectl
from diloco_cli.launch.cluster.gke.clusters import Clusters, distinct
from diloco_cli.launch.cluster.gke.kubectl import JOBSETS, ROLE_LABEL, RUN_LABEL, Object, role_of
from diloco_cli.launch.cluster.gke.statuses import job_status
from diloco_cli.launch.cluster.gke.syncer_watch import SyncerWatch
from diloco_cli.launch.cluster.scheduler import JobStatus, NoAnswer, Role, Scheduler, announce, declared_roles, stem
from diloco_cli.report import wandb_account, webhook
from diloco_cli.spec.platforms import UNSET, Cluster, Gke
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.transport import security

_Created = list[tuple[Cluster, Object]]  # what a submission has created so far, and has to remove if it fails


class GkeScheduler(Scheduler):
    """Keeps a JobSet for each role, a Secret in each cluster, and a Service for the syncer."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._platform = cast(Gke, spec.platform)
        self._stem = stem(spec)
        self._clusters = Clusters(spec)
        self._syncer = SyncerWatch(spec, self._clusters.of_syncer)
        self._syncer_ip = self._platform.syncer_ip
        self._blamed: list[str] = []  # the nodes that islands should avoid

    def problems(self) -> list[str]:
        return list(checks.problems(self._spec))

    def problems_of_joining(self) -> list[str]:
        return list(checks.hardware_problems(self._spec.islands[:1]))

    def manifests(self, roles: Sequence[Role]) -> dict[str, str]:
        files = {}
        for role in roles:
            context = json.dumps(self._clusters.of(role).context)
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
        checks.warn_of_node_scopes(self._spec)
        for role in roles:
            for manifest in self._objects(role):
                kubectl.run(self._clusters.of(role), "create", "--dry-run=server", "-f", "-", stdin=manifest)

        created: _Created = []
        try:
            self._create_all(roles, last_epoch, created)
        except BaseException as error:
            problems = [_delete(cluster, manifest) for cluster, manifest in reversed(created)]
            leftovers = [problem for problem in problems if problem]
            if leftovers:
                raise DilocoError("\n".join([str(error), "These could not be removed again:", *leftovers])) from None
            if any(role_of(manifest) == SYNCER for _, manifest in created):
                self._syncer.await_end()
            raise

    def report(self) -> dict[str, JobStatus]:
        def look(cluster: Cluster) -> dict[str, JobStatus]:
            found = kubectl.jobsets_with_pods(cluster, self._stem)
            return {role_of(jobset): job_status(jobset, pods) for jobset, pods in found}

        return self._in_each_cluster(look)

    def withdraw(self) -> None:
        def delete(cluster: Cluster) -> dict[str, JobStatus]:
            kubectl.run(cluster, "delete", f"{JOBSETS},services,secrets", "-l", f"{RUN_LABEL}={self._stem}")
            return {}

        self._in_each_cluster(delete)

    def withdraw_island(self, name: str) -> None:
        """Deletes the island's JobSet. If it is the last in its cluster, Kubernetes removes the Secret there too."""
        labels = f"{RUN_LABEL}={self._stem},{ROLE_LABEL}={name}"
        clusters = [self._clusters.of(role) for role in self._all_roles() if role.name == name]
        for cluster in clusters or self._clusters.named:
            kubectl.run(cluster, "delete", JOBSETS, "-l", labels)

    def _all_roles(self) -> list[Role]:
        """Returns the declared roles, and those of the islands that have joined, which may be in other regions."""
        roles = declared_roles(self._spec)
        with contextlib.suppress(DilocoError):  # the declared roles can be stopped without the run's storage
            for name in sorted(self._run.joiners()):
                spec = self._run.read_joiners_settings(name)
                roles.append(Role(spec, spec.joiner(name)))
        return roles

    def _in_each_cluster(self, work: Callable[[Cluster], dict[str, JobStatus]]) -> dict[str, JobStatus]:
        """Does the work in all clusters at once, so that a silent one holds up no other.

        The work returns the statuses of the roles that are in the cluster afterwards, and this returns all of them.
        """
        roles = self._all_roles()
        clusters = [cluster for cluster in distinct(map(self._clusters.of, roles)) if cluster.context != UNSET]
        with ThreadPoolExecutor(max(1, len(clusters)), "kubectl") as threads:
            outcomes = [threads.submit(work, cluster) for cluster in clusters]
        statuses: dict[str, JobStatus] = {}
        problems = []
        out_of_reach = []
        for cluster, outcome in zip(clusters, outcomes, strict=True):
            try:
                statuses |= outcome.result()
            except DilocoError as error:
                problems.append(str(error))
                out_of_reach += self._clusters.roles_in(cluster, roles)
        if problems:
            raise NoAnswer(problems, out_of_reach, statuses)
        return statuses

    def _create_all(self, roles: Sequence[Role], last_epoch: int, created: _Created) -> None:
        """Creates the Secrets and then each role's objects, in order. Islands wait for the syncer to start."""
        clusters = distinct(self._clusters.of(role) for role in roles)
        for cluster in clusters:
            self._provide_secret(cluster, roles, created)
        for role in roles:
            if self._clusters.needs_balancer(role) and not self._syncer_ip:
                self._syncer_ip = self._syncer.await_balancer()
            for manifest in self._objects(role):
                _create(self._clusters.of(role), manifest, created)
            if role.name == SYNCER and self._platform.syncer_wait_seconds:
                self._syncer.await_start(self._until_syncer_starts(last_epoch, poll_seconds=1))
        for cluster in clusters:
            self._tie_to_jobsets(cluster)

    def _objects(self, role: Role) -> list[Object]:
        """Returns a role's JobSet, and before that of the syncer its Service."""
        cluster = self._clusters.of(role)
        if self._clusters.needs_balancer(role):
            syncer_host = self._syncer_ip or UNSET
        else:
            syncer_host = f"{self._stem}.{self._clusters.of_syncer.namespace}.svc"
        jobset = jobsets.jobset(role, cluster, self._platform, syncer_host, self._blamed)
        if role.name != SYNCER:
            return [jobset]
        needs_balancer = bool(self._platform.syncer_ip) or self._clusters.are_several
        return [jobsets.service(role, cluster, self._platform, needs_balancer), jobset]

    def _provide_secret(self, cluster: Cluster, roles: Sequence[Role], created: _Created) -> None:
        """Creates the run's Secret, or adds to it the variables of islands that join."""
        announce(self._platform.env, f"the pods in {cluster.context}")
        variables = jobsets.secret_variables(self._clusters.roles_in(cluster, roles))
        if not kubectl.get(cluster, "secrets", self._stem):
            _create(cluster, jobsets.secret(self._spec, cluster, self._secrets_for(cluster) | variables), created)
        elif variables:
            patch = jobsets.secret(self._spec, cluster, variables)
            kubectl.run(cluster, "patch", "secret", self._stem, "--type=merge", "--patch-file=/dev/stdin", stdin=patch)

    def _secrets_for(self, cluster: Cluster) -> dict[str, bytes]:
        """Returns the run's secrets that a cluster needs.

        Only the cluster that leads the run gets the TLS key, the user's key of W&B and the address for alerts.
        """
        folder = self._run.secrets
        network = self._spec.network
        of_syncer = security.Security.of_syncer(folder, network)
        of_islands = security.Security.of_island(folder, network)
        values = {security.TOKEN_VARIABLE: of_syncer.token, security.AUTHORITY_VARIABLE: of_islands.authority}
        if self._clusters.holds_leader(cluster):
            values |= {security.CERTIFICATE_VARIABLE: of_syncer.certificate, security.KEY_VARIABLE: of_syncer.key}
            users_own = webhook.variables_for_leader(self._spec)
            wandb_key = wandb_account.api_key() if self._spec.wandb.mode == "online" else None
            if wandb_key:
                users_own["WANDB_API_KEY"] = wandb_key
            announce(users_own, f"a Secret in {cluster.context}")
            values |= users_own
        return {name: os.fsencode(value) for name, value in values.items() if value}

    def _tie_to_jobsets(self, cluster: Cluster) -> None:
        """Makes the JobSets own the Secret and the Service, so that Kubernetes removes those with the last JobSet."""
        objects = kubectl.get(cluster, f"{JOBSETS},services,secrets", self._stem)
        owners = [_owner_reference(jobset) for jobset in kubectl.of_kind("JobSet", objects)]
        patch = json.dumps({"metadata": {"ownerReferences": owners}})
        for found in objects:
            if found["metadata"]["name"] == self._stem:  # a JobSet's name also has its role
                kubectl.run(cluster, "patch", found["kind"], self._stem, "--type=merge", "--patch", patch)


def _create(cluster: Cluster, new: Object, created: _Created) -> None:
    """Creates an object, and adds it to `created`."""
    created.append((cluster, new))  # first, since a request that is cut short may still have been carried out
    kubectl.run(cluster, "create", "-f", "-", stdin=new)


def _delete(cluster: Cluster, old: Object) -> str | None:
    """Deletes an object. Returns what went wrong, or None."""
    try:
        kubectl.run(cluster, "delete", "--ignore-not-found", "-f", "-", stdin=old)
    except DilocoError as error:
        return f"{old['kind']} {old['metadata']['name']}. {error}"
    return None


def _owner_reference(owner: Object) -> Object:
    metadata = owner["metadata"]
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}
