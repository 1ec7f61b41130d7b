"""Runs and data on a real S3 server, and what is said when a bucket cannot be used."""

import contextlib
import gzip
import itertools
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import msgspec
import numpy as np
import pytest
import tensorstore

from diloco_cli.errors import InputError, RefusalError
from diloco_cli.store.buckets.bucket_check import check_holds_a_run
from diloco_cli.store.buckets.failures import KEYS_FILE_VARIABLE
from diloco_cli.store.buckets.object_stores import filesystem, handover_for
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import LeaderLease, LeaderLeases
from diloco_cli.store.paths import location_of
from support.command import ENDLESS, QUICK, TIMEOUT, Background, diloco, eventually, in_process
from support.corpora import DOCUMENTS, saved, tokens_of
from support.s3 import BUCKET, ROLE, SECRET, Gateway, S3Server, free_ports

pytestmark = pytest.mark.cluster
TEXT = "".join(DOCUMENTS)
OUTAGE_SECONDS = 30


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@contextlib.contextmanager
def settings(**variables):
    """None removes a variable. A client reads them only when it is made."""
    from diloco_cli.store.buckets.s3 import S3FileSystem

    merged = {name: value for name, value in (os.environ | variables).items() if value is not None}
    with mock.patch.dict(os.environ, merged, clear=True):
        S3FileSystem.clear_instance_cache()
        yield
    S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(server):
    with settings(**server.environment, AWS_CA_BUNDLE=None):
        yield server
    assert server.buckets() == [BUCKET]


def assert_new_runs_are_told_in_time(folder, *dead_endpoints):
    """No test of its own, since the wait for an answer fits into an outage."""
    with contextlib.ExitStack() as stack:
        began, runs = time.monotonic(), []
        for key, endpoint in zip(("init.source", "data.cache"), dead_endpoints, strict=True):
            run = Background.train(folder / key, *QUICK, f"{key}=s3://dead/folder", AWS_ENDPOINT_URL=endpoint)
            runs.append(stack.enter_context(run))
        assert [run.wait() for run in runs] == [1, 1]
        assert time.monotonic() - began < 30
        for run in runs:
            (line,) = run.output.splitlines()
            assert (line.startswith("s3://dead/folder"), "the store is not available" in line) == (True, True)
            assert not run.directory.exists()
            run.assert_nothing_is_left()


def test_a_run_outlasts_a_killed_syncer_and_an_outage_and_resumes(s3, tmp_path):
    path, text = f"s3://{BUCKET}/runs/é 1", s3.write("corpus/text.txt.gz", gzip.compress(TEXT.encode()))
    places = f"run.dir='{path}'", f"data.paths={text}", f"data.cache=s3://{BUCKET}/tokens"
    overrides = "data=text", f"platform.compile_cache=s3://{BUCKET}/compiled", "method.fragments=2"
    overrides += "network.host=127.0.0.1", "checkpoint.every_seconds=3", "train.min_step_seconds=0.15"
    launch = diloco("train", "platform=manual", *ENDLESS, *places, *overrides, cwd=tmp_path)
    assert launch.returncode == 0, launch.stderr
    run = RunDirectory(path)
    run.reopen(run.read_spec().with_values("network", port=0))  # or the port, not the lease, would settle a race

    def until(kind, alive, after=0.0, **fields):
        def find():
            assert [each.output for each in alive if each.process.poll() is not None] == []
            time.sleep(1)  # each look fetches every event
            events = (each for each in s3.events("runs/é 1") if each["event"] == kind and each["time"] > after)
            return next((each for each in events if fields.items() <= each.items()), None)

        return eventually(find, f"{kind} {fields}")

    with contextlib.ExitStack() as stack:

        def start(command, *flags):
            return stack.enter_context(Background(tmp_path / "output", command, path, *flags))

        names = ["island-0", "island-1"]
        first, *islands = start("syncer"), *(start("island", f"--name={name}") for name in names)
        until("round", [first, *islands], islands=names)
        until("checkpoint", [first, *islands])

        first.process.kill()
        rivals, killed = [start("syncer"), start("syncer")], time.time()
        (loser,) = eventually(lambda: [each for each in rivals if each.process.poll() is not None], "a rival to yield")
        assert "took the leader lease of epoch 2 first" in loser.output or "is live" in loser.output, loser.output
        running = [*islands, *(each for each in rivals if each is not loser)]
        until("round", running, after=killed, islands=names)

        with s3.frozen():
            end = time.monotonic() + OUTAGE_SECONDS
            assert_new_runs_are_told_in_time(tmp_path, s3.endpoint, f"http://127.0.0.1:{free_ports(1)[0]}")
            time.sleep(max(0, end - time.monotonic()))
        mended = time.time()
        until("round", running, after=mended, islands=names)
        until("checkpoint", running, after=mended)
        assert in_process("stop", path).returncode == 0
        assert [each.wait() for each in running] == [0, 0, 0]
        assert [each.output for each in running if "Traceback" in each.output] == []
        kinds = [each["event"] for each in s3.events("runs/é 1")]
        assert (kinds.count("syncer_started"), kinds.count("island_started")) == (2, 2)
        stopped, saved_last = run.read_summary(), Checkpoints(run.checkpoints).newest()

        budget = stopped["tokens"] + 500
        resumed = diloco(
            "resume", path, f"train.tokens={budget}", "train.steps=null", "network.port=7447", cwd=tmp_path
        )
        assert resumed.returncode == 0, resumed.stderr
        running = start("syncer"), *(start("island", f"--name={name}") for name in names)
        assert [each.wait() for each in running] == [0, 0, 0], [each.output for each in running]

    summary = run.read_summary()
    assert (stopped["state"], summary["state"], summary["tokens"] >= budget) == ("stopped", "finished", True)
    began = [each for each in s3.events("runs/é 1") if each["event"] == "training_began"]
    assert [(each["epoch"], each["source"]) for each in began] == [(1, "seed"), (2, "islands"), (3, "checkpoint")]
    assert began[-1]["checkpoint"] == saved_last
    assert s3.keys("compiled/")
    assert s3.keys("tokens/")
    assert not list(tmp_path.glob("s3:*"))

    assert in_process("export", path, exported := f"s3://{BUCKET}/exported").returncode == 0
    assert in_process("export", path, tmp_path / "exported").returncode == 0
    here = {f"exported/{file.name}": file.read_bytes() for file in (tmp_path / "exported").iterdir()}
    assert {key: s3.read(key) for key in s3.keys("exported/")} == here
    assert "is not an empty folder" in in_process("export", path, exported).stderr
    tuning = in_process(
        "train", "platform=manual", *QUICK, f"init.source='{path}'", f"run.dir=s3://{BUCKET}/tuned", "data=synthetic"
    )
    assert tuning.returncode == 0, tuning.stderr
    assert "tuned/init/complete" in s3.keys("tuned/")


def test_one_of_many_takes_a_leader_lease(s3):
    leases = LeaderLeases(location_of(f"s3://{BUCKET}/race"))
    with ThreadPoolExecutor(3) as threads:
        won = list(threads.map(leases.create, [LeaderLease(1, pid=pid) for pid in range(3)]))
    assert (won.count(True), leases.current()) == (1, LeaderLease(1, pid=won.index(True)))


def test_a_bucket_behaves_as_a_disk_does(s3, tmp_path):
    def observed(folder):
        (folder / "a" / "b").write(b"0123")
        (folder / "a" / "b").extend(2, b"xyz")
        (folder / "ab").write(b"")
        file = folder / "a" / "b"
        seen = [file.read(), file.read(1, 3), file.read(3), file.read(5, 9), (folder / "ab").read(0, 1)]
        seen += [(folder / "none").read(), (folder / "none").entries(), folder.files("a"), sorted(folder.entries())]
        (folder / "a").remove()
        return [*seen, folder.files("a"), folder.files("ab")]

    assert observed(location_of(f"s3://{BUCKET}/alike")) == observed(location_of(tmp_path))


def test_the_hosts_of_an_island_each_save_their_own_shards(s3):
    program = f"""
import sys, jax, numpy as np
from diloco_cli.private_apis import listen_for_cpu_collectives
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
address, host = "127.0.0.1:{free_ports(1)[0]}", int(sys.argv[1])
jax.distributed.initialize(address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address)
listen_for_cpu_collectives("127.0.0.1")
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "hosts"), jax.P("hosts"))
array = jax.make_array_from_callback((4096,), sharding, lambda part: np.arange(4096, dtype="f4")[part])
Checkpoints("s3://{BUCKET}/hosts").save("1-1", "island-0", {{"array": array}})
"""
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen([sys.executable, "-c", program, host], env=environment) for host in "01"]
    try:
        assert [host.wait(TIMEOUT) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert s3.keys("hosts/1-1/island-0/ocdbt.process_1/")
    loaded = Checkpoints(location_of(f"s3://{BUCKET}/hosts")).load("1-1", "island-0")
    np.testing.assert_array_equal(loaded["array"], np.arange(4096))


@pytest.mark.parametrize(
    "overrides",
    [
        ("platform=manual", "run.dir=s3://absent/run"),
        ("data=text", "data.paths=s3://absent/text"),
        ("data=tokens", "data.paths=s3://absent/tokens"),
        ("data.cache=s3://absent/tokens",),
        ("init.source=s3://absent/run",),
        ("platform.compile_cache=s3://absent/compiled",),
    ],
    ids=lambda overrides: overrides[-1],
)
def test_a_missing_bucket_is_named_and_nothing_is_created(s3, tmp_path, overrides):
    result = in_process("train", *overrides, cwd=tmp_path)
    assert (result.returncode, "the bucket s3://absent does not exist" in result.stderr) == (2, True), result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_library_that_makes_a_folder_creates_no_bucket(s3):
    filesystem(f"s3://{BUCKET}")
    fsspec.filesystem("s3").makedirs("s3://absent/compiled", exist_ok=True)
    assert s3.buckets() == [BUCKET]


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_SECRET_ACCESS_KEY": "wrong"},
        {"AWS_ACCESS_KEY_ID": "unknown"},
        {"AWS_ACCESS_KEY_ID": "reader"},
        {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None},
        {"AWS_SECRET_ACCESS_KEY": None},
        {"AWS_PROFILE": "absent"},
    ],
    ids=str,
)
def test_a_refusal_says_that_it_is_one(s3, variables):
    with settings(**variables):
        result = in_process("train", "platform=manual", "data=synthetic", f"run.dir=s3://{BUCKET}/refused")
    assert (result.returncode, "access is refused" in result.stderr) == (2, True), result.stderr
    assert s3.keys("refused") == []


def test_what_may_not_be_read_is_not_called_damaged(s3):
    text, checkpoints = s3.write("closed/text.gz", gzip.compress(TEXT.encode())), Checkpoints(f"s3://{BUCKET}/closed")
    checkpoints.save("1-1", "syncer-0", {"values": np.arange(3)})
    with (
        Gateway(s3, lambda request: (403, "AccessDenied") if "/d/" in request.path else None) as gateway,
        settings(AWS_ENDPOINT_URL=gateway.endpoint),
        pytest.raises(RefusalError, match="access is refused"),
    ):
        checkpoints.load("1-1", "syncer-0")
    with settings(AWS_ACCESS_KEY_ID="lister"):
        with pytest.raises(InputError, match="access is refused"):
            tokens_of(text)
        with pytest.raises(RefusalError, match="access is refused"):
            checkpoints.load("1-1", "syncer-0")


@pytest.mark.parametrize("verdict", ["ignores", "rejects"])
def test_a_store_without_conditional_writes_is_refused(s3, tmp_path, verdict):
    def fault(request):
        return (501, "NotImplemented") if verdict == "rejects" and "If-None-Match" in request.headers else None

    data = "data=text", f"data.paths={saved(tmp_path, TEXT)}", f"data.cache=s3://{BUCKET}/lax/tokens"
    with Gateway(s3, fault, ignores_conditions=True) as gateway, settings(AWS_ENDPOINT_URL=gateway.endpoint):
        result = in_process("train", "platform=manual", f"run.dir=s3://{BUCKET}/lax", *data)
    assert (result.returncode, f"{verdict} conditional writes" in result.stderr) == (2, True), result.stderr
    assert s3.keys("lax") == []


@pytest.mark.parametrize(
    "error", [(503, "SlowDown"), (429, "Busy"), (500, "InternalError"), (409, "ConditionalRequestConflict")], ids=str
)
def test_throttling_and_passing_errors_are_retried(s3, error):
    answers, file = itertools.cycle([error, None]), location_of(f"s3://{BUCKET}/throttled/{error[0]}")
    with Gateway(s3, lambda _: next(answers)) as gateway, settings(AWS_ENDPOINT_URL=gateway.endpoint):
        assert (file.create(b"content"), file.read()) == (True, b"content")


def test_another_machine_gets_the_settings_of_a_profile(s3, tmp_path):
    keys = saved(tmp_path, f"[lab]\naws_access_key_id = owner\naws_secret_access_key = {SECRET}\n", "credentials")
    config = saved(tmp_path, f"[profile lab]\nregion = lab-1\nendpoint_url = {s3.endpoint}\n", "config")
    unset = dict.fromkeys(s3.environment.keys() - {"AWS_EC2_METADATA_DISABLED"})
    files = {"AWS_SHARED_CREDENTIALS_FILE": str(keys), "AWS_CONFIG_FILE": str(config)}
    with settings(**unset | files, AWS_PROFILE="lab"):
        handover = handover_for(["/data", f"s3://{BUCKET}/run"])
        handed = handover.variables
        assert (handover.files, handover.caveat) == ({}, None)
        assert handover_for(["/data", "gs://bucket/run"]).variables == {}
        (checkpoints := Checkpoints(f"s3://{BUCKET}/profile")).save("1-1", "syncer-0", {"values": np.arange(3)})
    assert (handed["AWS_REGION"], handed["AWS_SECRET_ACCESS_KEY"]) == ("lab-1", SECRET)
    with settings(**unset | dict.fromkeys(files, os.devnull) | handed):
        assert checkpoints.load("1-1", "syncer-0")["values"].tolist() == [0, 1, 2]
    with settings(AWS_ACCESS_KEY_ID=None), pytest.raises(InputError, match="access is refused"):
        handover_for([f"s3://{BUCKET}/run"])


def test_a_role_serves_for_checkpoints_too_and_the_user_learns_how_long_keys_last(s3, tmp_path):
    url = f"s3://{BUCKET}/role"
    keys = s3.expiring_keys(900)
    temporary = {
        "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
        "AWS_SESSION_TOKEN": keys["SessionToken"],
    }
    with settings(**temporary):
        handover = handover_for([url])
    assert ("cannot be renewed" in handover.caveat, handover.files) == (True, {})
    assert temporary.items() <= handover.variables.items()

    profiles = [
        f"[profile own]\naws_access_key_id = owner\naws_secret_access_key = {SECRET}",
        f"[profile role]\nregion = us-east-1\nrole_arn = {ROLE}\nsource_profile = own",
        "[profile pasted]",
        *(f"{name.lower()} = {value}" for name, value in temporary.items()),
    ]
    config = saved(tmp_path, "\n".join(profiles), "config")
    for profile, caveat in ("role", "This machine renews them"), ("pasted", "passes on any newer ones"):
        with settings(**dict.fromkeys(temporary), AWS_CONFIG_FILE=str(config), AWS_PROFILE=profile):
            check_holds_a_run(location_of(url))
            handover = handover_for([url])
        assert (caveat in handover.caveat, list(handover.files)) == (True, [KEYS_FILE_VARIABLE])
        assert handover.variables.keys().isdisjoint(temporary)


def test_an_open_checkpoint_outlives_its_first_keys_and_nobody_else_gets_them(s3, tmp_path):
    from diloco_cli.store.buckets.s3 import kvstore
    from diloco_cli.store.buckets.s3_keys import Keys

    def send(seconds):
        granted = s3.expiring_keys(seconds)
        keys = granted["AccessKeyId"], granted["SecretAccessKey"], granted["SessionToken"]
        file.write_bytes(msgspec.json.encode(Keys(*keys)))
        return keys

    file = tmp_path / "keys"
    first = send(seconds=5)
    place = location_of(f"s3://{BUCKET}/renewed/file")
    with settings(**{KEYS_FILE_VARIABLE: str(file)}):
        spec = kvstore(place.path)
        store = tensorstore.KvStore.open(spec).result()
        store.write("", b"first").result()
        assert place.read() == b"first"
        eventually(lambda: not s3.accepts(*first), "the keys to expire")
        with pytest.raises(RefusalError):
            place.read()

        send(seconds=900)
        store.write("", b"second").result()
        assert place.read() == b"second"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(spec["aws_credentials"]["endpoint"])


def test_a_large_upload_waits_for_the_store_to_join_its_parts(s3, monkeypatch):
    completions = []

    def slowly(request):
        if request.command == "POST" and "uploadId" in request.path:
            completions.append(request.path)
            time.sleep(2)

    monkeypatch.setattr("diloco_cli.store.buckets.s3._REQUEST_SECONDS", 1.5)
    monkeypatch.setitem(sys.modules["diloco_cli.store.buckets.s3"]._CLIENT_SETTINGS, "read_timeout", 1)
    content = os.urandom(11 * 2**20)
    with Gateway(s3, slowly) as gateway, settings(AWS_ENDPOINT_URL=gateway.endpoint):
        filesystem(f"s3://{BUCKET}").pipe_file(f"s3://{BUCKET}/large", content, chunksize=5 * 2**20)
    assert (len(completions), s3.read("large") == content) == (1, True)
