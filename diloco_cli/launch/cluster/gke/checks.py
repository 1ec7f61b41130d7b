"""What stands in the way of a run on GKE. Nothing here changes a cluster."""

import shutil
from collections.abc import Iterator, Sequence
from typing import cast

from diloco_cli.errors import DilocoError, warn
from diloco_cli.launch.cluster.gke import kubectl
from diloco_cli.launch.cluster.gke.clusters import Clusters
from diloco_cli.launch.cluster.gke.jobsets import ACCELERATORS
from diloco_cli.launch.cluster.scheduler import stem
from diloco_cli.spec.data import TokenData
from diloco_cli.spec.platforms import UNSET, Cluster, Gke
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.files.location import absolute, is_url
from diloco_cli.wording import one_of


def problems(spec: RunSpec) -> Iterator[str]:
    """Yields all that stands in the way of submitting the run."""
    clusters = Clusters(spec)
    yield from _setting_problems(spec, clusters)
    yield from hardware_problems(spec.islands)
    yield from _storage_problems(spec)
    if not shutil.which("kubectl"):
        yield "kubectl is not installed, or not on PATH."
        return
    for cluster in clusters.named:
        yield from _cluster_problems(spec, cluster)


def hardware_problems(islands: Sequence[IslandSpec]) -> Iterator[str]:
    """Yields a problem for each pool whose chips or slices GKE does not offer."""
    for pool, shape in {island.pool: island.shape for island in islands}.items():
        if shape.chip.platform != "cpu" and shape.chip.name not in ACCELERATORS:
            yield f"Pool {pool} is of {shape.chip.name}, which GKE does not offer. Use {one_of(ACCELERATORS)}."
        if shape.chip.platform == "tpu" and shape.hosts == shape.slices > 1:
            yield (
                f"Pool {pool} would join {shape.slices} slices of {shape.slice} in one runtime, but GKE only joins "
                "slices of several hosts each. Use one larger slice in their place."
            )


def warn_of_node_scopes(spec: RunSpec) -> None:
    """Warns if islands will reach the run's bucket with their nodes' access scopes.

    That cannot be checked: kubectl cannot see the scopes, and the syncer's start shows only those of its own node.
    """
    platform = cast(Gke, spec.platform)
    uses_node_scopes = not platform.service_account or platform.host_network
    if uses_node_scopes and is_url(str(spec.run.dir)):
        warn(
            f"The islands may reach {spec.run.dir} with their nodes' access scopes, which by default are "
            "read-only. Create their node pools with --scopes=gke-default,storage-rw, or use Workload Identity: "
            "set platform.service_account, and leave platform.host_network unset."
        )


def _setting_problems(spec: RunSpec, clusters: Clusters) -> Iterator[str]:
    """Yields what is missing from `platform.clusters`, or does not suit the run."""
    unset = [region or "default" for region, cluster in clusters.by_region.items() if cluster.context == UNSET]
    if unset:
        yield f"platform.clusters has no entry for {', '.join(unset)}. Each needs a kubectl context."
    if not spec.method.has_syncer and len(clusters.all) > 1:
        yield (
            "method=data_parallel is one JobSet, which cannot span clusters. "
            "Put every pool in one region, or use method=decoupled."
        )
    for name, pool in spec.pools.items():
        needs_policy = pool.slice.chip.name == "tpu7x" and pool.slice.hosts > 1
        if needs_policy and not clusters.in_region(pool.region).placement_policy:
            yield f"Pool {name} is of {pool.accelerator}, whose cluster needs a placement_policy."


def _storage_problems(spec: RunSpec) -> Iterator[str]:
    """Yields a problem for each path that the pods need and cannot reach."""
    places: list[tuple[str, str | None]] = []
    if spec.run.dir:
        places += [("run.dir", spec.run.dir), ("platform.compile_cache", spec.compile_cache)]
    if isinstance(spec.data, TokenData):
        places += [("data.paths", path) for path in spec.data.paths]
    for key, path in places:
        is_inside_run = key == "platform.compile_cache" and str(path).startswith(str(spec.run.dir))
        if path and path != UNSET and not is_inside_run and not spec.platform.reaches(absolute(path)):
            yield f"{key}={path} cannot be reached from a pod. Use gs://, or a folder under platform.volume_path."


def _cluster_problems(spec: RunSpec, cluster: Cluster) -> Iterator[str]:
    """Yields the first error from trying what a submission needs: access, JobSets and the objects that it names."""
    platform = cast(Gke, spec.platform)
    named = {"serviceaccount": platform.service_account, "pvc": platform.volume_claim, "localqueue": platform.queue}
    try:
        kubectl.run(cluster, "create", "--dry-run=server", "secret", "generic", f"{stem(spec)}-check")
        kubectl.get(cluster, kubectl.JOBSETS, stem(spec))
        for kind, name in named.items():
            if name:
                kubectl.run(cluster, "get", kind, name)
    except DilocoError as error:
        yield str(error)
