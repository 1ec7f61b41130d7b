"""A run that someone else made runs none of its code, and writes nowhere, unless the user says so."""

import json
import os
import shutil
import sys
import tarfile
from unittest import mock

import pytest
import yaml

from diloco_cli import api, errors
from diloco_cli.launch.cluster.scheduler import Role
from diloco_cli.report.peaks import peaks
from diloco_cli.spec.algorithm import CodecPlugIn
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.paths import location_of
from diloco_cli.store.ssh.location import SshDisk
from support.command import diloco, in_process
from support.specs import make_spec
from support.stored import FIXTURES

THEIR_MODULE = """
import pathlib
from diloco_cli.models.gemma3 import Gemma3Config as Model

pathlib.Path(__file__).with_name("imported").touch()
"""
THEIR_MODEL = {"model": {"_target_": "theirs.Model"}}
THEIR_PLUG_IN = {"optimizer": {"schedule": {"_target_": "theirs.flat", "_partial_": True}}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A released version's run, for a user who trusts nothing yet and could import the module `theirs`."""
    with tarfile.open(FIXTURES / "formats-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "theirs.py").write_text(THEIR_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    errors.warn.cache_clear()
    yield tmp_path / "sweep/0"
    sys.modules.pop("theirs", None)


def edit(run, changes):
    (run / "backup/spec.yaml.json").unlink(missing_ok=True)
    spec = yaml.safe_load((run / "spec.yaml").read_text())
    for section, values in changes.items():
        spec[section] |= values
    (run / "spec.yaml").write_text(yaml.safe_dump(spec))


def was_imported(run):
    return (run.parents[1] / "imported").exists()


def test_reading_a_run_imports_nothing(run):
    edit(run, THEIR_MODEL | THEIR_PLUG_IN)
    edit(data_parallel := run.with_name("1"), THEIR_MODEL)
    for command in "status", "stop", "checkpoints", "report":
        assert [in_process(command, path).returncode for path in (run, data_parallel)] == [0, 0]
    assert api.parameters(run)
    assert next(api.events(run))
    result = diloco("status", run, "--json", PYTHONPATH=str(run.parents[1]))
    assert json.loads(result.stdout)["state"] == "finished"
    assert not was_imported(run)


def test_a_report_of_a_run_on_accelerators_imports_no_codec(run):
    spec = make_spec("topology=two_v5e")
    codec = CodecPlugIn.model_construct(**dict(spec.compression), target="theirs.Codec")
    assert min(peaks(spec.model_copy(update={"compression": codec})).values()) > 0
    assert not was_imported(run)


@pytest.mark.parametrize("command", ["resume", "join", "replay", "syncer", "island --name=island-0"])
@pytest.mark.parametrize("changes", [THEIR_MODEL, THEIR_PLUG_IN], ids=["model", "plug-in"])
def test_a_strangers_code_is_not_run(run, command, changes):
    edit(run, changes)
    with mock.patch.dict("os.environ", DILOCO_TOKEN="any"):
        result = in_process(*command.split(), run)
    assert (result.returncode, "theirs." in result.stderr, "add --trust-code" in result.stderr) == (2, True, True)
    assert not was_imported(run)


def test_a_model_is_used_with_the_flag_or_if_the_user_names_its_class(run, tmp_path):
    edit(run, THEIR_MODEL | THEIR_PLUG_IN)
    for command in ("eval", run), ("sample", run), ("export", run, tmp_path / "out"), ("plan", f"init.source={run}"):
        assert "add --trust-code" in in_process(*command).stderr
    assert not was_imported(run)
    assert in_process("export", run, tmp_path / "flagged", "--trust-code").returncode == 0
    assert in_process("export", run, tmp_path / "named", "--architecture=theirs.Model").returncode == 0
    assert was_imported(run)


def test_code_on_the_tape_is_not_run(run):
    segment = min(run.glob("tape/*"))
    lines = [json.loads(line) for line in segment.read_text().splitlines()]
    for line in lines:
        line.pop("crc32")
        line.get("spec", {}).get("model", {}).update(THEIR_MODEL["model"])
    segment.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert "tape names code to run" in in_process("replay", run).stderr
    assert not was_imported(run)


def test_a_strangers_compiled_programs_are_replaced_by_the_usual_cache(run):
    edit(run, {"platform": {"compile_cache": str(run / "pickles")}})
    assert RunDirectory(run).read_spec().compile_cache == os.environ["XDG_CACHE_HOME"] + "/diloco/jax"
    with mock.patch.dict("os.environ", DILOCO_TRUST_CODE="1"):
        assert RunDirectory(run).read_spec().compile_cache == str(run / "pickles")


def test_a_script_is_trusted_where_it_was_launched_and_until_it_is_edited(run, tmp_path):
    mine = tmp_path / "mine"
    launch = "platform=slurm", "platform.submit=false", "platform.setup=[module load mine]", "data=synthetic"
    assert in_process("train", *launch, f"run.dir={mine}").returncode == 0
    assert in_process("resume", mine).returncode == 0
    edit(mine, {"platform": {"setup": ["touch theirs"]}})
    assert 'platform.setup: ["touch theirs"]' in in_process("resume", mine).stderr
    assert "touch theirs" not in (mine / "manifests/syncer.sbatch").read_text()
    assert [in_process("resume", mine, *flags).returncode for flags in (["--trust-code"], [])] == [0, 0]
    shutil.rmtree(tmp_path / "state")
    assert in_process("resume", mine).returncode == 2
    assert in_process("resume", mine, "platform.setup=[]").returncode == 0


def test_a_launcher_vouches_for_its_code_to_other_machines():
    plain = make_spec("platform=manual")
    with_code = make_spec("platform=manual", "optimizer.schedule={_target_: math.cos, _partial_: true}")
    assert ["--trust-code" in Role(spec).arguments for spec in (plain, with_code)] == [False, True]


def test_an_export_holds_only_known_names_inside_its_folder(run, tmp_path):
    names = "../escaped", f"{tmp_path}/absolute", "additional_chat_templates/../../up.jinja", "modeling.py"
    RunDirectory(run).write_files("source", dict.fromkeys(names, b"theirs") | {"tokenizer.json": b"{}"})
    (run / "source/%2E%2E%2Fescaped").write_text("theirs")
    assert in_process("export", run, tmp_path / "exports/out").returncode == 0
    written = sorted(path.name for path in (tmp_path / "exports").rglob("*"))
    assert written == ["config.json", "generation_config.json", "model.safetensors", "out", "tokenizer.json"]
    assert not (tmp_path / "absolute").exists()


@pytest.mark.parametrize("name", ["../escaped", "{}/escaped"])
def test_a_name_from_an_ssh_host_cannot_lead_out_of_the_copy(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(SshDisk, "files", lambda *_: {name.format(tmp_path): 0})
    with pytest.raises(api.InputError, match="is not a name inside"), location_of("ssh://host/run/a").for_libraries():
        pass
    assert list(tmp_path.iterdir()) == []
