"""`platform=gke` against a real API server, with the run in an object store."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from diloco_cli.cli.config.overrides import quoted
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.gke.jobsets import jobset
from diloco_cli.launch.cluster.scheduler import Role
from diloco_cli.spec.platforms import Cluster
from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker import watchdog
from support.command import AWKWARD, DILOCO, QUICK, diloco, eventually, in_process, summary
from support.corpora import DOCUMENTS, saved
from support.pods import Pods, container_of
from support.specs import make_spec

pytestmark = pytest.mark.cluster
EVERYTHING = "jobsets,services,secrets"
TINY_FLEET = (
    *(each for each in QUICK if not each.startswith("topology.")),
    "platform=gke",
    "topology=fleet",
    "topology.pools={far:{count:2,accelerator:cpu-1,region:us-east5}}",
    "topology.syncer_region=europe-west4",
)


@pytest.fixture
def site(kubernetes, tmp_path, monkeypatch):
    """With a shared volume, so that no bucket is needed."""
    gke = {"image": "registry.example/diloco:1", "clusters": kubernetes.clusters, "syncer_ip": "127.0.0.1"}
    gke |= {"volume_claim": "shared", "volume_path": str(tmp_path), "syncer_wait_seconds": 0}
    data = {"paths": str(saved(tmp_path, "".join(DOCUMENTS) * 40)), "tokenizer": "bytes"}
    saved(tmp_path, yaml.safe_dump({"runs": str(tmp_path / "runs"), "data": data, "gke": gke}), "site.yaml")
    monkeypatch.setenv("DILOCO_SITE", str(tmp_path / "site.yaml"))
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Ti"}}}
    for name in kubernetes.clusters:
        metadata = {"name": "shared", "namespace": name}
        kubernetes.kubectl(
            "apply",
            "-f-",
            stdin={"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim},
        )
    yield tmp_path / "runs"
    kubernetes.kubectl("delete", f"{EVERYTHING},pods", "-A", "--force", "-l", "app.kubernetes.io/name=diloco")


def submit(*overrides):
    result = diloco("train", *overrides, "platform.confirm=false")
    assert result.returncode == 0, result.stdout + result.stderr


def status(path):
    return json.loads(diloco("status", path, "--json").stdout)


@pytest.mark.parametrize(
    ("experiment", "islands"), [("gemma12b_mixed", 8), ("gemma27b_multislice", 4), ("tpu_smoke", 2)]
)
def test_each_tpu_experiment_is_submitted_seen_and_stopped(experiment, islands, site, kubernetes):
    submit(f"+experiment={experiment}", "train.epochs=2", f"run.name=Sweep_{experiment}_With_A_Very_Long_Name")
    jobsets, (path,) = kubernetes.get("jobsets"), site.iterdir()
    # The definition says little about a Job, so those are vetted as the controller would create them.
    jobs = [
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{each['metadata']['name']}-s-0"}}
        | each["spec"]["replicatedJobs"][0]["template"]
        for each in jobsets
    ]
    kubernetes.kubectl("create", "--dry-run=server", "-f-", stdin={"apiVersion": "v1", "kind": "List", "items": jobs})
    assert len(jobsets) == islands + 1
    assert (report := status(path))["state"] == "running"
    assert [island["scheduler"] for island in report["islands"]] == ["it has no pods yet"] * islands
    assert diloco("stop", path).stdout.startswith("Stopped")
    assert kubernetes.get(EVERYTHING) == []


def test_the_pods_of_a_sharded_syncer_train_over_tls_behind_one_service(site, kubernetes, tmp_path):
    fleet = "topology.pools.far.count=1", "topology.syncer_shards=2", "network.port=17447", "data=text"
    submit(*TINY_FLEET, *fleet, "train.steps=20", "run.name=sharded")
    (service,), jobsets = kubernetes.get("services"), kubernetes.get("jobsets")
    pods = [each["spec"]["replicatedJobs"][0]["template"]["spec"]["template"] for each in jobsets]
    selected = [pod for pod in pods if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()]
    served = {
        (port["name"], port["containerPort"]) for pod in selected for port in pod["spec"]["containers"][0]["ports"]
    }
    assert served == {(port["targetPort"], port["port"]) for port in service["spec"]["ports"]}
    assert served == {("syncer", 17447), ("shard-0", 17448), ("shard-1", 17449)}
    # There is no cluster DNS here.
    jobsets = json.loads(json.dumps(jobsets).replace(f"{service['metadata']['name']}.europe-west4.svc", "127.0.0.1"))
    with Pods(tmp_path, jobsets, kubernetes.get("secrets")) as running:
        running.wait()
    assert running.exit_codes == {"syncer": [0], "shard-0": [0], "shard-1": [0], "island-0": [0]}
    assert summary(site / "sharded")["model_hash"]


def roles(kubernetes):
    return sorted(found["metadata"]["labels"]["app.kubernetes.io/component"] for found in kubernetes.get("jobsets"))


def cut_off(context, folder, patch):
    """Makes a context lead to a port on which nothing listens."""
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    config["clusters"].append({"name": "down", "cluster": {"server": "https://127.0.0.1:6444"}})
    for entry in config["contexts"]:
        if entry["name"] == context:
            entry["context"]["cluster"] = "down"
    patch.setenv("KUBECONFIG", str(saved(folder, json.dumps(config), "kubeconfig")))


def test_what_answers_is_shown_and_stopped_and_the_rest_is_named(site, kubernetes, tmp_path, monkeypatch):
    path = site / "cut"
    submit(*TINY_FLEET, "data=text", "run.name=cut")
    assert in_process("join", path, "topology.pools.far.region=us-south1").returncode == 0
    scheduler_of(RunDirectory(path).read_settings()).withdraw_island("island-1")
    assert roles(kubernetes) == ["island-0", "island-2", "syncer"]

    with monkeypatch.context() as patch:
        cut_off("us-east5", tmp_path, patch)
        shown = in_process("status", path)
        stopped = in_process("stop", path)
    assert "island-2: it has no pods yet" in shown.stdout
    assert "island-0: unknown, since its cluster does not answer" in shown.stdout
    assert (stopped.returncode, roles(kubernetes)) == (1, ["island-0"])
    assert RunDirectory(path).read_stop().state == summary(path)["state"] == "stopped"
    assert "In the context us-east5" in stopped.stderr
    assert stopped.stderr.endswith(f"billed: island-0, island-1.\nTo try again: diloco stop {path}\n")
    assert (in_process("stop", path).returncode, kubernetes.get(EVERYTHING)) == (0, [])


def test_without_its_bucket_a_run_loses_its_islands_and_keeps_its_model(site, kubernetes, bucket):
    path = "gs://bucket/runs/out"
    submit(*TINY_FLEET, "data=text", f"run.dir={path}")
    bucket.forbids = lambda request: True
    stopped = diloco("stop", path)
    assert (stopped.returncode, roles(kubernetes)) == (1, ["syncer"])
    assert stopped.stderr.endswith(f"billed: syncer.\nTo try again: diloco stop {path}\n")


def test_the_values_of_platform_env_are_in_the_secret_also_for_an_island_that_joins(site, kubernetes):
    submit(*TINY_FLEET, "topology.pools.far.count=1", "data=text", "platform.env.MY_TOKEN=hush-1", "run.name=env")
    joined = diloco("join", site / "env", "platform.env.MY_TOKEN=hush-2")
    assert joined.returncode == 0, joined.stderr
    assert "hush" not in json.dumps(kubernetes.get("jobsets"))
    secrets = {secret["metadata"]["namespace"]: secret for secret in kubernetes.get("secrets")}
    tokens = {}
    for found in kubernetes.get("jobsets"):
        _, variables = container_of(found, secrets[found["metadata"]["namespace"]])
        tokens[found["metadata"]["labels"]["app.kubernetes.io/component"]] = variables["MY_TOKEN"]
    assert tokens == {"syncer": "hush-1", "island-0": "hush-1", "island-1": "hush-2"}


def test_a_gpu_pod_that_avoids_nodes_is_valid(kubernetes):
    spec = make_spec("platform=gke", "platform.submit=false", "topology=one_gpu")
    island = jobset(Role(spec, spec.islands[0]), Cluster(context="any"), spec.platform, "syncer", ["slow-a", "slow-b"])
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "gpu"}}
    job |= island["spec"]["replicatedJobs"][0]["template"]
    assert "created" in kubernetes.kubectl("create", "--dry-run=server", "-f-", stdin=job)


def test_the_flagship_is_one_command_and_can_be_operated(site, kubernetes):
    command = [DILOCO, "train", "+experiment=gemma12b", "run.name=big", "train.epochs=2", "platform.syncer_ip=null"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as launcher:
        print("y", file=launcher.stdin, flush=True)
        (service,) = eventually(lambda: kubernetes.get("services") or launcher.poll(), "the Service")
        patch = json.dumps({"status": {"loadBalancer": {"ingress": [{"ip": "10.1.2.3"}]}}})
        kubernetes.kubectl(
            "patch", "service", service["metadata"]["name"], "-n", "us-central1", "--subresource=status", "-p", patch
        )
        assert "chip-hours" in launcher.communicate()[0]
    assert launcher.returncode == 0
    jobsets = {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in kubernetes.get("jobsets")}
    assert [jobsets[f"island-{n}"]["metadata"]["namespace"] for n in (0, 1, 3, 7)] == list(kubernetes.clusters)
    assert "--syncer=10.1.2.3:7447" in (site / "big/manifests/island-0.yaml").read_text()
    assert "--syncer=10.1.2.3:7447" in json.dumps(jobsets["island-7"])
    assert ".us-central1.svc:7447" in json.dumps(jobsets["island-3"])
    assert [len(each["metadata"]["ownerReferences"]) for each in kubernetes.get("secrets")] == [1, 4, 2, 2]

    template = jobsets["island-0"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    template["metadata"] |= {"name": "pod", "namespace": "europe-west4"}
    kubernetes.kubectl("create", "-f-", stdin={"apiVersion": "v1", "kind": "Pod"} | template)
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no [bold]TPU"}
    patch = json.dumps({"status": {"conditions": [condition]}})
    kubernetes.kubectl("patch", "pod", "pod", "-n", "europe-west4", "--subresource=status", "-p", patch)
    assert "island-0: Unschedulable: no [bold]TPU" in diloco("status", site / "big").stdout

    assert "is live" in diloco("resume", site / "big").stderr
    assert diloco("join", site / "big", "platform.spot=true").returncode == 0
    assert status(site / "big")["islands"][-1]["name"] == "island-8"
    assert diloco("stop", site / "big").returncode == 0
    assert kubernetes.get(EVERYTHING) == []
    assert diloco("resume", site / "big", "platform.confirm=false", "platform.syncer_ip=10.1.2.3").returncode == 0
    assert len(kubernetes.get("jobsets")) == 9


def test_what_is_refused_or_fails_halfway_leaves_nothing(site, kubernetes):
    wrong = diloco("train", *TINY_FLEET, "platform.clusters.us-east5.context=typo", "platform.service_account=absent")
    assert wrong.returncode == 2
    assert "In the context typo" in wrong.stderr
    assert 'serviceaccounts "absent" not found' in wrong.stderr
    unconfirmed = diloco("train", *TINY_FLEET)
    assert (unconfirmed.returncode, "platform.confirm=false" in unconfirmed.stderr) == (2, True)

    # A quota that each JobSet passes alone, and that the second one exceeds.
    room = {"count/jobsets.jobset.x-k8s.io": "1"}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "one", "namespace": "us-east5"}}
    kubernetes.kubectl("create", "-f-", stdin=quota | {"spec": {"hard": room}})
    patch = json.dumps({"status": {"hard": room, "used": dict.fromkeys(room, "0")}})
    kubernetes.kubectl("patch", "quota", "one", "-n", "us-east5", "--subresource=status", "-p", patch)
    try:
        halfway = diloco("train", *TINY_FLEET, "platform.confirm=false", "run.name=half")
    finally:
        kubernetes.kubectl("delete", "quota", "one", "-n", "us-east5")
    assert (halfway.returncode, "island-1" in halfway.stderr, "exceeded quota" in halfway.stderr) == (1, True, True)
    assert kubernetes.get(EVERYTHING) == list((site / "half").iterdir()) == []


def test_the_manifests_train_a_run_in_a_bucket_through_a_freeze_and_a_kill(
    site, kubernetes, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # as in a container, the probe sees no other run's pulse
    path = f"gs://bucket/runs/{AWKWARD}"
    launch = ThreadPoolExecutor(1).submit(
        submit,
        *TINY_FLEET,
        "platform.syncer_wait_seconds=400",
        f"run.dir={quoted(path)}",
        f"platform.env.NOTE={quoted(AWKWARD)}",
        "data.paths=" + str(tmp_path / "text.txt"),
        "data=text",
        "data.cache=/not/shared",
        # Events reach the bucket up to 3 s late. The syncer must store the standby's start before it kills itself, and
        # must see that its moment has come before the budget ends. This leaves over twice that time for each.
        "train.steps=200",
        "train.min_step_seconds=0.1",
        "checkpoint.every_seconds=4",
        "failure.standby=1",
        "failure.quorum=2",
        "failure.heartbeat_seconds=6",
        "chaos.faults=[{kind:kill,target:syncer,at_share:0.6}]",
    )

    def happened(kind, **fields):
        assert pods.are_running, (tmp_path / "syncer.log").read_text()
        return any(event["event"] == kind and fields.items() <= event.items() for event in bucket.events())

    (syncer,) = eventually(lambda: kubernetes.get("jobsets") or (launch.done() and launch.result()), "the syncer")
    as_its_controller = "--subresource=status", "--type=merge", "-p", '{"status": {"restarts": 0}}'
    kubernetes.kubectl("patch", "jobset", syncer["metadata"]["name"], "-n", "europe-west4", *as_its_controller)
    with Pods(tmp_path, [syncer], kubernetes.get("secrets")) as pods:
        launch.result()
        assert any("/claims/" in name for name in list(bucket.objects))
        pods.add(each for each in kubernetes.get("jobsets") if each["metadata"]["uid"] != syncer["metadata"]["uid"])
        eventually(lambda: happened("island_standby") and happened("round"), "training")
        probe = [sys.executable, *watchdog.ARGUMENTS]
        (victim,) = psutil.Process(pods.running["island-0"][0].pid).children()
        assert victim.environ()["NOTE"] == AWKWARD
        assert subprocess.run(probe).returncode == 0
        victim.send_signal(signal.SIGSTOP)
        eventually(lambda: happened("island_joined", island="island-2", replaces="island-0"), "the standby")
        pods.wait()

    assert pods.exit_codes == {"syncer": [137, 0], "island-0": [137, 0], "island-1": [0], "island-2": [0]}
    assert (report := status(path))["state"] == "finished"
    summary = json.loads(bucket.objects[f"runs/{AWKWARD}/summary.json"][1])
    assert summary["tokens"] == report["tokens"]
    assert json.loads(diloco("eval", path, "--json").stdout)["loss"] == pytest.approx(summary["eval_loss"], abs=1e-5)
    assert bucket.refused == []
    assert {name.split("/")[2] for name in bucket.objects} >= {"checkpoints", "claims", "compiled", "data", "events"}
    assert [name for name in bucket.objects if "/secrets/" in name] == []
    assert not list(tmp_path.glob("gs:*"))
    renewals = defaultdict(list)
    for name, time in bucket.writes:
        renewals[name].append(time)
    hurried = {name: len(times) for name, times in renewals.items() if len(times) > times[-1] - times[0] + 5}
    assert [name for name in hurried if "/checkpoints/" not in name] == [], "an object takes one write a second"
