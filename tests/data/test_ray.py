"""A real Ray cluster of two nodes, each with a network of its own."""

import contextlib
import itertools
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.command import Background, diloco, eventually
from support.corpora import DOCUMENTS, saved, trained_tokenizer
from support.machines import Machine
from support.s3 import BUCKET, S3Server

pytestmark = pytest.mark.cluster
RAY = str(Path(sys.executable).with_name("ray"))
HERE, *NODES = (f"10.9.0.{number}" for number in (1, 2, 3))
ADDRESS = f"{NODES[0]}:6379"


@contextlib.contextmanager
def network():
    """Gives the two machines, which a bridge joins to each other and to this one."""

    def ip(*commands):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    with contextlib.ExitStack() as stack:
        ip("link add ray type bridge", f"addr add {HERE}/24 dev ray", "link set ray up")
        stack.callback(ip, "link delete ray")
        machines = [stack.enter_context(Machine()) for _ in NODES]
        for number, (machine, address) in enumerate(zip(machines, NODES, strict=True)):
            ip(
                f"link add ray{number} type veth peer wire netns {machine.holder.pid}",
                f"link set ray{number} master ray up",
            )
            machine.ip(f"addr add {address}/24 dev wire", "link set wire up", f"route add default via {HERE}")
        yield machines


@contextlib.contextmanager
def node(machine, address, environment, *arguments):
    """Ending its namespace of processes ends all that Ray has started."""
    apart = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    own = f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats"
    command = [*machine.prefix, *apart, RAY, "start", "--block", *own, *arguments]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as started:
        try:
            said = list(itertools.takewhile(lambda line: "Ray runtime started" not in line, started.stdout))
            assert not any("Error" in line for line in said), "".join(said)
            yield psutil.Process(started.pid)
        finally:
            started.kill()


def test_one_machine_shares_and_ray_with_a_killed_worker_give_one_fingerprint_on_a_disk_and_on_s3(tmp_path):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS)
    path = saved(tmp_path, lines * (2**24 // len(lines) + 1), "corpus.jsonl")
    trained_tokenizer(tmp_path / "tokenizer.json")
    with contextlib.ExitStack() as stack:
        head, other = stack.enter_context(network())
        s3 = stack.enter_context(S3Server(tmp_path / "s3", host=HERE))
        credentials = s3.environment | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        environment = os.environ | credentials | {"PYTHONUNBUFFERED": "1"}
        scratch = stack.enter_context(tempfile.TemporaryDirectory())  # a socket's path has to be short
        stack.enter_context(
            node(head, NODES[0], environment, "--head", "--include-dashboard=false", f"--temp-dir={scratch}")
        )
        second = stack.enter_context(node(other, NODES[1], environment, f"--address={ADDRESS}"))
        url = s3.write("corpus.jsonl", path.read_bytes())

        def arguments(source, out):
            data = "data=text", f"data.paths={source}", f"data.tokenizer={tmp_path / 'tokenizer.json'}"
            return "data", "prepare", *data, "--out", out, "--json"

        def prepared(*arguments):
            result = diloco(*arguments, **s3.environment)
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout)

        def busy_workers():
            with contextlib.suppress(psutil.Error):
                return [
                    child for child in second.children(recursive=True) if child.cmdline()[0].startswith("ray::_work")
                ]

        expected = prepared(*arguments(path, tmp_path / "alone"))["fingerprint"]
        for source, out in (path, tmp_path / "ray"), (url, f"s3://{BUCKET}/ray"):
            command = *arguments(source, out), "--ray", ADDRESS
            with Background(tmp_path / "driver", *command, prefix=head.prefix, **credentials) as driver:
                eventually(busy_workers, "a worker on the second node")[0].kill()
                assert driver.wait() == 0, driver.output
                assert json.loads(driver.output.splitlines()[-1])["fingerprint"] == expected

        in_shares = arguments(url, f"s3://{BUCKET}/shares")
        assert (
            sum(prepared(*in_shares, f"--part={index}/2")["parts"] for index in random.Random(1).sample(range(2), 2))
            == 4
        )
        assert prepared(*in_shares)["fingerprint"] == expected
        assert not [key for key in s3.keys("") if key.endswith((".part", "unfinished.json"))]
