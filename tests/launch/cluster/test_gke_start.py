"""The order in which a run is created on GKE, with a script in place of the cluster."""

import itertools
import json
from types import SimpleNamespace

import pytest

from diloco_cli.errors import DilocoError
from diloco_cli.launch.cluster import scheduler
from diloco_cli.launch.cluster.gke import kubectl, syncer_watch
from diloco_cli.launch.cluster.gke.kubectl import ROLE_LABEL, role_of
from diloco_cli.launch.cluster.gke.scheduler import GkeScheduler
from diloco_cli.launch.cluster.scheduler import Role
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases
from diloco_cli.transport.security import create_secrets
from support.pods import container_of
from support.specs import make_spec

SETTINGS = "platform=gke", "platform.image=diloco", "platform.clusters={default:{context:a}}", "topology.count=2"
PULLING = {"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]}


class Cluster:
    """`script` is told of each second that the launcher waits."""

    def __init__(self, path, monkeypatch):
        self.run, self.objects, self.seconds, self.script = RunDirectory(path), {}, 0, lambda: None
        monkeypatch.setattr(kubectl, "run", self.kubectl)
        for module in syncer_watch, scheduler:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.seconds, sleep=self.sleep))

    def sleep(self, seconds):
        self.seconds += seconds
        self.script()

    def kubectl(self, _, verb, *arguments, stdin=None):
        if verb == "logs":
            return "403 Provided scope(s) are not authorized\n"
        if verb == "create" and "--dry-run=server" not in arguments:
            self.objects[stdin["kind"], role_of(stdin)] = stdin | {"metadata": stdin["metadata"] | {"uid": "1"}}
        if verb == "delete":
            self.objects.pop((stdin["kind"], role_of(stdin)), None)
        found = [each for (kind, _), each in self.objects.items() if kind.lower() in arguments[0]]
        return json.dumps({"items": found})

    def show(self, jobset, pod):
        """Once the JobSet is deleted, its pod goes a moment later."""
        if ("JobSet", "syncer") in self.objects:
            assert self.roles == ["syncer"]
            self.objects["JobSet", "syncer"]["status"] = jobset
            metadata = {"name": "pod", "labels": {ROLE_LABEL: "syncer"}}
            self.objects["Pod", "syncer"] = {"kind": "Pod", "metadata": metadata, "status": pod}
        else:
            del self.objects["Pod", "syncer"]

    def take_lease(self, epoch):
        LeaderLeases(self.run.leases).create(LeaderLease(epoch))

    @property
    def roles(self):
        return [role for kind, role in self.objects if kind == "JobSet"]

    def submit(self, *overrides):
        spec = make_spec(*SETTINGS, f"run.dir={self.run.path}", "dry_run=true", *overrides)
        create_secrets(self.run.secrets, spec.network)
        GkeScheduler(spec).submit([Role(spec), *(Role(spec, island) for island in spec.islands)])


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)


def test_islands_are_created_once_the_new_syncer_holds_its_lease(cluster, capsys):
    cluster.take_lease(1)
    cluster.script = lambda: cluster.show({"restarts": 0}, PULLING) if cluster.seconds < 300 else cluster.take_lease(2)
    cluster.submit()
    assert (cluster.seconds, cluster.roles) == (300, ["syncer", "island-0", "island-1"])
    assert capsys.readouterr().out.count("syncer: ImagePullBackOff") == 1


@pytest.mark.parametrize(
    ("status", "message"),
    [
        ({"restarts": 0}, r"within platform.syncer_wait_seconds=1200 \(ImagePullBackOff\), so no island was created"),
        ({"terminalState": "Failed"}, r"(?s)has failed to start.*403 Provided scope.*access scopes"),
    ],
)
def test_a_syncer_that_does_not_start_costs_no_island_and_leaves_nothing(status, message, cluster):
    cluster.script = lambda: cluster.show(status, PULLING)
    with pytest.raises(DilocoError, match=message):
        cluster.submit()
    assert cluster.objects == {}


def test_where_no_controller_answers_the_launch_says_so_and_goes_on(cluster, capsys):
    cluster.submit()
    assert (cluster.seconds, len(cluster.roles)) == (10, 3)
    assert "its start cannot be followed" in capsys.readouterr().err


def test_only_the_role_that_leads_gets_the_address_for_alerts(cluster, capsys):
    cluster.submit("platform.syncer_wait_seconds=0", "alerts.url=http://127.0.0.1:9/hush")
    assert "Sending DILOCO_ALERTS_URL to a Secret in a." in capsys.readouterr().out
    addresses = {}
    for role in cluster.roles:
        assert "hush" not in str(cluster.objects["JobSet", role])
        _, variables = container_of(cluster.objects["JobSet", role], cluster.objects["Secret", ""])
        addresses[role] = variables.get("DILOCO_ALERTS_URL")
    assert addresses == {"syncer": "http://127.0.0.1:9/hush", "island-0": None, "island-1": None}


def test_new_jobsets_avoid_the_nodes_that_islands_have_straggled_on(cluster):
    for island, node in zip(("island-0", "island-1", "island-7"), (b"slow-b", b"", b"slow-a"), strict=True):
        cluster.run.blame(island).write(node)
    cluster.submit("platform.syncer_wait_seconds=0")
    job = cluster.objects["JobSet", "island-1"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    ((preferred,),) = job["template"]["spec"]["affinity"]["nodeAffinity"].values()
    assert preferred["preference"]["matchFields"] == [
        {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in ("slow-a", "slow-b")
    ]


@pytest.mark.parametrize(("account", "host_network"), list(itertools.product(["null", "mine"], ["null", "true"])))
def test_pods_that_would_reach_a_bucket_as_their_nodes_are_warned_of(account, host_network, cluster, tmp_path, capsys):
    cluster.run = RunDirectory(f"memory://{tmp_path.name}")
    settings = f"platform.service_account={account}", f"platform.host_network={host_network}"
    cluster.submit("platform.syncer_wait_seconds=0", *settings)
    assert ("read-only" in capsys.readouterr().err) == ((account, host_network) != ("mine", "null"))
