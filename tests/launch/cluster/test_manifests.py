"""What a cluster would be sent. Nothing here needs a server."""

import collections
import re
from pathlib import Path

import pytest
import yaml

from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.gke import jobsets
from diloco_cli.launch.cluster.scheduler import Role, stem
from diloco_cli.spec.platforms import Cluster
from diloco_cli.transport.security import AUTHORITY_VARIABLE
from diloco_cli.worker import pod_backoff
from support.command import diloco
from support.pods import action_after, container_of
from support.specs import make_spec

SITE = Path(__file__).parents[3] / "docs/examples/site.yaml"
DRAFT = "platform.submit=false"


def manifests(*overrides):
    spec = make_spec(DRAFT, *overrides)
    roles = [Role(spec, planned_bytes=2**33), *(Role(spec, island) for island in spec.islands)]
    return scheduler_of(spec).manifests(roles)


def jobset(name, *overrides):
    return list(yaml.safe_load_all(manifests(*overrides)[f"{name}.yaml"]))[-1]


def pod_of(jobset):
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


def test_a_draft_needs_no_tool_or_setting_and_marks_what_is_missing(tmp_path):
    secrets = {"DILOCO_TOKEN": "hush-1", "WANDB_API_KEY": "hush-2", "HF_TOKEN": "hush-3"}
    result = diloco("train", "+experiment=gemma12b", DRAFT, cwd=tmp_path, PATH="", **secrets)
    assert (result.returncode, "FILL-IN marks" in result.stdout) == (0, True), result.stderr
    files = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert sorted(files) == [*(f"island-{n}.yaml" for n in range(8)), "syncer.yaml"]
    assert not any("hush" in text for text in files.values())
    assert "--syncer=FILL-IN:7447" in files["island-0.yaml"]
    service, syncer = yaml.safe_load_all(files["syncer.yaml"])
    assert service["spec"]["type"] == "LoadBalancer"
    requests = pod_of(syncer)["containers"][0]["resources"]["requests"]
    assert (requests["cpu"], int(requests["memory"].removesuffix("Mi")) * 2**20 > 12 * 11.7e9) == ("64", True)


def test_an_island_is_one_jobset_of_its_slices_and_only_islands_are_spot():
    settings = "+experiment=gemma27b_multislice", "platform.spot=true", "platform.queue=tpus", "failure=spot"
    island, syncer = jobset("island-4", *settings), jobset("syncer", *settings)
    (job,) = island["spec"]["replicatedJobs"]
    assert (job["replicas"], job["template"]["spec"]["parallelism"]) == (2, 16)
    assert pod_of(island)["nodeSelector"] == {
        "cloud.google.com/gke-spot": "true",
        "cloud.google.com/gke-tpu-accelerator": "tpu-v5p-slice",
        "cloud.google.com/gke-tpu-topology": "4x4x4",
    }
    assert pod_of(island)["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4"}
    assert island["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "tpus"
    assert island["spec"]["failurePolicy"]["maxRestarts"] == 1000
    assert "nodeSelector" not in pod_of(syncer)
    assert "DILOCO_KEY" not in str(island)


def test_a_tpu_pod_stays_off_the_hosts_network_where_that_would_cost_it_its_service_account():
    account = "platform.service_account=mine"
    settings = [(), (account,), (account, "platform.host_network=true")]
    pods = (pod_of(jobset("island-0", "+experiment=tpu_smoke", *each)) for each in settings)
    assert [pod.get("hostNetwork") for pod in pods] == [True, None, True]


@pytest.mark.parametrize("role", ["syncer", "island-0"])
def test_invalid_input_is_not_retried_and_a_preemption_is_not_counted(role):
    found = jobset(role, "platform=gke")
    assert {code: action_after(found, code) for code in (1, 2, 75, 76, 137, 143)} == {
        2: "FailJobSet",
        **dict.fromkeys([1, 137], "RestartJobSet"),
        **dict.fromkeys([75, 76, 143], "RestartJobSetAndIgnoreMaxRestarts"),
    }


def test_a_pod_is_told_how_long_to_wait_after_a_failure():
    secret = {"metadata": {"name": stem(make_spec())}, "data": collections.defaultdict(str)}
    command, _ = container_of(jobset("syncer", "platform=gke", "failure.backoff_seconds=3"), secret, restarts=7)
    assert command[:8] == ["python", *pod_backoff.ARGUMENTS, "3.0", "7", "diloco", "syncer"]


def test_an_accelerator_pod_asks_for_the_memory_and_the_disk_that_its_host_needs():
    def requested_gib(*overrides):
        settings = "platform=gke", "topology=one_gpu", "topology.pools.gpu.accelerator=h100-8", "model=llama3_8b"
        requests = pod_of(jobset("island-0", *settings, *overrides))["containers"][0]["resources"]["requests"]
        return {name: int(value.removesuffix("Mi")) // 1024 for name, value in requests.items()}

    # The copy for a checkpoint has 8 bytes for each of 8.03e9 parameters, and so have the saved anchors at most.
    assert requested_gib("optimizer=adamw") == {"memory": 79, "ephemeral-storage": 60}
    assert requested_gib("optimizer=adamw", "checkpoint.anchors_dir=/var/tmp/diloco")["ephemeral-storage"] == 1


def test_strict_restarts_nothing():
    for role in ("syncer", "island-0"):
        assert jobset(role, "platform=gke", "failure=strict")["spec"]["failurePolicy"] == {"maxRestarts": 0}
        assert "--no-requeue" in manifests("platform=slurm", "failure=strict")[f"{role}.sbatch"]


def test_data_parallel_is_one_multislice_jobset_in_one_cluster(monkeypatch):
    monkeypatch.setenv("PATH", "")
    settings = "+experiment=gemma12b", "method=data_parallel"
    assert jobset("island-0", *settings)["spec"]["replicatedJobs"][0]["replicas"] == 8
    clusters = "platform.clusters={europe-west4:{context:a},default:{context:b}}"
    assert "cannot span clusters" in "".join(scheduler_of(make_spec(DRAFT, *settings, clusters)).problems())


def test_slurm_asks_for_each_islands_gpus():
    script = manifests("+experiment=single_gpu", "platform=slurm", "topology.pools.gpu.slices=2", "platform.cpus=6")
    assert {"--nodes=2", "--gpus-per-node=1", "--cpus-per-task=6", "--requeue"} <= set(
        script["island-1.sbatch"].split()
    )


@pytest.mark.parametrize(("pool", "cores"), [("h100-1", 4), ("h100-8", 32), ("cpu-2", 1)])
def test_slurm_gives_each_gpu_several_cores_by_default(pool, cores):
    scripts = manifests("platform=slurm", "topology=one_gpu", f"topology.pools.gpu.accelerator={pool}")
    assert f"--cpus-per-task={cores}" in scripts["island-0.sbatch"].split()


def test_only_a_gpu_pod_is_shown_the_driver_and_given_shared_memory():
    def found(role, *overrides):
        pod = pod_of(jobset(role, "platform=gke", "topology=one_gpu", *overrides))
        (container,), volumes = pod["containers"], {each.pop("name"): each for each in pod.get("volumes", ())}
        paths = [each["value"] for each in container["env"] if each["name"] == "LD_LIBRARY_PATH"]
        return paths, {each["mountPath"]: volumes[each["name"]] for each in container.get("volumeMounts", ())}

    driver = ["/usr/local/nvidia/lib64"]
    memory = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}}
    assert (found("island-0"), found("syncer")) == ((driver, memory), ([], {}))
    shared = {"/v": {"persistentVolumeClaim": {"claimName": "c"}}}
    assert found("island-0", "platform.volume_claim=c", "platform.volume_path=/v") == (driver, shared | memory)


def test_the_values_of_platform_env_reach_a_pod_through_the_secret_alone():
    settings = "platform=gke", "topology=one_gpu", "platform.env={MY_TOKEN:'hush$$',EMPTY:'',LD_LIBRARY_PATH:/hush}"
    assert "hush" not in str(manifests(*settings))
    spec = make_spec(DRAFT, *settings)
    values = jobsets.secret_variables([Role(spec, spec.islands[0])]) | {"DILOCO_TOKEN": b"a", AUTHORITY_VARIABLE: b"b"}
    _, variables = container_of(jobset("island-0", *settings), jobsets.secret(spec, Cluster(context="any"), values))
    expected = {"MY_TOKEN": "hush$$", "EMPTY": "", "LD_LIBRARY_PATH": "/hush:/usr/local/nvidia/lib64"}
    assert expected.items() <= variables.items()


@pytest.mark.parametrize(
    ("kind", "label"),
    [
        ("l4", "nvidia-l4"),
        ("a100-40gb", "nvidia-tesla-a100"),
        ("a100", "nvidia-a100-80gb"),
        ("b200", "nvidia-b200"),
        ("rtx4090", "FILL-IN"),
    ],
)
def test_a_gpu_is_selected_by_gkes_label_or_refused_by_name(kind, label, monkeypatch):
    monkeypatch.setenv("PATH", "")
    settings = "platform=gke", "topology=one_gpu", f"topology.pools.gpu.accelerator={kind}-1"
    assert pod_of(jobset("island-0", *settings))["nodeSelector"] == {"cloud.google.com/gke-accelerator": label}
    problems = "".join(scheduler_of(make_spec(DRAFT, *settings)).problems())
    assert (f"Pool gpu is of {kind}, which GKE does not offer" in problems) == (label == "FILL-IN")


@pytest.mark.parametrize(
    ("pool", "pods", "chips", "torus"),
    [("v5e-1", 1, "1", "1x1"), ("v6e-8", 1, "8", "2x4"), ("v6e-8,hosts:2", 2, "4", "2x4"), ("v5e-16", 4, "4", "4x4")],
)
def test_a_pod_takes_all_the_chips_of_its_vm(pool, pods, chips, torus):
    island = jobset("island-0", "+experiment=tpu_smoke", f"topology.pools.small={{accelerator:{pool}}}")
    assert island["spec"]["replicatedJobs"][0]["template"]["spec"]["parallelism"] == pods
    assert pod_of(island)["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert pod_of(island)["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == torus


@pytest.mark.parametrize(
    ("override", "is_refused"),
    [
        ("topology.pools.small.slices=2", True),
        ("method=data_parallel chaos=none", True),
        ("topology.pools.small={accelerator:v5e-8,slices:2}", True),
        ("topology.pools.small={accelerator:v5e-8,slices:2,hosts:2}", False),
        ("seed=0", False),
    ],
)
def test_gke_joins_only_slices_of_several_hosts(override, is_refused, monkeypatch):
    monkeypatch.setenv("PATH", "")
    scheduler = scheduler_of(make_spec(DRAFT, "+experiment=tpu_smoke", *override.split()))
    for problems in (scheduler.problems(), scheduler.problems_of_joining()):
        assert any("only joins slices of several hosts" in each for each in problems) == is_refused


def test_any_run_has_valid_names_of_its_own():
    names = ["Sweep_" * 20 + end for end in "AB"] + ["0", "_", "é", "a.b-"]
    stems = [stem(make_spec().with_values("run", name=name, dir=f"gs://b/{name}")) for name in names]
    assert len(set(stems)) == len(names)
    for each in stems:
        assert re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", each)
        assert len(f"{each}-island-999" + "s" + "99" + "255") <= 54


def test_the_example_site_config_completes_the_flagship_and_yields_to_the_user(monkeypatch):
    monkeypatch.setenv("DILOCO_SITE", str(SITE))
    spec = compose_spec(["+experiment=gemma12b", "run.name=big", "platform.clusters.europe-west4.namespace=mine"])
    assert (spec.run.dir, spec.compile_cache) == ("gs://my-bucket/runs/big", "gs://my-bucket/compiled")
    assert (spec.data.name, spec.data.paths, spec.data.block_size) == ("tokens", ("gs://my-bucket/tokens/web",), 1024)
    assert [each.namespace for each in spec.platform.clusters.values()] == ["mine", *["training"] * 3]
    smoke = compose_spec(["+experiment=tpu_smoke", "platform.service_account=null"])
    assert (smoke.data.name, smoke.platform.service_account) == ("stdlib", None)
    assert compose_spec([]).run.dir is None


@pytest.mark.parametrize(
    ("content", "message"), [("run: x", "site.run is not a key"), ("gke: [", "line 1"), (None, "No such")]
)
def test_a_bad_site_config_is_named(content, message, tmp_path, monkeypatch):
    monkeypatch.setenv("DILOCO_SITE", str(tmp_path / "site.yaml"))
    if content:
        (tmp_path / "site.yaml").write_text(content)
    with pytest.raises(InputError, match=rf"(?s)site\.yaml.*{message}"):
        compose_spec(["platform=slurm"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("platform.image='My Image'", "no name of an image"),
        ("run.dir=az://bucket/run", "or gs://BUCKET/FOLDER"),
        ("run.dir='gs://bucket/a#b'", "a query or a pattern"),
        ("network.host=127.0.0.1", "cannot be reached from another pod"),
        ("network.port=0", "would change with each syncer"),
        ("failure.syncer=promote", "needs platform=local or manual"),
        ("chaos=partition", "cannot be injected on platform=gke"),
        ("platform.volume_claim=shared", "go together"),
        ("platform.clusters.a.contxt=b", "platform.clusters.a.contxt is not a key"),
    ],
)
def test_what_a_platform_cannot_do_is_refused(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_spec("platform=gke", DRAFT, override)


def test_an_island_keeps_its_anchors_on_its_node_and_dials_every_shard():
    pod = pod_of(jobset("island-0", "+experiment=llama70b"))
    assert pod["volumes"] == [{"name": "anchors", "hostPath": {"path": "/var/tmp/diloco", "type": "DirectoryOrCreate"}}]
    (shards,) = (each for each in pod["containers"][0]["args"] if each.startswith("--shards="))
    assert [int(each.rpartition(":")[2]) for each in shards.split(",")] == list(range(7448, 7456))
