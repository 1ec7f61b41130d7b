"""The Kubernetes objects of a run. Each role is a JobSet of its own, since a JobSet restarts whole."""

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from diloco_cli.launch.cluster.scheduler import Role, stem
from diloco_cli.spec.platforms import UNSET, Cluster, Gke
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Shape
from diloco_cli.transport import security
from diloco_cli.worker import watchdog
from diloco_cli.worker.processes import dial_arguments
from diloco_cli.worker.signals import PREEMPTION_EXIT_CODES

Object = dict[str, Any]
RUN_LABEL = "app.kubernetes.io/instance"
ROLE_LABEL = "app.kubernetes.io/component"
_KEPT_SECONDS = 86400  # after a JobSet has ended, for the sake of its logs
GRACE_SECONDS = 60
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
_LIBRARY_PATH = "LD_LIBRARY_PATH"
_GPU_DRIVER = "/usr/local/nvidia/lib64"
_SPOT = "cloud.google.com/gke-spot"
_OF_SYNCER = {"app.kubernetes.io/part-of": SYNCER}
_POD_FIELDS = {
    "DILOCO_SLICE": "metadata.annotations['jobset.sigs.k8s.io/job-index']",
    "DILOCO_HOST": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    "DILOCO_NODE": "spec.nodeName",
}


def secret(spec: RunSpec, cluster: Cluster, values: Mapping[str, bytes]) -> Object:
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
    """Its name differs from the JobSet's, which makes a headless Service of its own.

    It has a port for the coordinator and for each shard. A named port leads only to the pod that has it.
    """
    metadata = _metadata(role.spec, cluster, stem(role.spec))
    ports = [{"name": name, "port": port, "targetPort": name} for name, port in _ports(role.spec).items()]
    body: Object = {"selector": _labels(role.spec, None) | _OF_SYNCER, "ports": ports}
    if needs_balancer:
        metadata["annotations"] = {
            "networking.gke.io/load-balancer-type": "Internal",
            "networking.gke.io/internal-load-balancer-allow-global-access": "true",
        }
        body |= {"type": "LoadBalancer"} | _present(loadBalancerIP=platform.syncer_ip)
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": body}


def jobset(role: Role, cluster: Cluster, platform: Gke, syncer_host: str, blamed: Sequence[str]) -> Object:
    shape = role.island.shape if role.island else None
    slices, hosts = (shape.slices, shape.hosts // shape.slices) if shape else (1, 1)
    metadata = _metadata(role.spec, cluster, role.job_name, role.name)
    if shape and platform.queue:
        metadata["labels"]["kueue.x-k8s.io/queue-name"] = platform.queue
    if shape and shape.chip.platform == "tpu" and hosts > 1:
        metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    preemptions = [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": list(PREEMPTION_EXIT_CODES)}},
    ]
    job = {
        "parallelism": hosts,
        "completions": hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": preemptions},
        "template": _pod(role, cluster, platform, syncer_host, blamed),
    }
    free = {
        "name": "preempted",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    policy = {"maxRestarts": role.spec.failure.max_restarts, "rules": [free]}
    body = {
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "failurePolicy": policy if role.is_restarted else {"maxRestarts": 0},
        "replicatedJobs": [{"name": "s", "replicas": slices, "template": {"spec": job}}],
    }
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": body}


def _pod(role: Role, cluster: Cluster, platform: Gke, syncer_host: str, blamed: Sequence[str]) -> Object:
    container = {
        "name": "diloco",
        "image": platform.image,
        "command": ["diloco", *map(_literal, role.arguments)],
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
        "shareProcessNamespace": True,  # or the process would be number 1, which its watchdog cannot kill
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
        container["resources"] = _island_resources(role.island.shape)
        pod |= _island_placement(role.island.shape, cluster, platform) | _avoiding(blamed)
    else:
        container |= _present(args=dial_arguments(dials[:1]))
        container["ports"] = [{"name": role.name, "containerPort": _ports(role.spec)[role.name]}]
        metadata["labels"] |= _OF_SYNCER
        container["resources"] = {"requests": {"cpu": str(role.syncer_cores), "memory": f"{role.syncer_mebibytes}Mi"}}
        metadata["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
        steady = [{"key": key, "operator": "DoesNotExist"} for key in (_SPOT, "cloud.google.com/gke-preemptible")]
        required = {"nodeSelectorTerms": [{"matchExpressions": steady}]}
        pod["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return {"metadata": metadata, "spec": pod}


def _ports(spec: RunSpec) -> dict[str, int]:
    """By role."""
    networks = spec.network, *map(spec.network.of_shard, range(len(spec.shards)))
    return {name: network.port for name, network in zip((SYNCER, *spec.shards), networks, strict=True)}


def _has_gpus(role: Role) -> bool:
    return bool(role.island and role.island.shape.chip.platform == "gpu")


def _volumes(role: Role, platform: Gke) -> list[tuple[str | None, Object]]:
    """Each with the path at which it is mounted."""
    volumes: list[tuple[str | None, Object]] = []
    claim = platform.volume_claim
    if claim:
        volumes.append((platform.volume_path, {"name": "shared", "persistentVolumeClaim": {"claimName": claim}}))
    folder = role.spec.checkpoint.anchors_dir
    if role.island and role.dials_syncer and folder and folder.startswith("/") and not platform.reaches(folder):
        # On the node, since a restart makes new pods.
        volumes.append((folder, {"name": "anchors", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}))
    if _has_gpus(role):  # NCCL outgrows a container's own 64 MiB
        volumes.append(("/dev/shm", {"name": "shm", "emptyDir": {"medium": "Memory"}}))
    return volumes


def _avoiding(nodes: Sequence[str]) -> Object:
    """Only a preference, since there may be no other node. A requirement on a field takes one value."""
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    preferred = [{"weight": 100, "preference": {"matchFields": others}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    return {"affinity": affinity} if nodes else {}


def _island_resources(shape: Shape) -> Object:
    if shape.chip.platform == "cpu":
        return {"requests": {"cpu": str(shape.devices_per_host)}}
    return {"limits": {_resource(shape): str(shape.chips // shape.hosts)}}


def _island_placement(shape: Shape, cluster: Cluster, platform: Gke) -> Object:
    selector = {_SPOT: "true"} if platform.spot else {}
    tolerated = [_SPOT] if platform.spot else []
    network: Object = {}
    if shape.chip.platform != "cpu":
        tolerated.append(_resource(shape))
        selector |= _present(**{"cloud.google.com/reservation-name": cluster.reservation})
    if shape.chip.platform == "gpu":
        selector["cloud.google.com/gke-accelerator"] = ACCELERATORS.get(shape.chip.name, UNSET)
    if shape.chip.platform == "tpu":
        selector["cloud.google.com/gke-tpu-accelerator"] = ACCELERATORS[shape.chip.name]
        selector["cloud.google.com/gke-tpu-topology"] = shape.slice.torus_shape
        selector |= _present(**{"cloud.google.com/placement-policy-name": cluster.placement_policy})
        # Workload Identity does not reach a pod on the host's network.
        if platform.host_network or (platform.host_network is None and not platform.service_account):
            network = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in tolerated]
    return network | _present(nodeSelector=selector, tolerations=tolerations)


def _resource(shape: Shape) -> str:
    return "google.com/tpu" if shape.chip.platform == "tpu" else "nvidia.com/gpu"


def _environment(role: Role) -> list[Object]:
    """Only the process that needs a secret gets it."""
    needed = [security.TOKEN_VARIABLE]
    needed += [] if role.name == SYNCER else [security.AUTHORITY_VARIABLE]
    needed += [] if role.island else [security.CERTIFICATE_VARIABLE, security.KEY_VARIABLE]
    optional = [] if role.dials_syncer else ["WANDB_API_KEY"]
    private = _private_variables(role)
    variables: list[Object] = []
    for name, value in _variables(role).items():
        if name in private:
            source: Object = {"name": stem(role.spec), "key": _secret_key(role, name)}
            variables.append({"name": name, "valueFrom": {"secretKeyRef": source}})
        else:
            variables.append({"name": name, "value": _literal(value)})
    for name in needed + optional:
        source = {"name": stem(role.spec), "key": name} | _present(optional=name in optional)
        variables.append({"name": name, "valueFrom": {"secretKeyRef": source}})
    for name, field in _POD_FIELDS.items() if role.island else ():
        variables.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
    return variables


def _variables(role: Role) -> dict[str, str]:
    values = role.environment
    if _has_gpus(role):  # GKE mounts the driver's libraries, but does not tell the loader of them
        values[_LIBRARY_PATH] = ":".join(filter(None, (values.get(_LIBRARY_PATH), _GPU_DRIVER)))
    return values


def _private_variables(role: Role) -> dict[str, str]:
    """Returns those of platform.env, which may hold tokens."""
    names = cast(Gke, role.spec.platform).env
    return {name: value for name, value in _variables(role).items() if name in names}


def _secret_key(role: Role, name: str) -> str:
    """Each role has keys of its own, since an island that joins may have other values."""
    return f"{role.name}.{name}"


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and values."""
    return text.replace("$", "$$")


def _metadata(spec: RunSpec, cluster: Cluster, name: str, role: str | None = None) -> Object:
    return {"name": name, "namespace": cluster.namespace, "labels": _labels(spec, role)}


def _labels(spec: RunSpec, role: str | None) -> dict[str, str]:
    return {"app.kubernetes.io/name": "diloco", RUN_LABEL: stem(spec)} | _present(**{ROLE_LABEL: role})


def _present(**fields: Any) -> Object:
    return {key: value for key, value in fields.items() if value}
