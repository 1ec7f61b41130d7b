"""`dry_run`, on fake CPU devices and with the TPU compiler."""

import re

import pytest

from support.command import diloco, in_process
from support.tpu import needs_tpu_compiler, tpu_dry_run

SMALL = "+experiment=tpu_smoke", "model.layers=6"
FLAG = "--xla_force_host_platform_device_count"


@pytest.mark.slow
def test_a_dry_run_compiles_on_fake_devices_and_writes_nothing(tmp_path):
    result = diloco("train", *SMALL, "dry_run=true", cwd=tmp_path, XLA_FLAGS=f"{FLAG}=2")
    assert result.returncode == 0, result.stderr
    for phrase in ("parameters", "raising it to 4", "4 fake CPU devices", "with plain attention", "compiles and fits"):
        assert phrase in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_dry_run_says_that_a_start_needs_a_source():
    result = in_process("train", "data=preferences", "objective=dpo", "dry_run=true")
    assert result.returncode == 0, result.stderr
    assert "To start it: objective=dpo needs a model to compare with" in result.stdout


def test_a_dry_run_for_gpus_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    result = in_process("train", "+experiment=single_gpu", "dry_run=gpu")
    assert result.returncode == 2 and "Install the `cuda13` extra" in result.stderr


def test_a_large_experiment_lists_what_a_launch_needs_and_what_can_be_done_instead(tmp_path):
    result = diloco("train", "+experiment=gemma12b", cwd=tmp_path)
    assert result.returncode == 2
    assert re.findall(r"(\S+) has no value", result.stderr) == [
        "run.dir",
        "data.paths",
        "data.tokenizer",
        "platform.image",
    ]
    assert "no entry for europe-west4, us-south1, us-central1, us-east5" in result.stderr
    assert result.stderr.splitlines()[-2:] == [
        "  diloco train +experiment=gemma12b dry_run=true",
        "  diloco train +experiment=gemma12b +rehearse=cpu",
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@needs_tpu_compiler
def test_the_tpu_compiler_takes_the_smoke_run_and_agrees_with_the_estimate():
    result = tpu_dry_run("+experiment=tpu_smoke")
    assert result.returncode == 0, result.stderr
    assert "14 programs compiled" in result.stdout
    assert "with splash attention" in result.stdout
    assert abs(int(re.search(r"In all: .* \(([-+]\d+)%\)", result.stdout)[1])) <= 20


@pytest.mark.slow
@needs_tpu_compiler
def test_a_run_that_the_tpu_compiler_refuses_exits_with_2_and_says_what_to_change():
    result = tpu_dry_run(*SMALL, "train.batch_size=2048", "train.seq_len=2048")
    assert result.returncode == 2
    assert "The TPU compiler refuses step" in result.stderr
    assert "Use train.microbatches=" in result.stderr
