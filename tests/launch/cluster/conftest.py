"""Real servers, each started once. They run only inside the network namespace that `just test-clusters` makes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.bucket import Store
from support.command import eventually

CONTEXTS = "europe-west4", "us-south1", "us-central1", "us-east5"
_HIDDEN_PARTITION = "PartitionName=hidden Nodes=node Hidden=YES\n"


def needs(*programs):
    if not os.environ.get("DILOCO_TEST_CLUSTERS"):
        pytest.skip("needs the servers and the network namespace of `just test-clusters`")
    assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []
    assert [program for program in programs if not shutil.which(program)] == []


@contextlib.contextmanager
def serving(folder, *command):
    with (folder / f"{command[0]}.log").open("a") as log:
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    try:
        yield
    finally:
        server.kill()
        server.wait()


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture
def namespace():
    needs("ip", "nsenter")


@pytest.fixture
def bucket(monkeypatch):
    needs()
    with Store() as store:
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        yield store
        store.shutdown()


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """An API server with no nodes and no controllers. Each context has a namespace of its own name."""
    needs("etcd", "kube-apiserver", "kubectl")
    if not (definition := os.environ.get("JOBSET_CRD")):
        pytest.skip("needs JOBSET_CRD: the path of JobSet's custom resource definition")
    folder, url = tmp_path_factory.mktemp("kubernetes"), "https://127.0.0.1:6443"
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
    (folder / "tokens.csv").write_text("test,test,1,system:masters\n")
    config = {
        "clusters": [{"name": "here", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": name, "context": {"cluster": "here", "user": "test"}} for name in CONTEXTS],
    }
    (folder / "config").write_text(json.dumps(config))
    os.environ |= {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder / "cache")}

    def kubectl(*arguments, stdin=None):
        command = ["kubectl", f"--context={CONTEXTS[0]}", *arguments]
        result = subprocess.run(command, input=stdin and json.dumps(stdin), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(kinds):
        return json.loads(kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=diloco", "-o", "json"))["items"]

    with (
        serving(folder, "etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync"),
        serving(
            folder,
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--cert-dir={folder}/certificates",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={folder}/key.pem",
            f"--service-account-signing-key-file={folder}/key.pem",
            f"--service-account-issuer={url}",
        ),
    ):
        eventually(lambda: succeeds("kubectl", f"--context={CONTEXTS[0]}", "get", "--raw=/readyz"), "the API server")
        kubectl("apply", "--server-side", "-f", definition)
        for name in CONTEXTS:
            kubectl("create", "namespace", name)
            kubectl("create", "serviceaccount", "default", f"--namespace={name}")
        kubectl("wait", "--for=condition=established", "crd/jobsets.jobset.x-k8s.io")
        yield SimpleNamespace(kubectl=kubectl, get=get, clusters={n: {"context": n, "namespace": n} for n in CONTEXTS})


@pytest.fixture(scope="session")
def slurm():
    """One node, which claims more cores and memory than this machine need have."""
    needs("munged", "slurmctld", "slurmd", "sbatch")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)  # a user other than root has to reach the settings and munge's socket
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "MpiDefault": "none",
        "NodeName": "node NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000",
        "PartitionName": "all Nodes=node Default=YES",
    }
    (folder / "slurm.conf").write_text(
        "".join(f"{key}={value}\n" for key, value in settings.items()) + _HIDDEN_PARTITION
    )
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = (
        f"--{kind}={folder}/munge.{kind.removesuffix('-file')}"
        for kind in ("socket", "key-file", "pid-file", "seed-file")
    )
    with contextlib.ExitStack() as servers:
        servers.callback(shutil.rmtree, folder, ignore_errors=True)
        servers.enter_context(serving(folder, "munged", "--foreground", "--force", *files))
        eventually((folder / "munge.socket").exists, "munged")
        servers.enter_context(serving(folder, "slurmctld", "-D"))
        servers.enter_context(serving(folder, "slurmd", "-D", "-N", "node"))
        eventually(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout, "the node")
        yield
        subprocess.run(["scancel", "--me", "--full", "--signal=KILL"])
