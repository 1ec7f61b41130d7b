"""One island against MaxText on the same model: `small`, batches of 8 x 256, float32. The two take turns."""

import os
import re
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.figures import gaps, ratios, spread, step_times
from benchmarks.peers import LOOPBACK_ONLY, python_with
from benchmarks.plots import draw_bars
from benchmarks.watching import high_water_mark
from diloco_cli.train.allocator import SETTINGS
from support.command import Background, events
from support.specs import make_spec

REPEATS, STEPS, WARM_UP = 3, 12, 3
BATCH, LENGTH = 8, 256
OURS = f"""
    model=small topology.count=1 data=synthetic optimizer=adamw optimizer.lr=1e-3 wandb.mode=disabled
    train.batch_size={BATCH} train.seq_len={LENGTH} train.steps={STEPS} eval.count=1 eval.tokens=2048
""".split()
MODEL = make_spec(*OURS).model.architecture()
# Its fastest settings on a CPU, with all that is optional turned off.
THEIRS = f"""
    run_name=bench hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic steps={STEPS}
    model_name=gemma3-4b override_model_config=true vocab_size={MODEL.vocab_size} base_emb_dim={MODEL.width}
    base_num_decoder_layers={MODEL.layers} base_mlp_dim={MODEL.mlp_width} head_dim={MODEL.head_size}
    base_num_query_heads={MODEL.heads} base_num_kv_heads={MODEL.kv_heads}
    per_device_batch_size={BATCH} max_target_length={LENGTH} dtype=float32 weight_dtype=float32
    attention=dot_product remat_policy=none scan_layers=false fused_qkv=true fused_mlp=true enable_dropout=false
    enable_checkpointing=false enable_tensorboard=false log_config=false monitor_step_time_deviation=false
    enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
    managed_mldiagnostics_on_demand_profiling=false
""".split()
OUR_ALLOCATOR = {variable: str(value) for variable, (_, value) in SETTINGS.items()}


class Sample(NamedTuple):
    first_step: float  # seconds from the command to its end
    tokens_per_second: float
    megabytes: float  # the peak of the process that trains


def sample(began, times, peak_bytes):
    return Sample(times[0] - began, BATCH * LENGTH / statistics.median(gaps([times[WARM_UP:]])), peak_bytes / 1e6)


def ours(directory, cache):
    began, arguments = time.time(), ("train", f"run.dir='{directory}'", *OURS)
    with (
        Background(directory, *arguments, prefix=LOOPBACK_ONLY, XDG_CACHE_HOME=cache, NUMBA_CACHE_DIR=cache) as run,
        high_water_mark(run.until("island_started")["pid"]) as peak,
    ):
        assert run.wait() == 0, run.output
    assert len(events(directory, "round")) >= STEPS
    return sample(began, step_times(directory)["island-0"], peak())


def theirs(python, directory, cache, **environment):
    (config,) = python.parents[1].glob("lib/*/site-packages/maxtext/configs/base.yml")
    folders = f"base_output_directory={directory}", f"jax_cache_dir={cache}"
    command = [python, "-m", "maxtext.trainers.pre_train.train", config, *THEIRS, *folders]
    environment = os.environ | environment | {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu"}
    began, pipes = time.time(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        subprocess.Popen([*LOOPBACK_ONLY, *command], env=environment, **pipes) as run,
        high_water_mark(run.pid) as peak,
    ):
        lines = [(time.time(), line) for line in run.stdout]
    assert run.returncode == 0, "".join(line for _, line in lines)
    times = [at for at, line in lines if re.search(r"completed step: \d+", line)]
    # It reports a step when the next has ended.
    late = statistics.median(gaps([times[WARM_UP:]]))
    return sample(began + late, times, peak())


def matrix_product_rate():
    """In GFLOP/s: the median of two seconds of float32 products of 2048 x 2048, in a process that then goes away."""
    program = """
import statistics, timeit, jax
x, product = jax.random.normal(jax.random.key(0), (2048, 2048)), jax.jit(jax.numpy.matmul)
print(2 * 2048**3 / statistics.median(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=15)))
"""
    environment = os.environ | OUR_ALLOCATOR | {"JAX_PLATFORMS": "cpu"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment)) / 1e9


def flops_per_token():
    """Of the matrix products, forward and backward. Neither side skips the masked half of attention."""
    attention = MODEL.width * MODEL.head_size * 2 * (MODEL.heads + MODEL.kv_heads)
    scores = 2 * LENGTH * MODEL.heads * MODEL.head_size
    return 6 * (
        MODEL.layers * (attention + scores + 3 * MODEL.width * MODEL.mlp_width) + MODEL.width * MODEL.vocab_size
    )


def measure(scratch):
    python, taken, rates = python_with("maxtext"), {}, []
    for repeat in range(REPEATS):
        cache = str(scratch / f"cache-{repeat}")
        for state in ("cold", "warm"):
            taken.setdefault(f"MaxText, {state}", []).append(theirs(python, scratch, f"{cache}/maxtext"))
            taken.setdefault(f"diloco, {state}", []).append(ours(scratch / f"{state}-{repeat}", cache))
            rates.append(matrix_product_rate())
        tuned = theirs(python, scratch, f"{cache}/maxtext", **OUR_ALLOCATOR)
        taken.setdefault("MaxText, warm, our allocator", []).append(tuned)
    columns = {name: Sample(*zip(*samples, strict=True)) for name, samples in taken.items()}
    for name, (first_step, speed, megabytes) in columns.items():
        first_step, speed, megabytes = spread(first_step, ".1f"), spread(speed, ".0f"), spread(megabytes, ".0f")
        yield f"{name}: first step {first_step} s; {speed} tokens/s; {megabytes} MB"
    for peer in [name for name in columns if name.startswith("MaxText")]:
        first_step, speed, memory = map(
            ratios, columns["diloco, cold" if "cold" in peer else "diloco, warm"], columns[peer]
        )
        yield f"against {peer}: first step {first_step}; tokens/s {speed}; memory {memory}"
    speeds = [
        each.tokens_per_second
        for pair in zip(taken["diloco, cold"], taken["diloco, warm"], strict=True)
        for each in pair
    ]
    used = [speed * flops_per_token() / 1e9 for speed in speeds]
    yield f"matrix products: {spread(rates, '.0f')} GFLOP/s, of which a step reaches {ratios(used, rates, '.0%')}"
    sides = "diloco", "MaxText"
    panels = {"Tokens per second": (",.0f", {side: columns[f"{side}, warm"].tokens_per_second for side in sides})}
    for state in "cold", "warm":
        seconds = {side: columns[f"{side}, {state}"].first_step for side in sides}
        panels[f"Seconds to the end of the first step, with a {state} compile cache"] = ".1f", seconds
    draw_bars("maxtext", panels)
