"""Runs kubectl, and reads the objects that it returns."""

import json
from collections.abc import Iterator
from typing import Any

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster.scheduler import call
from diloco_cli.spec.platforms import Cluster

Object = dict[str, Any]
JOBSETS = "jobsets.jobset.x-k8s.io"
RUN_LABEL = "app.kubernetes.io/instance"
ROLE_LABEL = "app.kubernetes.io/component"


def run(cluster: Cluster, *arguments: str, stdin: Object | None = None) -> str:
    """Runs kubectl in a cluster, and returns its output.

    An object goes through standard input, where no other user of the machine sees a secret.
    """
    where = f"--context={cluster.context}", f"--namespace={cluster.namespace}", "--request-timeout=30s"
    try:
        return call(["kubectl", *where, *arguments], json.dumps(stdin) if stdin else "")
    except DilocoError as error:
        raise DilocoError(f"In the context {cluster.context}, namespace {cluster.namespace}, {error}") from None


def get(cluster: Cluster, kinds: str, stem: str) -> list[Object]:
    """Returns the objects of the run with that stem that are of these kinds, which are separated by commas."""
    output = run(cluster, "get", kinds, "-l", f"{RUN_LABEL}={stem}", "-o", "json")
    return json.loads(output)["items"]


def jobsets_with_pods(cluster: Cluster, stem: str) -> Iterator[tuple[Object, list[Object]]]:
    """Yields each of a run's JobSets in a cluster, with its pods."""
    objects = get(cluster, f"{JOBSETS},pods", stem)
    pods = of_kind("Pod", objects)
    for jobset in of_kind("JobSet", objects):
        yield jobset, [pod for pod in pods if role_of(pod) == role_of(jobset)]


def role_of(labelled: Object) -> str:
    return labelled["metadata"]["labels"].get(ROLE_LABEL, "")


def of_kind(kind: str, objects: list[Object]) -> list[Object]:
    return [found for found in objects if found["kind"] == kind]
