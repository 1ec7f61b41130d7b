"""What XLA makes of a step for GPUs that are not there."""

import functools

import pytest

from diloco_cli.plan.compile_process import compile_shape, footprint
from diloco_cli.plan.planner import Planner
from diloco_cli.worker.devices import cpu_devices
from support.gpu import gpu_dry_run, job_on, plan_errors
from support.specs import make_spec

pytestmark = pytest.mark.gpu_compiler

LLAMA = job_on("a100-8", "llama3_8b", 8192, 16, "train.remat=full")
GEMMA = job_on("h100-8", "gemma3_4b", 8192, 16, "train.remat=full")
TENSOR = job_on("h100-4", "llama3_1b", 2048, 8, "mesh=fsdp_tp", "model.layers=4", "train.microbatches=2")
EXPERTS = job_on("a100-8", "olmoe_1b_7b", 4096, 16, "mesh.expert=2")
LORA = job_on("rtx4090-2", "qwen3_8b", 4096, 2, "adapter=lora", "adapter.base_dtype=bfloat16")
JOBS = {"llama": LLAMA, "gemma": GEMMA, "tensor": TENSOR, "experts": EXPERTS, "lora": LORA}


@functools.cache
def compiled(name):
    spec = make_spec(*JOBS[name], "dry_run=gpu")
    environment = cpu_devices(1) | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    return spec, compile_shape(spec, spec.islands[0].shape, True, environment)


def collectives(name):
    found = compiled(name)[1].schedule.collectives
    assert found
    return found


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_fsdp_moves_little_more_than_the_weights_twice(name):
    parameters = sum(weight.size for weight in compiled(name)[0].weights())
    assert 3.5 < sum(collective.bytes for collective in collectives(name)) / parameters <= 4.8


def test_an_a100_overlaps_its_collectives():
    overlapping = [collective.overlaps for collective in collectives("llama")]
    assert sum(overlapping) >= 0.8 * len(overlapping)


@pytest.mark.parametrize("name", JOBS)
def test_no_loop_moves_the_vocabulary(name):
    spec, _ = compiled(name)
    rows = spec.model.architecture().vocab_size // spec.islands[0].shape.mesh.tensor
    with_the_table = [found for found in collectives(name) if any(rows in result.shape for result in found.results)]
    assert with_the_table and not any(collective.is_in_loop for collective in with_the_table)


@pytest.mark.parametrize("name", JOBS)
def test_nothing_large_is_gathered_in_float32(name):
    """A router computes in float32, and is small."""
    gathered = [result for found in collectives(name) if found.kind == "all-gather" for result in found.results]
    assert {result.dtype for result in gathered if result.bytes > 2**20} == {"bf16"}


@pytest.mark.parametrize("name", JOBS)
def test_no_step_waits_for_the_host(name):
    assert compiled(name)[1].schedule.host_waits == 0


@pytest.mark.parametrize("name", JOBS)
def test_the_plan_is_up_to_a_fifth_over_the_compiler(name):
    spec, outcome = compiled(name)
    assert 1 <= Planner(spec).plan().pools[0].bytes_per_device / footprint(spec, spec.islands[0].shape, outcome) <= 1.2


def test_a_whole_3b_model_fits_one_h100_and_nothing_is_written(tmp_path):
    result = gpu_dry_run(*job_on("h100-1", "llama3_3b", 4096, 2, "optimizer=adamw"), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    said = " ".join(result.stdout.split())
    assert "with cudnn attention" in said and "Its anchors are offloaded" in said
    assert 0 <= plan_errors(result)[0] <= 20
    assert list(tmp_path.iterdir()) == []


def test_the_compiler_refuses_what_does_not_fit_and_shows_the_traffic():
    too_much = "train.remat=projections", "train.microbatches=1"
    result = gpu_dry_run(*job_on("a10-2", "llama3_1b", 2048, 64, *too_much, "model.layers=4"))
    assert result.returncode == 2
    assert "collectives overlap with computation" in result.stdout
    assert "does not fit: by the GPU compiler" in result.stderr and "Use train.remat=full" in result.stderr


def test_8b_at_131072_tokens_fits_eight_h100s():
    result = gpu_dry_run(*job_on("h100-8", "llama3_8b", 131_072, 1, "mesh.context=8"))
    assert result.returncode == 0, result.stderr
    assert "with cudnn attention" in " ".join(result.stdout.split())
    assert 0 <= plan_errors(result)[0] <= 20


def test_8b_with_nf4_fits_24_gb_and_fsdp_gathers_only_its_codes():
    nf4 = "adapter=lora", "adapter.base_dtype=nf4"
    result = gpu_dry_run(*job_on("rtx4090-1", "llama3_8b", 8192, 8, *nf4))
    assert result.returncode == 0, result.stderr
    assert 0 <= plan_errors(result)[0] <= 20

    spec = make_spec(
        *job_on("rtx4090-2", "llama3_1b", 2048, 2, *nf4, "objective=dpo", "data=preferences"), "dry_run=gpu"
    )
    outcome = compile_shape(spec, spec.islands[0].shape, True, cpu_devices(1) | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"})
    in_layers = sum(collective.bytes for collective in outcome.schedule.collectives if collective.is_in_loop)
    assert 0 < in_layers < 2 * sum(weight.size for weight in spec.weights() if weight.quantized_as)
