"""Who gets to see a user's keys and data."""

import base64
import json
import shutil
import stat
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import wandb
from packaging.requirements import Requirement

from diloco_cli.launch.cluster import GkeScheduler
from diloco_cli.launch.cluster.scheduler import Role
from diloco_cli.launch.cluster.ssh.scheduler import SshScheduler
from diloco_cli.launch.cluster.submission import _with_tracking_settled
from diloco_cli.protocol.actions import FINISHED
from diloco_cli.spec.platforms import Cluster
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.tape import open_tape
from diloco_cli.store.sweep import SweepDirectory
from diloco_cli.transport.security import create_secrets
from diloco_cli.worker.oversight import oversee_end
from support.command import diloco, in_process
from support.made_up import MadeUpRun
from support.specs import MICRO, make_spec

SECRET, KEY = "hush-hush", "0" * 40
ON_SLURM = "platform=slurm", "platform.submit=false", "data=synthetic", f"platform.env.MY_TOKEN={SECRET}"
OWN_SERVER = "http://127.0.0.1:9"


def holders_of_the_secret(folder):
    def holds(file):
        is_backup = file.parent.name == "backup"
        return SECRET.encode() in (
            base64.b64decode(json.loads(file.read_text())["content"]) if is_backup else file.read_bytes()
        )

    return [file for file in folder.rglob("*") if file.is_file() and holds(file)]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_values_of_platform_env_are_stored_only_with_the_secrets(tmp_path):
    path = tmp_path / "run"
    assert diloco("train", *ON_SLURM, f"run.dir={path}").returncode == 0
    assert in_process("resume", path, "train.tokens=1e7").returncode == 0
    assert in_process("report", path).returncode == 0
    run = RunDirectory(path)
    spec = run.read_spec()
    with open_tape(run, spec):
        sweep = SweepDirectory(tmp_path / "sweep")
        sweep.place(spec, [], [], lambda number: f"{tmp_path}/sweep/{number}")
        sweep.save()
    assert {file.name: mode_of(file) for file in holders_of_the_secret(tmp_path)} == {"spec.env.json": 0o600}
    assert Role(spec).environment["MY_TOKEN"] == SECRET
    assert "export MY_TOKEN=FILL-IN" in (path / "manifests/syncer.sbatch").read_text()

    shutil.rmtree(path / "secrets")
    assert "Set it again, with platform.env.MY_TOKEN=" in in_process("resume", path, "platform.submit=true").stderr


@pytest.mark.parametrize("flags", ["--cfg job", "--cfg all", "--cfg job --resolve", "--info config"])
@pytest.mark.parametrize("is_typed", [True, False])
def test_a_printed_config_has_no_secret(monkeypatch, flags, is_typed):
    url = f"{OWN_SERVER}/{SECRET}"
    overrides = list(ON_SLURM[:-1])
    if is_typed:
        overrides += [f"alerts.url={url}", f"+platform.env.MY_TOKEN={SECRET}"]
    else:
        monkeypatch.setenv("DILOCO_ALERTS_URL", url)
    result = diloco("train", *overrides, *flags.split())
    assert "  url: withheld\n" in result.stdout, result.stderr
    assert ("MY_TOKEN: withheld\n" in result.stdout) == is_typed
    assert SECRET not in result.stdout + result.stderr


def test_a_secret_that_is_typed_inside_its_whole_section_is_not_printed():
    result = diloco("train", *ON_SLURM[:-1], f"+platform={{env:{{MY_TOKEN:{SECRET}}}}}", "--cfg", "all")
    assert "MY_TOKEN: withheld\n" in result.stdout, result.stderr
    assert "- platform=slurm\n" in result.stdout
    assert SECRET not in result.stdout + result.stderr


def test_a_sweep_still_tells_points_apart_by_their_environment(tmp_path):
    def numbers(*values):
        sweep = SweepDirectory(tmp_path)
        specs = [make_spec(*ON_SLURM).with_values("platform", env={"MY_TOKEN": value}) for value in values]
        placed = [sweep.place(spec, [], [], lambda number: f"{tmp_path}/{number}")[0] for spec in specs]
        sweep.save()
        return placed

    assert numbers("a", "b") == [0, 1]
    index = json.loads((tmp_path / "sweep.json").read_text())
    del index["crc32"]
    for point, value in zip(index["points"], "ab", strict=True):
        point["settings"]["platform.env"] = {"MY_TOKEN": value}
    (tmp_path / "sweep.json").write_text(json.dumps(index | {"format": 2}))
    assert numbers("b", "c", "a") == numbers("b", "c", "a") == [1, 2, 0]


def test_wandb_gets_no_value_of_platform_env(tmp_path):
    with mock.patch.object(wandb, "init", side_effect=RuntimeError) as begin:
        oversee_end(MadeUpRun(tmp_path).save("finished"), make_spec(*ON_SLURM), FINISHED)
    platform = begin.call_args.kwargs["config"]["platform"]
    assert (platform["env"], platform["withheld_env"]) == ({}, ["MY_TOKEN"])


def test_a_run_in_a_bucket_has_its_secrets_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    run = RunDirectory(f"memory://{tmp_path.name}/run")
    spec = make_spec("platform=manual")
    run.create(spec)
    (run.path / "secrets/token").write(b"as an earlier version left it")
    create_secrets(run.secrets, spec.network)
    run.reopen(spec)
    assert sorted(run.path.entries()) == ["backup", "spec.yaml"]
    kept = {file.name: mode_of(file) for file in tmp_path.glob("diloco/secrets/*/*")}
    assert kept == dict.fromkeys(["token", "key.pem", "certificate.pem"], 0o600)


@pytest.fixture
def wandb_settings(tmp_path, monkeypatch):
    """Writes what `wandb offline`, `wandb disabled` or `wandb login --host` would, for a user who is logged in."""
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:9\n  login user\n  password {KEY}\n")
    (tmp_path / "settings").write_text(f"[default]\nbase_url = {OWN_SERVER}\n")

    def write(mode):
        (tmp_path / "wandb").mkdir()
        (tmp_path / "wandb/settings").write_text(f"[default]\nmode = {mode}\n" if mode else "")

    return write


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (None, {"WANDB_BASE_URL": OWN_SERVER, "WANDB_API_KEY": KEY}),
        ("offline", {"WANDB_MODE": "offline"}),
        ("disabled", {"WANDB_MODE": "disabled"}),
    ],
)
def test_a_syncer_over_ssh_gets_only_what_wandbs_own_settings_call_for(
    wandb_settings, tmp_path, capsys, mode, expected
):
    wandb_settings(mode)
    pools = "+topology.pools={cpus: {accelerator: cpu-1, hosts: [near]}}"
    spec = make_spec("platform=ssh", "topology=fleet", pools).with_values("run", dir=str(tmp_path / "run"))
    spec = spec.with_values("platform", syncer_host="hub").with_values("alerts", url=f"https://{SECRET}")
    create_secrets(RunDirectory(tmp_path / "run").secrets, spec.network)
    scheduler = SshScheduler(spec)
    with (
        mock.patch.object(scheduler, "_start", side_effect=KeyboardInterrupt) as start,
        pytest.raises(KeyboardInterrupt),
    ):
        scheduler._start_syncer(Role(spec))
    sent = start.call_args.args[1].environment
    assert sent["DILOCO_ALERTS_URL"] == f"https://{SECRET}"
    assert {name: value for name, value in sent.items() if not name.startswith(("DILOCO_", "PYTHON"))} == expected
    assert f"Sending DILOCO_ALERTS_URL, {', '.join(sorted(expected))} to hub." in capsys.readouterr().out


@pytest.mark.parametrize("mode", [None, "offline", "disabled"])
def test_a_cluster_gets_only_the_keys_that_its_pods_use(wandb_settings, tmp_path, capsys, mode):
    wandb_settings(mode)
    spec = make_spec("platform=gke", "platform.submit=false", "platform.clusters={default:{context:home}}")
    spec = _with_tracking_settled(spec.with_values("run", dir=str(tmp_path / "run")))
    create_secrets(RunDirectory(tmp_path / "run").secrets, spec.network)
    scheduler = GkeScheduler(spec)
    of_islands = {"DILOCO_TOKEN", "DILOCO_AUTHORITY"}
    of_syncer = {"DILOCO_KEY", "DILOCO_CERTIFICATE", *([] if mode else ["WANDB_API_KEY"])}
    assert set(scheduler._secrets_for(Cluster(context="elsewhere"))) == of_islands
    assert set(scheduler._secrets_for(Cluster(context="home"))) == of_islands | of_syncer
    assert (spec.wandb.mode, spec.platform.env) == ((mode, {}) if mode else ("online", {"WANDB_BASE_URL": OWN_SERVER}))
    assert ("Sending WANDB_API_KEY to a Secret in home." in capsys.readouterr().out) == (mode is None)


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o644, 0o755), (0o600, 0o755), (0o644, 0o700)])
def test_tokens_are_as_private_as_their_text(tmp_path, file_mode, folder_mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own folders are closed to others
        text = Path(folder, "text.txt")
        text.write_text("".join(f"Line {number} of a diary.\n" for number in range(3000)))
        text.chmod(file_mode)
        text.parent.chmod(folder_mode)
        data = "data=text", f"data.paths={text}", f"data.cache={tmp_path}/tokens"
        assert in_process("train", *MICRO, "platform=manual", *data, f"run.dir={tmp_path}/run").returncode == 0
    copies = [*tmp_path.glob("tokens/*/*.tokens"), *tmp_path.glob("run/**/held_out.npy*")]
    is_public = (file_mode, folder_mode) == (0o644, 0o755)
    assert [mode_of(file) for file in copies] == [mode_of(tmp_path / "run/spec.yaml") if is_public else 0o600] * 3


@pytest.mark.parametrize(
    "command",
    [
        "sample runs/mine",
        "sample models/mine",
        "train init.source=runs/mine",
        "train data.tokenizer=models/mine",
        "sample mine.safetensors",
        "data prepare data=hf data.paths=models/mine",
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, command):
    (tmp_path / "models").mkdir()
    with mock.patch("huggingface_hub.hf_hub_download") as download:
        result = in_process(*command.split(), cwd=tmp_path)
    assert (result.returncode, "looks like a path, and does not exist" in result.stderr) == (2, True), result.stderr
    download.assert_not_called()


def test_dependencies_allow_security_fixes():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    requirements = {line: Requirement(line) for line in tomllib.loads(text)["project"]["dependencies"]}
    (jinja,) = (requirement for requirement in requirements.values() if requirement.name == "jinja2")
    assert "3.1.5" not in jinja.specifier
    assert [line for line in requirements if "<" in line and f'"{line}",  # ' not in text] == [], (
        "a bound needs a reason"
    )
