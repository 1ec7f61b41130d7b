"""The Kubernetes objects of a run. Each role is a JobSet of its own, since a JobSet restarts whole."""

import base64
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from diloco_cli.errors import InputError
from diloco_cli.launch.cluster.gke.kubectl import ROLE_LABEL, RUN_LABEL, Object
from diloco_cli.launch.cluster.scheduler import Role, mebibytes_to_request, stem
from diloco_cli.plan import memory
from diloco_cli.spec.platforms import UNSET, Cluster, Gke
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Shape
from diloco_cli.store.personal.environment import ALERTS_VARIABLE
from diloco_cli.transport import security
from diloco_cli.worker import pod_backoff, watchdog
from diloco_cli.worker.processes import dial_arguments
from diloco_cli.worker.signals import PREEMPTION_EXIT_CODES

_KEPT_SECONDS = 86400  # after a JobSet has ended, for the sake of its logs
GRACE_SECONDS = 60
_SCRATCH_BYTES = 2**30  # of a pod's own disk, for its log and its temporary files
ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
    "l4": "nvidia-l4",
    "a100-40gb": "nvidia-tesla-a100",
    "a100": "nvidia-a100-80gb",
    "h100": "nvidia-h100-80gb",
    "h200": "nvidia-h200-141gb",
    "b200": "nvidia-b200",
}
_LEADERS_VARIABLES = "WANDB_API_KEY", ALERTS_VARIABLE
_LIBRARY_PATH = "LD_LIBRARY_PATH"
_GPU_DRIVER = "/usr/local/nvidia/lib64"
_SPOT = "cloud.google.com/gke-spot"
_SYNCER_LABELS = {"app.kubernetes.io/part-of": SYNCER}
# The variables that tell an island's pod where it is, and the fields that Kubernetes fills them from.
_POD_FIELDS = {
    "DILOCO_SLICE": "metadata.annotations['jobset.sigs.k8s.io/job-index']",
    "DILOCO_HOST": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    "DILOCO_NODE": "spec.nodeName",
}
_RESTARTS_FIELD = {"DILOCO_RESTARTS": "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"}  # for every role


def secret(spec: RunSpec, cluster: Cluster, values: Mapping[str, bytes]) -> Object:
    """Returns the run's Secret for a cluster, with these values."""
    data = {key: base64.b64encode(value).decode() for key, value in values.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(spec, cluster, stem(spec)), "data": data}


def secret_variables(roles: Iterable[Role]) -> dict[str, bytes]:
    """Returns what the Secret must hold of platform.env for these roles."""
    values = {}
    for role in roles:
        for name, value in _private_variables(role).items():
            values[_secret_key(role, name)] = os.fsencode(value)
    return values


def service(role: Role, cluster: Cluster, platform: Gke, needs_balancer: bool) -> Object:
    """Returns the Service by which the syncer is reached, with a port for the coordinator and for each shard.

    A named port leads only to the pod that has it. The Service's name differs from the JobSet's, which makes a headless
    Service of its own.
    """
    metadata = _metadata(role.spec, cluster, stem(role.spec))
    ports = [{"name": name, "port": port, "targetPort": name} for name, port in _ports(role.spec).items()]
    body: Object = {"selector": _labels(role.spec, None) | _SYNCER_LABELS, "ports": ports}
    if needs_balancer:
        metadata["annotations"] = {
            "networking.gke.io/load-balancer-type": "Internal",
            "networking.gke.io/internal-load-balancer-allow-global-access": "true",
        }
        body |= {"type": "LoadBalancer"} | _present(loadBalancerIP=platform.syncer_ip)
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": body}


def jobset(role: Role, cluster: Cluster, platform: Gke, syncer_host: str, blamed: Sequence[str]) -> Object:
    """Returns a role's JobSet: a Job for each slice, with a pod for each host. Islands avoid the `blamed` nodes."""
    shape = role.island.shape if role.island else None
    slices = shape.slices if shape else 1
    hosts_per_slice = shape.hosts // shape.slices if shape else 1

    metadata = _metadata(role.spec, cluster, role.job_name, role.name)
    if shape and platform.queue:
        metadata["labels"]["kueue.x-k8s.io/queue-name"] = platform.queue
    if shape and shape.chip.platform == "tpu" and hosts_per_slice > 1:
        metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}

    # These fail the Job with a reason of their own. After a preemption, the JobSet restarts without counting it.
    exit_codes = sorted([InputError.exit_code, *PREEMPTION_EXIT_CODES])
    uncounted_failures = [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": exit_codes}},
    ]
    # Invalid input has the same reason as a preemption, so only the Job's message tells them apart.
    no_restart = {
        "name": "invalid_input",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
        "onJobFailureMessagePatterns": [f"failed with exit code {InputError.exit_code} matching"],
    }
    uncounted_restart = {
        "name": "preempted",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    restart_policy = {"maxRestarts": role.spec.failure.max_restarts, "rules": [no_restart, uncounted_restart]}

    job = {
        "parallelism": hosts_per_slice,
        "completions": hosts_per_slice,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": uncounted_failures},
        "template": _pod(role, cluster, platform, syncer_host, blamed),
    }
    body = {
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "failurePolicy": restart_policy if role.is_restarted else {"maxRestarts": 0},
        "replicatedJobs": [{"name": "s", "replicas": slices, "template": {"spec": job}}],
    }
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": body}


def _pod(role: Role, cluster: Cluster, platform: Gke, syncer_host: str, blamed: Sequence[str]) -> Object:
    """Returns the template of a role's pods."""
    container = {
        "name": "diloco",
        "image": platform.image,
        "command": _command(role),
        "env": _environment(role),
        "livenessProbe": {
            "exec": {"command": ["python", *watchdog.ARGUMENTS]},
            "periodSeconds": 10,
            "timeoutSeconds": 10,
        },
    }
    pod: Object = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "shareProcessNamespace": True,  # without it, the process is number 1, which its watchdog cannot kill
        "containers": [container],
    } | _present(serviceAccountName=platform.service_account)
    metadata: Object = {"labels": _labels(role.spec, role.name)}

    volumes = _volumes(role, platform)
    if volumes:
        pod["volumes"] = [volume for _, volume in volumes]
        container["volumeMounts"] = [{"name": volume["name"], "mountPath": path} for path, volume in volumes]

    dials = [f"{syncer_host}:{port}" for port in _ports(role.spec).values() if role.dials_syncer]
    if role.island:
        container["args"] = ["--slice=$(DILOCO_SLICE)", "--host=$(DILOCO_HOST)", *dial_arguments(dials)]
        container["resources"] = _island_resources(role.spec, role.island.shape)
        pod |= _island_placement(role.island.shape, cluster, platform) | _avoiding(blamed)
    else:
        container |= _present(args=dial_arguments(dials[:1]))  # a shard dials only the coordinator
        container["ports"] = [{"name": role.name, "containerPort": _ports(role.spec)[role.name]}]
        metadata["labels"] |= _SYNCER_LABELS
        container["resources"] = {"requests": {"cpu": str(role.syncer_cores), "memory": f"{role.syncer_mebibytes}Mi"}}
        metadata["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
        pod["affinity"] = _affinity_for_steady_nodes()
    return {"metadata": metadata, "spec": pod}


def _command(role: Role) -> list[str]:
    """Returns the command of a role's container. A role that is restarted waits before it passes a failure on."""
    command = ["diloco", *map(_literal, role.arguments)]
    if not role.is_restarted:
        return command
    return ["python", *pod_backoff.ARGUMENTS, str(role.spec.failure.backoff_seconds), "$(DILOCO_RESTARTS)", *command]


def _affinity_for_steady_nodes() -> Object:
    """Returns the affinity that keeps a pod off spot and preemptible nodes."""
    steady = [{"key": key, "operator": "DoesNotExist"} for key in (_SPOT, "cloud.google.com/gke-preemptible")]
    required = {"nodeSelectorTerms": [{"matchExpressions": steady}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def _ports(spec: RunSpec) -> dict[str, int]:
    """Returns the port of the syncer and of each shard, by the name of its role."""
    networks = spec.network, *map(spec.network.of_shard, range(len(spec.shards)))
    return {name: network.port for name, network in zip((SYNCER, *spec.shards), networks, strict=True)}


def _has_gpus(role: Role) -> bool:
    return bool(role.island and role.island.shape.chip.platform == "gpu")


def _volumes(role: Role, platform: Gke) -> list[tuple[str | None, Object]]:
    """Returns the volumes of a role's pods, each after the path at which it is mounted."""
    volumes: list[tuple[str | None, Object]] = []
    claim = platform.volume_claim
    if claim:
        volumes.append((platform.volume_path, {"name": "shared", "persistentVolumeClaim": {"claimName": claim}}))
    folder = role.spec.checkpoint.anchors_dir
    has_anchors = role.island and role.dials_syncer
    if has_anchors and folder and folder.startswith("/") and not platform.reaches(folder):
        # The folder is the node's own, since a restart makes new pods.
        volumes.append((folder, {"name": "anchors", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}))
    if _has_gpus(role):  # NCCL outgrows a container's own 64 MiB
        volumes.append(("/dev/shm", {"name": "shm", "emptyDir": {"medium": "Memory"}}))
    return volumes


def _avoiding(nodes: Sequence[str]) -> Object:
    """Returns the fields that keep a pod off these nodes. It is only a preference, since there may be no other."""
    if not nodes:
        return {}
    # A requirement on a field takes only one value.
    requirements = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    preferred = [{"weight": 100, "preference": {"matchFields": requirements}}]
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}


def _island_resources(spec: RunSpec, shape: Shape) -> Object:
    """Returns what each pod of an island asks for. A node that runs short first evicts pods that use more than that."""
    weights = spec.weights()
    disk_bytes = _SCRATCH_BYTES
    if spec.checkpoint.anchors_dir and not spec.checkpoint.anchors_dir.startswith("/"):  # not on a volume
        disk_bytes += memory.saved_anchor_bytes(spec, shape, weights)
    requests = {
        "memory": f"{mebibytes_to_request(memory.host_process_bytes(spec, shape, weights))}Mi",
        "ephemeral-storage": f"{math.ceil(disk_bytes / 2**20)}Mi",
    }
    if shape.chip.platform == "cpu":
        return {"requests": {"cpu": str(shape.devices_per_host)} | requests}
    return {"requests": requests, "limits": {_resource(shape): str(shape.chips // shape.hosts)}}


def _island_placement(shape: Shape, cluster: Cluster, platform: Gke) -> Object:
    """Returns the fields that put an island's pods on the right nodes, and on a TPU host's own network."""
    selector = {_SPOT: "true"} if platform.spot else {}
    tolerated = [_SPOT] if platform.spot else []
    network: Object = {}
    if shape.chip.platform != "cpu":
        tolerated.append(_resource(shape))
        if cluster.reservation:
            selector["cloud.google.com/reservation-name"] = cluster.reservation
    if shape.chip.platform == "gpu":
        selector["cloud.google.com/gke-accelerator"] = ACCELERATORS.get(shape.chip.name, UNSET)
    if shape.chip.platform == "tpu":
        selector["cloud.google.com/gke-tpu-accelerator"] = ACCELERATORS[shape.chip.name]
        selector["cloud.google.com/gke-tpu-topology"] = shape.slice.torus_shape
        if cluster.placement_policy:
            selector["cloud.google.com/placement-policy-name"] = cluster.placement_policy
        # Workload Identity does not reach a pod on the host's network.
        if platform.host_network or (platform.host_network is None and not platform.service_account):
            network = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in tolerated]
    return network | _present(nodeSelector=selector, tolerations=tolerations)


def _resource(shape: Shape) -> str:
    """Returns the name under which Kubernetes counts the shape's chips."""
    return "google.com/tpu" if shape.chip.platform == "tpu" else "nvidia.com/gpu"


def _environment(role: Role) -> list[Object]:
    """Returns the `env` of a role's container. Only the process that needs a secret gets it."""
    variables: list[Object] = []
    private = _private_variables(role)
    for name, value in _variables(role).items():
        if name in private:
            variables.append(_from_secret(role, name, key=_secret_key(role, name)))
        else:
            variables.append({"name": name, "value": _literal(value)})

    secrets = [security.TOKEN_VARIABLE]
    if role.name != SYNCER:
        secrets.append(security.AUTHORITY_VARIABLE)
    if not role.island:
        secrets += [security.CERTIFICATE_VARIABLE, security.KEY_VARIABLE]
    variables += [_from_secret(role, name, key=name) for name in secrets]
    if not role.dials_syncer:  # this role leads the run, logs it and sends its alerts
        variables += [_from_secret(role, name, key=name, is_optional=True) for name in _LEADERS_VARIABLES]

    fields = _RESTARTS_FIELD | _POD_FIELDS if role.island else _RESTARTS_FIELD
    for name, field in fields.items():
        variables.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
    return variables


def _from_secret(role: Role, name: str, key: str, is_optional: bool = False) -> Object:
    """Returns the entry of `env` that sets a variable from a key of the run's Secret."""
    source = {"name": stem(role.spec), "key": key} | _present(optional=is_optional)
    return {"name": name, "valueFrom": {"secretKeyRef": source}}


def _variables(role: Role) -> dict[str, str]:
    """Returns the role's own variables, with the path to the driver's libraries if it has GPUs."""
    values = role.environment
    if _has_gpus(role):  # GKE mounts the driver's libraries, but does not tell the loader of them
        values[_LIBRARY_PATH] = ":".join(filter(None, (values.get(_LIBRARY_PATH), _GPU_DRIVER)))
    return values


def _private_variables(role: Role) -> dict[str, str]:
    """Returns the role's variables that come from platform.env, which may hold tokens."""
    names = cast(Gke, role.spec.platform).env
    return {name: value for name, value in _variables(role).items() if name in names}


def _secret_key(role: Role, name: str) -> str:
    """Returns a variable's key in the Secret. Each role has its own, since a joining island may have other values."""
    return f"{role.name}.{name}"


def _literal(text: str) -> str:
    """Escapes a text, since Kubernetes expands $(NAME) in commands and values."""
    return text.replace("$", "$$")


def _metadata(spec: RunSpec, cluster: Cluster, name: str, role: str | None = None) -> Object:
    return {"name": name, "namespace": cluster.namespace, "labels": _labels(spec, role)}


def _labels(spec: RunSpec, role: str | None) -> dict[str, str]:
    labels = {"app.kubernetes.io/name": "diloco", RUN_LABEL: stem(spec)}
    if role:
        labels[ROLE_LABEL] = role
    return labels


def _present(**fields: Any) -> Object:
    """Returns the fields without those that are empty, false or None."""
    return {key: value for key, value in fields.items() if value}
