"""A real S3 server, SeaweedFS. It runs only inside the network namespace that `just test-clusters` makes."""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import pytest

from support import short_keys
from support.command import TIMEOUT

BUCKET = "bucket"
# By access key. The first could create buckets, so the tests would see it if anything did.
RIGHTS = {"owner": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"], "lister": ["List"]}
SECRET = "not-a-secret"
ROLE = "arn:aws:iam::role/trainer"


def needs_isolation():
    """Without credentials, the AWS libraries would ask the cloud's metadata address."""
    if not os.environ.get("DILOCO_TEST_CLUSTERS"):
        pytest.skip("needs the servers and the network namespace of `just test-clusters`")
    assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _roles():
    """The server's token service, with one role that may do anything."""

    def allowing(action, **whom):
        return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": [action], **whom}]}

    signing_key = base64.b64encode(short_keys.SIGNING_KEY).decode()
    trust = allowing("sts:AssumeRole", Principal="*")
    return {
        "sts": {"tokenDuration": "1h", "maxSessionLength": "12h", "issuer": "test", "signingKey": signing_key},
        "policy": {"defaultEffect": "Deny"},
        "policies": [{"name": "everything", "document": allowing("s3:*", Resource=["*"])}],
        "roles": [{"roleName": "trainer", "roleArn": ROLE, "attachedPolicies": ["everything"], "trustPolicy": trust}],
    }


class S3Server(contextlib.AbstractContextManager):
    """With one empty bucket. `host` may be another address of the namespace, for machines in further ones."""

    def __init__(self, folder, host="127.0.0.1", waits=True):
        needs_isolation()
        assert shutil.which("weed")
        from botocore.config import Config
        from botocore.session import Session

        self._folder, self._host, self._ports = Path(folder), host, free_ports(9)
        self.endpoint = f"http://{host}:{self._ports[0]}"
        self.tls_endpoint = f"https://{host}:{self._ports[8]}"
        self.authority = self._folder / "certificate.pem"
        (self._folder / "data").mkdir(parents=True)
        request = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext subjectAltName=IP:{host}"
        files = "-keyout", self._folder / "key.pem", "-out", self.authority
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in RIGHTS.items()
        ]
        (self._folder / "identities.json").write_text(json.dumps({"identities": identities}))
        (self._folder / "roles.json").write_text(json.dumps(_roles()))
        with mock.patch.dict(os.environ, self.environment):
            self.client = Session().create_client("s3")
            self._tokens = Session().create_client("sts", region_name="us-east-1")
            self._impatient = Session().create_client(
                "s3", config=Config(read_timeout=1, retries={"total_max_attempts": 1})
            )
        self._launch()
        try:
            self._once_it_works(lambda: BUCKET in self.buckets() or self._impatient.create_bucket(Bucket=BUCKET))
            if waits:
                self.wait_until_writable()
        except BaseException:
            self.kill()
            raise

    @property
    def environment(self):
        """Points the AWS libraries here, and away from this machine's own settings."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "owner",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def expiring_keys(self, seconds):
        """As a `credential_process` prints them."""
        return short_keys.shortened(
            self._tokens.assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"], seconds
        )

    def renewing_environment(self, seconds):
        """Has keys that last so many seconds, and a program that renews them. The endpoint has its own authority."""
        granted = self._folder / "granted.json"
        granted.write_text(json.dumps(self.expiring_keys(seconds)))
        config = self._folder / "aws-config"
        config.write_text(
            f"[default]\ncredential_process = {sys.executable} -IS {short_keys.__file__} {granted} {seconds}\n"
        )
        return self.environment | {
            "AWS_ACCESS_KEY_ID": "",
            "AWS_SECRET_ACCESS_KEY": "",
            "AWS_CONFIG_FILE": str(config),
            "AWS_ENDPOINT_URL": self.tls_endpoint,
            "AWS_CA_BUNDLE": str(self.authority),
        }

    def accepts(self, access_key, secret_key, token):
        from botocore.exceptions import ClientError
        from botocore.session import Session

        with mock.patch.dict(os.environ, self.environment):
            session = Session()
            session.set_credentials(access_key, secret_key, token)
            client = session.create_client("s3")
        with contextlib.suppress(ClientError):
            return bool(client.list_objects_v2(Bucket=BUCKET, MaxKeys=1))
        return False

    def buckets(self):
        return [each["Name"] for each in self._impatient.list_buckets()["Buckets"]]

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, content):
        """Returns its URL."""
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)
        return f"s3://{BUCKET}/{key}"

    def events(self, run):
        """Of the run under that prefix."""
        lines = (line for key in self.keys(f"{run}/events/") for line in self.read(key).splitlines())
        return sorted(map(json.loads, lines), key=lambda event: event["time"])

    @contextlib.contextmanager
    def frozen(self):
        """An outage in which requests get no answer."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def __exit__(self, *_):
        self.kill()

    def _launch(self):
        names = (f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc"))
        settings = dict(zip([*names, "s3.port.https"], self._ports, strict=True)) | {
            "dir": "data",
            "ip": self._host,
            "ip.bind": self._host,
            "s3.config": "identities.json",
            "s3.iam.config": "roles.json",
            "s3.cert.file": self.authority,
            "s3.key.file": self._folder / "key.pem",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.socket",
            "filer.localSocket": "filer.socket",
            "master.telemetry": "false",
            "master.electionTimeout": "0.2s",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
        }
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]
        with (self._folder / "weed.log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

    def wait_until_writable(self):
        """It takes one object at once, and no other until 15 s after its start."""
        for _ in range(2):
            self._once_it_works(lambda: self._impatient.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096)))
        self.client.delete_object(Bucket=BUCKET, Key="ready")

    def _once_it_works(self, request):
        from botocore.exceptions import BotoCoreError, ClientError

        deadline = time.monotonic() + TIMEOUT
        while True:
            with contextlib.suppress(BotoCoreError, ClientError):
                return request()
            is_hopeful = self.process.poll() is None and time.monotonic() < deadline
            assert is_hopeful, (self._folder / "weed.log").read_text()[-2000:]
            time.sleep(0.05)


class Gateway(ThreadingHTTPServer):
    """Stands before the server, to play a store that behaves otherwise.

    `fault` takes a request, and gives the status and code of an error, or None to let it through.
    """

    def __init__(self, store, fault=lambda request: None, ignores_conditions=False):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        self.store, self.fault, self.ignores_conditions = store, fault, ignores_conditions
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        gateway, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if error := gateway.fault(self):
            status, headers, content = error[0], {}, f"<Error><Code>{error[1]}</Code></Error>".encode()
        elif gateway.ignores_conditions and "If-None-Match" in self.headers:
            # The header is signed, so the request cannot be passed on without it.
            gateway.store.write(unquote(self.path).removeprefix(f"/{BUCKET}/"), body)
            status, headers, content = 200, {}, b""
        else:
            with contextlib.closing(HTTPConnection(gateway.store.endpoint.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                answer = connection.getresponse()
                status, headers, content = answer.status, dict(answer.headers), answer.read()
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond
