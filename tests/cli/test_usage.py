import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from diloco_cli.cli.config.catalogue import option_files
from diloco_cli.cli.main import COMMANDS, load, parse
from diloco_cli.wording import one_of
from support import reference_page
from support.command import DILOCO, diloco, in_process


def test_a_bad_config_exits_with_2_names_every_key_and_leaves_nothing(tmp_path):
    result = diloco("train", "model=tinny", "train.batchsize=3", "optimizer.lr=-1", "mesh.tensor=3", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.splitlines() == [
        f"model=tinny is not an option. Did you mean model=tiny? Use {one_of(sorted(option_files(None)['model']))}.",
        "train.batchsize is not a key. Did you mean train.batch_size?",
        "optimizer.lr=-1 must be greater than 0.",
        "mesh.tensor=3 does not divide the 2 key/value heads of tiny. Use 1 or 2.",
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["trian"], "Did you mean diloco train?"),
        (["train", "data=text", "data.paths=nothing*.txt"], "matches no file"),
        (["train", "run.dir=/dev/null/run"], "cannot be written"),
        (["train", "wandb.mode=online"], "not logged in"),
        (["train", "--config-dir", "absent"], "not a directory"),
        (["train", "--cfg", "job", "model=tinny"], "tinny"),
        (["train", "--frobnicate"], "--frobnicate"),
        (["data", "frob"], "diloco data prepare"),
        (["sample", "/no/such/run"], "neither a folder nor a name"),
        (["sample", ".", "--temperature", "-1"], "must be 0 or more"),
        (["status", "--", "-absent"], "-absent is not a run directory"),
        (["eval", "."], "neither a run nor a Hugging Face model"),
        (["island", "absent", "--name", "island-0"], "not a run directory"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_other_bad_input_exits_with_2(arguments, phrase, tmp_path):
    result = in_process(*arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert phrase in result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_cfg_prints_the_composed_config(tmp_path):
    result = diloco("train", "+experiment=sharded", "--cfg", "job", cwd=tmp_path)
    assert yaml.safe_load(result.stdout)["mesh"] == {"data": 1, "expert": 1, "fsdp": -1, "context": 1, "tensor": 2}
    assert list(tmp_path.iterdir()) == []


def test_help_lists_the_commands_and_the_groups():
    assert "train" in diloco("--help").stdout
    assert "data_parallel, decoupled, diloco, streaming" in diloco("train", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        (["--help"], {"hydra", "pydantic", "jax"}),
        (["eval", "--help"], {"jax"}),
        (["sample", "--help"], {"jax"}),
        (["train", "mesh.tensor=3"], {"jax", "wandb"}),
    ],
)
def test_help_and_refusals_import_nothing_heavy(arguments, heavy):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "diloco_cli", *arguments], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "diloco_cli.errors" in imported
    assert not heavy & imported


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(command, capsys):
    with contextlib.suppress(SystemExit):
        load(command).run(parse(command, ["--help"]))
    assert f"\n  diloco {command}" in capsys.readouterr().out


def test_the_listing_has_a_line_on_each_option_and_shows_the_users_own(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tiny.yaml").write_text("# My own tiny.")
    (tmp_path / "model/mine.yaml").write_text("\ufeff# Mine, over\r\n# two lines. Not this.\r\n")
    result = diloco("list", "--config-dir", tmp_path, COLUMNS="500")
    lines = [line.split(maxsplit=1 + line.startswith("*")) for line in result.stdout.splitlines() if line[-1] != "="]
    assert all(words[-1].endswith(".") for words in lines)
    assert ["mine", "Mine, over two lines."] in lines
    assert ["*", "tiny", "My own tiny."] in lines


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("re", "replay report resume"),
        ("train compression=int4,b", "int4,bf16"),
        ("plan +exp", "+experiment="),
        ("train seed=1 failure.str", "failure.stragglers."),
        ("resume runs/x train.t", "train.tokens="),
        ("train platform.ima", "platform.image="),
        ("stop --", "--help"),
        ("train 'run.name=a", ""),
    ],
)
def test_bash_completes(line, expected):
    script = 'eval "$(diloco completion bash)"; COMP_LINE=$1 COMP_POINT=${#1}; _diloco; echo "${COMPREPLY[@]}"'
    path = f"{Path(DILOCO).parent}{os.pathsep}{os.environ['PATH']}"
    assert diloco("-c", script, "-", f"diloco {line}", program="bash", PATH=path).stdout.strip() == expected


def test_the_config_reference_is_current():
    assert reference_page.PAGE.read_text() == reference_page.page(), "run `just reference`"


def test_a_reader_that_has_gone_causes_no_traceback():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with os.fdopen(writing_end, "wb") as pipe:
        result = subprocess.run([DILOCO, "list"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.stderr, result.returncode) == (b"", 141)
