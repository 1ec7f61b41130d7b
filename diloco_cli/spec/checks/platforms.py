"""Rules on what each platform can do with a run. Plans, dry runs and rehearsals are not held to them."""

from collections import Counter
from collections.abc import Iterator

from diloco_cli.spec.data import CachedData, TokenData
from diloco_cli.spec.faults import FROM_WITHIN
from diloco_cli.spec.platforms import Gke, Scheduled, Ssh, Virtual, host_and_path
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import is_loopback
from diloco_cli.spec.topology import Fleet


def _syncer_can_be_found(spec: RunSpec) -> Iterator[str]:
    platform = spec.platform
    network = spec.network
    if platform.needs_fixed_port and spec.method.has_syncer and not network.port:
        yield f"network.port=0 would change with each syncer. With platform={platform.name}, choose one."
    if platform.runs_in_containers and is_loopback(network.host):
        yield f"network.host={network.host} cannot be reached from another pod. Use 0.0.0.0."
    if spec.failure.syncer == "promote" and (isinstance(platform, Scheduled) or "://" in (spec.run.dir or "")):
        yield "failure.syncer=promote needs platform=local or manual, and a run.dir on a disk. Use restart."


def _faults_can_be_injected(spec: RunSpec) -> Iterator[str]:
    """Checks the faults of a run that has no supervisor, where a process can only inject faults into itself."""
    if spec.is_on_this_machine:
        return
    possible_kinds = ("kill", "preempt", *FROM_WITHIN) if spec.platform.restarts_processes else ()
    impossible = [
        f"faults.{index}.kind={fault.kind}"
        for index, fault in enumerate(spec.chaos.faults)
        if fault.kind not in possible_kinds
    ]
    if spec.chaos.every_seconds:
        impossible.append("every_seconds")
    for key in impossible:
        yield f"chaos.{key} cannot be injected on platform={spec.platform.name}. Use chaos=none, or +rehearse=cpu."


def _links_can_be_shaped(spec: RunSpec) -> Iterator[str]:
    if spec.topology.shapes_links and not spec.is_on_this_machine:
        yield (
            f"topology.link_rtt_ms, link_mbps and syncer_mbps cannot shape the links of platform={spec.platform.name}. "
            "Use platform=local or +rehearse=cpu. To describe a real link, set its pool's rtt_ms and link_gbps."
        )


def _virtual_run_is_whole(spec: RunSpec) -> Iterator[str]:
    platform = spec.platform
    if not isinstance(platform, Virtual):
        return
    for key in ("hours", "islands", "tape"):
        if getattr(spec.simulate, key):
            yield (
                f"simulate.{key} has no effect with platform=virtual, "
                "which trains the topology's islands to the budget."
            )
    if not spec.method.has_syncer and (spec.chaos.faults or spec.chaos.every_seconds):
        yield "platform=virtual injects no faults into method=data_parallel, whose model they would not change."
    count = spec.declared_islands + spec.failure.standby
    if len(platform.slowdowns) > count:
        yield f"platform.slowdowns has {len(platform.slowdowns)} entries, but the run has {count} islands."


def _gke_settings_agree(spec: RunSpec) -> Iterator[str]:
    platform = spec.platform
    if not isinstance(platform, Gke):
        return
    if (platform.volume_claim is None) != (platform.volume_path is None):
        yield "platform.volume_claim and platform.volume_path go together. Set both, or neither."
    for region, cluster in platform.clusters.items():
        if cluster.reservation and platform.spot:
            yield f"platform.clusters.{region}.reservation has no effect with platform.spot=true."


def _ssh_has_its_machines(spec: RunSpec) -> Iterator[str]:
    if not isinstance(spec.platform, Ssh):
        return
    if not isinstance(spec.topology, Fleet):
        yield "platform=ssh needs a topology whose pools list their hosts, such as topology=rented."
        return
    if not spec.method.has_syncer:  # `_ssh_has_its_syncer` reports that
        return
    for name, islands in Counter(island.pool for island in spec.islands).items():
        pool = spec.pools[name]
        key = f"topology.pools.{name}"
        if not pool.machines:
            yield f"{key}.hosts has no machine. Set it with '{key}.hosts=[USER@HOST]'."
        elif len(pool.machines) != islands:
            standbys = " with its standbys" if islands > pool.count else ""
            yield (
                f"{key}.hosts lists {len(pool.machines)}, and {key}.count={pool.count} needs {islands}{standbys}. "
                "List a machine once for each island that it runs."
            )
        if spec.shape_of(pool).hosts > 1:
            yield f"An island of pool {name} has several hosts, and over SSH it is one machine. Use platform=manual."


def _ssh_has_its_syncer(spec: RunSpec) -> Iterator[str]:
    platform = spec.platform
    if not isinstance(platform, Ssh):
        return
    if not spec.method.has_syncer:
        yield "method=data_parallel needs open ports between its hosts. Use another method, or platform=manual."
    if spec.shards:
        yield f"topology.syncer_shards={len(spec.shards)} cannot be started over SSH. Use 1, or platform=manual."
    if spec.network.certificate:
        yield "network.certificate has no use with platform=ssh, which hands each host the run's own. Leave it unset."
    folder = spec.run.dir or ""
    host = platform.syncer_host
    if not (host and folder):
        return
    is_on_this_disk = "://" not in folder
    is_on_another_host = folder.startswith("ssh://") and host_and_path(folder)[0] != host
    if is_on_this_disk or is_on_another_host:
        yield (
            f"A syncer on {host} cannot reach run.dir={folder}. Leave run.dir unset, or use ssh://{host}/~/FOLDER "
            "or a bucket."
        )


def _pods_read_nothing_on_s3(spec: RunSpec) -> Iterator[str]:
    """Refuses S3 on GKE, since a launch does not hand this machine's AWS credentials to the pods."""
    if not isinstance(spec.platform, Gke):
        return
    places = [("run.dir", spec.run.dir), ("platform.compile_cache", spec.platform.compile_cache)]
    if isinstance(spec.data, CachedData):
        places.append(("data.cache", spec.data.cache))
    if isinstance(spec.data, TokenData):
        places += [("data.paths", path) for path in spec.data.paths]
    for key, path in places:
        if (path or "").startswith("s3://"):
            yield f"{key}={path} needs AWS credentials, which platform=gke cannot give its pods. Use gs://."


def _ssh_hosts_compile_on_their_disks(spec: RunSpec) -> Iterator[str]:
    if not isinstance(spec.platform, Ssh):
        return
    cache = spec.platform.compile_cache
    if cache and "://" in cache:
        yield f"platform.compile_cache={cache} needs credentials, which islands do not get over SSH. Use a folder."


RULES = (
    _pods_read_nothing_on_s3,
    _ssh_hosts_compile_on_their_disks,
    _syncer_can_be_found,
    _faults_can_be_injected,
    _links_can_be_shaped,
    _virtual_run_is_whole,
    _gke_settings_agree,
    _ssh_has_its_machines,
    _ssh_has_its_syncer,
)
