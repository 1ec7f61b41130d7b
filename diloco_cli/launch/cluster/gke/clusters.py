"""Which cluster each part of a run goes to."""

from collections.abc import Iterable
from typing import cast

from diloco_cli.launch.cluster.scheduler import Role
from diloco_cli.spec.platforms import UNSET, Cluster, Gke
from diloco_cli.spec.run import RunSpec


class Clusters:
    """The clusters of one run. One that the user has yet to name has UNSET for its context."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._declared = cast(Gke, spec.platform).clusters
        regions = [pool.region for pool in spec.pools.values()] + [spec.syncer_region for _ in spec.syncers]
        self.by_region = {region: self.in_region(region) for region in regions}
        self.all = distinct(self.by_region.values())
        self.named = [cluster for cluster in self.all if cluster.context != UNSET]
        self.of_syncer = self.in_region(spec.syncer_region)

    def in_region(self, region: str | None) -> Cluster:
        """Returns a region's cluster, or else the default one. Without a region, a sole cluster will do too."""
        named = self._declared.get(region or "") or self._declared.get("default")
        if named:
            return named
        if region is None and len(self._declared) == 1:
            return next(iter(self._declared.values()))
        return Cluster(context=UNSET)

    def of(self, role: Role) -> Cluster:
        return self.in_region(role.region)

    def roles_in(self, cluster: Cluster, roles: Iterable[Role]) -> list[Role]:
        """Returns those of the roles that go to the cluster."""
        return [role for role in roles if _place(self.of(role)) == _place(cluster)]

    def holds_leader(self, cluster: Cluster) -> bool:
        """Returns whether the role that leads the run is in the cluster."""
        return not self._spec.method.has_syncer or _place(cluster) == _place(self.of_syncer)

    def needs_balancer(self, role: Role) -> bool:
        """Returns whether the role can reach the syncer only through a load balancer."""
        return role.dials_syncer and self._is_apart_from_syncer(role.region)

    @property
    def are_several(self) -> bool:
        """Whether any island is in another cluster than the syncer."""
        return any(self._is_apart_from_syncer(region) for region in self.by_region)

    def _is_apart_from_syncer(self, region: str | None) -> bool:
        """Returns whether a region's cluster is not the syncer's.

        Until the clusters are named, each region is taken to have one of its own.
        """
        context = self.in_region(region).context
        return context != self.of_syncer.context or (context == UNSET and region != self._spec.syncer_region)


def distinct(clusters: Iterable[Cluster]) -> list[Cluster]:
    """Returns one of the clusters for each place."""
    return list({_place(cluster): cluster for cluster in clusters}.values())


def _place(cluster: Cluster) -> tuple[str, str]:
    """Returns what tells one cluster from another: its context and its namespace."""
    return cluster.context, cluster.namespace
