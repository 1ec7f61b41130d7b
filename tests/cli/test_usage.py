import subprocess
import sys

import pytest
import yaml

from support.command import diloco


def test_a_bad_config_exits_with_2_names_every_key_and_leaves_nothing(tmp_path):
    result = diloco("train", "model=tinny", "train.batchsize=3", "optimizer.lr=-1", "mesh.tensor=3", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.splitlines() == [
        "model=tinny is not an option. Did you mean model=tiny? "
        "Use gemma3_12b, gemma3_1b, gemma3_270m, gemma3_27b, gemma3_4b, small or tiny.",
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
        (["eval", "."], "neither a run nor a Hugging Face model"),
        (["island", "absent", "--name", "island-0"], "not a run directory"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_other_bad_input_exits_with_2(arguments, phrase, tmp_path):
    result = diloco(*arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert phrase in result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_cfg_prints_the_composed_config(tmp_path):
    result = diloco("train", "+experiment=sharded", "--cfg", "job", cwd=tmp_path)
    assert yaml.safe_load(result.stdout)["mesh"] == {"data": 1, "fsdp": -1, "tensor": 2}
    assert list(tmp_path.iterdir()) == []


def test_help_lists_the_commands_and_the_groups():
    assert "train" in diloco("--help").stdout
    assert "data_parallel, decoupled, diloco, streaming" in diloco("train", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "heavy"), [(["--help"], {"hydra", "pydantic", "jax"}), (["train", "mesh.tensor=3"], {"jax", "wandb"})]
)
def test_help_and_refusals_import_nothing_heavy(arguments, heavy):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "diloco_cli", *arguments], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "diloco_cli.errors" in imported
    assert not heavy & imported
