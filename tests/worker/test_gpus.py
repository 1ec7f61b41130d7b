"""Against a stand-in for nvidia-smi."""

import contextlib
import os
import subprocess

import pytest

from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.machine import visible_gpus
from diloco_cli.plan import memory
from diloco_cli.worker import devices, gpus
from support.gpu import job_on
from support.specs import make_spec

CARDS = "GPU-a, 81559, 9.0\nGPU-b, 24564, 8.9\nGPU-c, 81559, 9.0\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    monkeypatch.setattr(subprocess, "run", lambda query, **how: subprocess.CompletedProcess(query, 0, CARDS))
    monkeypatch.setattr(gpus.tempfile, "gettempdir", lambda: str(tmp_path))
    for module in memory, devices:
        monkeypatch.setattr(module, "visible_gpus", visible_gpus.__wrapped__)
    with contextlib.ExitStack() as locks:
        monkeypatch.setattr(gpus, "_LOCKS", locks)
        yield locks


def taken(accelerator, visible=None):
    """By one more process."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    spec = make_spec("topology=one_gpu", f"topology.pools.gpu.accelerator={accelerator}")
    gpus.take(spec, spec.islands[0].shape)
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_each_island_gets_the_least_used_gpus_of_its_kind(machine):
    asked = "h100-1", "rtx4090-1", "h100-1", "h100-1", "h100-2", "a100-1"
    assert list(map(taken, asked)) == ["GPU-a", "GPU-b", "GPU-c", "GPU-a", "GPU-a,GPU-c", "GPU-b"]
    machine.close()
    assert taken("h100-1") == "GPU-a"


def test_the_users_own_list_is_kept_to(machine):
    assert [taken("h100-1", "5, 2") for _ in range(3)] == ["5", "2", "5"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    problems = devices.cannot_start(make_spec("topology=one_gpu"))
    assert problems == ["An island needs 1 of this machine's GPUs, but it has 0."]


@pytest.mark.parametrize(
    ("model", "islands", "share", "is_taken_at_once"),
    [("llama3_3b", 1, 0.9, True), ("llama3_1b", 2, 0.9, False), ("llama3_1b", 3, 0.45, True), ("tiny", 3, 0.45, False)],
)
def test_an_island_that_needs_most_of_its_share_takes_it_in_one_piece(model, islands, share, is_taken_at_once, machine):
    spec = compose_spec(job_on("h100-1", model, 2048, 2, f"topology.pools.gpu.count={islands}"))
    gpus.take(spec, spec.islands[0].shape)
    assert float(os.environ["XLA_CLIENT_MEM_FRACTION"]) == share
    assert ("XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ) == is_taken_at_once
